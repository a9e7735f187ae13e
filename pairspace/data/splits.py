"""The seeded compositional split, which holds out whole pairs."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pairspace.data.dataset import TEST, TRAIN, UNKNOWN, VAL, Dataset
from pairspace.data.images import fingerprint_all
from pairspace.data.leaks import group_numbers
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

_ATTEMPTS = 50
# How many partners in training a state, and an object, must keep. A label with one partner cannot be told from that
# partner, so the later demands are for data that cannot meet the earlier ones.
_LEAST_PARTNERS = ((2, 2), (2, 0), (0, 2), (0, 0))

Pair = tuple[int, int]  # state, object


def photo_groups(dataset: Dataset, fingerprints: Sequence[str] | None) -> np.ndarray:
    """[images]: each photo's group, where copies of one file count as a group."""
    if fingerprints is None:
        fingerprints, _ = fingerprint_all(dataset)
    return group_numbers(dataset, fingerprints)


def photo_pairs(dataset: Dataset) -> list[Pair]:
    return list(zip(dataset.states.tolist(), dataset.objects.tolist(), strict=True))


def split_dataset(
    dataset: Dataset,
    seed: int = 0,
    unseen: float = 0.3,
    held_out: float = 0.3,
    *,
    fingerprints: Sequence[str] | None = None,
) -> Dataset:
    """Split anew, with unseen pairs in val and test, every state and object in train, and no group divided.

    `unseen` is the share of pairs, and `held_out` that of each other pair's photos, which val and test share.
    Wherever the data allows, every state and object keeps two partners in training. A photo that lacks a label stays
    there. Copies of one file count as a group, and `fingerprints` are the files' hashes, if they are at hand.
    """
    if not (0 < unseen < 1 and 0 < held_out < 1):
        raise PairspaceError(f"unseen is {unseen} and held_out {held_out}. Give each a share between 0 and 1.")
    groups = photo_groups(dataset, fingerprints)
    contents: list[Counter[Pair]] = [Counter() for _ in range(groups.max() + 1)]  # each group's photos, by pair
    for group, pair in zip(groups.tolist(), photo_pairs(dataset), strict=True):
        contents[group][pair] += 1

    for least_partners in _LEAST_PARTNERS:
        is_last_resort = not any(least_partners)
        rng = np.random.default_rng(seed)
        for attempt in range(_ATTEMPTS):
            draw = _Draw(contents, rng, least_partners)
            target = max(2, round(unseen * len(draw.pairs)))
            # Holding out fewer pairs leaves more room for the rest, so later attempts ask for less.
            taken = draw.hold_out_pairs(max(2, target * (_ATTEMPTS - attempt) // _ATTEMPTS))
            if not taken and is_last_resort:
                raise PairspaceError(f"No pair can be held out. {_obstacle(dataset, draw)}")
            if not taken:
                break
            if len(taken) == 1:
                # Validation and test share one unseen pair only when all else has failed, and if it has two groups.
                if not is_last_resort or attempt < _ATTEMPTS // 2 or len(draw.groups_of[taken[0]]) < 2:
                    continue
                draw.share_with_test(taken[0])
            draw.hold_out_photos(held_out)
            result = dataset.with_splits(draw.splits[groups])
            if _can_be_scored(result, "val") and _can_be_scored(result, "test"):
                if len(taken) < target:
                    sharing = ", which validation and test have to share" if len(taken) == 1 else ""
                    log.warning(f"Of the {target} unseen pairs aimed at, {len(taken)} could be held out{sharing}.")
                return result
    raise PairspaceError(
        f"{_ATTEMPTS} tries found no split in which validation and test each have seen and unseen photos: "
        f"{len(dataset):,} photos in {len(contents):,} groups are too few for {len(draw.pairs):,} pairs. "
        "Add photos, or use smaller groups. Identical files count as one group."
    )


def with_stored_split(dataset: Dataset, stored: Dataset) -> Dataset:
    """Replace a split that was drawn for want of one by a cache's, if that has the same photos and labels."""
    if not dataset.default_split or len(stored) != len(dataset):
        return dataset
    if not _can_be_scored(stored, "val") or not _can_be_scored(stored, "test"):
        return dataset
    relabelled = replace(stored, splits=dataset.splits, pairs=dataset.pairs)
    if relabelled.digest() != dataset.digest() or stored.groups != dataset.groups:
        return dataset
    return replace(dataset, splits=stored.splits, pairs=stored.pairs)


def _can_be_scored(dataset: Dataset, split: str) -> bool:
    """Whether the split has photos of seen and of unseen pairs. With partial labels, any photo will do."""
    is_seen = dataset.seen.take(dataset.true_pairs(split))
    if dataset.is_partial:
        return len(is_seen) > 0
    return bool(is_seen.any() and not is_seen.all())


class _Draw:
    """One random attempt. Groups leave training one at a time, as long as what must stay there does."""

    def __init__(
        self, contents: list[Counter[Pair]], rng: np.random.Generator, least_partners: tuple[int, int]
    ) -> None:
        self.contents = contents
        self.least_partners = least_partners  # of a state, and of an object
        self.rng = rng
        self.splits = np.full(len(contents), TRAIN, np.int8)  # [groups]
        self.groups_of: dict[Pair, list[int]] = defaultdict(list)
        self.in_training: Counter[Pair] = Counter()  # photos, with the margins
        for group in rng.permutation(len(contents)).tolist():
            self.in_training.update(_with_margins(contents[group]))
            for pair in contents[group]:
                self.groups_of[pair].append(group)
        self.pairs = sorted(pair for pair in self.groups_of if UNKNOWN not in pair)
        self.partners = _with_margins(Counter(self.pairs))  # in training, under the margin of each state and object

    def hold_out_pairs(self, count: int) -> list[Pair]:
        """Move up to `count` whole pairs to val and test in turn. Beyond two, a third of the photos must stay."""
        taken: list[Pair] = []
        photos = sum(counts.total() for counts in self.contents)
        remaining = photos
        for index in self.rng.permutation(len(self.pairs)):
            if len(taken) == count:
                break
            pair = self.pairs[index]
            groups = [group for group in self.groups_of[pair] if self.splits[group] == TRAIN]
            leaving = sum(self.contents[group].total() for group in groups)
            if len(taken) >= 2 and remaining - leaving < photos / 3:
                continue
            if groups and self._can_leave(groups, whole_pairs=True):
                self._move(groups, TEST if len(taken) % 2 else VAL)
                taken.append(pair)
                remaining -= leaving
        return taken

    def share_with_test(self, pair: Pair) -> None:
        """Give the test split every second group of validation's one unseen pair."""
        self.splits[self.groups_of[pair][1::2]] = TEST

    def hold_out_photos(self, share: float) -> None:
        """Move groups out of training until val and test have this share of each pair's photos."""
        held: dict[int, Counter[Pair]] = {VAL: Counter(), TEST: Counter()}
        for group in np.flatnonzero(self.splits != TRAIN).tolist():
            held[int(self.splits[group])].update(self.contents[group])
        moves = 0
        for pair in self.pairs:
            photos = sum(self.contents[group][pair] for group in self.groups_of[pair])
            for group in self.groups_of[pair]:
                in_val = held[VAL][pair]
                in_test = held[TEST][pair]
                if in_val + in_test >= share * photos:
                    break
                if self.splits[group] != TRAIN or not self._can_leave([group], whole_pairs=False):
                    continue
                to_val = in_val < in_test or (in_val == in_test and moves % 2 == 1)  # ties alternate
                split = VAL if to_val else TEST
                self._move([group], split)
                held[split].update(self.contents[group])
                moves += 1

    def _can_leave(self, groups: list[int], whole_pairs: bool) -> bool:
        """Whether training keeps every label and enough partners, and unless `whole_pairs` every pair, without them."""
        leaving: Counter[Pair] = Counter()
        for group in groups:
            if any(UNKNOWN in pair for pair in self.contents[group]):
                return False
            leaving.update(_with_margins(self.contents[group]))
        for key, count in leaving.items():
            must_stay = UNKNOWN in key or not whole_pairs
            if must_stay and count >= self.in_training[key]:
                return False
        of_state, of_object = self.least_partners
        for (state, object_), lost in self._lost_partners(leaving).items():
            least = of_state if object_ == UNKNOWN else of_object
            if UNKNOWN in (state, object_) and self.partners[state, object_] - lost < least:
                return False
        return True

    def _lost_partners(self, leaving: Counter[Pair]) -> Counter[Pair]:
        """The pairs that training loses with these photos, with the margins."""
        emptied = [pair for pair, count in leaving.items() if UNKNOWN not in pair and count >= self.in_training[pair]]
        return _with_margins(Counter(emptied))

    def _move(self, groups: list[int], split: int) -> None:
        self.splits[groups] = split
        for group in groups:
            leaving = _with_margins(self.contents[group])
            self.partners.subtract(self._lost_partners(leaving))
            self.in_training.subtract(leaving)


def _with_margins(counts: Counter[Pair]) -> Counter[Pair]:
    """Add each state's total under (state, UNKNOWN), and each object's under (UNKNOWN, object)."""
    result: Counter[Pair] = Counter()
    for (state, object_), count in counts.items():
        for key in {(state, object_), (state, UNKNOWN), (UNKNOWN, object_)}:
            result[key] += count
    return result


def _obstacle(dataset: Dataset, draw: _Draw) -> str:
    """Say why no pair can be held out."""
    if not draw.pairs:
        return "No photo has both a state and an object, which validation and test need. Label some in full."
    states = Counter(state for state, _ in draw.groups_of)
    objects = Counter(object_ for _, object_ in draw.groups_of)
    if any(states[state] > 1 and objects[object_] > 1 for state, object_ in draw.pairs):
        return (
            "The groups of each pair hold all that training has of some state or object, or a partly labelled "
            "photo. Use smaller groups, or add photos. Identical files count as one group."
        )
    lone = [dataset.vocabulary.states[index] for index, count in states.items() if count == 1 and index != UNKNOWN]
    lone += [dataset.vocabulary.objects[index] for index, count in objects.items() if count == 1 and index != UNKNOWN]
    return (
        f"Each is the only pair of its state or of its object ({some(lone)}), which training would then lack. "
        "Add photos that show those in other pairs."
    )
