"""Labelled images, their vocabulary and their splits."""

import hashlib
import json
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pairspace.errors import look_up

SPLITS = ("train", "val", "test")
UNKNOWN = -1  # in place of a state or an object that was not labelled


@dataclass(frozen=True)
class Vocabulary:
    """The names of states and objects. Pair index = state × number of objects + object."""

    states: tuple[str, ...]
    objects: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.states), len(self.objects)

    def pair_name(self, pair: int) -> str:
        state, object_ = divmod(pair, len(self.objects))
        return f"{self.states[state]} {self.objects[object_]}"


@dataclass(frozen=True, eq=False)
class Dataset:
    root: Path  # the folder that image names are relative to
    vocabulary: Vocabulary
    images: tuple[str, ...]
    states: np.ndarray  # [images] int32
    objects: np.ndarray  # [images] int32
    splits: np.ndarray  # [images] int8, an index into SPLITS
    pairs: np.ndarray  # [splits, states, objects] bool: the pairs listed for each split

    def __len__(self) -> int:
        return len(self.images)

    @property
    def seen(self) -> np.ndarray:
        """[states, objects] bool: the pairs listed for training."""
        return self.pairs[0]

    def rows(self, split: str) -> np.ndarray:
        return np.flatnonzero(self.splits == split_index(split))

    def closed_world(self, split: str) -> np.ndarray:
        """[states, objects] bool: the training pairs and those of `split`."""
        return self.seen | self.pairs[split_index(split)]

    def subset(self, rows: np.ndarray) -> "Dataset":
        """These images alone, under the same vocabulary and pair lists."""
        images = tuple(self.images[row] for row in rows)
        return replace(
            self,
            images=images,
            states=self.states[rows],
            objects=self.objects[rows],
            splits=self.splits[rows],
        )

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
