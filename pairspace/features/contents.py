"""Which of the files in a cache's folder are the cache's own."""

import glob
import re
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.features.record import COLUMNS, GROUPS, MARKER, DamagedCache, layer_identities, read_record
from pairspace.storage.files import NewerFormat
from pairspace.storage.ownership import Ours, is_vacant, others, remove, remove_if_vacant, require_free

_DRAFT = ".pairspace-draft-"
_BEING_WRITTEN = r"\.[0-9a-f]{32}\.partial"  # zarr's temporary files
_IN_AN_ARRAY = re.compile(rf"zarr(\.json|{_BEING_WRITTEN})|c([/.]\d+)*({_BEING_WRITTEN})?|")


def is_cache_folder(folder: Path) -> bool:
    """Whether its record or its layers say so. It may be damaged, or of a newer format."""
    try:
        read_record(folder)
    except PairspaceError as error:
        return isinstance(error, DamagedCache | NewerFormat)
    return True


def cache_files(folder: Path) -> Ours:
    """The record, and the metadata and chunks of the arrays that it lists or that say they are its layers."""
    arrays = {*COLUMNS, *layer_identities(folder)}
    try:
        record = read_record(folder)
        arrays |= {*dict(record["layers"]), *([GROUPS] if record.get("groups") else [])}
    except DamagedCache:
        arrays.add(GROUPS)
    except PairspaceError:
        arrays.clear()

    def ours(name: str) -> bool:
        array, _, rest = name.partition("/")
        return name == MARKER or (array in arrays and bool(_IN_AN_ARRAY.fullmatch(rest)))

    return ours


def draft_path(cache: Path, name: str) -> Path:
    """`name` is hexadecimal."""
    return cache.with_name(f"{cache.name}{_DRAFT}{name[:12]}")


def drafts(cache: Path) -> list[Path]:
    """The earlier and later states of a cache that interrupted commands left beside it."""
    named = sorted(cache.parent.glob(f"{glob.escape(cache.name)}{_DRAFT}*"))
    named = [path for path in named if re.search(rf"{_DRAFT}([0-9a-f]{{12}}|replaced)$", path.name)]
    return [path for path in named if is_vacant(path) or is_cache_folder(path)]


def discard_cache(folder: Path, heir: Path | None = None) -> None:
    """Delete a cache's own files. Anything else in its folder stays, or moves to the same place in `heir`."""
    ours = cache_files(folder)
    if heir:
        for name in list(others(folder, ours)):
            require_free(heir, [name], lambda _: False)
            (heir / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).rename(heir / name)
    remove(folder, lambda name: name != MARKER and ours(name))
    (folder / MARKER).unlink(missing_ok=True)  # last, so that what a kill leaves is still known as ours
    remove_if_vacant(folder)
