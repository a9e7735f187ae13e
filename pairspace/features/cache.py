"""Opening and reading a cache. docs/formats.md describes the format."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import fsspec
import google_crc32c
import numpy as np
import zarr
from zarr.buffer import cpu
from zarr.storage import MemoryStore

from pairspace.data import SPLITS, Dataset, Vocabulary, read_dataset
from pairspace.data.benchmarks import read_pair_lists
from pairspace.errors import PairspaceError, first_line, look_up, some
from pairspace.features.layers import (
    DTYPES,
    THUMBNAIL,
    choose_layers,
    chunk_file,
    chunk_rows,
    finite_rows,
    view_name,
)
from pairspace.features.record import (
    GROUPS,
    MARKER,
    DamagedCache,
    cache_identity,
    groups_hash,
    read_record,
    recorded_columns,
    recorded_layouts,
    unreachable,
)
from pairspace.features.spec import FeatureSpec
from pairspace.runtime.threads import core_count, ordered_map
from pairspace.shapes import Shape, joined_shape, split_layers
from pairspace.storage.files import PathLike, is_url
from pairspace.upgrade import upgrade_cache_record

if TYPE_CHECKING:
    from pairspace.features.split import Split

_BYTES_FOR_A_THREAD = 1 << 25
_REQUESTS = 16  # at a time, to a URL


class Cache:
    """The features and the labels of a data set, as they are stored.

    Labels are read and checked on opening; features when they are asked for. `path` is a folder or a URL.
    """

    def __init__(self, path: PathLike, mode: Literal["r", "r+"] = "r") -> None:
        self.path: Path | str = str(path).rstrip("/") if is_url(path) else Path(path)
        self.record = upgrade_cache_record(read_record(self.path))
        self.complete: bool = self.record["complete"]
        self.identity: str = self.record["identity"]
        self.spec = FeatureSpec.from_json(self.record["extraction"])
        self.skipped: dict[str, dict[str, str]] = self.record["skipped"]
        self.layouts = recorded_layouts(self.record)
        layers = {layer: layout for layer, layout in self.layouts.items() if layer != THUMBNAIL}
        self.shapes = {layer: layout.shape for layer, layout in layers.items()}  # of a row, channels last
        self.widths = {layer: layout.width for layer, layout in layers.items()}  # the values in a row

        with _as_damage(path, MARKER):
            self.group = zarr.open_group(_zarr_store(self.path), mode=mode, zarr_format=3, use_consolidated=False)
        columns = {}
        for name in recorded_columns(self.record):
            with _as_damage(path, name):
                columns[name] = self._read_column(name)
        self.arrays: dict[str, zarr.Array] = {}
        for layer in self.layouts:
            with _as_damage(path, layer):
                self.arrays[layer] = self._open_layer(layer, len(columns["image"]))
        with _as_damage(path, "its labels"):
            self.fingerprints: list[str] = columns.pop("sha256").tolist()
            self.dataset = self._checked_dataset(columns)

    @property
    def backbone(self) -> str:
        return self.spec.backbone

    def features(
        self, layers: Sequence[str] = (), rows: np.ndarray | None = None, view: int = 0, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Read [rows, ..., channels] float32: the named layers side by side, or the last. View 0 is the plain photo."""
        rows = np.arange(len(self.dataset)) if rows is None else np.asarray(rows)
        names = [view_name(layer, view) for layer in choose_layers(self.shapes, layers, self.path)]
        shapes = self.shapes_of(names)
        values = np.empty((len(rows), *joined_shape(shapes)), np.float32) if out is None else out
        self._read_intact(zip(names, split_layers(values, shapes), strict=True), rows)
        return values

    def split(self, name: str, layers: Sequence[str] = ()) -> "Split":
        """The split train, val or test as a torch `Dataset`, with the named layers, or else the last."""
        from pairspace.features.split import Split  # which imports torch

        return Split(self, name, layers)

    def shapes_of(self, layers: Sequence[str]) -> list[Shape]:
        return [look_up(self.shapes, layer, f"layer in {self.path} named") for layer in layers]

    def thumbnails(self, rows: np.ndarray | None = None) -> np.ndarray | None:
        """Read [rows, values] uint8, or None if the cache has no thumbnails."""
        if THUMBNAIL not in self.layouts:
            return None
        rows = np.arange(len(self.dataset)) if rows is None else rows
        values = np.empty((len(rows), self.layouts[THUMBNAIL].width), np.uint8)
        with np.errstate(invalid="ignore"):  # the NaN of a lost chunk
            self._read_intact([(THUMBNAIL, values)], rows)
        return values

    def prefetch(self, layers: Sequence[str], rows: np.ndarray, view: int = 0) -> None:
        """Have the system start reading these rows from disk, where it takes such hints. `features` finds any fault."""
        if not isinstance(self.path, Path) or not hasattr(os, "posix_fadvise"):
            return
        for layer in choose_layers(self.shapes, layers, self.path):
            for chunk in np.unique(rows // self.layouts[layer].chunk_rows):
                path = self.path / chunk_file(view_name(layer, view), chunk, len(self.shapes[layer]))
                with suppress(OSError), path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def salvage(self, layer: str, rows: np.ndarray) -> np.ndarray:
        """Read [rows, ...] float32, with NaN where a chunk is missing or fails its checksum."""
        values = np.empty((len(rows), *self.layouts[layer].shape), np.float32)
        self._read_into(values, layer, rows)
        return values

    def intact_rows(self, chunks: Iterable[np.ndarray] | None = None) -> np.ndarray:
        """Mark the rows, of these chunks or of all, that every layer holds: [images] bool. Reads a chunk at a time."""
        if chunks is None:
            chunks = chunk_rows(len(self.dataset))
        intact = np.zeros(len(self.dataset), bool)
        for rows in chunks:
            intact[rows] = True
            for layer, layout in self.layouts.items():
                for part in layout.chunks(rows):
                    intact[part] &= finite_rows(self.salvage(layer, part))
        return intact

    def chunk_file(self, layer: str, chunk: int) -> str:
        return chunk_file(layer, chunk, len(self.layouts[layer].shape))

    def require_unchanged(self) -> None:
        """Check that no other command has put a new cache in this place, whose rows would not match these labels."""
        if read_record(self.path)["identity"] != self.identity:
            raise PairspaceError(f"The cache {self.path} was replaced while it was in use. Run the command again.")

    def _read_intact(self, parts: Iterable[tuple[str, np.ndarray]], rows: np.ndarray) -> None:
        """Fill each layer's array with these rows. A chunk that lacks any is an error."""
        lost = []
        for layer, values in parts:
            lost += [self.chunk_file(layer, chunk) for chunk in self._read_into(values, layer, rows)]
        self.require_unchanged()
        if lost:
            raise DamagedCache(self.path, f"it has missing, cut or corrupt chunks: {some(lost)}")

    def _read_into(self, values: np.ndarray, layer: str, rows: np.ndarray) -> list[int]:
        """Fill `values` with these rows, and return the chunks that lack any of them."""
        size = self.layouts[layer].chunk_rows
        order = np.argsort(rows, kind="stable")
        numbers, starts = np.unique(rows[order] // size, return_index=True)
        chunks = numbers.tolist()
        places_by_chunk = dict(zip(chunks, np.split(order, starts[1:]), strict=False))

        def copy_chunk(chunk: int) -> bool:
            places = places_by_chunk[chunk]
            try:
                block = self._read_chunk(layer, chunk)[_as_slice(rows[places] % size)].astype(np.float32, copy=False)
            except ValueError:  # a wrong length or checksum
                block = np.full(1, np.nan, np.float32)
            except MemoryError:
                raise
            except Exception as error:  # each protocol's client has errors of its own
                raise unreachable(f"{self.path}/{self.chunk_file(layer, chunk)}", error) from error
            values[places] = block
            return bool(np.isfinite(block).all())

        threads = _REQUESTS if is_url(self.path) else min(core_count(), values.nbytes // _BYTES_FOR_A_THREAD)
        intact = ordered_map(copy_chunk, chunks, threads) if threads > 1 else map(copy_chunk, chunks)
        return [chunk for chunk, is_intact in zip(chunks, intact, strict=True) if not is_intact]

    def _read_chunk(self, layer: str, chunk: int) -> np.ndarray:
        """Read an intact file in a folder directly, for speed. zarr reads, or finds fault with, any other."""
        if isinstance(self.path, Path):
            layout = self.layouts[layer]
            path = self.path / self.chunk_file(layer, chunk)
            with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
                content = file.read(layout.chunk_bytes)
                if file.read() == google_crc32c.value(content).to_bytes(4, "little"):
                    return np.frombuffer(content, DTYPES[layout.dtype]).reshape(layout.chunk_shape)
        return np.asarray(self.arrays[layer].blocks[chunk])

    def _open_array(self, name: str) -> zarr.Array:
        array = self.group.get(name)
        if not isinstance(array, zarr.Array):
            raise ValueError(f"{name}/{MARKER} is missing")
        return array

    def _read_column(self, name: str) -> np.ndarray:
        array = self._open_array(name)
        if not is_url(self.path) and array.nchunks_initialized < array.nchunks:
            raise ValueError("a chunk is missing")
        return np.asarray(array[...])

    def _open_layer(self, layer: str, rows: int) -> zarr.Array:
        array = self._open_array(layer)
        layout = self.layouts[layer]
        first_chunk = array.metadata.encode_chunk_key((0,) * array.ndim)
        found = (array.shape, array.chunks, array.dtype, str(array.fill_value), f"{layer}/{first_chunk}")
        expected = ((rows, *layout.shape), layout.chunk_shape, layout.dtype, "nan", self.chunk_file(layer, 0))
        if found != expected:
            raise ValueError(f"{layer}/{MARKER} describes another array")
        return array

    def _checked_dataset(self, columns: dict[str, np.ndarray]) -> Dataset:
        """Build the data set from its columns, and check it against the hashes in the record."""
        dataset = Dataset(
            Path(self.record["image_root"]),
            Vocabulary(tuple(columns["state_name"].tolist()), tuple(columns["object_name"].tolist())),
            tuple(columns.pop("image").tolist()),  # popped, so that millions of names are not held twice
            columns["state"],
            columns["object"],
            columns["split"],
            columns["pairs"],
            tuple(columns[GROUPS].tolist()) if GROUPS in columns else None,
            default_split=bool(self.record.get("default_split")),
        )
        if (
            tuple(columns["split_name"].tolist()) != SPLITS
            or cache_identity(dataset, self.fingerprints, self.record["extraction"]) != self.identity
            or groups_hash(dataset.groups) != self.record.get("groups")
        ):
            raise ValueError("they differ from those it was written with")
        return dataset


Data = PathLike | Dataset | Cache  # a data set, or a cache of one


def open_cache(cache: PathLike | Cache) -> Cache:
    """Open a finished cache for reading."""
    if not isinstance(cache, Cache):
        cache = Cache(cache)
    if not cache.complete:
        raise PairspaceError(
            f"The cache {cache.path} is unfinished. Run the same `pairspace extract` command to resume it."
        )
    return cache


def is_cache(source: Data) -> bool:
    if isinstance(source, Cache | Dataset):
        return isinstance(source, Cache)
    return is_url(source) or Path(source, MARKER).is_file() or Path(source, "pairs", MARKER).is_file()


def read_either(source: Any, **layout: Any) -> tuple[Dataset, Cache | None]:
    """Read a data set, or open a cache of one. `layout` is for `read_dataset`."""
    if not is_cache(source):
        return read_dataset(source, **layout), None
    cache = open_cache(source)
    return cache.dataset, cache


def read_pairs(source: Data) -> tuple[Vocabulary, np.ndarray]:
    """Read a vocabulary and its [splits, states, objects] pair lists. A folder of the three lists alone will do."""
    if not isinstance(source, Dataset | Cache):
        lists = [Path(source, f"{split}_pairs.txt") for split in SPLITS]
        if all(path.is_file() for path in lists):
            return read_pair_lists(lists)
    dataset, _ = read_either(source)
    return dataset.vocabulary, dataset.pairs


@contextmanager
def _as_damage(cache: PathLike, part: str) -> Iterator[None]:
    """Report any failure to read this part of a cache as damage."""
    try:
        yield
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # zarr's codecs and parsers raise many kinds
        raise DamagedCache(cache, f"{part} cannot be trusted ({first_line(error)})") from error


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    """Turn consecutive indices into a slice, which takes their rows without a copy."""
    first = int(indices[0])
    stop = int(indices[-1]) + 1
    if stop - first == len(indices) and (indices[1:] > indices[:-1]).all():
        return slice(first, stop)
    return indices


def _zarr_store(place: Path | str) -> Any:
    if isinstance(place, Path):
        return place.absolute()  # zarr miscounts the chunks of a folder whose whole path is "c"
    if "::" in place:  # a chained URL: fsspec's caches fail under zarr's event loop, and tar under threads
        return MemoryStore(_FilesOnDemand(place), read_only=True)
    return place


class _FilesOnDemand(dict[str, Any]):
    """A mapping that holds nothing, and reads each file that it is asked for."""

    def __init__(self, url: str) -> None:
        self.files = fsspec.get_mapper(url)

    def __missing__(self, name: str) -> Any:
        return cpu.Buffer.from_bytes(self.files[name])
