"""What is in a data set, and what is wrong with it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pairspace.data import SPLITS, UNKNOWN, Dataset, read_dataset
from pairspace.data.fingerprints import fingerprint_all
from pairspace.data.leaks import divided_groups, leaked_copies, leaked_paths
from pairspace.data.readers.photo_table import MISSING
from pairspace.errors import PairspaceError, some
from pairspace.extract.images import try_decoding
from pairspace.features import Cache
from pairspace.features.inspection import Data, is_cache, near_duplicates, read_either
from pairspace.report.document import Cell, Table

if TYPE_CHECKING:
    from pairspace.report.suspects import Suspect

_GRID_MOST = (30, 8)  # states and objects that a terminal can show


@dataclass(frozen=True)
class Check:
    """What `check` found: its tables, errors and warnings."""

    tables: list[Table]
    errors: list[str]  # these stop extraction or training
    warnings: list[str]
    notes: list[str]
    suspects: list["Suspect"] | None = None  # if the labels were checked

    def as_dict(self) -> dict[str, Any]:
        suspects = {} if self.suspects is None else {"suspects": [each._asdict() for each in self.suspects]}
        return {"errors": self.errors, "warnings": self.warnings, "notes": self.notes} | suspects


def check(data: Data, *, near: float = 0.98, **layout: Any) -> Check:
    """Check a data set and decode its photos, or check a cache and search it for photos with cosine ≥ `near`."""
    dataset, cache, only_fit = _read(data, layout)
    result = Check(split_tables(dataset), [], _label_warnings(dataset) + only_fit, [])
    fingerprints, unreadable = (
        (cache.fingerprints, {}) if cache else fingerprint_all(dataset, try_decoding, result.warnings.append)
    )
    if unreadable:
        lines = (f"{dataset.images[row]} ({reason})" for row, reason in sorted(unreadable.items()))
        hint = f" That is all of them. Paths start from {dataset.root}, which --images changes for a table."
        result.errors.append(
            f"Photos that cannot be read: {len(unreadable):,}: {some(lines, 50)}."
            + hint * (len(unreadable) == len(dataset))
        )
    result.warnings.extend(_copies_with_two_labels(dataset, fingerprints))
    paths, trained_on = leaked_paths(dataset)
    (result.errors if trained_on else result.warnings).extend(filter(None, [paths]))
    result.warnings.extend(filter(None, [leaked_copies(dataset, fingerprints), divided_groups(dataset)]))
    for split in () if only_fit else SPLITS[1:]:
        kinds = set(dataset.seen.take(dataset.true_pairs(split)).tolist())
        if len(kinds) < 2 and not dataset.is_partial:
            lacking = " and no ".join(kind for kind, seen in (("seen", True), ("unseen", False)) if seen not in kinds)
            needs = "`train`" if split == "val" else "the seen/unseen figures"
            result.warnings.append(
                f"The {split} split has no {lacking} photos, so it has no seen/unseen curve. `fit` needs none. "
                f"For {needs}, make a split with `pairspace split`."
            )
    if cache:
        _search(cache, near, result)
    else:
        result.notes.append("To look for near-duplicates across splits, check the cache once it is extracted.")
    return result


def _read(data: Data, layout: dict[str, Any]) -> tuple[Dataset, Cache | None, list[str]]:
    """With a warning for data that only `fit` takes: too few photos to split, or labels of one kind."""
    try:
        return *read_either(data, **layout), []
    except PairspaceError as error:
        if is_cache(data) or (dataset := read_dataset(data, split=False, one_kind=True, **layout)).blank_splits:  # type: ignore[arg-type]
            raise
        return dataset, None, [f"`fit` takes these photos, but `extract` and `train` do not. {error}"]


def split_tables(dataset: Dataset) -> list[Table]:
    """Counts by split and, for a small vocabulary, by pair."""
    rows: list[dict[str, Cell]] = []
    shape, full = dataset.vocabulary.shape, (dataset.states >= 0) & (dataset.objects >= 0)
    counts = np.zeros((len(SPLITS), *shape), int)
    np.add.at(counts, (dataset.splits[full], dataset.states[full], dataset.objects[full]), 1)
    for split, own in zip(SPLITS, counts, strict=True):
        rows.append({"Split": split, "Photos": len(dataset.rows(split))})
        for kind, where in (("Seen", dataset.seen), ("Unseen", ~dataset.seen)):
            rows[-1] |= {f"{kind} photos": int(own[where].sum()), f"{kind} pairs": int(np.count_nonzero(own[where]))}
    covered = np.count_nonzero(counts.sum(axis=0))
    partly = f" {np.sum(~full):,} training photos have one label only." if not full.all() else ""
    caption = (
        f"{shape[0]} states × {shape[1]} objects. {covered:,} of the {dataset.seen.size:,} pairs have photos.{partly}"
    )
    tables = [Table("splits", caption, rows)]
    if shape[0] <= _GRID_MOST[0] and shape[1] <= _GRID_MOST[1]:
        grid: list[dict[str, Cell]] = [{"": state} for state in dataset.vocabulary.states]
        for (row, column), total in np.ndenumerate(counts.sum(axis=0)):
            grid[row][dataset.vocabulary.objects[column]] = (
                "/".join(map(str, counts[:, row, column])) if total else None
            )
        tables.append(Table("coverage", "Photos of each pair, as train/val/test.", grid))
    return tables


def _label_warnings(dataset: Dataset) -> list[str]:
    vocabulary, (states, objects) = dataset.vocabulary, dataset.labels("train")
    full = (states >= 0) & (objects >= 0)
    photographed = np.zeros_like(dataset.seen)
    photographed[states[full], objects[full]] = True
    labels_of = defaultdict(list)
    for image, *labels in zip(
        dataset.images, dataset.splits.tolist(), dataset.states.tolist(), dataset.objects.tolist(), strict=True
    ):
        labels_of[image, labels[0]].append(tuple(labels))
    findings = {
        "States absent from training": np.delete(vocabulary.states, states[states >= 0]).tolist(),
        "Objects absent from training": np.delete(vocabulary.objects, objects[objects >= 0]).tolist(),
        "Seen pairs with no training photo": [
            *map(vocabulary.pair_name, np.flatnonzero(dataset.seen & ~photographed).tolist())
        ],
        "Photos listed twice in one split": [
            image for (image, _), rows in labels_of.items() if len(rows) > len(set(rows))
        ],
        "Labels that may stand for a missing value, which --missing reads as empty": sorted(
            {name for name in (*vocabulary.states, *vocabulary.objects) if name.casefold() in MISSING}
        ),
        "Labels that look like several others in one cell": [
            repr(name)
            for names in (vocabulary.states, vocabulary.objects)
            for name in names
            if len(parts := re.split(r"\s*[,;|]\s*", name)) > 1 and all(part in names for part in parts)
        ],
        "Photos with two different labels": [image for (image, _), rows in labels_of.items() if len(set(rows)) > 1],
    }
    return [f"{what}: {len(names):,}: {some(names)}." for what, names in findings.items() if names]


def _copies_with_two_labels(dataset: Dataset, fingerprints: Sequence[str]) -> list[str]:
    """A label that is left out contradicts none."""
    states, objects = ((*names, "?") for names in (dataset.vocabulary.states, dataset.vocabulary.objects))
    rows_of = defaultdict(list)
    for row, key in enumerate(fingerprints):
        rows_of[key].append(row)
    conflicts = [
        " = ".join(
            f"{dataset.images[row]} ({states[dataset.states[row]]} {objects[dataset.objects[row]]})" for row in named
        )
        for key, rows in rows_of.items()
        if key
        and len(named := list({dataset.images[row]: row for row in rows}.values())) > 1
        and any(len(set(labels[named]) - {UNKNOWN}) > 1 for labels in (dataset.states, dataset.objects))
    ]
    message = f"Identical files with different labels: {len(conflicts):,}: {some(conflicts, 5, '; ')}."
    return [message] if conflicts else []


def _search(cache: Cache, near: float, result: Check) -> None:
    if not 0 < near <= 1:
        raise PairspaceError(f"near is {near}. Give a cosine above 0, and at most 1.")
    if cache.skipped:
        result.warnings.append(f"Photos skipped as unreadable: {len(cache.skipped):,}: {some(cache.skipped)}.")
    if not cache.dataset.splits.any():  # no photo is held out
        return
    try:
        matches = near_duplicates(cache, near)
    except PairspaceError as error:  # faiss is absent, or no layer is a vector
        result.warnings.append(f"Near-duplicates were not looked for. {error}")
        return
    dataset = cache.dataset

    def named(row: int) -> str:
        return f"{dataset.images[row]} ({SPLITS[dataset.splits[row]]})"

    if matches:
        examples = (f"{named(first)} ≈ {named(second)}, {cosine:.3f}" for first, second, cosine in matches[:3])
        result.warnings.append(
            f"Held-out photos with a near-duplicate in another split (cosine ≥ {near}): {len(matches):,} of "
            f"{np.count_nonzero(dataset.splits):,}, such as {some(examples, 3, '; ')}. If they show one specimen, "
            "give them one group and split again."
        )
    else:
        result.notes.append(f"No held-out photo has a near-duplicate in another split (cosine ≥ {near}).")
