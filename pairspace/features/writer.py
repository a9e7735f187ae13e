"""Writing a cache's arrays, so that a kill at any moment loses at most the chunk in hand."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.codecs import Crc32cCodec, ZstdCodec

from pairspace.data.dataset import SPLITS, Dataset
from pairspace.features.cache import Cache
from pairspace.features.layers import Layout, chunk_separator
from pairspace.features.record import GROUPS, IDENTITY, MARKER, new_record, store_record
from pairspace.features.spec import FeatureSpec
from pairspace.storage.files import write_text

_COLUMN_CHUNK_ROWS = 1 << 18


def create_cache(
    folder: Path,
    dataset: Dataset,
    fingerprints: Sequence[str],
    spec: FeatureSpec,
    layouts: Mapping[str, Layout],
    identity: str,
) -> None:
    """Write all of a cache but its features. Chunks that are already there stay."""
    store_record(folder, new_record(dataset, spec, layouts, identity))
    write_column(folder, "image", dataset.images)
    write_column(folder, "sha256", fingerprints)
    write_column(folder, "state", dataset.states)
    write_column(folder, "object", dataset.objects)
    write_column(folder, "split", dataset.splits)
    write_column(folder, "state_name", dataset.vocabulary.states, ["state_name"])
    write_column(folder, "object_name", dataset.vocabulary.objects, ["object_name"])
    write_column(folder, "split_name", SPLITS, ["split_name"])
    write_column(folder, "pairs", dataset.pairs, ["split_name", "state_name", "object_name"])
    if dataset.groups:
        write_column(folder, GROUPS, dataset.groups)
    for layer, layout in layouts.items():
        _write_layer_metadata(folder, layer, layout, len(dataset), identity)


def write_column(
    folder: Path, name: str, column: np.ndarray | Sequence[str], dimensions: Sequence[str] = ("image",)
) -> None:
    """Write an array of labels or names. `dimensions` name its axes, for xarray."""
    values = column if isinstance(column, np.ndarray) else np.array(column, np.dtypes.StringDType())
    (folder / name / MARKER).unlink(missing_ok=True)  # zarr's own way to replace an array empties its folder
    array = zarr.create_array(
        folder / name,
        shape=values.shape,
        chunks=(min(len(values), _COLUMN_CHUNK_ROWS), *values.shape[1:]),
        dtype=values.dtype,
        compressors=[ZstdCodec(level=1), Crc32cCodec()],
        dimension_names=dimensions,
        config={"write_empty_chunks": True},
        zarr_format=3,
    )
    array[...] = values


def write_rows(cache: Cache, rows: np.ndarray, features: Mapping[str, np.ndarray]) -> None:
    """Write consecutive rows of these layers, which must make up whole chunks."""
    cache.require_unchanged()  # a cluster's job may outlive the command that holds the lock
    for layer, values in features.items():
        cache.arrays[layer][int(rows[0]) : int(rows[-1]) + 1] = values


def amend_record(cache: Cache, **changes: Any) -> None:
    """Change entries of the record. If they already have these values, nothing is written."""
    amended = cache.record | changes
    if amended != cache.record:
        cache.record = store_record(Path(cache.path), amended)


def _write_layer_metadata(folder: Path, layer: str, layout: Layout, rows: int, identity: str) -> None:
    axes = len(layout.shape)
    inner_dimensions = [f"{layer}_axis{axis}" for axis in range(1, axes)]
    array = zarr.create_array(
        {},  # in memory: zarr would delete the chunks of an array that it replaces
        shape=(rows, *layout.shape),
        chunks=layout.chunk_shape,
        chunk_key_encoding={"name": "default", "separator": chunk_separator(axes)},
        dtype=layout.dtype,
        fill_value=np.nan,  # zarr reads a missing chunk as its fill value
        compressors=[Crc32cCodec()],
        dimension_names=["image", *inner_dimensions, f"{layer}_channel"],
        attributes={IDENTITY: identity},
    )
    metadata = array.metadata.to_buffer_dict(default_buffer_prototype())[MARKER]
    write_text(folder / layer / MARKER, metadata.to_bytes().decode())
