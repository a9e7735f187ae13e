"""Reading a cache. docs/formats.md describes the format."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import google_crc32c
import numpy as np
import zarr

from pairspace.data.dataset import SPLITS, Dataset, Vocabulary
from pairspace.errors import PairspaceError, first_line, look_up, some
from pairspace.features.layers import choose_layers, joined_shape, view_name
from pairspace.features.layout import CHUNK_ROWS, DTYPES, chunk_file, finite_rows
from pairspace.features.record import COLUMNS, GROUPS, MARKER, DamagedCache, read_record, recorded_layouts, unreachable
from pairspace.features.stores import zarr_store
from pairspace.runtime.cores import ordered_map
from pairspace.storage.files import PathLike, is_url

_REQUESTS = 16  # at a time, to a URL


class Cache:
    """The features and the labels of a data set, as they are stored.

    Labels are read and checked on opening; features when they are asked for. `path` is a folder or a URL.
    """

    def __init__(self, path: PathLike, mode: Literal["r", "r+"] = "r") -> None:
        self.path: Path | str = str(path).rstrip("/") if is_url(path) else Path(path)
        self.record = record = read_record(self.path)
        self.complete: bool = record["complete"]
        self.identity: str = record["identity"]
        self.extraction: dict[str, Any] = record["extraction"]
        self.skipped: dict[str, dict[str, str]] = record["skipped"]
        self.layouts = recorded_layouts(record)
        self.shapes = {layer: layout.shape for layer, layout in self.layouts.items()}  # of a row, channels last
        self.widths = {layer: layout.width for layer, layout in self.layouts.items()}  # the values in a row
        place = MARKER
        try:
            self.group = zarr.open_group(zarr_store(self.path), mode=mode, zarr_format=3, use_consolidated=False)
            columns, self.arrays = {}, {}
            for place in (*COLUMNS, *([GROUPS] if record.get("groups") else [])):
                columns[place] = self._column(place)
            for place in self.widths:
                self.arrays[place] = self._layer(place, len(columns["image"]))
            place = "its labels"
            images, fingerprints, states, objects, splits = (
                columns.pop(name).tolist() for name in ("image", "sha256", "state_name", "object_name", "split_name")
            )
            self.fingerprints: list[str] = fingerprints
            vocabulary = Vocabulary(tuple(states), tuple(objects))
            labels = columns["state"], columns["object"], columns["split"], columns["pairs"]
            groups = tuple(columns[GROUPS].tolist()) if GROUPS in columns else None
            root, drawn = Path(record["image_root"]), bool(record.get("default_split"))
            self.dataset = Dataset(root, vocabulary, tuple(images), *labels, groups, default_split=drawn)
            found = tuple(splits), cache_identity(self.dataset, fingerprints, self.extraction), groups_hash(groups)
            if found != (SPLITS, self.identity, record.get("groups")):
                raise ValueError("they differ from those it was written with")
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # zarr's codecs and parsers raise many kinds
            raise DamagedCache(path, f"{place} cannot be trusted ({first_line(error)})") from error

    @property
    def backbone(self) -> str:
        return str(self.extraction["backbone"])

    def features(
        self, layers: Sequence[str] = (), rows: np.ndarray | None = None, view: int = 0, out: np.ndarray | None = None
    ) -> np.ndarray:
        """[rows, ..., channels] float32: the named layers side by side, or the last. View 0 is the plain photo."""
        rows = np.arange(len(self.dataset)) if rows is None else np.asarray(rows)
        names = [view_name(name, view) for name in choose_layers(self.shapes, layers, self.path)]
        edges = np.cumsum([look_up(self.shapes, name, f"layer in {self.path} named")[-1] for name in names])
        shape = joined_shape(self.shapes, names)
        values = np.empty((len(rows), *shape), np.float32) if out is None else out
        parts = zip(names, np.split(values, edges[:-1], axis=-1), strict=True)
        lost = [self.chunk_file(name, chunk) for name, part in parts for chunk in self._read(name, rows, part)]
        self.require_unchanged()
        if lost:
            raise DamagedCache(self.path, f"it has missing, cut or corrupt chunks: {some(lost)}")
        return values

    def prefetch(self, layers: Sequence[str], rows: np.ndarray, view: int = 0) -> None:
        """Have the system start reading these rows from disk, where it takes such hints. `features` finds any fault."""
        if not isinstance(self.path, Path) or not hasattr(os, "posix_fadvise"):
            return
        for name in choose_layers(self.shapes, layers, self.path):
            for chunk in np.unique(rows // self.layouts[name].chunk_rows):
                path = self.path / chunk_file(view_name(name, view), chunk, len(self.shapes[name]))
                with suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def salvage(self, layer: str, rows: np.ndarray) -> np.ndarray:
        """[rows, ...] float32, with NaN where a chunk is missing or fails its checksum."""
        values = np.empty((len(rows), *self.shapes[layer]), np.float32)
        self._read(layer, rows, values)
        return values

    def intact_rows(self, chunks: Iterable[np.ndarray] | None = None) -> np.ndarray:
        """[images] bool: the rows, of these chunks or of all, that every layer holds. Reads a chunk at a time."""
        intact = np.zeros(len(self.dataset), bool)
        for rows in chunk_rows(len(self.dataset)) if chunks is None else chunks:
            intact[rows] = True
            for layer, layout in self.layouts.items():
                for part in layout.chunks(rows):
                    intact[part] &= finite_rows(self.salvage(layer, part))
        return intact

    def chunk_file(self, layer: str, chunk: int) -> str:
        return chunk_file(layer, chunk, len(self.shapes[layer]))

    def require_unchanged(self) -> None:
        """Another command may have put a new cache in this place, whose rows would not match the labels in hand."""
        if read_record(self.path)["identity"] != self.identity:
            raise PairspaceError(f"The cache {self.path} was replaced while it was in use. Run the command again.")

    def _read(self, layer: str, rows: np.ndarray, values: np.ndarray) -> list[int]:
        """Fill `values`, and return the chunks that lack any of these rows."""
        order, size = np.argsort(rows, kind="stable"), self.layouts[layer].chunk_rows
        chunks, starts = np.unique(rows[order] // size, return_index=True)

        def copy(part: tuple[int, np.ndarray]) -> bool:
            chunk, places = part
            try:
                block = self._chunk(layer, chunk)[_as_slice(rows[places] % size)].astype(np.float32, copy=False)
            except ValueError:  # a wrong length or checksum
                block = np.full(1, np.nan, np.float32)
            except MemoryError:
                raise
            except Exception as error:  # each protocol's client has errors of its own
                raise unreachable(f"{self.path}/{self.chunk_file(layer, chunk)}", error) from error
            values[places] = block
            return bool(np.isfinite(block).all())

        parts = list(zip(chunks.tolist(), np.split(order, starts[1:]), strict=False))
        whole = ordered_map(copy, parts, _REQUESTS) if is_url(self.path) else map(copy, parts)
        return [chunk for (chunk, _), is_whole in zip(parts, whole, strict=True) if not is_whole]

    def _chunk(self, layer: str, chunk: int) -> np.ndarray:
        """A whole file in a folder is read directly, for speed. zarr reads, or finds fault with, any other."""
        if isinstance(self.path, Path):
            layout, path = self.layouts[layer], self.path / self.chunk_file(layer, chunk)
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                content = file.read(DTYPES[layout.dtype].itemsize * layout.chunk_rows * layout.width)
                if file.read() == google_crc32c.value(content).to_bytes(4, "little"):
                    return np.frombuffer(content, DTYPES[layout.dtype]).reshape(layout.chunk_shape)
        return np.asarray(self.arrays[layer].blocks[chunk])

    def _array(self, name: str) -> zarr.Array:
        array = self.group.get(name)
        if not isinstance(array, zarr.Array):
            raise ValueError(f"{name}/{MARKER} is missing")
        return array

    def _column(self, name: str) -> np.ndarray:
        array = self._array(name)
        if not is_url(self.path) and array.nchunks_initialized < array.nchunks:
            raise ValueError("a chunk is missing")
        return np.asarray(array[...])

    def _layer(self, name: str, rows: int) -> zarr.Array:
        array, layout = self._array(name), self.layouts[name]
        first = f"{name}/{array.metadata.encode_chunk_key((0,) * array.ndim)}"
        found = array.shape, array.chunks, array.dtype, str(array.fill_value), first
        if found != ((rows, *layout.shape), layout.chunk_shape, layout.dtype, "nan", self.chunk_file(name, 0)):
            raise ValueError(f"{name}/{MARKER} describes another array")
        return array


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    """Consecutive rows can be taken without a copy."""
    first, stop = int(indices[0]), int(indices[-1]) + 1
    return slice(first, stop) if stop - first == len(indices) and (indices[1:] > indices[:-1]).all() else indices


def open_cache(cache: PathLike | Cache) -> Cache:
    """Open a finished cache for reading."""
    cache = cache if isinstance(cache, Cache) else Cache(cache)
    if not cache.complete:
        raise PairspaceError(
            f"The cache {cache.path} is unfinished. Run the same `pairspace extract` command to resume it."
        )
    return cache


def cache_identity(dataset: Dataset, fingerprints: Sequence[str], extraction: dict[str, Any]) -> str:
    """A hash of all that decides a cache's contents: labels, image files, weights and preprocessing."""
    record = json.dumps([dataset.digest(), list(fingerprints), extraction], sort_keys=True)
    return hashlib.sha256(record.encode()).hexdigest()


def groups_hash(groups: Sequence[str] | None) -> str | None:
    """Groups stand apart from a cache's identity, so that naming them later leaves its runs valid."""
    return hashlib.sha256(json.dumps(list(groups)).encode()).hexdigest() if groups else None


def chunk_rows(count: int) -> list[np.ndarray]:
    """The row numbers of each chunk of vectors. No layer's chunk lies across two of these."""
    return [np.arange(start, min(start + CHUNK_ROWS, count)) for start in range(0, count, CHUNK_ROWS)]
