"""Reading a cache. docs/formats.md describes the format."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import zarr

from pairspace.data.dataset import Dataset, Vocabulary
from pairspace.errors import PairspaceError, first_line, look_up, some
from pairspace.features.layers import choose_layers, view_name
from pairspace.files import PathLike, check_format

FORMAT_VERSION = 1
CHUNK_ROWS = 256
MARKER = "zarr.json"


class DamagedCache(PairspaceError):
    """A cache of ours whose labels or metadata cannot be trusted, so that no row can be kept."""


class Cache:
    """Labels are read and checked on opening; features when they are asked for."""

    def __init__(self, path: PathLike, mode: Literal["r", "r+"] = "r") -> None:
        self.path = Path(path)
        if not (self.path / MARKER).is_file():
            problem = "is not a feature cache" if self.path.exists() else "does not exist"
            raise PairspaceError(f"{path} {problem}. Make one with `pairspace extract DATASET --out CACHE`.")
        try:
            self.group = zarr.open_group(self.path, mode=mode, zarr_format=3, use_consolidated=False)
        except Exception as error:
            raise PairspaceError(
                f"{self.path / MARKER} cannot be read ({first_line(error)}). If this was a cache, "
                "delete it and run `pairspace extract` again."
            ) from error
        attributes: dict[str, Any] = self.group.attrs.asdict()
        check_format(attributes, "cache", FORMAT_VERSION, self.path)
        try:
            self.complete: bool = attributes["complete"]
            self.identity: str = attributes["identity"]
            self.extraction: dict[str, Any] = attributes["extraction"]
            self.skipped: dict[str, dict[str, str]] = attributes["skipped"]
            self.widths: dict[str, int] = dict(attributes["layers"])
            self.fingerprints: list[str] = self._column("sha256").tolist()
            self.dataset = Dataset(
                Path(attributes["image_root"]),
                Vocabulary(*(tuple(self._column(name).tolist()) for name in ("state_name", "object_name"))),
                tuple(self._column("image").tolist()),
                self._column("state"),
                self._column("object"),
                self._column("split"),
                self._column("pairs"),
            )
            self.arrays = {layer: self._array(layer) for layer in self.widths}
            if cache_identity(self.dataset, self.fingerprints, self.extraction) != self.identity:
                raise ValueError("its labels or its record differ from those it was written with")
            if any(array.shape != (len(self.dataset), self.widths[name]) for name, array in self.arrays.items()):
                raise ValueError("a layer has the wrong shape")
        except Exception as error:  # zarr's codecs and parsers raise many kinds
            raise DamagedCache(
                f"The cache {path} is damaged: {first_line(error)}. "
                "Run the same `pairspace extract` command with --overwrite to make it again."
            ) from error

    @property
    def backbone(self) -> str:
        return str(self.extraction["backbone"])

    def features(self, layers: Sequence[str] = (), rows: np.ndarray | None = None, view: int = 0) -> np.ndarray:
        """[rows, width] float32: the named layers side by side, or the last layer. View 0 is the plain photo."""
        rows = np.arange(len(self.dataset)) if rows is None else np.asarray(rows)
        parts = []
        for layer in (view_name(name, view) for name in choose_layers(self.widths, layers, self.path)):
            look_up(self.widths, layer, f"layer in {self.path} named")
            parts.append(self.salvage(layer, rows))
            lost = rows[~np.isfinite(parts[-1]).all(axis=1)]
            if len(lost):
                files = (f"{layer}/c/{chunk}/0" for chunk in np.unique(lost // CHUNK_ROWS))
                raise PairspaceError(
                    f"The cache {self.path} has missing, cut or corrupt chunks: {some(files)}. "
                    "Run the same `pairspace extract` command again, which repairs only those."
                )
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def salvage(self, layer: str, rows: np.ndarray) -> np.ndarray:
        """[rows, width] float32, with NaN where a chunk is missing or fails its checksum."""
        values = np.full((len(rows), self.widths[layer]), np.nan, np.float32)
        order = np.argsort(rows, kind="stable")
        chunks, starts = np.unique(rows[order] // CHUNK_ROWS, return_index=True)
        for chunk, places in zip(chunks.tolist(), np.split(order, starts[1:]), strict=False):
            try:
                block = np.asarray(self.arrays[layer].blocks[chunk, 0])
            except ValueError:
                continue
            values[places] = block[rows[places] % CHUNK_ROWS]
        return values

    def intact_rows(self) -> np.ndarray:
        """[images] bool: the rows that every layer holds. Reads the whole cache, a chunk at a time."""
        intact = np.ones(len(self.dataset), bool)
        for rows in chunk_rows(len(self.dataset)):
            for layer in self.widths:
                intact[rows] &= np.isfinite(self.salvage(layer, rows)).all(axis=1)
        return intact

    def _array(self, name: str) -> zarr.Array:
        array = self.group.get(name)
        if not isinstance(array, zarr.Array):
            raise ValueError(f"its array {name!r} is missing")
        return array

    def _column(self, name: str) -> np.ndarray:
        return np.asarray(self._array(name)[...])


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


def chunk_rows(count: int) -> list[np.ndarray]:
    """The row numbers of each chunk."""
    return [np.arange(start, min(start + CHUNK_ROWS, count)) for start in range(0, count, CHUNK_ROWS)]
