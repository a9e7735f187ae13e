"""Writing a cache so that a kill at any moment loses at most the chunk in hand."""

import glob
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec, ZstdCodec

from pairspace import __version__
from pairspace.data.dataset import SPLITS, Dataset
from pairspace.errors import PairspaceError
from pairspace.features.cache import CHUNK_ROWS, Cache, cache_identity, chunk_rows
from pairspace.features.record import FORMAT_VERSION, IDENTITY, MARKER, DamagedCache, layer_identities
from pairspace.files import PathLike, is_vacant, local_path, require_ours, sealed, sole_writer, write_text

log = logging.getLogger(__name__)

_DRAFT = ".pairspace-draft-"


class CacheFolder:
    """The place of a cache, held by one writer.

    A first cache is written in place. One that replaces another is written as a draft beside it, so that
    the old cache stays usable, and lends its rows, until the new one is whole.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.current: Cache | None = None
        self.damage: DamagedCache | None = None
        if not layer_identities(path):
            require_ours(path, MARKER, "cache")
        if not is_vacant(path):
            try:
                self.current = Cache(path, "r+")
            except DamagedCache as error:
                self.damage = error

    def caches(self) -> list[Cache]:
        """The current cache and the drafts that interrupted commands left."""
        found = [self.current] if self.current else []
        for draft in self._drafts():
            with suppress(PairspaceError):
                found.append(Cache(draft, "r+"))
        return found

    def require_no_other(self, extraction: dict[str, Any]) -> None:
        if self.current and self.current.extraction != extraction and not self.overwrite:
            raise PairspaceError(f"{self.path} holds other features. Choose another --out, or pass --overwrite.")

    def begin(
        self, dataset: Dataset, fingerprints: Sequence[str], extraction: dict[str, Any], widths: Mapping[str, int]
    ) -> Cache:
        """The cache to fill: one already begun for these contents, or else an empty one."""
        identity = cache_identity(dataset, fingerprints, extraction)
        if self.damage and not self.overwrite:
            if identity not in _claimed_identities(self.path):
                raise PairspaceError(
                    f"The cache {self.path} is damaged: {self.damage.problem}. Only the command and the photos "
                    "that made it can repair it. Repeat those, or pass --overwrite to make it anew."
                )
            log.warning(f"Repairing {self.path}: {self.damage.problem}.")
            _create(self.path, dataset, fingerprints, extraction, widths, identity)
            self.current, self.damage = Cache(self.path, "r+"), None
        for cache in self.caches():
            if cache.identity == identity:
                return cache
        draft = self.path.with_name(f"{self.path.name}{_DRAFT}{identity[:12]}")
        shutil.rmtree(draft, ignore_errors=True)
        _create(draft, dataset, fingerprints, extraction, widths, identity)
        if not is_vacant(self.path):
            return Cache(draft, "r+")
        self._install(draft)
        self.current = Cache(self.path, "r+")
        return self.current

    def finish(self, cache: Cache, root: Path, skipped: Mapping[str, Mapping[str, str]]) -> Cache:
        """Set the completion mark, last of all, and put the cache in its place."""
        amend_record(cache, complete=True, image_root=str(root), skipped=dict(skipped))
        if cache.path != self.path:
            self._install(Path(cache.path))
        for draft in self._drafts():
            shutil.rmtree(draft)
        for leftover in self.path.rglob("*.partial"):  # of a chunk that zarr was writing when it was killed
            leftover.unlink(missing_ok=True)
        return Cache(self.path)

    def _install(self, draft: Path) -> None:
        replaced = self.path.with_name(f"{self.path.name}{_DRAFT}replaced")
        shutil.rmtree(replaced, ignore_errors=True)
        if self.path.exists():
            self.path.rename(replaced)
        draft.rename(self.path)

    def _drafts(self) -> list[Path]:
        return sorted(self.path.parent.glob(f"{glob.escape(self.path.name)}{_DRAFT}*"))


@contextmanager
def hold_cache_folder(out: PathLike, overwrite: bool) -> Iterator[CacheFolder]:
    path = local_path(out).resolve()
    with sole_writer(path, path.with_name(f".{path.name}.lock")):  # outside, since the folder may be swapped
        yield CacheFolder(path, overwrite)


def amend_record(cache: Cache, **changes: Any) -> None:
    if cache.record | changes != cache.record:
        cache.record = _write_record(Path(cache.path), cache.record | changes)


def write_rows(cache: Cache, rows: np.ndarray, features: Mapping[str, np.ndarray]) -> None:
    """Write one chunk's rows of every layer."""
    cache.require_unchanged()  # a cluster's job may outlive the command that holds the lock
    for layer, array in cache.arrays.items():
        array[int(rows[0]) : int(rows[-1]) + 1] = features[layer]


def write_cache(out: PathLike, dataset: Dataset, features: np.ndarray, backbone: str, overwrite: bool = False) -> Cache:
    """Store [images, width] features that were made elsewhere. `backbone` labels them in every result."""
    if features.ndim != 2 or len(features) != len(dataset) or not features.shape[1]:
        raise PairspaceError(
            f"The features have shape {features.shape}. Give one row for each of the {len(dataset):,} images."
        )
    digest = hashlib.sha256()
    for rows in chunk_rows(len(dataset)):  # a chunk at a time, since `features` may be a file larger than memory
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(features[rows], np.float32)
        for row in rows[~np.isfinite(chunk).all(axis=1)]:
            raise PairspaceError(
                f"Row {row} of the features ({dataset.images[row]}) has NaN or infinity. Compute it again."
            )
        digest.update(chunk.data)
    extraction = {"backbone": backbone, "features_sha256": digest.hexdigest()}
    with hold_cache_folder(out, overwrite) as folder:
        folder.require_no_other(extraction)
        cache = folder.begin(dataset, [""] * len(dataset), extraction, {"features": features.shape[1]})
        for rows in chunk_rows(len(dataset)):
            write_rows(cache, rows, {"features": features[rows]})
        return folder.finish(cache, dataset.root, {})


def _claimed_identities(path: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return layer_identities(path) | {json.loads((path / MARKER).read_bytes())["attributes"]["identity"]}
    return layer_identities(path)


def _write_record(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    record = sealed(record)
    write_text(path / MARKER, json.dumps({"zarr_format": 3, "node_type": "group", "attributes": record}, indent=1))
    return record


def _create(
    path: Path,
    dataset: Dataset,
    fingerprints: Sequence[str],
    extraction: dict[str, Any],
    widths: Mapping[str, int],
    identity: str,
) -> None:
    """Write all but the features. Chunks that are already there stay."""
    record = {
        "format": "pairspace-cache",
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "complete": False,
        "identity": identity,
        "extraction": extraction,
        "layers": list(widths.items()),
        "image_root": str(dataset.root),
        "skipped": {},
    }
    _write_record(path, record)
    group = zarr.open_group(path, mode="r+", zarr_format=3)
    columns = {
        "image": (dataset.images, ["image"]),
        "sha256": (fingerprints, ["image"]),
        "state": (dataset.states, ["image"]),
        "object": (dataset.objects, ["image"]),
        "split": (dataset.splits, ["image"]),
        "state_name": (dataset.vocabulary.states, ["state_name"]),
        "object_name": (dataset.vocabulary.objects, ["object_name"]),
        "split_name": (SPLITS, ["split_name"]),
        "pairs": (dataset.pairs, ["split_name", "state_name", "object_name"]),
    }
    for name, (column, dimensions) in columns.items():
        values = column if isinstance(column, np.ndarray) else np.array(column, np.dtypes.StringDType())
        group.create_array(
            name,
            shape=values.shape,
            chunks=(min(len(values), 1 << 18), *values.shape[1:]),
            dtype=values.dtype,
            compressors=[ZstdCodec(level=1), Crc32cCodec()],
            dimension_names=dimensions,
            config={"write_empty_chunks": True},
            overwrite=True,
        )[...] = values
    for layer, width in widths.items():
        array = zarr.create_array(
            {},  # in memory: zarr would delete the chunks of an array that it replaces
            shape=(len(dataset), width),
            chunks=(CHUNK_ROWS, width),
            dtype="float32",
            fill_value=np.nan,  # zarr reads a missing chunk as its fill value
            compressors=[Crc32cCodec()],
            dimension_names=["image", f"{layer}_channel"],
            attributes={IDENTITY: identity},
        )
        write_text(
            path / layer / MARKER, array.metadata.to_buffer_dict(default_buffer_prototype())[MARKER].to_bytes().decode()
        )
