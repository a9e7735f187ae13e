"""A cache's folder: which of its files are the cache's own, and how one cache safely replaces another."""

import glob
import logging
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.features.cache import Cache
from pairspace.features.layers import Layout
from pairspace.features.record import (
    COLUMNS,
    GROUPS,
    MARKER,
    DamagedCache,
    cache_identity,
    claimed_identities,
    groups_hash,
    layer_identities,
    read_record,
    recorded_columns,
)
from pairspace.features.spec import FeatureSpec
from pairspace.features.writer import amend_record, create_cache, write_column
from pairspace.storage.files import DRAFT_RUN, NewerFormat, PathLike, local_path, write_lock
from pairspace.storage.ownership import Ours, is_vacant, not_ours, others, remove, remove_if_vacant, require_free

log = logging.getLogger(__name__)

_DRAFT = ".pairspace-draft-"
_BEING_WRITTEN = r"\.[0-9a-f]{32}\.partial"  # zarr's temporary files
_IN_AN_ARRAY = re.compile(rf"zarr(\.json|{_BEING_WRITTEN})|c([/.]\d+)*({_BEING_WRITTEN})?|")


class CacheFolder:
    """The place of a cache, held by one writer.

    A first cache is written in place. One that replaces another is written as a draft beside it, so that
    the old cache stays usable, and lends its rows, until the new one is whole. Other files in its folder
    are carried over.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.overwrite = overwrite
        self.current: Cache | None = None
        self.damage: DamagedCache | None = None
        if is_vacant(path):
            return
        if not is_cache_folder(path):
            raise not_ours(path, "cache")
        try:
            self.current = Cache(path, "r+")
        except DamagedCache as error:
            self.damage = error

    def caches(self) -> list[Cache]:
        """Open the caches that may lend rows. In the draft of a run, that of the run which it replaces is one."""
        found = self._own_caches()
        if self.path.parent.name == DRAFT_RUN:
            with suppress(PairspaceError):
                found.append(Cache(self.path.parent.parent / self.path.name))
        return found

    def require_no_other(self, spec: FeatureSpec) -> None:
        """Refuse to replace other features, unless `overwrite` allows it."""
        if self.current and self.current.spec != spec and not self.overwrite:
            raise PairspaceError(f"{self.path} holds other features. Choose another --out, or pass --overwrite.")

    def begin(
        self, dataset: Dataset, fingerprints: Sequence[str], spec: FeatureSpec, layouts: Mapping[str, Layout]
    ) -> Cache:
        """Return the cache to fill: one already begun for these contents, or else an empty one."""
        identity = cache_identity(dataset, fingerprints, spec.as_json())
        repairable = self.damage is not None and identity in claimed_identities(self.path)
        ours = cache_files(self.path)
        arrays = [*COLUMNS, *layouts]
        if dataset.groups:
            arrays.append(GROUPS)
        require_free(self.path, arrays, lambda name: repairable or ours(name))

        if self.damage and not self.overwrite:
            if not repairable:
                raise PairspaceError(
                    f"The cache {self.path} is damaged: {self.damage.problem}. Only the command and the photos "
                    "that made it can repair it. Repeat those, or pass --overwrite to make it anew."
                )
            log.warning(f"Repairing {self.path}: {self.damage.problem}.")
            create_cache(self.path, dataset, fingerprints, spec, layouts, identity)
            self.current = Cache(self.path, "r+")
            self.damage = None
        for cache in self._own_caches():
            if cache.identity == identity:
                return _with_groups(cache, dataset.groups)

        draft = draft_path(self.path, identity)
        if draft in drafts(self.path):
            discard_cache(draft)
        require_free(draft.parent, [draft.name], lambda _: False)
        create_cache(draft, dataset, fingerprints, spec, layouts, identity)
        if not is_vacant(self.path):
            return Cache(draft, "r+")
        self._install(draft)
        self.current = Cache(self.path, "r+")
        return self.current

    def finish(self, cache: Cache, dataset: Dataset, skipped: Mapping[str, Mapping[str, str]]) -> Cache:
        """Set the completion mark, last of all, and put the cache in its place. `dataset` is the one begun with."""
        changes = {"complete": True, "image_root": str(dataset.root), "skipped": dict(skipped)}
        if dataset.default_split != cache.dataset.default_split:
            changes["default_split"] = dataset.default_split
        amend_record(cache, **changes)
        if cache.path != self.path:
            self._install(Path(cache.path))
        self._discard_drafts()
        ours = cache_files(self.path)
        for leftover in self.path.glob("*/**/*.partial"):  # of a chunk that zarr was writing when it was killed
            if ours(leftover.relative_to(self.path).as_posix()):
                leftover.unlink()
        return Cache(self.path)

    def take(self, finished: Path) -> None:
        """Put a cache that was made elsewhere in this place, unless it is here already."""
        if finished.exists():
            self._set_aside()
            shutil.move(finished, self.path)  # the place may be a link to another disk
        self._discard_drafts()

    def _own_caches(self) -> list[Cache]:
        """Open the current cache, and the drafts that interrupted commands left."""
        found = [self.current] if self.current else []
        for draft in drafts(self.path):
            with suppress(PairspaceError):
                found.append(Cache(draft, "r+"))
        return found

    def _install(self, draft: Path) -> None:
        self._set_aside()
        draft.rename(self.path)

    def _set_aside(self) -> None:
        """What is in this place becomes a draft in turn, until the drafts are discarded."""
        if self.path.exists():
            self.path.rename(draft_path(self.path, uuid.uuid4().hex))

    def _discard_drafts(self) -> None:
        for draft in drafts(self.path):
            discard_cache(draft, heir=self.path)


@contextmanager
def hold_cache_folder(out: PathLike, overwrite: bool) -> Iterator[CacheFolder]:
    """Lock the place of a cache against other writers."""
    path = local_path(out).resolve()
    with write_lock(path, _lock_path(path)):
        yield CacheFolder(path, overwrite)


def clear_cache_place(path: Path) -> None:
    """Delete a cache that no command is writing, with its drafts and its lock."""
    for folder in (*drafts(path), path):
        if is_cache_folder(folder):
            discard_cache(folder)
        remove_if_vacant(folder)
    _lock_path(path).unlink(missing_ok=True)


def is_cache_folder(folder: Path) -> bool:
    """Say whether a folder's record or its layers mark it as a cache. It may be damaged, or of a newer format."""
    try:
        read_record(folder)
    except PairspaceError as error:
        return isinstance(error, DamagedCache | NewerFormat)
    return True


def cache_files(folder: Path) -> Ours:
    """Return a test for a cache's own files: the record, and the metadata and chunks of its arrays.

    Its arrays are those that the record lists, and those that say that they are its layers.
    """
    arrays = {*COLUMNS, *layer_identities(folder)}
    try:
        record = read_record(folder)
    except DamagedCache:
        arrays.add(GROUPS)
    except PairspaceError:
        arrays.clear()
    else:
        arrays.update(layer for layer, _ in record["layers"])
        arrays.update(recorded_columns(record))

    def ours(name: str) -> bool:
        array, _, rest = name.partition("/")
        return name == MARKER or (array in arrays and bool(_IN_AN_ARRAY.fullmatch(rest)))

    return ours


def drafts(cache: Path) -> list[Path]:
    """List the earlier and later states of a cache that interrupted commands left beside it."""
    found = []
    for path in sorted(cache.parent.glob(f"{glob.escape(cache.name)}{_DRAFT}*")):
        named_by_us = re.search(rf"{_DRAFT}([0-9a-f]{{12}}|replaced)$", path.name)
        if named_by_us and (is_vacant(path) or is_cache_folder(path)):
            found.append(path)
    return found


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


def _lock_path(cache: Path) -> Path:
    return cache.with_name(f".{cache.name}.lock")  # outside, since the folder may be swapped


def draft_path(cache: Path, hexadecimal: str) -> Path:
    return cache.with_name(f"{cache.name}{_DRAFT}{hexadecimal[:12]}")


def _with_groups(cache: Cache, groups: Sequence[str] | None) -> Cache:
    """Write, replace or remove the column of groups, so that the cache holds these."""
    if cache.record.get("groups") == groups_hash(groups):
        return cache
    folder = Path(cache.path)
    if groups:
        amend_record(cache, groups=groups_hash(groups))  # first, as it makes the column ours
        write_column(folder, GROUPS, groups)
    else:
        ours = cache_files(folder)
        remove(folder, lambda name: name.split("/")[0] == GROUPS and ours(name))
        amend_record(cache, groups=None)
    return Cache(folder, "r+")
