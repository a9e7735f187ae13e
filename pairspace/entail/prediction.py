"""Checking one claim against new photos."""

from typing import NamedTuple

import numpy as np
import torch

from pairspace.entail.cache import encode_words, regions_of
from pairspace.entail.claims import LABELS, claim_elements
from pairspace.entail.graphs import pack, words_of
from pairspace.entail.run import ClaimRun
from pairspace.errors import PairspaceError
from pairspace.extract.encoder import PhotoEncoder, Photos
from pairspace.runs.record import PROBE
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
    opened = ClaimRun(run)
    elements = claim_elements(amr, state, object)
    if opened.settings.control != "none":
        raise PairspaceError(
            f"{run} is a {opened.settings.control} control, which is blind to photos. Use another run."
        )
    head = opened.head()
    words = words_of([elements])
    (probe,) = opened.tensors(PROBE)
    vectors = torch.from_numpy(encode_words([*words, probe], opened.spec, opened.text_model, device)).float()
    opened.require_same_encoder(lambda _: vectors[-1])

    encoder = PhotoEncoder(opened.spec_at_hand, weights, device)
    edges = np.cumsum([encoder.extractors[1].shapes[layer][-1] for layer in opened.spec.layers])[:-1]

    def judge(names: list[str], features: np.ndarray) -> list[Finding]:
        regions = regions_of(np.split(features, edges, axis=1), opened.spec, opened.grid)
        graphs = pack([elements] * len(names), {word: row for row, word in enumerate(words)})
        logits, _ = head(regions, graphs, vectors)
        findings = []
        for name, photo_logits in zip(names, logits, strict=True):
            best, labels = photo_logits.max(1)
            verdicts = [
                Verdict(element.name, LABELS[label], confidence)
                for element, label, confidence in zip(elements, labels.tolist(), best.sigmoid().tolist(), strict=True)
            ]
            findings.append(Finding(name, LABELS[labels.max()], verdicts))
        return findings

    return encoder.answer(photos, opened.spec.layers, judge, skip_unreadable)
