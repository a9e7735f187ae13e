"""The index of a cache's photos. This needs no torch."""

from collections.abc import Sequence

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.leaks import PhotoIndex
from pairspace.features import Cache
from pairspace.features.near_copies import split_originals

_VALUES_AT_A_TIME = 1 << 22


def index_of(cache: Cache, layers: Sequence[str], dataset: Dataset | None = None) -> PhotoIndex:
    """The index of a cache's photos, as `dataset` splits them. Imported ones are known by these layers' features."""
    sketches = None if any(cache.fingerprints) else _sketches(cache, layers)
    dataset = dataset or cache.dataset
    index = PhotoIndex.of(dataset, cache.fingerprints, sketches)
    thumbnails = cache.thumbnails()
    return index if thumbnails is None else index.with_originals(split_originals(dataset, thumbnails))


def _sketches(cache: Cache, layers: Sequence[str]) -> np.ndarray:
    """[images] int64: two float32 projections of each photo's features."""
    width = sum(cache.widths[layer] for layer in layers)
    directions = np.sin(np.outer(np.arange(1, width + 1) ** 2, [1, 2]))  # as good as random
    size = max(1, _VALUES_AT_A_TIME // width)
    parts = []
    for start in range(0, len(cache.dataset), size):
        rows = np.arange(start, min(start + size, len(cache.dataset)))
        features = cache.features(layers, rows).reshape(len(rows), -1)
        parts.append((features @ directions / width).astype(np.float32))
    return np.concatenate(parts).view(np.int64)[:, 0]
