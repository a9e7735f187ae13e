"""Functions that take either a data set or a cache of one."""

from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data import SPLITS, Dataset, Vocabulary, read_dataset
from pairspace.data.readers.standard import read_pair_lists
from pairspace.errors import PairspaceError
from pairspace.features.cache import Cache, open_cache
from pairspace.features.layers import choose_layers
from pairspace.features.record import MARKER
from pairspace.runtime.nearest import Index
from pairspace.storage.files import PathLike, is_url

Data = PathLike | Dataset | Cache


def is_cache(source: Data) -> bool:
    if isinstance(source, Cache | Dataset):
        return isinstance(source, Cache)
    return is_url(source) or any(Path(source, name).is_file() for name in (MARKER, f"pairs/{MARKER}"))


def read_either(source: Any, **layout: Any) -> tuple[Dataset, Cache | None]:
    """`layout` is for `read_dataset`."""
    cache = open_cache(source) if is_cache(source) else None
    return cache.dataset if cache else read_dataset(source, **layout), cache


def read_pairs(source: Data) -> tuple[Vocabulary, np.ndarray]:
    """A vocabulary and its [splits, states, objects] pair lists. A folder of the three lists alone will do."""
    if not isinstance(source, Dataset | Cache):
        lists = [Path(source, f"{split}_pairs.txt") for split in SPLITS]
        if all(path.is_file() for path in lists):
            return read_pair_lists(lists)
    dataset = read_either(source)[0]
    return dataset.vocabulary, dataset.pairs


def vector_layers(cache: Cache) -> list[str]:
    """The layers by which photos are compared."""
    layers = choose_layers(cache.shapes, (), cache.path)
    if len(cache.shapes[layers[0]]) > 1:
        raise PairspaceError(
            f"Photos are compared by one vector each, and every layer of {cache.path} keeps its shape. "
            "Use a cache with a pooled layer too, such as one from --layers stage4+stage4.map."
        )
    return layers


def near_duplicates(cache: Cache, least_cosine: float) -> list[tuple[int, int, float]]:
    """(row, row, cosine), closest first: each held-out photo whose nearest in an earlier split is this close."""
    dataset, layers = cache.dataset, vector_layers(cache)
    found: list[tuple[int, int, float]] = []
    for split in (1, 2):
        own, earlier = np.flatnonzero(dataset.splits == split), np.flatnonzero(dataset.splits < split)
        if len(own) and len(earlier):
            cosines, nearest = Index(cache.features(layers, earlier)).search(cache.features(layers, own), 1)
            close = cosines[:, 0] >= least_cosine
            found += zip(
                own[close].tolist(), earlier[nearest[close, 0]].tolist(), cosines[close, 0].tolist(), strict=True
            )
    return sorted(found, key=lambda match: -match[2])
