"""Reading a data set in whichever layout it has."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pairspace.data.dataset import Dataset
from pairspace.data.readers.folders import read_folders
from pairspace.data.readers.photo_table import read_photo_table
from pairspace.data.readers.standard import METADATA, PAIR_LISTS, read_standard
from pairspace.data.splitting import split_dataset
from pairspace.errors import PairspaceError
from pairspace.storage.files import PathLike
from pairspace.storage.opening import as_given, why_absent

log = logging.getLogger(__name__)


class Location(NamedTuple):
    path: Path
    pattern: str | None
    columns: Mapping[str, str]
    images: Path | None
    missing: Sequence[str] = ()
    one_kind: bool = False

    def holds_any(self, *names: str) -> bool:
        return self.pattern is None and any((self.path / name).exists() for name in names)


# Whether a request is for this layout, and its reader. The first that fits is used.
LAYOUTS: list[tuple[Callable[[Location], bool], Callable[[Location], Dataset]]] = [
    (
        lambda it: it.path.is_file(),
        lambda it: read_photo_table(it.path, it.columns, it.images, it.missing, it.one_kind),
    ),
    (lambda it: it.holds_any(METADATA, *PAIR_LISTS), lambda it: read_standard(it.path)),
    (lambda it: it.path.is_dir(), lambda it: read_folders(it.path, it.pattern, it.one_kind)),
]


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
    path, missing = as_given(source), [missing] if isinstance(missing, str) else missing
    if (reason := why_absent(path)) == "missing":
        raise PairspaceError(f"There is no data set at {source}. Check the path, or run `pairspace download`.")
    if reason or not (path.is_file() or path.is_dir()):
        raise PairspaceError(f"{source} is {reason or 'neither a file nor a folder'}.")
    if (path / "zarr.json").is_file():
        raise PairspaceError(f"{source} is a cache of features, and this needs the photos. Give their table or folder.")
    if path.is_dir() and (columns or images or missing):
        raise PairspaceError(f"{source} is a folder, and --column, --images and --missing describe a table.")
    if path.is_file() and pattern:
        raise PairspaceError(f"{source} is a file, and --pattern describes folders. Unpack it if it is an archive.")

    request = Location(path, pattern, columns or {}, Path(images).resolve() if images else None, missing, one_kind)
    dataset = next(read for recognises, read in LAYOUTS if recognises(request))(request)
    dataset = replace(dataset, labels_from_rows=not request.holds_any(METADATA, *PAIR_LISTS))
    if split and dataset.blank_splits:
        raise PairspaceError(
            f"{next(iter(dataset.blank_splits.values()))} has the split ''. Give every row train, val or test, or give "
            "none. `pairspace split` fills in the empty ones."
        )
    if split and not dataset.splits.any() and not dataset.pairs[1:].any():
        dataset = replace(split_dataset(dataset), default_split=True)
        log.warning(
            f"{source} has no validation or test photos, so it gets a compositional split with seed 0, which will "
            "change whenever the photos or labels do. `pairspace split` writes one to keep."
        )
    return dataset
