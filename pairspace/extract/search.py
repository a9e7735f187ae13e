"""The photos of a cache that are nearest to a new photo, or to a phrase."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pairspace.data import UNKNOWN, Dataset
from pairspace.errors import PairspaceError
from pairspace.extract.encoder import PhotoEncoder, Photos
from pairspace.features import Cache, open_cache
from pairspace.features.duplicates import vector_layers
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.nearest import Index
from pairspace.storage.files import PathLike
from pairspace.words.text_encoder import TextEncoder


class Neighbour(NamedTuple):
    neighbor: str  # its path
    state: str | None
    object: str | None
    cosine: float


def neighbors(
    cache: PathLike | Cache,
    photos: Photos,
    topk: int = 5,
    *,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> list[tuple[str, list[Neighbour]]]:
    """Return each photo's name, and the training photos nearest to it."""
    cache = open_cache(cache)
    rows = cache.dataset.rows("train")
    layers = vector_layers(cache)
    if not len(rows):
        raise PairspaceError(f"{cache.path} has no training photos to search. Use a cache that has.")
    index = Index(cache.features(layers, rows), choose_device(device))

    def search(names: list[str], features: np.ndarray) -> list[tuple[str, list[Neighbour]]]:
        cosines, nearest = index.search(features, topk)
        return _results(cache.dataset, names, rows[nearest], cosines)

    return PhotoEncoder(cache.spec, weights, device).answer(photos, layers, search, skip_unreadable)


def neighbors_of_text(
    cache: PathLike | Cache, phrases: str | Sequence[str], topk: int = 5, *, device: str = "auto"
) -> list[tuple[str, list[Neighbour]]]:
    """Return each phrase, and the photos of any split that are nearest to it. The cache must be from CLIP or SigLIP."""
    cache = open_cache(cache)
    phrases = [phrases] if isinstance(phrases, str) else list(phrases)
    if not phrases or not all(phrase.strip() for phrase in phrases):
        raise PairspaceError("A phrase is empty. Describe the photos to find, as in 'red rain boots'.")
    space = cache.spec.require_shared_space("A search by phrase")
    index = Index(cache.features([space.layer]), choose_device(device))
    encoder = TextEncoder.load(space.model, space.vision_sha256, space.precision, space.commit)
    queries = encoder.embed(phrases, device=choose_device(device))
    cosines, nearest = index.search(queries.cpu().numpy(), topk)
    return _results(cache.dataset, phrases, nearest, cosines)


def _results(
    dataset: Dataset, queries: Sequence[str], rows: np.ndarray, cosines: np.ndarray
) -> list[tuple[str, list[Neighbour]]]:
    """Name what was found. `rows` and `cosines` are [queries, topk]."""
    results = []
    for query, query_rows, query_cosines in zip(queries, rows.tolist(), cosines.tolist(), strict=True):
        found = []
        for row, cosine in zip(query_rows, query_cosines, strict=True):
            state = _label_name(dataset.vocabulary.states, dataset.states[row])
            object_ = _label_name(dataset.vocabulary.objects, dataset.objects[row])
            found.append(Neighbour(str(dataset.root / dataset.images[row]), state, object_, cosine))
        results.append((query, found))
    return results


def _label_name(names: Sequence[str], label: int) -> str | None:
    return None if label == UNKNOWN else names[label]
