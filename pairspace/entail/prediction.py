"""Checking one claim against new photos."""

from typing import NamedTuple

import numpy as np
import torch

from pairspace.entail.batches import pack, words_of
from pairspace.entail.cache import encode_words, regions_of
from pairspace.entail.claims import LABELS, claim_elements
from pairspace.entail.run import ClaimRun
from pairspace.errors import PairspaceError
from pairspace.extract.new_photos import Photos, embed, recorded_extractors
from pairspace.runs.folder import PROBE
from pairspace.storage.files import PathLike


class Verdict(NamedTuple):
    element: str
    label: str
    confidence: float  # the sigmoid of that label's logit


class Finding(NamedTuple):
    image: str
    label: str  # that of its falsest element
    elements: list[Verdict]


@torch.no_grad()
def predict(
    run: PathLike,
    photos: Photos,
    *,
    amr: str | None = None,
    state: str | None = None,
    object: str | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> list[Finding]:
    """Judge one claim, element by element, against each photo.

    The claim is an `amr` graph, or a `state` and an `object`. It needs no cache.
    """
    opened, elements = ClaimRun(run), claim_elements(amr, state, object)
    if opened.settings.control != "none":
        raise PairspaceError(
            f"{run} is a {opened.settings.control} control, which is blind to photos. Use another run."
        )
    head, extraction, words = opened.head(), opened.extraction, words_of([elements])
    (probe,) = opened.tensors(PROBE)
    vectors = torch.from_numpy(encode_words([*words, probe], extraction, device)).float()
    opened.require_same_encoder(lambda _: vectors[-1])
    (extractor,) = recorded_extractors(extraction, weights, device)
    names, features = embed([extractor], photos, extractor.layers, skip_unreadable)
    edges = np.cumsum([extractor.widths[layer] for layer in extractor.layers])[:-1]
    regions = regions_of(np.split(features, edges, axis=1), extraction)
    graphs = pack([elements] * len(names), {word: row for row, word in enumerate(words)})
    confidences, labels = head(regions, graphs, vectors)[0].max(2)
    return [
        Finding(
            name,
            LABELS[max(own)],
            [Verdict(each.name, LABELS[label], sure) for each, label, sure in zip(elements, own, sures, strict=True)],
        )
        for name, own, sures in zip(names, labels.tolist(), confidences.sigmoid().tolist(), strict=True)
    ]
