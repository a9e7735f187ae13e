"""Labelled images, their vocabulary and their splits."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pairspace.errors import PairspaceError, look_up
from pairspace.storage.inputs import require_within

SPLITS = ("train", "val", "test")
TRAIN, VAL, TEST = range(len(SPLITS))
LEFT_OUT = len(SPLITS)  # in place of the split of a held-out photo that is not scored. It is never stored
UNKNOWN = -1  # in place of a state or an object that was not labelled


@dataclass(frozen=True)
class Vocabulary:
    """The names of states and objects. Pair index = state × number of objects + object."""

    states: tuple[str, ...]
    objects: tuple[str, ...]

    def __post_init__(self) -> None:
        states, objects = self.shape
        for limit, count in (("states", states), ("objects", objects), ("pairs", states * objects)):
            require_within(limit, count, "The vocabulary", "Check that the right columns are read as labels.")

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.objects)

    def pair_name(self, pair: int) -> str:
        state, object_ = divmod(pair, len(self.objects))
        return f"{self.states[state]} {self.objects[object_]}"


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled photos: each one's path, state, object and split, and the pairs that each split lists."""

    root: Path  # the folder that image names are relative to
    vocabulary: Vocabulary
    images: tuple[str, ...]
    states: np.ndarray  # [images] int32
    objects: np.ndarray  # [images] int32
    splits: np.ndarray  # [images] int8, an index into SPLITS
    pairs: np.ndarray  # [splits, states, objects] bool: the pairs listed for each split
    groups: tuple[str, ...] | None = None  # photos of one named group belong in one split
    labels_from_rows: bool = False  # whether the vocabulary and the pairs follow the rows; a benchmark lists its own
    default_split: bool = False  # whether the split was drawn for want of one, and so follows the rows too
    blank_splits: Mapping[int, str] = field(default_factory=dict)  # rows that name no split, and where each stands

    def __post_init__(self) -> None:
        state_count, object_count = self.vocabulary.shape
        for name, labels, count in (("state", self.states, state_count), ("object", self.objects, object_count)):
            if len(labels) != len(self) or len(self.splits) != len(self):
                raise PairspaceError(f"Give one {name} and one split for each of the {len(self):,} images.")
            lowest = np.where(self.splits == TRAIN, UNKNOWN, 0)
            bad = (labels < lowest) | (labels >= count)
            if bad.any():
                row = bad.argmax()
                raise PairspaceError(
                    f"{self.images[row]} has {name} number {labels[row]}. Give 0 to {count - 1}, "
                    f"or for a training image {UNKNOWN} if it is unknown."
                )

    def __len__(self) -> int:
        return len(self.images)

    @property
    def seen(self) -> np.ndarray:
        """[states, objects] bool: the pairs listed for training."""
        return self.pairs[TRAIN]

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split_index(split))

    @property
    def is_partial(self) -> bool:
        """Whether some training image lacks its state or its object. Other splits have both."""
        return bool((self.states == UNKNOWN).any() or (self.objects == UNKNOWN).any())

    @property
    def is_mostly_partial(self) -> bool:
        """Whether so many training images lack a label that the others do not tell the seen pairs."""
        return 2 * int((~self.has_both_labels).sum()) > len(self.rows("train"))

    @property
    def has_both_labels(self) -> np.ndarray:
        """[images] bool."""
        return (self.states != UNKNOWN) & (self.objects != UNKNOWN)

    def labels(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The states and the objects of a split's images."""
        rows = self.rows(split)
        return self.states[rows], self.objects[rows]

    def labels_of(self, rows: np.ndarray) -> np.ndarray:
        """[rows, 2]: the state and the object of each of these images."""
        return np.stack([self.states[rows], self.objects[rows]], axis=1)

    def true_pairs(self, split: str) -> np.ndarray:
        """The pair index of each image of a fully labelled split."""
        states, objects = self.labels(split)
        return states.astype(np.int64) * len(self.vocabulary.objects) + objects

    def pair_counts(self, split: str) -> np.ndarray:
        """[states, objects]: how many fully labelled images of a split each pair has."""
        pairs = self.true_pairs(split)[self.has_both_labels[self.rows(split)]]
        return np.bincount(pairs, minlength=self.seen.size).reshape(self.seen.shape)

    def closed_world(self, split: str) -> np.ndarray:
        """[states, objects] bool: the training pairs and those of `split`."""
        return self.seen | self.pairs[split_index(split)]

    def require_no_blank_split(self) -> None:
        for where in self.blank_splits.values():
            raise PairspaceError(
                f"{where} has the split ''. Give every row train, val or test, or give "
                "none. `pairspace split` fills in the empty ones."
            )

    def subset(self, rows: np.ndarray) -> "Dataset":
        """Keep these rows alone, under the same vocabulary and pair lists."""
        images = tuple(self.images[row] for row in rows)
        groups = self.groups and tuple(self.groups[row] for row in rows)
        return replace(
            self,
            groups=groups,
            blank_splits={},
            images=images,
            states=self.states[rows],
            objects=self.objects[rows],
            splits=self.splits[rows],
        )

    def with_splits(self, splits: np.ndarray) -> "Dataset":
        """Give the images these splits, and list the pairs that then occur in each."""
        pairs = listed_pairs(self.vocabulary, self.states, self.objects, splits)
        return replace(self, splits=splits, pairs=pairs, default_split=False, blank_splits={})

    def leaving_out(self, marked: np.ndarray) -> "Dataset":
        """Take the photos of an [images] bool out of their splits. Rows keep their numbers, and splits their pairs."""
        if not marked.any():
            return self
        return replace(self, splits=np.where(marked, LEFT_OUT, self.splits).astype(np.int8))

    def digest(self) -> str:
        """A hash of the names, labels and splits, wherever the photos lie."""
        names = [self.vocabulary.states, self.vocabulary.objects, self.images]
        digest = hashlib.sha256(json.dumps(names).encode())
        for array in (self.states, self.objects, self.splits):
            digest.update(array.astype("<i4").tobytes())
        digest.update(self.pairs.tobytes())
        return digest.hexdigest()

    def summary(self) -> str:
        states, objects = self.vocabulary.shape
        images = " / ".join(f"{len(self.rows(split)):,}" for split in SPLITS)
        return (
            f"{states} states × {objects} objects, {self.seen.sum():,} seen pairs, {images} images (train / val / test)"
        )


def split_index(split: str) -> int:
    return look_up({name: index for index, name in enumerate(SPLITS)}, split, "split")


def listed_pairs(vocabulary: Vocabulary, states: np.ndarray, objects: np.ndarray, splits: np.ndarray) -> np.ndarray:
    """[splits, states, objects] bool: the pairs of each split's fully labelled images."""
    full = (states != UNKNOWN) & (objects != UNKNOWN)
    pairs = np.zeros((len(SPLITS), *vocabulary.shape), bool)
    pairs[splits[full], states[full], objects[full]] = True
    return pairs
