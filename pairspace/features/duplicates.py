"""Finding photos whose features are nearly the same."""

import numpy as np

from pairspace.data import SPLITS
from pairspace.errors import PairspaceError
from pairspace.features.cache import Cache
from pairspace.features.layers import choose_layers
from pairspace.features.likeness import Likeness

_BLOCK = 2048  # rows on each side of one product, which makes 16 MB of cosines


def vector_layers(cache: Cache) -> list[str]:
    """Choose the layers by which photos are compared."""
    layers = choose_layers(cache.shapes, (), cache.path)
    if len(cache.shapes[layers[0]]) > 1:
        raise PairspaceError(
            f"Photos are compared by one vector each, and every layer of {cache.path} keeps its shape. "
            "Use a cache with a pooled layer too, such as one from --layers stage4+stage4.map."
        )
    return layers


def near_duplicates(cache: Cache, least_cosine: float | None = None) -> np.ndarray:
    """[images]: for each held-out photo, the row of one in an earlier split with nearly its features, or −1.

    That is the nearest, if it has `least_cosine`. With none given, it must be far nearer than is usual in a label.
    """
    layers = vector_layers(cache)
    originals = np.full(len(cache.dataset), -1)
    for split in range(1, len(SPLITS)):
        held_out = np.flatnonzero(cache.dataset.splits == split)
        earlier = np.flatnonzero(cache.dataset.splits < split)
        if not len(held_out) or not len(earlier):
            continue
        features = cache.features(layers, held_out)
        if least_cosine is None:
            places = Likeness(cache, layers, earlier).originals(features)
        else:
            cosines, places = nearest_rows(features, cache.features(layers, earlier))
            places[cosines < least_cosine] = -1
        originals[held_out] = np.where(places >= 0, earlier[places], -1)
    return originals


def nearest_rows(queries: np.ndarray, among: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find each query's nearest row of `among` by cosine, and return [queries] cosines and [queries] rows.

    Both inputs are [rows, width], and `among` must have a row. Of equally near rows, the first is taken.
    """
    queries = _unit_rows(queries)
    cosines = np.full(len(queries), -np.inf, np.float32)
    rows = np.zeros(len(queries), np.int64)
    for first_row in range(0, len(among), _BLOCK):
        candidates = _unit_rows(among[first_row : first_row + _BLOCK])
        for first_query in range(0, len(queries), _BLOCK):
            block = slice(first_query, first_query + _BLOCK)
            products = queries[block] @ candidates.T  # [queries, candidates]
            nearest = products.argmax(axis=1)
            highest = products[np.arange(len(products)), nearest]
            rows[block] = np.where(highest > cosines[block], first_row + nearest, rows[block])
            cosines[block] = np.maximum(highest, cosines[block])
    return cosines, rows


def _unit_rows(values: np.ndarray) -> np.ndarray:
    """Scale each row to length 1, as float32. A row of zeros stays as it is."""
    lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))  # squares can leave float32's range
    lengths[lengths == 0] = 1
    return np.divide(values, lengths[:, None], out=np.empty(values.shape, np.float32))
