"""Placing photos in splits pair by pair: all of them for a plain stratified split, or the new ones in an old split."""

import logging
from collections import Counter, defaultdict

import numpy as np

from pairspace.data.dataset import SPLITS, UNKNOWN, Dataset
from pairspace.data.fingerprints import fingerprint_all
from pairspace.data.groups import group_numbers
from pairspace.data.splitting import TEST, TRAIN, VAL, Pair
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

UNPLACED = -1


def stratified_split(dataset: Dataset, seed: int = 0, held_out: float = 0.3) -> Dataset:
    """Hold out this share of each pair's photos, and no whole pair. No group is divided."""
    return extend_split(dataset, np.full(len(dataset), UNPLACED), seed, held_out)


def extend_split(dataset: Dataset, splits: np.ndarray, seed: int = 0, held_out: float = 0.3) -> Dataset:
    """Keep `splits`, and place the rows that are −1 there.

    A new photo goes with the old ones of its group. An unseen pair's stays out of training. Any other goes where its
    pair is furthest short of its share, which for a new pair is first of all training.
    """
    if not 0 < held_out < 1:
        raise PairspaceError(f"held_out is {held_out}. Give a share between 0 and 1.")
    shares, splits = np.array([1 - held_out, held_out / 2, held_out / 2]), splits.astype(np.int8)
    pairs: list[Pair] = list(zip(dataset.states.tolist(), dataset.objects.tolist(), strict=True))
    totals, held, rows_of = (
        Counter(pairs),
        defaultdict[Pair, np.ndarray](lambda: np.zeros(len(SPLITS))),
        defaultdict(list),
    )
    for row, group in enumerate(group_numbers(dataset, fingerprint_all(dataset)[0]).tolist()):
        rows_of[group].append(row)
        if splits[row] != UNPLACED:
            held[pairs[row]][splits[row]] += 1
    unseen = {pair: counts > 0 for pair, counts in held.items() if not counts[TRAIN]}  # the splits that have each
    groups = Counter(pair for rows in rows_of.values() for pair in {pairs[row] for row in rows})
    overall = np.zeros(len(SPLITS))

    def side_of(rows: list[int]) -> int:
        own, old = Counter(pairs[row] for row in rows), splits[rows][splits[rows] != UNPLACED]
        if any(UNKNOWN in pairs[row] for row in rows if splits[row] == UNPLACED):
            return TRAIN
        if len(old):
            return int(old.min())
        if hidden := [unseen[pair] for pair in own if pair in unseen]:
            return min(np.flatnonzero(np.any(hidden, axis=0)).tolist(), key=overall.__getitem__)
        if not all(held[pair][TRAIN] for pair in own):
            return TRAIN
        # Half of a typical group, and not of this one, or the large groups would all go to training.
        filled = sum((held[pair] / totals[pair] + 0.5 / groups[pair]) * count / shares for pair, count in own.items())
        return min((TRAIN, VAL, TEST), key=lambda side: (np.round(filled, 6)[side], overall[side]))

    drawn = (rows_of[group] for group in np.random.default_rng(seed).permutation(len(rows_of)).tolist())
    for rows in sorted(drawn, key=lambda rows: splits[rows].max() == UNPLACED):  # those with no choice first
        side = side_of(rows)
        for row in (row for row in rows if splits[row] == UNPLACED):
            splits[row] = side
            held[pairs[row]][side] += 1
            overall[side] += 1
    if spoilt := sorted(
        state * dataset.vocabulary.shape[1] + object_ for state, object_ in unseen if held[state, object_][TRAIN]
    ):
        names = some(map(dataset.vocabulary.pair_name, spoilt))
        log.warning(f"These pairs are no longer unseen, as new photos of them share a group with training: {names}.")
    return dataset.with_splits(splits)
