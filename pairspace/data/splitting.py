"""A seeded compositional split: some pairs are held out whole, and the rest lose a few photos."""

import logging
from collections import Counter, defaultdict

import numpy as np

from pairspace.data.dataset import UNKNOWN, Dataset
from pairspace.data.fingerprints import fingerprint_all
from pairspace.data.groups import group_numbers
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

TRAIN, VAL, TEST = range(3)
_ATTEMPTS = 50
Pair = tuple[int, int]


def split_dataset(dataset: Dataset, seed: int = 0, unseen: float = 0.3, held_out: float = 0.3) -> Dataset:
    """Split anew, with unseen pairs in val and test, every state and object in train, and no group divided.

    `unseen` is the share of pairs, and `held_out` that of each other pair's photos, which val and test share.
    Copies of one file count as a group. A photo that lacks a label stays in training.
    """
    if not (0 < unseen < 1 and 0 < held_out < 1):
        raise PairspaceError(f"unseen is {unseen} and held_out {held_out}. Give each a share between 0 and 1.")
    groups, rng = group_numbers(dataset, fingerprint_all(dataset)[0]), np.random.default_rng(seed)
    contents: list[Counter[Pair]] = [Counter() for _ in range(groups.max() + 1)]
    for group, state, object_ in zip(groups.tolist(), dataset.states.tolist(), dataset.objects.tolist(), strict=True):
        contents[group][state, object_] += 1

    for attempt in range(_ATTEMPTS):
        draw = _Draw(contents, rng)
        target = max(2, round(unseen * len(draw.pairs)))
        # Holding out fewer pairs leaves more room for the rest, so later attempts ask for less.
        taken = draw.hold_out_pairs(max(2, target * (_ATTEMPTS - attempt) // _ATTEMPTS))
        if not taken:
            raise PairspaceError(f"No pair can be held out. {_obstacle(dataset, draw)}")
        if len(taken) == 1 and (attempt < _ATTEMPTS // 2 or not draw.share(taken[0])):
            continue
        draw.hold_out_photos(held_out)
        result = dataset.with_splits(draw.sides[groups])
        kinds = [set(result.seen.take(result.true_pairs(side)).tolist()) for side in ("val", "test")]
        if all(len(each) == 2 or (dataset.is_partial and each) for each in kinds):
            if len(taken) < target:
                sharing = ", which validation and test have to share" if len(taken) == 1 else ""
                log.warning(f"Of the {target} unseen pairs aimed at, {len(taken)} could be held out{sharing}.")
            return result
    raise PairspaceError(
        f"{_ATTEMPTS} tries found no split in which validation and test each have seen and unseen photos: "
        f"{len(dataset):,} photos in {len(contents):,} groups are too few for {len(draw.pairs):,} pairs. "
        "Add photos, or use smaller groups. Identical files count as one group."
    )


class _Draw:
    """One random attempt. Groups leave training one at a time, as long as what must stay there does."""

    def __init__(self, contents: list[Counter[Pair]], rng: np.random.Generator) -> None:
        self.contents, self.rng = contents, rng
        self.sides = np.full(len(contents), TRAIN, np.int8)
        self.groups_of: dict[Pair, list[int]] = defaultdict(list)
        self.in_training: Counter[Pair] = Counter()  # also counts (state, UNKNOWN) and (UNKNOWN, object) in all
        for group in rng.permutation(len(contents)).tolist():
            self.in_training.update(_with_margins(contents[group]))
            for pair in contents[group]:
                self.groups_of[pair].append(group)
        self.pairs = sorted(pair for pair in self.groups_of if UNKNOWN not in pair)

    def hold_out_pairs(self, count: int) -> list[Pair]:
        taken: list[Pair] = []
        photos = remaining = sum(counts.total() for counts in self.contents)
        for index in self.rng.permutation(len(self.pairs)):
            groups = [group for group in self.groups_of[self.pairs[index]] if self.sides[group] == TRAIN]
            leaving = sum(self.contents[group].total() for group in groups)
            if len(taken) == count or (len(taken) >= 2 and remaining - leaving < photos / 3):
                continue
            if groups and self.can_leave(groups, whole_pairs=True):
                self._move(groups, (VAL, TEST)[len(taken) % 2])
                taken.append(self.pairs[index])
                remaining -= leaving
        return taken

    def share(self, pair: Pair) -> bool:
        """Give the test split half of validation's one unseen pair."""
        self.sides[self.groups_of[pair][1::2]] = TEST
        return len(self.groups_of[pair]) > 1

    def hold_out_photos(self, share: float) -> None:
        held: Counter[tuple[Pair, int]] = Counter()
        for group in np.flatnonzero(self.sides).tolist():
            held.update({(pair, self.sides[group]): count for pair, count in self.contents[group].items()})
        turn = 0
        for pair in self.pairs:
            photos = sum(self.contents[group][pair] for group in self.groups_of[pair])
            for group in self.groups_of[pair]:
                if held[pair, VAL] + held[pair, TEST] >= share * photos:
                    break
                if self.sides[group] == TRAIN and self.can_leave([group], whole_pairs=False):
                    side = min((VAL, TEST) if turn % 2 else (TEST, VAL), key=lambda side: held[pair, side])
                    self._move([group], side)
                    held.update({(each, side): count for each, count in self.contents[group].items()})
                    turn += 1

    def can_leave(self, groups: list[int], whole_pairs: bool) -> bool:
        """Whether training keeps every state and object, and unless `whole_pairs` every pair, without these."""
        leaving: Counter[Pair] = Counter()
        for group in groups:
            if any(UNKNOWN in pair for pair in self.contents[group]):
                return False
            leaving.update(_with_margins(self.contents[group]))
        return all(self.in_training[key] > count for key, count in leaving.items() if UNKNOWN in key or not whole_pairs)

    def _move(self, groups: list[int], side: int) -> None:
        self.sides[groups] = side
        for group in groups:
            self.in_training.subtract(_with_margins(self.contents[group]))


def _with_margins(counts: Counter[Pair]) -> Counter[Pair]:
    result: Counter[Pair] = Counter()
    for (state, object_), count in counts.items():
        for key in {(state, object_), (state, UNKNOWN), (UNKNOWN, object_)}:
            result[key] += count
    return result


def _obstacle(dataset: Dataset, draw: _Draw) -> str:
    if not draw.pairs:
        return "No photo has both a state and an object, which validation and test need. Label some in full."
    states, objects = (Counter(pair[kind] for pair in draw.groups_of) for kind in (0, 1))
    if any(states[state] > 1 and objects[object_] > 1 for state, object_ in draw.pairs):
        return (
            "The groups of each pair hold all that training has of some state or object, or a partly labelled "
            "photo. Use smaller groups, or add photos. Identical files count as one group."
        )
    lone = [dataset.vocabulary.states[state] for state, count in states.items() if count == 1 and state != UNKNOWN]
    lone += [dataset.vocabulary.objects[index] for index, count in objects.items() if count == 1 and index != UNKNOWN]
    return (
        f"Each is the only pair of its state or of its object ({some(lone)}), which training would then lack. "
        "Add photos that show those in other pairs."
    )
