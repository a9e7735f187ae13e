"""Reading a data set in whichever layout it has: a table of photos, folders named after labels, or a benchmark's."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pairspace.data.benchmarks import METADATA, PAIR_LISTS, read_standard
from pairspace.data.dataset import SPLITS, TRAIN, UNKNOWN, Dataset, Vocabulary, listed_pairs
from pairspace.data.paths import find_photos, locate_photos, photo_root
from pairspace.data.splits import split_dataset
from pairspace.data.tables import OBJECT_HEADERS, STATE_HEADERS, Row, read_table
from pairspace.data.text import name_key, tidy
from pairspace.errors import PairspaceError, look_up, some
from pairspace.storage.files import PathLike
from pairspace.storage.inputs import as_given, why_absent

log = logging.getLogger(__name__)

ANY = "any"  # the one state of photos that are labelled with objects alone, or the other way about
PHOTO_COLUMNS: dict[str, Sequence[str]] = {
    "image": ("image", "path", "file", "filename", "filepath", "img", "photo", "imagepath", "imagefile", "imagename"),
    "state": STATE_HEADERS,
    "object": OBJECT_HEADERS,
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "group_id", "specimen"),
}
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n", "?", "-"}
_PATTERN_FIELDS = {"state", "object", "split", "group"}
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


class Entry(NamedTuple):
    """One photo and its labels, as the user wrote them."""

    where: str  # its place in the user's file or folder, for messages
    image: str
    state: str = ""
    object: str = ""
    split: str = ""
    group: str = ""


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
    columns: for a table, its own headers, such as {"state": "condition"}.
    images: for a table, the folder that its paths start from, if not its own.
    missing: for a table, how it spells an empty cell, such as "NA".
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
    if path.is_dir() and (columns or images or missing):
        raise PairspaceError(f"{source} is a folder, and --column, --images and --missing describe a table.")
    if path.is_file() and pattern:
        raise PairspaceError(f"{source} is a file, and --pattern describes folders. Unpack it if it is an archive.")

    is_standard = pattern is None and any((path / name).exists() for name in (METADATA, *PAIR_LISTS))
    if is_standard:
        dataset = read_standard(path)
    elif path.is_file():
        root = Path(images).resolve() if images else None
        dataset = read_photo_table(path, columns or {}, root, missing, one_kind)
    else:
        dataset = read_folders(path, pattern, one_kind)
    dataset = replace(dataset, labels_from_rows=not is_standard)

    if split and dataset.blank_splits:
        where = next(iter(dataset.blank_splits.values()))
        raise PairspaceError(
            f"{where} has the split ''. Give every row train, val or test, or give "
            "none. `pairspace split` fills in the empty ones."
        )
    if split and not dataset.splits.any() and not dataset.pairs[1:].any():
        dataset = replace(split_dataset(dataset), default_split=True)
        log.warning(
            f"{source} has no validation or test photos, so it gets a compositional split with seed 0, which will "
            "change whenever the photos or labels do. `pairspace split` writes one to keep."
        )
    return dataset


def read_photo_table(
    path: Path, named: Mapping[str, str], root: Path | None, missing: Sequence[str] = (), one_kind: bool = False
) -> Dataset:
    """Read a table of image, state, object and optionally split and group.

    `named` maps our name for a column to the table's. Paths are relative to `root`, or else to the table.
    """
    taken = {header.casefold() for header in named.values()}
    columns = {name: [header for header in headers if header not in taken] for name, headers in PHOTO_COLUMNS.items()}
    required = ["image", "state", "object"]
    for name, header in named.items():
        look_up(PHOTO_COLUMNS, name, "column")
        columns[name] = [header]
        if name not in required:
            required.append(name)
    either = {"state", "object"} - named.keys() if one_kind else ()
    rows = read_table(path, columns, required, "Name the right ones, as in --column state=HEADER.", either=either)
    if not rows:
        raise PairspaceError(f"{path} has no rows under its header. Add a row for each photo.")

    blank = {name_key(spelling) for spelling in missing}
    for number, cells in rows:
        if blank:
            cells.update({name: "" for name, cell in cells.items() if name_key(cell) in blank})
        if not cells["image"]:
            raise PairspaceError(f"{path}, row {number} names no image. Fill it in, or delete the row.")
    warn_of_missing(path, rows, "pass --missing {!r}")

    images = [row.cells["image"] for row in rows]
    root = root or photo_root(path, images)
    for row, image in zip(rows, locate_photos(root, images), strict=True):
        row.cells["image"] = image
    return assemble(root, [Entry(f"{path}, row {row.number}", **row.cells) for row in rows], one_kind)


def warn_of_missing(path: Path, rows: Sequence[Row], remedy: str) -> None:
    """Warn of labels that are spelled as R, pandas or a database writes a missing value. They may be true labels."""
    numbers_of = defaultdict(list)
    for number, cells in rows:
        for cell in {cells.get(name, "") for name in ("state", "object", "group")}:
            if cell.casefold() in MISSING:
                numbers_of[cell].append(number)
    for cell, numbers in numbers_of.items():
        log.warning(
            f"{path}, rows {some(numbers)}: {cell!r} is read as a name. If it means missing, {remedy.format(cell)}."
        )


def read_folders(root: Path, pattern: str | None, one_kind: bool = False) -> Dataset:
    """Read photos whose labels are the names of their folders.

    `pattern` describes the first folders of each photo's path, or with an ending such as .* its name too.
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
            "Move them, or change --pattern."
        )
    depth = pattern.strip("/").count("/") + 1
    deeper = [entry.image for entry in entries if entry.image.count("/") > depth]
    if deeper:
        log.warning(
            f"{len(deeper):,} photos lie deeper than {pattern} reaches, such as {deeper[0]}. "
            "Their first folders are taken as the labels."
        )
    return assemble(root, entries, one_kind)


def _compile_pattern(pattern: str, wildcard: str, one_kind: bool) -> re.Pattern[str]:
    """Turn a pattern of folders into a regular expression, in which each field and each * matches `wildcard`."""
    pieces = re.split(r"(\{[^{}]*\}|\*)", pattern.replace("\\", "/").strip("/"))  # text, field, text, ...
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
        body += "/.+"
    elif ending[1] == "*":
        body = body.removesuffix(wildcard) + "[^/.]+"
    return re.compile(body, re.IGNORECASE)


def assemble(root: Path, entries: Sequence[Entry], one_kind: bool = False) -> Dataset:
    """Make a data set of the entries, in their order. An entry with no split is left in training."""
    if one_kind:
        entries = _fill_absent_kind(root, entries)
    splits = np.array([parse_split(entry.split, entry.where) if entry.split else TRAIN for entry in entries], np.int8)
    for entry, split in zip(entries, splits.tolist(), strict=True):
        require_utf8(entry.image + entry.state + entry.object + entry.group, entry.where)
        if not tidy(entry.state) and not tidy(entry.object):
            raise PairspaceError(f"{entry.where} has neither a state nor an object. Label it, or delete the row.")
        if split != TRAIN and not (tidy(entry.state) and tidy(entry.object)):
            raise PairspaceError(
                f"{entry.where} lacks its state or its object, as only a training photo may. "
                "Label it, or move it to train."
            )

    state_names, states = _number_labels("state", [entry.state for entry in entries])
    object_names, objects = _number_labels("object", [entry.object for entry in entries])
    if not state_names or not object_names:
        raise PairspaceError(f"No photo in {root} has {'an object' if state_names else 'a state'}. Label some.")
    partial = [entries[row].where for row in np.flatnonzero((states == UNKNOWN) | (objects == UNKNOWN)).tolist()]
    if partial:
        log.warning(
            f"{len(partial):,} of the photos lack a state or an object ({some(partial, 2, '; ')}), so training will "
            "be with partial labels. `train` then scores at zero bias."
        )

    vocabulary = Vocabulary(state_names, object_names)
    images = tuple(entry.image for entry in entries)
    pairs = listed_pairs(vocabulary, states, objects, splits)
    groups = None
    if any(entry.group for entry in entries):
        groups = tuple(name_key(entry.group) for entry in entries)
    blank_splits = {}
    if any(entry.split for entry in entries):
        blank_splits = {row: entry.where for row, entry in enumerate(entries) if not entry.split}
    return Dataset(root, vocabulary, images, states, objects, splits, pairs, groups, blank_splits=blank_splits)


def _fill_absent_kind(root: Path, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Give every entry the state ANY if they have objects alone, or the object ANY if they have states alone."""
    has_states = any(entry.state for entry in entries)
    has_objects = any(entry.object for entry in entries)
    if has_states == has_objects:
        return entries
    kind = "object" if has_states else "state"
    log.warning(
        f"No photo in {root} has a label for its {kind}, so every {kind} is {ANY!r}. "
        f"If they have one, put {{{kind}}} in --pattern, or name its column with --column {kind}=HEADER."
    )
    return [entry._replace(**{kind: ANY}) for entry in entries]


def _number_labels(kind: str, labels: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sorted names, and each label's index. Spellings that differ in case or spacing take the commonest."""
    key_of = {label: name_key(label).replace(" ", "") for label in set(labels)}
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        if key_of[label]:
            spellings[key_of[label]][tidy(label)] += count
    name_of = {}
    for key, counts in spellings.items():
        name_of[key] = max(sorted(counts), key=counts.__getitem__)  # a tie goes to the first in order
        if len(counts) > 1:
            log.warning(f"The {kind}s {some(map(repr, sorted(counts)))} are taken as one: {name_of[key]!r}.")
    names = tuple(sorted(name_of.values()))
    index_of = {name: index for index, name in enumerate(names)}
    number_of = {label: index_of[name_of[key]] if key else UNKNOWN for label, key in key_of.items()}
    return names, np.array([number_of[label] for label in labels], np.int32)


def require_utf8(name: str, where: str) -> None:
    """Refuse a name with other bytes than UTF-8. Python holds them as surrogates, which no table or cache can store."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        shown = where.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
        raise PairspaceError(f"{shown}: its name is not UTF-8, or the system's locale is not. Give it a new name.")


def parse_split(text: str, where: str) -> int:
    """The index of the split that a cell or a folder names."""
    key = name_key(text)
    name = _SPLIT_NAMES.get(key, key)
    if name not in SPLITS:
        raise PairspaceError(f"{where} has the split {text!r}. Give every row train, val or test, or give none.")
    return SPLITS.index(name)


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
