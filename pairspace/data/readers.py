"""Reading a data set in whichever layout it has: a table of photos, folders named after labels, or a benchmark's."""

import logging
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.data.benchmarks import METADATA, PAIR_LISTS, read_standard
from pairspace.data.dataset import TRAIN, UNKNOWN, Dataset, Vocabulary, listed_pairs
from pairspace.data.labels import SPLIT_NAMES, Entry, assemble
from pairspace.data.paths import find_photos, locate_photos, photo_root
from pairspace.data.splits import split_dataset
from pairspace.data.tables import OBJECT_HEADERS, STATE_HEADERS, read_table
from pairspace.errors import PairspaceError, look_up, some
from pairspace.storage.files import PathLike
from pairspace.storage.inputs import as_given, why_absent

log = logging.getLogger(__name__)

PHOTO_COLUMNS: dict[str, Sequence[str]] = {
    "image": ("image", "path", "file", "filename", "filepath", "img", "photo", "imagepath", "imagefile", "imagename"),
    "state": STATE_HEADERS,
    "object": OBJECT_HEADERS,
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "group_id", "specimen"),
}
_PATTERN_FIELDS = {"state", "object", "split", "group"}
_TABLE_ENDINGS = (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx")


def read_dataset(
    source: PathLike | Dataset,
    *,
    pattern: str | None = None,
    columns: Mapping[str, str] | None = None,
    images: PathLike | None = None,
    missing: str | Sequence[str] = (),
    split: bool = True,
    one_kind: bool = False,
) -> Dataset:
    """Read a benchmark's folder, a table of photos, or folders named after their labels.

    pattern: for folders, such as "{object}/{state}".
    columns: for a table, its own headers, such as {"state": "condition"}. "" says that it has no such column.
    images: for a table, the folder that its paths start from, if not its own.
    missing: for a table, how it spells an empty cell, such as "NA". With "", every other such word is a label.
    split: whether data that has no split gets the default one. If not, it is left in training.
    one_kind: whether the photos may have states alone, or objects alone. The other label is then "any".
    """
    if isinstance(source, Dataset):
        return source
    if isinstance(missing, str):
        missing = [missing]
    path = as_given(source)
    reason = why_absent(path)
    if reason == "missing":
        raise PairspaceError(f"There is no data set at {source}. Check the path, or run `pairspace download`.")
    if reason or not (path.is_file() or path.is_dir()):
        raise PairspaceError(f"{source} is {reason or 'neither a file nor a folder'}.")
    if (path / "zarr.json").is_file():
        raise PairspaceError(f"{source} is a cache of features, and this needs the photos. Give their table or folder.")
    if path.is_file() and pattern:
        raise PairspaceError(f"{source} is a file, and --pattern describes folders. Unpack it if it is an archive.")

    is_standard = pattern is None and any((path / name).exists() for name in (METADATA, *PAIR_LISTS))
    tables = [] if is_standard or pattern else _tables_in(path)
    if (path.is_dir() and images) or (not tables and (columns or missing)):
        raise PairspaceError(f"{source} is a folder, and --column, --images and --missing describe a table.")
    if is_standard:
        dataset = read_standard(path)
    elif tables:
        root = Path(images).resolve() if images else None
        entries = []
        for table in tables:
            start, rows = _read_entries(table, columns or {}, root, missing, one_kind)
            entries += rows if table == path else _within(path, table, rows)
        dataset = assemble(path if path.is_dir() else start, entries, one_kind)
    else:
        dataset = read_folders(path, pattern, one_kind)
    dataset = replace(dataset, labels_from_rows=not is_standard)

    return with_default_split(dataset, source) if split else dataset


def with_default_split(dataset: Dataset, source: PathLike) -> Dataset:
    """The data set that was read from `source`, with a compositional split if it has none."""
    dataset.require_no_blank_split()
    if dataset.splits.any() or dataset.pairs[1:].any():
        return dataset
    dataset = replace(split_dataset(dataset), default_split=True)
    log.warning(
        f"{source} has no validation or test photos, so it gets a compositional split with seed 0, which will "
        "change whenever the photos or labels do. `pairspace split` writes one to keep."
    )
    return dataset


def _tables_in(path: Path) -> list[Path]:
    """The table that a path names, or a folder's: one for each split, or `metadata` as the model hub calls it."""
    if path.is_file():
        return [path]
    folders = [path, *(folder for folder in sorted(path.iterdir()) if folder.name.lower() in SPLIT_NAMES)]
    tables = [file for folder in folders for file in sorted(folder.glob("[!.]*")) if file.suffix in _TABLE_ENDINGS]
    chosen = [table for table in tables if table.stem == "metadata"]
    chosen = chosen or [table for table in tables if table.parent != path or table.stem.lower() in SPLIT_NAMES]
    if len({(table.parent, table.parent == path and table.stem) for table in chosen}) < len(chosen):
        raise PairspaceError(f"{path} has several tables for one split: {some(chosen)}. Keep one, or give --pattern.")
    return chosen


def _within(root: Path, table: Path, entries: Sequence[Entry]) -> list[Entry]:
    """A table's entries as part of the folder `root`. The table's name or a photo's first folder may give its split."""
    folder = table.parent.relative_to(root).as_posix()
    placed = []
    for entry in entries:
        image = posixpath.normpath(posixpath.join(folder, entry.image))
        splits = [name for name in (table.stem, folder, image.partition("/")[0]) if name.lower() in SPLIT_NAMES]
        placed.append(entry._replace(image=image, split=entry.split or "".join(splits[:1])))
    return placed


def _read_entries(
    path: Path, named: Mapping[str, str], root: Path | None, missing: Sequence[str], one_kind: bool
) -> tuple[Path, list[Entry]]:
    """Read a table of image, state, object and optionally split and group. With it comes the start of its paths.

    `named` maps our name for a column to the table's. Paths are relative to `root`, or else to the table.
    """
    taken = {header.casefold() for header in named.values()}
    columns = {name: [header for header in headers if header not in taken] for name, headers in PHOTO_COLUMNS.items()}
    for name, header in named.items():
        look_up(PHOTO_COLUMNS, name, "column")
        columns[name] = [header] if header or name == "image" else []
    required = [name for name in dict.fromkeys(["image", "state", "object", *named]) if columns[name]]
    remedy = "Name the right ones, as in --column state=HEADER."
    if one_kind:
        remedy += " If the photos have no states, or no objects, pass --column state= or --column object=."
    either = {"state", "object"} - named.keys() if one_kind else ()
    table = read_table(path, columns, required, remedy, either=either, missing=missing)
    if table.empty:
        raise PairspaceError(f"{path} has no rows under its header. Add a row for each photo.")
    images = table["image"].tolist()
    if "" in images:
        raise PairspaceError(f"{path}, row {table.index[images.index('')]} names no image. Fill it in, or delete it.")

    root = root or photo_root(path, images)
    wheres = [f"{path}, row {number}" for number in table.index]
    labels = [table[name].tolist() if name in table else [""] * len(table) for name in Entry._fields[2:]]
    return root, list(map(Entry, wheres, locate_photos(root, images), *labels))


def read_folders(root: Path, pattern: str | None, one_kind: bool = False) -> Dataset:
    """Read photos whose labels are the names of their folders.

    `pattern` describes the folders of each photo's path, or with an ending such as .* its name too.
    """
    photos = find_photos(root)
    if pattern is None:
        raise PairspaceError(
            f"{root} holds photos such as {photos[0]}. Say which part of that is which, "
            "as in --pattern '{object}/{state}' or --pattern '{state}_{object}'."
        )
    # A path is ambiguous if the shortest and the longest match of each field give different labels.
    shortest = _compile_pattern(pattern, "[^/]+?", one_kind)
    longest = _compile_pattern(pattern, "[^/]+", one_kind)
    entries = []
    unmatched = []
    for photo in photos:
        first = shortest.fullmatch(photo)
        last = longest.fullmatch(photo)
        if not first or not last:
            unmatched.append(photo)
        elif first.groupdict() != last.groupdict():
            raise PairspaceError(
                f"{root / photo} fits {pattern} in two ways: {first.groupdict()} and {last.groupdict()}. "
                "Rename its folder so that the separator stands only between the labels, or list the photos in a table."
            )
        else:
            entries.append(Entry(str(root / photo), photo, **first.groupdict()))
    if unmatched:
        raise PairspaceError(
            f"{len(unmatched):,} of the photos in {root} do not fit the pattern {pattern}: {some(unmatched)}. "
            "Move them, or give --pattern a part for each of their folders, as in '{split}/{object}/{state}'. "
            "End it with /** if the deeper folders mean nothing."
        )
    return assemble(root, entries, one_kind)


def _compile_pattern(pattern: str, wildcard: str, one_kind: bool) -> re.Pattern[str]:
    """Turn a pattern of folders into a regular expression, in which each field and each * matches `wildcard`."""
    parts = pattern.replace("\\", "/").strip("/")
    pieces = re.split(r"(\{[^{}]*\}|\*)", parts.removesuffix("/**"))  # text, field, text, ...
    fields = [piece[1:-1] for piece in pieces[1::2] if piece != "*"]
    distinct = set(fields)
    labels_needed = 1 if one_kind else 2
    if len(distinct & {"state", "object"}) < labels_needed or distinct - _PATTERN_FIELDS or len(distinct) < len(fields):
        raise PairspaceError(
            f"The pattern {pattern!r} must have {{state}} and {{object}} once each. "
            f"It may also have {{split}}, {{group}} and *."
        )
    body = ""
    for place, piece in enumerate(pieces):
        if place % 2 == 0:
            body += re.escape(piece)
        elif piece == "*":
            body += wildcard
        else:
            body += f"(?P<{piece[1:-1]}>{wildcard})"
    ending = re.search(r"\.(\*|\w+)$", pattern)
    if not ending:
        body += "/.+" if parts.endswith("/**") else "/[^/]+"
    elif ending[1] == "*":
        body = body.removesuffix(wildcard) + "[^/.]+"
    return re.compile(body, re.IGNORECASE)


def keep_rows(dataset: Dataset, kept: np.ndarray) -> Dataset:
    """The data set that would be read if all other rows were deleted from its source.

    A benchmark keeps its listed pairs. Either way, the pairs that lose their last training photo are named.
    """
    if len(kept) == len(dataset):
        return dataset
    rest = dataset.subset(kept)
    before = listed_pairs(dataset.vocabulary, dataset.states, dataset.objects, dataset.splits)
    after = listed_pairs(rest.vocabulary, rest.states, rest.objects, rest.splits)
    emptied = np.flatnonzero(before[TRAIN] & ~after[TRAIN]).tolist()
    if emptied:
        if dataset.default_split:
            outcome = "The split is drawn again without them"
        elif dataset.labels_from_rows:
            outcome = "They no longer count as seen"
        else:
            outcome = "They are listed, and so stay seen"
        names = some(map(dataset.vocabulary.pair_name, emptied), 20)
        log.warning(f"These pairs have no readable training photo: {names}. {outcome}.")
    if not dataset.labels_from_rows:
        return rest

    state_names, states = _drop_unused(rest.vocabulary.states, rest.states)
    object_names, objects = _drop_unused(rest.vocabulary.objects, rest.objects)
    vocabulary = Vocabulary(state_names, object_names)
    pairs = listed_pairs(vocabulary, states, objects, rest.splits)
    rest = replace(rest, vocabulary=vocabulary, states=states, objects=objects, pairs=pairs)
    return split_dataset(rest) if dataset.default_split else rest


def _drop_unused(names: tuple[str, ...], labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the names that some label uses, and the labels as indices into those."""
    used = np.unique(labels[labels != UNKNOWN])
    numbers = np.where(labels == UNKNOWN, UNKNOWN, used.searchsorted(labels))
    return tuple(names[index] for index in used), numbers.astype(np.int32)
