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
from pairspace.features.layers import choose_layers, view_name
from pairspace.features.record import COLUMNS, GROUPS, MARKER, DamagedCache, read_record, unreachable
from pairspace.runtime.cores import ordered_map
from pairspace.storage.files import PathLike, is_url

CHUNK_ROWS = 256
_REQUESTS = 16  # at a time, to a URL


class Cache:
    """Labels are read and checked on opening; features when they are asked for. `path` is a folder or a URL."""

    def __init__(self, path: PathLike, mode: Literal["r", "r+"] = "r") -> None:
        self.path: Path | str = str(path).rstrip("/") if is_url(path) else Path(path)
        self.record = record = read_record(self.path)
        self.complete: bool = record["complete"]
        self.identity: str = record["identity"]
        self.extraction: dict[str, Any] = record["extraction"]
        self.skipped: dict[str, dict[str, str]] = record["skipped"]
        self.widths: dict[str, int] = dict(record["layers"])
        place = MARKER
        try:
            self.group = zarr.open_group(self.path, mode=mode, zarr_format=3, use_consolidated=False)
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
            self.dataset = Dataset(Path(record["image_root"]), vocabulary, tuple(images), *labels, groups)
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
        """[rows, width] float32: the named layers side by side, or the last layer. View 0 is the plain photo."""
        rows = np.arange(len(self.dataset)) if rows is None else np.asarray(rows)
        names = [view_name(name, view) for name in choose_layers(self.widths, layers, self.path)]
        edges = np.cumsum([look_up(self.widths, name, f"layer in {self.path} named") for name in names])
        values = np.empty((len(rows), edges[-1]), np.float32) if out is None else out
        parts = zip(names, np.split(values, edges[:-1], axis=1), strict=True)
        lost = [chunk_file(name, chunk) for name, part in parts for chunk in self._read(name, rows, part)]
        self.require_unchanged()
        if lost:
            raise DamagedCache(self.path, f"it has missing, cut or corrupt chunks: {some(lost)}")
        return values

    def prefetch(self, layers: Sequence[str], rows: np.ndarray, view: int = 0) -> None:
        """Have the system start reading these rows from disk, where it takes such hints. `features` finds any fault."""
        if not isinstance(self.path, Path) or not hasattr(os, "posix_fadvise"):
            return
        for name in choose_layers(self.widths, layers, self.path):
            for chunk in np.unique(rows // CHUNK_ROWS):
                with suppress(OSError), (self.path / chunk_file(view_name(name, view), chunk)).open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def salvage(self, layer: str, rows: np.ndarray) -> np.ndarray:
        """[rows, width] float32, with NaN where a chunk is missing or fails its checksum."""
        values = np.empty((len(rows), self.widths[layer]), np.float32)
        self._read(layer, rows, values)
        return values

    def intact_rows(self, chunks: Iterable[np.ndarray] | None = None) -> np.ndarray:
        """[images] bool: the rows, of these chunks or of all, that every layer holds. Reads a chunk at a time."""
        intact = np.zeros(len(self.dataset), bool)
        for rows in chunk_rows(len(self.dataset)) if chunks is None else chunks:
            intact[rows] = np.all([np.isfinite(self.salvage(layer, rows)).all(axis=1) for layer in self.widths], axis=0)
        return intact

    def require_unchanged(self) -> None:
        """Another command may have put a new cache in this place, whose rows would not match the labels in hand."""
        if read_record(self.path)["identity"] != self.identity:
            raise PairspaceError(f"The cache {self.path} was replaced while it was in use. Run the command again.")

    def _read(self, layer: str, rows: np.ndarray, values: np.ndarray) -> list[int]:
        """Fill `values`, and return the chunks that lack any of these rows."""
        order = np.argsort(rows, kind="stable")
        chunks, starts = np.unique(rows[order] // CHUNK_ROWS, return_index=True)

        def copy(part: tuple[int, np.ndarray]) -> bool:
            chunk, places = part
            try:
                block = self._chunk(layer, chunk)[rows[places] % CHUNK_ROWS]
            except ValueError:  # a wrong length or checksum
                block = np.full(1, np.nan, np.float32)
            except MemoryError:
                raise
            except Exception as error:  # each protocol's client has errors of its own
                raise unreachable(f"{self.path}/{chunk_file(layer, chunk)}", error) from error
            values[places] = block
            return bool(np.isfinite(block).all())

        parts = list(zip(chunks.tolist(), np.split(order, starts[1:]), strict=False))
        whole = ordered_map(copy, parts, _REQUESTS) if is_url(self.path) else map(copy, parts)
        return [chunk for (chunk, _), is_whole in zip(parts, whole, strict=True) if not is_whole]

    def _chunk(self, layer: str, chunk: int) -> np.ndarray:
        """A whole file in a folder is read directly, for speed. zarr reads, or finds fault with, any other."""
        if isinstance(self.path, Path):
            with suppress(FileNotFoundError), (self.path / chunk_file(layer, chunk)).open("rb", buffering=0) as file:
                content = file.read(4 * CHUNK_ROWS * self.widths[layer])
                if file.read() == google_crc32c.value(content).to_bytes(4, "little"):
                    return np.frombuffer(content, "<f4").reshape(CHUNK_ROWS, -1)
        return np.asarray(self.arrays[layer].blocks[chunk, 0])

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
        array, width = self._array(name), self.widths[name]
        found = array.shape, array.chunks, array.dtype, str(array.fill_value), array.metadata.encode_chunk_key((0, 0))
        if found != ((rows, width), (CHUNK_ROWS, width), np.float32, "nan", "c/0/0"):
            raise ValueError(f"{name}/{MARKER} describes another array")
        return array


def chunk_file(layer: str, chunk: int) -> str:
    return f"{layer}/c/{chunk}/0"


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
    """The row numbers of each chunk."""
    return [np.arange(start, min(start + CHUNK_ROWS, count)) for start in range(0, count, CHUNK_ROWS)]
