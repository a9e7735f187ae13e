"""Writing a cache so that a kill at any moment loses at most the chunk in hand."""

import hashlib
import json
import logging
import uuid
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
from pairspace.features.cache import Cache, cache_identity, groups_hash
from pairspace.features.contents import cache_files, discard_cache, draft_path, drafts, is_cache_folder
from pairspace.features.layout import Layout, choose_layout, chunk_separator, finite_rows, require_float16_range
from pairspace.features.record import (
    COLUMNS,
    GROUPS,
    IDENTITY,
    MARKER,
    DamagedCache,
    layer_entries,
    layer_identities,
)
from pairspace.storage.files import PathLike, local_path, sealed, sole_writer, write_text
from pairspace.storage.ownership import (
    is_vacant,
    not_ours,
    remove,
    require_free,
)

log = logging.getLogger(__name__)


class CacheFolder:
    """The place of a cache, held by one writer.

    A first cache is written in place. One that replaces another is written as a draft beside it, so that
    the old cache stays usable, and lends its rows, until the new one is whole. Other files in its folder
    are carried over.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path, self.overwrite = path, overwrite
        self.current: Cache | None = None
        self.damage: DamagedCache | None = None
        self.default_split = False  # of the data set that was begun
        if not is_vacant(path):
            if not is_cache_folder(path):
                raise not_ours(path, "cache")
            try:
                self.current = Cache(path, "r+")
            except DamagedCache as error:
                self.damage = error

    def caches(self) -> list[Cache]:
        """The current cache and the drafts that interrupted commands left."""
        found = [self.current] if self.current else []
        for draft in drafts(self.path):
            with suppress(PairspaceError):
                found.append(Cache(draft, "r+"))
        return found

    def require_no_other(self, extraction: dict[str, Any]) -> None:
        if self.current and self.current.extraction != extraction and not self.overwrite:
            raise PairspaceError(f"{self.path} holds other features. Choose another --out, or pass --overwrite.")

    def begin(
        self,
        dataset: Dataset,
        fingerprints: Sequence[str],
        extraction: dict[str, Any],
        widths: Mapping[str, int | Layout],
    ) -> Cache:
        """The cache to fill: one already begun for these contents, or else an empty one.

        `widths` has each layer's layout, or for float32 vectors just their width.
        """
        layouts = {layer: each if isinstance(each, Layout) else Layout((each,)) for layer, each in widths.items()}
        identity, self.default_split = cache_identity(dataset, fingerprints, extraction), dataset.default_split
        repairable = self.damage and identity in _claimed_identities(self.path)
        ours = cache_files(self.path)
        arrays = [*COLUMNS, *widths, *([GROUPS] if dataset.groups else [])]
        require_free(self.path, arrays, lambda name: repairable or ours(name))
        if self.damage and not self.overwrite:
            if not repairable:
                raise PairspaceError(
                    f"The cache {self.path} is damaged: {self.damage.problem}. Only the command and the photos "
                    "that made it can repair it. Repeat those, or pass --overwrite to make it anew."
                )
            log.warning(f"Repairing {self.path}: {self.damage.problem}.")
            _create(self.path, dataset, fingerprints, extraction, layouts, identity)
            self.current, self.damage = Cache(self.path, "r+"), None
        for cache in self.caches():
            if cache.identity == identity:
                return _regrouped(cache, dataset.groups)
        draft = draft_path(self.path, identity)
        if draft in drafts(self.path):
            discard_cache(draft)
        require_free(draft.parent, [draft.name], lambda _: False)
        _create(draft, dataset, fingerprints, extraction, layouts, identity)
        if not is_vacant(self.path):
            return Cache(draft, "r+")
        self._install(draft)
        self.current = Cache(self.path, "r+")
        return self.current

    def finish(self, cache: Cache, root: Path, skipped: Mapping[str, Mapping[str, str]]) -> Cache:
        """Set the completion mark, last of all, and put the cache in its place."""
        drawn = {"default_split": self.default_split} if self.default_split != cache.dataset.default_split else {}
        amend_record(cache, complete=True, image_root=str(root), skipped=dict(skipped), **drawn)
        if cache.path != self.path:
            self._install(Path(cache.path))
        for draft in drafts(self.path):
            discard_cache(draft, heir=self.path)
        ours = cache_files(self.path)
        for leftover in self.path.glob("*/**/*.partial"):  # of a chunk that zarr was writing when it was killed
            if ours(leftover.relative_to(self.path).as_posix()):
                leftover.unlink()
        return Cache(self.path)

    def _install(self, draft: Path) -> None:
        """What was there becomes a draft in turn, until `finish` discards it."""
        if self.path.exists():
            self.path.rename(draft_path(self.path, uuid.uuid4().hex))
        draft.rename(self.path)


@contextmanager
def hold_cache_folder(out: PathLike, overwrite: bool) -> Iterator[CacheFolder]:
    path = local_path(out).resolve()
    with sole_writer(path, path.with_name(f".{path.name}.lock")):  # outside, since the folder may be swapped
        yield CacheFolder(path, overwrite)


def amend_record(cache: Cache, **changes: Any) -> None:
    if cache.record | changes != cache.record:
        cache.record = _write_record(Path(cache.path), cache.record | changes)


def write_rows(cache: Cache, rows: np.ndarray, features: Mapping[str, np.ndarray]) -> None:
    """Write consecutive rows of these layers, which must make up whole chunks."""
    cache.require_unchanged()  # a cluster's job may outlive the command that holds the lock
    for layer, values in features.items():
        cache.arrays[layer][int(rows[0]) : int(rows[-1]) + 1] = values


def write_cache(
    out: PathLike,
    dataset: Dataset,
    features: np.ndarray,
    backbone: str,
    overwrite: bool = False,
    dtype: str = "float32",
) -> Cache:
    """Store [images, ..., channels] features that were made elsewhere. `backbone` labels them in every result."""
    if features.ndim < 2 or len(features) != len(dataset) or not all(features.shape[1:]):
        raise PairspaceError(
            f"The features have shape {features.shape}. Give one row for each of the {len(dataset):,} images."
        )
    layout = choose_layout(features.shape[1:], dtype)
    chunks = layout.chunks(np.arange(len(dataset)))  # one at a time, since `features` may be a file larger than memory
    digest, largest = hashlib.sha256(), 0.0
    for rows in chunks:
        with np.errstate(over="ignore"):
            chunk = np.ascontiguousarray(features[rows], np.float32)
        for row in rows[~finite_rows(chunk)]:
            raise PairspaceError(
                f"Row {row} of the features ({dataset.images[row]}) has NaN or infinity. Compute it again."
            )
        if dtype == "float16":
            require_float16_range(chunk, [f"Row {row} of the features ({dataset.images[row]})" for row in rows])
            largest = max(largest, float(np.abs(chunk).max()))
        digest.update(chunk.data)
    if 0 < largest < float(np.finfo(np.float16).smallest_normal):
        raise PairspaceError(f"The features reach only {largest:.3g}, too little for float16. Use --dtype float32.")
    extraction: dict[str, Any] = {"backbone": backbone, "features_sha256": digest.hexdigest()}
    extraction |= {} if layout.is_plain else {"shape": list(layout.shape), "dtype": dtype}
    with hold_cache_folder(out, overwrite) as folder:
        folder.require_no_other(extraction)
        cache = folder.begin(dataset, [""] * len(dataset), extraction, {"features": layout})
        for rows in chunks:
            write_rows(cache, rows, {"features": np.asarray(features[rows], np.float32)})
        return folder.finish(cache, dataset.root, {})


def _claimed_identities(path: Path) -> set[str]:
    claimed = set(layer_identities(path).values())
    with suppress(OSError, ValueError, KeyError, TypeError):
        claimed.add(json.loads((path / MARKER).read_bytes())["attributes"]["identity"])
    return claimed


def _regrouped(cache: Cache, groups: Sequence[str] | None) -> Cache:
    if cache.record.get("groups") == groups_hash(groups):
        return cache
    path, ours = Path(cache.path), cache_files(Path(cache.path))
    if groups:
        amend_record(cache, groups=groups_hash(groups))  # first, as it makes the column ours
        _write_column(path, GROUPS, groups, ["image"])
    else:
        remove(path, lambda name: name.split("/")[0] == GROUPS and ours(name))
        amend_record(cache, groups=None)
    return Cache(path, "r+")


def _write_column(path: Path, name: str, column: Any, dimensions: list[str]) -> None:
    values = column if isinstance(column, np.ndarray) else np.array(column, np.dtypes.StringDType())
    (path / name / MARKER).unlink(missing_ok=True)  # zarr's own way to replace an array empties its folder
    zarr.create_array(
        path / name,
        shape=values.shape,
        chunks=(min(len(values), 1 << 18), *values.shape[1:]),
        dtype=values.dtype,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        dimension_names=dimensions,
        config={"write_empty_chunks": True},
        zarr_format=3,
    )[...] = values


def _write_record(path: Path, record: dict[str, Any]) -> dict[str, Any]:
    record = sealed(record)
    write_text(path / MARKER, json.dumps({"zarr_format": 3, "node_type": "group", "attributes": record}, indent=1))
    return record


def _create(
    path: Path,
    dataset: Dataset,
    fingerprints: Sequence[str],
    extraction: dict[str, Any],
    layouts: Mapping[str, Layout],
    identity: str,
) -> None:
    """Write all but the features. Chunks that are already there stay."""
    record = {
        "format": "pairspace-cache",
        **layer_entries(layouts),
        "written_by": __version__,
        "complete": False,
        "identity": identity,
        "extraction": extraction,
        "image_root": str(dataset.root),
        "skipped": {},
        "groups": groups_hash(dataset.groups),
    }
    _write_record(path, record)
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
    } | ({GROUPS: (dataset.groups, ["image"])} if dataset.groups else {})
    for name, (column, dimensions) in columns.items():
        _write_column(path, name, column, dimensions)
    for layer, layout in layouts.items():
        axes = len(layout.shape)
        array = zarr.create_array(
            {},  # in memory: zarr would delete the chunks of an array that it replaces
            shape=(len(dataset), *layout.shape),
            chunks=layout.chunk_shape,
            chunk_key_encoding={"name": "default", "separator": chunk_separator(axes)},
            dtype=layout.dtype,
            fill_value=np.nan,  # zarr reads a missing chunk as its fill value
            compressors=[Crc32cCodec()],
            dimension_names=["image", *(f"{layer}_axis{axis}" for axis in range(1, axes)), f"{layer}_channel"],
            attributes={IDENTITY: identity},
        )
        write_text(
            path / layer / MARKER, array.metadata.to_buffer_dict(default_buffer_prototype())[MARKER].to_bytes().decode()
        )
