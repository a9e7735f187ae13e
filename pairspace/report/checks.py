"""What is in a data set, and what is wrong with it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pairspace.data import SPLITS, UNKNOWN, Dataset, Vocabulary, read_dataset
from pairspace.data.images import fingerprint_all
from pairspace.data.leaks import SplitLeaks, leaves_out_leaks
from pairspace.errors import PairspaceError, some
from pairspace.extract.images import try_decoding
from pairspace.features import Cache
from pairspace.features.cache import Data, is_cache, read_either
from pairspace.features.duplicates import near_duplicates
from pairspace.features.near_copies import NO_ORIGINAL, split_originals
from pairspace.report.document import Cell, Note, Table
from pairspace.report.formats import blocks_text

if TYPE_CHECKING:
    from pairspace.runs.accuracy import Suspect

_GRID_STATES = 30  # the most that a terminal can show
_GRID_OBJECTS = 8


@dataclass(frozen=True)
class Check:
    """What `check` found: its tables, errors and warnings."""

    tables: list[Table]
    errors: list[str]  # these stop extraction or training
    warnings: list[str]
    notes: list[str]
    suspects: list["Suspect"] | None = None  # if the labels were checked

    def as_dict(self) -> dict[str, Any]:
        record: dict[str, Any] = {"errors": self.errors, "warnings": self.warnings, "notes": self.notes}
        if self.suspects is not None:
            record["suspects"] = [suspect._asdict() for suspect in self.suspects]
        return record


def check(data: Data, *, near: float | None = None, **layout: Any) -> Check:
    """Check a data set and decode its photos, or check a cache and search it for near-copies. `near` is a cosine."""
    dataset, cache, refusal = _read(data, layout)
    result = Check(split_tables(dataset), errors=[], warnings=_label_warnings(dataset), notes=[])
    if refusal:
        result.warnings.append(f"`fit` takes these photos, but `extract` and `train` do not. {refusal}")
    fingerprints = cache.fingerprints if cache else _check_photos(dataset, result)
    _check_copies(dataset, fingerprints, result)
    _check_leaks(dataset, fingerprints, result)
    if not refusal and not dataset.is_partial:
        _check_curves(dataset, result)
    if cache:
        _check_cache(cache, near, result)
    else:
        result.notes.append("To look for near-copies across splits, check the cache once it is extracted.")
    return result


def check_text(result: Check) -> str:
    """What `check` found, for a terminal."""
    lines = [f"Problem: {text}" for text in result.errors]
    lines += [f"Warning: {text}" for text in result.warnings]
    if not lines and not result.suspects:
        lines.append("No problem found.")
    return blocks_text([*result.tables, *map(Note, lines + result.notes)])


def split_tables(dataset: Dataset) -> list[Table]:
    """Counts by split and, for a small vocabulary, by pair."""
    states, objects = dataset.vocabulary.shape
    full = (dataset.states >= 0) & (dataset.objects >= 0)
    counts = np.zeros((len(SPLITS), states, objects), int)
    np.add.at(counts, (dataset.splits[full], dataset.states[full], dataset.objects[full]), 1)
    rows = []
    for split, by_pair in zip(SPLITS, counts, strict=True):
        row: dict[str, Cell] = {"Split": split, "Photos": len(dataset.rows(split))}
        for kind, pairs in (("Seen", dataset.seen), ("Unseen", ~dataset.seen)):
            row[f"{kind} photos"] = int(by_pair[pairs].sum())
            row[f"{kind} pairs"] = int(np.count_nonzero(by_pair[pairs]))
        rows.append(row)
    covered = np.count_nonzero(counts.sum(axis=0))
    caption = f"{states} states × {objects} objects. {covered:,} of the {dataset.seen.size:,} pairs have photos."
    if not full.all():
        caption += f" {np.sum(~full):,} training photos have one label only."
    tables = [Table("splits", caption, rows)]
    if states <= _GRID_STATES and objects <= _GRID_OBJECTS:
        tables.append(_coverage_table(dataset.vocabulary, counts))
    return tables


def _coverage_table(vocabulary: Vocabulary, counts: np.ndarray) -> Table:
    """A grid of the photos of each pair. `counts` is [splits, states, objects]."""
    rows: list[dict[str, Cell]] = [{"": state} for state in vocabulary.states]
    for state, object_ in np.ndindex(vocabulary.shape):
        by_split = counts[:, state, object_]
        rows[state][vocabulary.objects[object_]] = "/".join(map(str, by_split)) if by_split.any() else None
    return Table("coverage", "Photos of each pair, as train/val/test.", rows)


def _read(data: Data, layout: dict[str, Any]) -> tuple[Dataset, Cache | None, PairspaceError | None]:
    """Read the data, and say why if only `fit` takes it: it has too few photos to split, or labels of one kind."""
    try:
        dataset, cache = read_either(data, **layout)
    except PairspaceError as refusal:
        if is_cache(data):
            raise
        dataset = read_dataset(data, split=False, one_kind=True, **layout)  # type: ignore[arg-type]
        if dataset.blank_splits:
            raise
        return dataset, None, refusal
    return dataset, cache, None


def _label_warnings(dataset: Dataset) -> list[str]:
    vocabulary = dataset.vocabulary
    states, objects = dataset.labels("train")
    full = (states >= 0) & (objects >= 0)
    photographed = np.zeros_like(dataset.seen)
    photographed[states[full], objects[full]] = True
    unphotographed = np.flatnonzero(dataset.seen & ~photographed).tolist()

    labels_of = defaultdict(list)  # by photo and split
    columns = dataset.images, dataset.splits.tolist(), dataset.states.tolist(), dataset.objects.tolist()
    for image, split, state, object_ in zip(*columns, strict=True):
        labels_of[image, split].append((state, object_))
    repeated = [image for (image, _), labels in labels_of.items() if len(labels) > len(set(labels))]
    ambiguous = [image for (image, _), labels in labels_of.items() if len(set(labels)) > 1]

    findings = {
        "States absent from training": np.delete(vocabulary.states, states[states >= 0]).tolist(),
        "Objects absent from training": np.delete(vocabulary.objects, objects[objects >= 0]).tolist(),
        "Seen pairs with no training photo": [vocabulary.pair_name(pair) for pair in unphotographed],
        "Photos listed twice in one split": repeated,
        "Photos with two different labels": ambiguous,
    }
    return [f"{what}: {len(names):,}: {some(names)}." for what, names in findings.items() if names]


def _check_photos(dataset: Dataset, result: Check) -> Sequence[str]:
    """Decode every photo, and return their fingerprints."""
    fingerprints, unreadable = fingerprint_all(dataset, try_decoding)
    if unreadable:
        photos = [f"{dataset.images[row]} ({reason})" for row, reason in sorted(unreadable.items())]
        error = f"Photos that cannot be read: {len(photos):,}: {some(photos, 50)}."
        if len(photos) == len(dataset):
            error += f" That is all of them. Paths start from {dataset.root}, which --images changes for a table."
        result.errors.append(error)
    return fingerprints


def _check_copies(dataset: Dataset, fingerprints: Sequence[str], result: Check) -> None:
    """Look for identical files with different labels. A label that is left out contradicts none."""
    copies: dict[str, dict[str, int]] = defaultdict(dict)  # fingerprint -> a file's name -> its row
    for row, fingerprint in enumerate(fingerprints):
        if fingerprint:
            copies[fingerprint][dataset.images[row]] = row
    states = (*dataset.vocabulary.states, "?")  # UNKNOWN is −1, and so picks the last
    objects = (*dataset.vocabulary.objects, "?")

    def described(row: int) -> str:
        return f"{dataset.images[row]} ({states[dataset.states[row]]} {objects[dataset.objects[row]]})"

    conflicts = []
    for files in copies.values():
        rows = list(files.values())
        if len(rows) > 1 and any(len(set(kind[rows]) - {UNKNOWN}) > 1 for kind in (dataset.states, dataset.objects)):
            conflicts.append(" = ".join(map(described, rows)))
    if conflicts:
        examples = some(conflicts, 5, "; ")
        result.warnings.append(f"Identical files with different labels: {len(conflicts):,}: {examples}.")


def _check_leaks(dataset: Dataset, fingerprints: Sequence[str], result: Check) -> None:
    leaks = SplitLeaks.of(dataset, fingerprints)
    if leaks.paths and leaks.trained_on:
        result.errors.append(leaks.paths)
    for finding in (None if leaks.trained_on else leaks.paths, leaks.copies, leaks.groups):
        if finding:
            result.warnings.append(f"{finding} {_outcome(dataset)}")


def _outcome(dataset: Dataset) -> str:
    """What becomes of this data set's leaks."""
    if leaves_out_leaks(dataset, allowed=False):
        return "Those in the later split are not scored."
    return "The benchmark's published split keeps them."


def _check_curves(dataset: Dataset, result: Check) -> None:
    """Check that each held-out split has both the seen and the unseen photos that a curve needs."""
    for split, needs in (("val", "`train`"), ("test", "the seen/unseen figures")):
        is_seen = dataset.seen.take(dataset.true_pairs(split))
        lacking = [kind for kind, photos in (("seen", is_seen), ("unseen", ~is_seen)) if not photos.any()]
        if lacking:
            result.warnings.append(
                f"The {split} split has no {' and no '.join(lacking)} photos, so it has no seen/unseen curve. "
                f"`fit` needs none. For {needs}, make a split with `pairspace split --anew`."
            )


def _check_cache(cache: Cache, near: float | None, result: Check) -> None:
    """List the photos that extraction skipped, and search for near-copies and near-duplicates across splits."""
    if near is not None and not 0 < near <= 1:
        raise PairspaceError(f"near is {near}. Give a cosine above 0, and at most 1.")
    if cache.skipped:
        result.warnings.append(f"Photos skipped as unreadable: {len(cache.skipped):,}: {some(cache.skipped)}.")
    dataset = cache.dataset
    if not dataset.splits.any():
        return
    thumbnails = cache.thumbnails()
    copied = np.full(len(dataset), NO_ORIGINAL) if thumbnails is None else split_originals(dataset, thumbnails)
    if listing := _matches(cache, copied):
        result.warnings.append(f"Held-out photos with a near-copy in an earlier split: {listing}. {_outcome(dataset)}")

    try:
        duplicated = near_duplicates(cache, near)
    except PairspaceError as error:  # no layer is a vector
        result.warnings.append(f"Near-duplicates were not looked for. {error}")
        return
    measure = "by their features" if near is None else f"cosine ≥ {near}"
    if listing := _matches(cache, np.where(copied == NO_ORIGINAL, duplicated, NO_ORIGINAL)):
        result.warnings.append(
            f"Held-out photos with a near-duplicate in another split ({measure}): {listing}. If they show one "
            "specimen, give them one group, and `split` with --anew."
        )
    elif (copied == NO_ORIGINAL).all() and (duplicated == NO_ORIGINAL).all():
        result.notes.append(f"No held-out photo has a near-duplicate in another split ({measure}).")


def _matches(cache: Cache, originals: np.ndarray) -> str:
    """Count and name the photos that have an original, less identical files, which have a warning of their own."""
    dataset = cache.dataset
    hashes = cache.fingerprints

    def described(row: int) -> str:
        return f"{dataset.images[row]} ({SPLITS[dataset.splits[row]]})"

    matched = np.flatnonzero(originals != NO_ORIGINAL).tolist()
    rows = [row for row in matched if not hashes[row] or hashes[row] != hashes[originals[row]]]
    examples = some([f"{described(row)} ≈ {described(originals[row])}" for row in rows], 10, "; ")
    return f"{len(rows):,} of {np.count_nonzero(dataset.splits):,}, such as {examples}" if rows else ""
