"""Writing a cache so that a kill at any moment loses at most the chunk in hand."""

import glob
import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import Crc32cCodec, ZstdCodec

from pairspace import __version__
from pairspace.data.dataset import SPLITS, Dataset
from pairspace.errors import PairspaceError
from pairspace.features.cache import CHUNK_ROWS, FORMAT_VERSION, MARKER, Cache, DamagedCache, cache_identity, chunk_rows
from pairspace.files import PathLike, is_vacant, require_ours, sole_writer

_DRAFT = ".pairspace-draft-"


class CacheFolder:
    """The place of a cache, held by one writer.

    A first cache is written in place. One that replaces another is written as a draft beside it, so that
    the old cache stays usable, and lends its rows, until the new one is whole.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.current: Cache | None = None
        require_ours(path, MARKER, "cache")
        if not is_vacant(path):
            try:
                self.current = Cache(path, "r+")
            except DamagedCache:
                if not overwrite:
                    raise

    def caches(self) -> list[Cache]:
        """The current cache and the drafts that interrupted commands left."""
        found = [self.current] if self.current else []
        for draft in self._drafts():
            with suppress(PairspaceError):
                found.append(Cache(draft, "r+"))
        return found

    def begin(
        self, dataset: Dataset, fingerprints: Sequence[str], extraction: dict[str, Any], widths: Mapping[str, int]
    ) -> Cache:
        """The cache to fill: one already begun for these contents, or else an empty one."""
        identity = cache_identity(dataset, fingerprints, extraction)
        for cache in self.caches():
            if cache.identity == identity:
                return cache
        draft = self.path.with_name(f"{self.path.name}{_DRAFT}{identity[:12]}")
        _create(draft, dataset, fingerprints, extraction, widths, identity)
        if not is_vacant(self.path):
            return Cache(draft, "r+")
        self._install(draft)
        self.current = Cache(self.path, "r+")
        return self.current

    def finish(self, cache: Cache, root: Path, skipped: Mapping[str, Mapping[str, str]]) -> Cache:
        """Set the completion mark, last of all, and put the cache in its place."""
        final: dict[str, Any] = {"complete": True, "image_root": str(root), "skipped": dict(skipped)}
        if any(cache.group.attrs[key] != value for key, value in final.items()):
            cache.group.update_attributes(final)
        if cache.path != self.path:
            self._install(cache.path)
        for draft in self._drafts():
            shutil.rmtree(draft)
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
    path = Path(out).resolve()
    with sole_writer(path, path.with_name(f".{path.name}.lock")):  # outside, since the folder may be swapped
        yield CacheFolder(path, overwrite)


def write_rows(cache: Cache, rows: np.ndarray, features: Mapping[str, np.ndarray]) -> None:
    """Write one chunk's rows of every layer."""
    for layer, array in cache.arrays.items():
        array[int(rows[0]) : int(rows[-1]) + 1] = features[layer]


def write_cache(out: PathLike, dataset: Dataset, features: np.ndarray, backbone: str, overwrite: bool = False) -> Cache:
    """Store [images, width] features that were made elsewhere. `backbone` labels them in every result."""
    if features.ndim != 2 or len(features) != len(dataset) or not features.shape[1]:
        raise PairspaceError(
            f"The features have shape {features.shape}. Give one row for each of the {len(dataset):,} images."
        )
    features = np.ascontiguousarray(features, np.float32)
    bad = np.flatnonzero(~np.isfinite(features).all(axis=1))
    if len(bad):
        raise PairspaceError(
            f"Row {bad[0]} of the features ({dataset.images[bad[0]]}) has NaN or infinity. Compute it again."
        )
    extraction = {"backbone": backbone, "features_sha256": hashlib.sha256(features.data).hexdigest()}
    with hold_cache_folder(out, overwrite) as folder:
        if folder.current and folder.current.extraction != extraction and not overwrite:
            raise PairspaceError(f"{out} holds other features. Choose another --out, or pass --overwrite.")
        cache = folder.begin(dataset, [""] * len(dataset), extraction, {"features": features.shape[1]})
        for rows in chunk_rows(len(dataset)):
            write_rows(cache, rows, {"features": features[rows]})
        return folder.finish(cache, dataset.root, {})


def _create(
    path: Path,
    dataset: Dataset,
    fingerprints: Sequence[str],
    extraction: dict[str, Any],
    widths: Mapping[str, int],
    identity: str,
) -> None:
    attributes = {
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
    group = zarr.create_group(path, zarr_format=3, attributes=attributes, overwrite=True)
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
        )[...] = values
    for layer, width in widths.items():
        group.create_array(
            layer,
            shape=(len(dataset), width),
            chunks=(CHUNK_ROWS, width),
            dtype="float32",
            fill_value=np.nan,  # zarr reads a missing chunk as its fill value
            compressors=[Crc32cCodec()],
            dimension_names=["image", f"{layer}_channel"],
        )
