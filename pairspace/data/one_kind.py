"""Photos that are labelled with states alone, or with objects alone. The other kind gets one name for them all."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pairspace.data.dataset import Dataset
from pairspace.data.readers.folders import _compile, find_photos
from pairspace.data.readers.layouts import read_dataset
from pairspace.data.readers.listing import Entry, assemble
from pairspace.data.readers.photo_table import PHOTO_COLUMNS, locate_photos
from pairspace.data.readers.tables import read_table
from pairspace.data.readers.text import name_key
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

ANY = "any"
_KINDS = ("state", "object")


def read_labelled(source: PathLike | Dataset, **layout: Any) -> Dataset:
    """As `read_dataset` with no default split, but the pattern or the table may lack states or objects."""
    try:
        return read_dataset(source, split=False, **layout)
    except PairspaceError:
        path, given = Path(str(source)), {name: value for name, value in layout.items() if value}
        root, entries = path, []
        if path.is_dir() and given.keys() == {"pattern"}:
            entries = _in_folders(path, given["pattern"])
        elif path.is_file() and "pattern" not in given:
            root = Path(given.pop("images", path.parent))
            with suppress(PairspaceError):  # the first error says more
                entries = _in_table(path, root, **given)
        lacking = [kind for kind in _KINDS if not any(getattr(entry, kind) for entry in entries)]
        if len(lacking) != 1:
            raise
    (kind,) = lacking
    remedy = f"put {{{kind}}} in --pattern" if path.is_dir() else f"name their column with --column {kind}=HEADER"
    log.warning(f"{source} gives no {kind}s, so every photo's {kind} is {ANY!r}. If it has them, {remedy}.")
    return replace(assemble(root, [entry._replace(**{kind: ANY}) for entry in entries]), labels_from_rows=True)


def _in_folders(root: Path, pattern: str) -> list[Entry]:
    lacking = [kind for kind in _KINDS if f"{{{kind}}}" not in pattern]
    if len(lacking) != 1:
        return []
    readings = [_compile(f"{{{lacking[0]}}}/{pattern.strip('/')}", greedy) for greedy in (False, True)]
    entries, misfits = [], []
    for photo in find_photos(root):
        first, last = (each.fullmatch(f"{ANY}/{photo}") for each in readings)
        if first and last and first.groups() == last.groups():
            entries.append(Entry(str(root / photo), photo, **first.groupdict() | {lacking[0]: ""}))
        else:
            misfits.append(photo)
    if misfits:
        raise PairspaceError(
            f"{len(misfits):,} of the photos in {root} fit the pattern {pattern} in no way or in two: {some(misfits)}. "
            "Move them, or change --pattern."
        )
    return entries


def _in_table(
    path: Path, root: Path, columns: Mapping[str, str] | None = None, missing: str | Sequence[str] = ()
) -> list[Entry]:
    named, blank = columns or {}, set(map(name_key, [missing] if isinstance(missing, str) else missing))
    if not named.keys() <= PHOTO_COLUMNS.keys():
        return []
    rows = read_table(path, PHOTO_COLUMNS | {name: [header] for name, header in named.items()}, ["image", *named])
    images = locate_photos(root, [row.cells["image"] for row in rows])
    kept = ({name: cell for name, cell in row.cells.items() if name_key(cell) not in blank} for row in rows)
    return [
        Entry(f"{path}, row {row.number}", **cells | {"image": image})
        for row, cells, image in zip(rows, kept, images, strict=True)
    ]
