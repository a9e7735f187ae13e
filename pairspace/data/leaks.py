"""One index of photos, which answers every question about overlap: between splits, and with what a run has learnt."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import SPLITS, TEST, TRAIN, VAL, Dataset
from pairspace.data.groups import Groups
from pairspace.errors import PairspaceError, some

_SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
_SAME_FEATURES = 0.1  # of a typical sketch's length: far above rounding, and far below another model
UNRECORDED = "The run does not record its photos, and its own cache is gone. It may have trained on these."


class Overlap(NamedTuple):
    """For each photo of a data set, what a run had of it. Each is [images] bool, and excludes those before it."""

    trained: np.ndarray
    copied: np.ndarray  # it was held out, but has a copy or a near-copy that was trained on
    grouped: np.ndarray  # others of its group were trained on
    validated: np.ndarray  # it, a copy or one of its group chose the run's epoch

    @property
    def learnt(self) -> np.ndarray:
        """[images] bool: whether training had the photo in any of the three ways."""
        return self.trained | self.copied | self.grouped


class PhotoIndex(NamedTuple):
    """Keys by which photos are known again. Each is [images] int64, with 0 for a key that is lacking."""

    names: np.ndarray
    hashes: np.ndarray  # of their bytes
    sketches: np.ndarray  # two float32 projections of their features, where there are no hashes
    originals: np.ndarray  # the key in `hashes` of the photo in an earlier split that it is a near-copy of
    groups: np.ndarray
    labels: np.ndarray  # the state's number in the upper half, and the object's in the lower
    splits: np.ndarray

    @classmethod
    def of(cls, dataset: Dataset, fingerprints: Sequence[str] = (), sketches: np.ndarray | None = None) -> Self:
        none = np.zeros(len(dataset), np.int64)
        return cls(
            names=_keys(dataset.images),
            hashes=_keys(fingerprints) if any(fingerprints) else none,
            sketches=none if sketches is None else sketches,
            originals=none,
            groups=_keys(dataset.groups) if dataset.groups else none,
            labels=(dataset.states.astype(np.int64) << 32) + dataset.objects,
            splits=dataset.splits.astype(np.int64),
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        none = np.zeros(len(arrays["names"]), np.int64)
        return cls(*(arrays.get(name, none).astype(np.int64) for name in cls._fields))

    def with_originals(self, rows: np.ndarray) -> Self:
        """Note the row that each photo is a near-copy of, which is negative for none."""
        return self._replace(originals=np.where(rows >= 0, self.hashes[rows], 0))

    def arrays(self) -> dict[str, np.ndarray]:
        """What a run stores: the columns that hold anything."""
        columns = self._asdict() | {"splits": self.splits.astype(np.int8)}
        return {name: column for name, column in columns.items() if column.any()}

    def pairs(self, shape: tuple[int, ...]) -> np.ndarray:
        """[states, objects] bool: the pairs of the fully labelled photos."""
        states, objects = np.divmod(self.labels, 1 << 32)
        full = (states >= 0) & (states < shape[0]) & (objects < shape[1])
        pairs = np.zeros(shape, bool)
        pairs[states[full], objects[full]] = True
        return pairs

    def group_numbers(self) -> np.ndarray:
        """[images]: photos that must stay on one side of a split, by their group, path or bytes, have one number."""
        joined = Groups(np.arange(len(self.names)))
        for keys in (self.groups, self.names, self.hashes):
            first_row: dict[int, int] = {}
            for row, key in enumerate(keys.tolist()):
                if key:
                    joined.join(first_row.setdefault(key, row), row)
        return joined.numbers()

    def across_splits(self, keys: np.ndarray) -> list[list[int]]:
        """The rows of each key that occurs in several splits. `keys` is one of this index's columns."""
        distinct, counts = np.unique(keys, return_counts=True)
        rows_of: dict[int, list[int]] = {}
        for row in np.flatnonzero(_among(keys, distinct[counts > 1])).tolist():
            rows_of.setdefault(keys[row], []).append(row)
        return [rows for rows in rows_of.values() if len(set(self.splits[rows])) > 1]

    def overlap(self, other: Self) -> Overlap:
        """What a run on these photos had of each of the `other` ones.

        Bytes tell photos apart where both sides have them. Else a name does, and so do identical features.
        """
        if self.hashes.any() and other.hashes.any():
            contents, other_contents = self.hashes, other.hashes
            files, other_files = self.names ^ self.hashes, other.names ^ other.hashes
        else:
            contents, other_contents = self.sketches, other.sketches
            files = self.names if self._names_agree(other) else np.zeros_like(self.names)
            other_files = other.names
        training = self.splits == TRAIN
        validation = self.splits == VAL
        copied = _among(other_contents, contents[training])
        was_held_out = _among(other_files, files[~training])
        trained = _among(other_files, files[training]) | (copied & ~was_held_out)
        copied |= _among(other.originals, self.hashes[training])
        copied &= ~trained
        # Groups may have been named since, so those that the other side gives the same photos count too.
        grouped = _among(other.groups, np.concatenate([self.groups[training], other.groups[trained]]))
        grouped &= ~trained & ~copied
        validated = _among(other_files, files[validation]) | _among(other_contents, contents[validation])
        validated |= _among(other.originals, self.hashes[validation])
        validated |= _among(other.groups, np.concatenate([self.groups[validation], other.groups[validated]]))
        return Overlap(trained, copied, grouped, validated & ~trained & ~copied & ~grouped)

    def own_overlap(self, dataset: Dataset, fingerprints: Sequence[str]) -> Overlap:
        """The overlap with the data set that this index was made of, and whose rows it begins with."""
        own = self.of(dataset, fingerprints, self.sketches[: len(dataset)])
        return self.overlap(own._replace(originals=self.originals[: len(dataset)]))

    def with_training_of(self, earlier: Self) -> Self:
        """The index of a run that began from another's weights, and so has learnt from its photos too."""
        added = (earlier.splits == TRAIN) & ~self.overlap(earlier).trained
        return type(self)(*(np.concatenate([ours, theirs[added]]) for ours, theirs in zip(self, earlier, strict=True)))

    def same_features(self, other: Self) -> np.ndarray:
        """For each photo that both have by name, whether its features are the same. Empty if that cannot be told."""
        if not self.sketches.any() or not other.sketches.any() or not self._names_agree(other):
            return np.ones(np.count_nonzero(_among(other.sketches, self.sketches)), bool)
        our_rows, their_rows = self._shared_rows(other)
        ours = self.sketches.view(np.complex64).astype(complex)
        theirs = other.sketches.view(np.complex64).astype(complex)
        return np.abs(ours[our_rows] - theirs[their_rows]) <= _SAME_FEATURES * np.median(np.abs(ours))

    def _shared_rows(self, other: Self) -> tuple[np.ndarray, np.ndarray]:
        _, our_rows, their_rows = np.intersect1d(self.names, other.names, return_indices=True)
        return our_rows, their_rows

    def _names_agree(self, other: Self) -> bool:
        """Names such as 0.jpg recur in unrelated data sets, but there most of them have other labels."""
        our_rows, their_rows = self._shared_rows(other)
        return bool(2 * np.count_nonzero(self.labels[our_rows] == other.labels[their_rows]) > len(our_rows))


def group_numbers(dataset: Dataset, fingerprints: Sequence[str] = ()) -> np.ndarray:
    """[images]: one number for each set of photos that a split must not divide."""
    return PhotoIndex.of(dataset, fingerprints).group_numbers()


class SplitLeaks(NamedTuple):
    """A sentence on each kind of photo that stands in several splits of one data set, or None."""

    paths: str | None
    copies: str | None
    groups: str | None
    trained_on: bool  # whether one of those paths is in training

    @classmethod
    def of(cls, dataset: Dataset, fingerprints: Sequence[str] = ()) -> Self:
        index = PhotoIndex.of(dataset, fingerprints)
        by_path = index.across_splits(index.names)
        by_bytes = [rows for rows in index.across_splits(index.hashes) if len(set(index.names[rows])) > 1]
        divided = [(dataset.groups or ())[rows[0]] for rows in index.across_splits(index.groups)]
        return cls(
            paths=_sentence("Photos that stand in two splits under one path", dataset, by_path),
            copies=_sentence("Photos with an identical copy in another split", dataset, by_bytes),
            groups=f"Groups divided between splits: {len(divided):,}: {some(divided)}." if divided else None,
            trained_on=any(TRAIN in dataset.splits[rows] for rows in by_path),
        )


def refuse_shared_paths(dataset: Dataset) -> None:
    """Refuse a table that lists a training photo in another split too. Only its author knows which row is wrong."""
    leaks = SplitLeaks.of(dataset)
    if leaks.trained_on:
        raise PairspaceError(
            f"{leaks.paths} The figures would flatter. Keep each photo in one split, or pass --allow-leaks."
        )


def leaves_out_leaks(dataset: Dataset, allowed: bool) -> bool:
    """Whether leaks go unscored. A benchmark keeps its published split, so that figures compare with others'."""
    return not allowed and not recognise(dataset)


@dataclass(frozen=True, eq=False)
class Leaks:
    """The held-out photos of a data set that a run has learnt from, and the test photos that chose its epoch."""

    run: object  # what a message calls it
    dataset: Dataset
    overlap: Overlap | None  # None if the run cannot tell
    left_out: bool = False  # whether they go unscored

    @cached_property
    def marked(self) -> np.ndarray:
        """[images] bool: the leaks."""
        if not self.overlap:
            return np.zeros(len(self.dataset), bool)
        splits = self.dataset.splits
        return (self.overlap.learnt & (splits != TRAIN)) | (self.overlap.validated & (splits == TEST))

    @cached_property
    def scored(self) -> Dataset:
        """The data set as the run is validated and tested on it."""
        return self.dataset.leaving_out(self.marked) if self.left_out else self.dataset

    def count(self, split: str) -> int | None:
        """How many of a split's photos are leaks."""
        return int(self.marked[self.dataset.rows(split)].sum()) if self.overlap else None

    def refuse(self, *splits: str) -> None:
        """Refuse another split of the run's own photos: one that holds out some that it was trained on, or may."""
        if not self.overlap:
            raise PairspaceError(f"{self.run}: {UNRECORDED} Restore that cache, or pass --allow-leaks.")
        count = sum(self.overlap.trained[self.dataset.rows(split)].sum() for split in splits)
        if count:
            raise PairspaceError(
                f"{self.run} was trained on {count:,} of the photos that are now held out: "
                f"{self._describe(self.overlap.trained, splits[::-1])}. The figures would flatter. "
                "Use the split that it was trained with, or pass --allow-leaks."
            )

    def require_rest(self, split: str) -> None:
        """Refuse a split that has no seen photo left without its leaks, or no unseen one."""
        if not self.left_out or not self.count(split):
            return
        before = self.dataset.seen.take(self.dataset.true_pairs(split))
        after = self.dataset.seen.take(self.scored.true_pairs(split))
        for kind, is_seen in (("seen", True), ("unseen", False)):
            if is_seen in before and is_seen not in after:
                raise PairspaceError(
                    f"No {_SPLIT_NAMES[split]} photo of the {kind} pairs is left to score. "
                    f"{' '.join(self._findings(split))} Make a split that keeps copies and groups together, as "
                    "`pairspace split --anew` does, or pass --allow-leaks."
                )

    def warnings(self, split: str) -> list[str]:
        if not self.overlap:
            return [UNRECORDED]
        is_left_out = self.left_out and split != "train"
        outcome = "They are left out." if is_left_out else "They are scored, and flatter the figures."
        return [f"{finding} {outcome}" for finding in self._findings(split)]

    def _findings(self, split: str) -> list[str]:
        """A sentence on each kind of leak that a split has."""
        assert self.overlap
        findings = [
            (self.overlap.trained, "The run was trained on {}."),
            (self.overlap.copied, "Training has copies or near-copies of {}."),
            (self.overlap.grouped, "Training has other photos from the groups of {}."),
        ]
        if split == "test":
            findings.append((self.overlap.validated, "The run had its epoch chosen on {}, their copies or groups."))
        rows = self.dataset.rows(split)
        return [text.format(self._describe(marked, [split])) for marked, text in findings if marked[rows].any()]

    def _describe(self, marked: np.ndarray, splits: Sequence[str]) -> str:
        """How many photos of each split are marked, with an example of each."""
        counts = []
        examples = []
        for split in splits:
            rows = self.dataset.rows(split)
            found = rows[marked[rows]]
            if len(found):
                counts.append(f"{len(found):,} of the {len(rows):,} {_SPLIT_NAMES[split]} photos")
                examples.append(self.dataset.images[found[0]])
        return f"{' and '.join(counts)}, such as {some(examples)}"


def _sentence(subject: str, dataset: Dataset, leaks: list[list[int]]) -> str | None:
    examples = []
    for rows in leaks[:2]:
        by_split = {SPLITS[dataset.splits[row]]: dataset.images[row] for row in rows}
        examples.append(" = ".join(f"{image} ({split})" for split, image in by_split.items()))
    return f"{subject}: {len(leaks):,}, such as {'; '.join(examples)}." if leaks else None


def _keys(texts: Sequence[str]) -> np.ndarray:
    digests = (hashlib.blake2b(text.encode(), digest_size=8).digest() if text else bytes(8) for text in texts)
    return np.frombuffer(b"".join(digests), "<i8").copy()


def _among(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    return (keys != 0) & np.isin(keys, known)
