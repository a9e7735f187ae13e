"""The photos of a cache that are nearest to a new photo, or to a phrase."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.extract.given_photos import Photos
from pairspace.extract.new_photos import embed, recorded_extractors
from pairspace.features import Cache, open_cache
from pairspace.features.inspection import vector_layers
from pairspace.features.shared_space import require_shared_space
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
    """Each photo's name, and the training photos nearest to it."""
    cache = open_cache(cache)
    rows, layers = cache.dataset.rows("train"), vector_layers(cache)
    if not len(rows):
        raise PairspaceError(f"{cache.path} has no training photos to search. Use a cache that has.")
    index = Index(cache.features(layers, rows), choose_device(device))
    extractors = recorded_extractors(cache.extraction, weights, device)
    names, features = embed(extractors, photos, layers, skip_unreadable)
    return _listed(cache, rows, names, *index.search(features, topk))


def neighbors_of_text(
    cache: PathLike | Cache, phrases: str | Sequence[str], topk: int = 5, *, device: str = "auto"
) -> list[tuple[str, list[Neighbour]]]:
    """Each phrase, and the photos of any split that are nearest to it. The cache must be from CLIP or SigLIP."""
    cache, phrases = open_cache(cache), [phrases] if isinstance(phrases, str) else list(phrases)
    if not phrases or not all(map(str.strip, phrases)):
        raise PairspaceError("A phrase is empty. Describe the photos to find, as in 'red rain boots'.")
    space = require_shared_space(cache.extraction, "A search by phrase")
    index = Index(cache.features([space.layer]), choose_device(device))
    encoder = TextEncoder.load(space.model, space.vision_sha256, space.precision, space.commit)
    queries = encoder.embed(phrases, device=choose_device(device))
    return _listed(cache, np.arange(len(cache.dataset)), phrases, *index.search(queries.cpu().numpy(), topk))


def _listed(
    cache: Cache, rows: np.ndarray, queries: Sequence[str], cosines: np.ndarray, nearest: np.ndarray
) -> list[tuple[str, list[Neighbour]]]:
    dataset = cache.dataset
    states, objects = (*dataset.vocabulary.states, None), (*dataset.vocabulary.objects, None)  # UNKNOWN is −1

    def neighbour(row: int, cosine: float) -> Neighbour:
        return Neighbour(
            str(dataset.root / dataset.images[row]), states[dataset.states[row]], objects[dataset.objects[row]], cosine
        )

    return [
        (query, [*map(neighbour, rows[own], close.tolist())])
        for query, own, close in zip(queries, nearest, cosines, strict=True)
    ]
