"""The photos that a run was made from, kept as keys, so that it knows them again in any other cache."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import SPLITS, Dataset

_TRAIN, _VAL, _TEST = range(len(SPLITS))
_VALUES = 1 << 22  # read at a time
_SAME_FEATURES = 0.1  # of a typical sketch's length: far above rounding, and far below another model


class Overlap(NamedTuple):
    """For each photo of a data set, what a run had of it. Each is [images] bool, and excludes those before it."""

    trained: np.ndarray
    copied: np.ndarray  # it was held out, but has a copy that was trained on
    grouped: np.ndarray  # others of its group were trained on
    validated: np.ndarray


class KnownPhotos(NamedTuple):
    """Each is [images] int64, with 0 for a key that is lacking."""

    names: np.ndarray
    hashes: np.ndarray  # of their bytes
    sketches: np.ndarray  # two float32 projections of their features, where there are no hashes
    groups: np.ndarray
    labels: np.ndarray
    splits: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, fingerprints: Sequence[str], sketches: np.ndarray | None = None) -> Self:
        none = np.zeros(len(dataset), np.int64)
        return cls(
            _keys(dataset.images),
            _keys(fingerprints),
            none if sketches is None else sketches,
            _keys(dataset.groups) if dataset.groups else none,
            (dataset.states.astype(np.int64) << 32) + dataset.objects,
            dataset.splits.astype(np.int64),
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> Self:
        none = np.zeros(len(tensors["names"]), np.int64)
        return cls(*(tensors[name].long().numpy() if name in tensors else none for name in cls._fields))

    def tensors(self) -> dict[str, Tensor]:
        columns = self._asdict() | {"splits": self.splits.astype(np.int8)}
        return {name: torch.from_numpy(column) for name, column in columns.items() if column.any()}

    def with_training_of(self, earlier: Self) -> Self:
        """For a run that began from another's weights, and so has learnt from its photos too."""
        new = (earlier.splits == _TRAIN) & ~self.overlap(earlier).trained
        return type(self)(*(np.concatenate([own, other[new]]) for own, other in zip(self, earlier, strict=True)))

    def overlap(self, other: Self) -> Overlap:
        """Bytes tell photos apart where both sides have them. Else a name does, and so do identical features."""
        by_bytes = self.hashes.any() and other.hashes.any()
        ours, theirs = (self.hashes, other.hashes) if by_bytes else (self.sketches, other.sketches)
        if by_bytes:
            places, their_places = self.names ^ ours, other.names ^ theirs
        else:
            places, their_places = self.names * self._names_agree(other), other.names
        trains, validates = self.splits == _TRAIN, self.splits == _VAL
        copied = _among(theirs, ours[trains])
        trained = _among(their_places, places[trains]) | (copied & ~_among(their_places, places[~trains]))
        grouped = _among(other.groups, self.groups[trains]) & ~trained & ~copied
        validated = _among(their_places, places[validates]) | _among(theirs, ours[validates])
        return Overlap(trained, copied & ~trained, grouped, validated & ~trained & ~copied & ~grouped)

    def same_features(self, other: Self) -> np.ndarray:
        """For each photo that both have by name, whether its features are the same. Empty if that cannot be told."""
        ours, theirs = self._shared(other)
        if not self.sketches.any() or not other.sketches.any() or not self._names_agree(other):
            return np.ones(np.count_nonzero(_among(other.sketches, self.sketches)), bool)
        first, second = (each.view(np.complex64).astype(complex) for each in (self.sketches, other.sketches))
        return np.abs(first[ours] - second[theirs]) <= _SAME_FEATURES * np.median(np.abs(first))

    def _shared(self, other: Self) -> tuple[np.ndarray, np.ndarray]:
        return np.intersect1d(self.names, other.names, return_indices=True)[1:]

    def _names_agree(self, other: Self) -> bool:
        """Names such as 0.jpg recur in unrelated data sets, but there most of them have other labels."""
        ours, theirs = self._shared(other)
        return bool(2 * np.count_nonzero(self.labels[ours] == other.labels[theirs]) > len(ours))


def sketch(cache: Any, layers: Sequence[str]) -> np.ndarray | None:
    """[images] int64, for features that were made elsewhere and so have no weights to be known by."""
    if any(cache.fingerprints):
        return None
    parts = []
    size = max(1, _VALUES // sum(cache.widths[layer] for layer in layers))
    for start in range(0, len(cache.dataset), size):
        features = cache.features(layers, np.arange(start, min(start + size, len(cache.dataset))))
        features = features.reshape(len(features), -1)
        directions = np.sin(np.outer(np.arange(1, features.shape[1] + 1) ** 2, [1, 2]))  # as good as random
        parts.append((features @ directions / features.shape[1]).astype(np.float32))
    return np.concatenate(parts).view(np.int64)[:, 0]


def _keys(texts: Sequence[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() if text else bytes(8) for text in texts)
    return np.frombuffer(b"".join(digests), "<i8").copy()


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    return (keys != 0) & np.isin(keys, known)
