"""Drawing partners: for each training photo, another that shares its state, its object or its pair."""

from collections.abc import Sequence

import numpy as np

from pairspace.data.dataset import UNKNOWN


def draw_partners(states: np.ndarray, objects: np.ndarray, kinds: Sequence[str], seed: int) -> np.ndarray:
    """[kinds, photos]: the place of each photo's partner among these same photos, drawn uniformly.

    A partner by state has another object, and one by object has another state. Where no photo does, it is another
    photo of the same pair. Where there is none of those either, or a label is unknown, it is the photo itself.
    """
    rng = np.random.default_rng([seed, 1])  # apart from the draws of the epoch's order
    partners = np.empty((len(kinds), len(states)), np.int64)
    for row, kind in zip(partners, kinds, strict=True):
        shared, other = (objects, states) if kind == "object" else (states, objects)
        row[:] = _draw(shared.astype(np.int64), other.astype(np.int64), kind != "pair", rng)
    return partners


def _draw(shared: np.ndarray, other: np.ndarray, other_differs: bool, rng: np.random.Generator) -> np.ndarray:
    order = np.lexsort((other, shared))
    places = order.argsort()  # of each photo in that order
    pairs = shared * (other.max() + 2) + other
    label_start, label_stop = _span(shared, order)
    pair_start, pair_stop = _span(pairs, order)

    # A partner is drawn from a span of the sorted photos, less a gap: the label less the pair, or the pair less itself.
    leaves_pair = other_differs & (label_stop - label_start > pair_stop - pair_start)
    start = np.where(leaves_pair, label_start, pair_start)
    stop = np.where(leaves_pair, label_stop, pair_stop)
    gap_start = np.where(leaves_pair, pair_start, places)
    gap = np.where(leaves_pair, pair_stop - pair_start, 1)
    choices = stop - start - gap
    drawn = start + rng.integers(choices.clip(min=1))
    drawn += gap * (drawn >= gap_start)
    has_partner = (choices > 0) & (shared != UNKNOWN) & (other_differs | (other != UNKNOWN))
    return order[np.where(has_partner, drawn, places)]


def _span(keys: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the photos with each photo's key start and stop, in an order that sorts the keys."""
    return np.searchsorted(keys[order], keys, "left"), np.searchsorted(keys[order], keys, "right")
