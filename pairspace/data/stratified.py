"""Seeded splits that hold out a share of each pair's photos: stratified ones, and one that is extended."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from pairspace.data.dataset import SPLITS, TEST, TRAIN, UNKNOWN, VAL, Dataset
from pairspace.data.splits import Pair, photo_groups, photo_pairs
from pairspace.data.text import shot_order
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

UNPLACED = -1  # in place of the split of a photo that has none yet


def stratified_split(dataset: Dataset, seed: int = 0, held_out: float = 0.3) -> Dataset:
    """Hold out this share of each pair's photos, and no whole pair. No group is divided."""
    return extend_split(dataset, np.full(len(dataset), UNPLACED), seed, held_out)


def hold_out(dataset: Dataset, counts: Mapping[int, int]) -> Dataset:
    """Move about so many training photos to each of these splits, evenly over the pairs, however small those are.

    No group is divided, and each pair keeps a photo in training. A pair's photos go in a run of consecutive names,
    from one end for one split and from the other for the next, since a camera's shots of one specimen have such names.
    """
    pairs = photo_pairs(dataset)
    group_of = photo_groups(dataset, None).tolist()
    rows_of = defaultdict(list)
    for row in sorted(range(len(dataset)), key=lambda row: shot_order(dataset.images[row])):
        rows_of[group_of[row]].append(row)
    groups_of = defaultdict(list)
    for rows in rows_of.values():
        groups_of[pairs[rows[0]]].append(rows)

    splits = dataset.splits.copy()
    for split, count in counts.items():
        can_leave = (splits == TRAIN) & dataset.has_both_labels
        in_training = Counter(pairs[row] for row in np.flatnonzero(can_leave))
        share = count / max(1, in_training.total())
        owed = 0.0
        for _, groups in sorted(groups_of.items()):
            groups.reverse()
            free = [rows for rows in groups if can_leave[rows].all()]
            owed += share * sum(map(len, free))
            for rows in free:
                leaving = Counter(pairs[row] for row in rows)
                if owed >= len(rows) / 2 and all(in_training[pair] > photos for pair, photos in leaving.items()):
                    splits[rows] = split
                    in_training.subtract(leaving)
                    owed -= len(rows)
        if split not in splits:
            raise PairspaceError(
                f"No photo can be held out as {SPLITS[split]}, since each pair would then have none in training. "
                "Add fully labelled photos, or use smaller groups. Identical files count as one group."
            )
    return dataset.with_splits(splits)


def extend_split(
    dataset: Dataset,
    splits: np.ndarray,
    seed: int = 0,
    held_out: float = 0.3,
    *,
    fingerprints: Sequence[str] | None = None,
) -> Dataset:
    """Keep `splits`, and place the rows that are UNPLACED there.

    A new photo goes with the old ones of its group. An unseen pair's stays out of training. Any other goes where its
    pair is furthest short of its share, which for a new pair is first of all training.
    """
    if not 0 < held_out < 1:
        raise PairspaceError(f"held_out is {held_out}. Give a share between 0 and 1.")
    rows_of = defaultdict(list)
    for row, group in enumerate(photo_groups(dataset, fingerprints).tolist()):
        rows_of[group].append(row)
    groups = [rows_of[group] for group in np.random.default_rng(seed).permutation(len(rows_of)).tolist()]
    groups.sort(key=lambda rows: splits[rows].max() == UNPLACED)  # those with an old photo have no choice, so go first

    placement = _Placement(photo_pairs(dataset), groups, splits, held_out)
    for rows in groups:
        placement.place(rows)

    now_seen = sorted(pair for pair in placement.unseen if placement.counts[pair][TRAIN])
    if now_seen:
        vocabulary = dataset.vocabulary
        names = some(vocabulary.pair_name(state * len(vocabulary.objects) + object_) for state, object_ in now_seen)
        log.warning(f"These pairs are no longer unseen, as new photos of them share a group with training: {names}.")
    return dataset.with_splits(placement.splits)


class _Placement:
    """A split that is filled in one group at a time."""

    def __init__(self, pairs: list[Pair], groups: list[list[int]], splits: np.ndarray, held_out: float) -> None:
        self.pairs = pairs  # of each row
        self.splits = splits.astype(np.int8)
        self.shares = np.array([1 - held_out, held_out / 2, held_out / 2])
        self.photo_totals = Counter(pairs)
        self.group_totals: Counter[Pair] = Counter()
        for rows in groups:
            self.group_totals.update({pairs[row] for row in rows})
        self.counts: dict[Pair, np.ndarray] = defaultdict(lambda: np.zeros(len(SPLITS)))  # [splits] photos so far
        for pair, split in zip(pairs, self.splits.tolist(), strict=True):
            if split != UNPLACED:
                self.counts[pair][split] += 1
        self.unseen = {pair: counts > 0 for pair, counts in self.counts.items() if not counts[TRAIN]}  # [splits] bool
        self.added = np.zeros(len(SPLITS))  # new photos, by which ties are broken

    def place(self, rows: list[int]) -> None:
        """Put the new photos of a group in one split."""
        new_rows = [row for row in rows if self.splits[row] == UNPLACED]
        if not new_rows:
            return
        is_partial = any(UNKNOWN in self.pairs[row] for row in new_rows)
        split = TRAIN if is_partial else self._choose_split(rows)
        for row in new_rows:
            self.splits[row] = split
            self.counts[self.pairs[row]][split] += 1
        self.added[split] += len(new_rows)

    def _choose_split(self, rows: list[int]) -> int:
        old_splits = [int(split) for split in self.splits[rows] if split != UNPLACED]
        if old_splits:
            return min(old_splits)
        photos = Counter(self.pairs[row] for row in rows)
        unseen = [self.unseen[pair] for pair in photos if pair in self.unseen]
        if unseen:
            allowed = np.flatnonzero(np.any(unseen, axis=0)).tolist()
            return min(allowed, key=lambda split: self.added[split])
        if not all(self.counts[pair][TRAIN] for pair in photos):
            return TRAIN

        fullness = np.zeros(len(SPLITS))  # against each split's share
        for pair, count in photos.items():
            # Half of a typical group is added, and not of this one, or the large groups would all go to training.
            reached = self.counts[pair] / self.photo_totals[pair] + 0.5 / self.group_totals[pair]
            fullness += reached * count / self.shares
        fullness = fullness.round(6)
        return min((TRAIN, VAL, TEST), key=lambda split: (fullness[split], self.added[split]))
