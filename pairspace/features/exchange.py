"""Features in from other programs, and out to them."""

import logging
import os
import zipfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from pairspace.data import SPLITS, Dataset, read_dataset
from pairspace.data.photo_files import PHOTO_ENDING
from pairspace.data.readers.photo_table import loose_name, plain_path
from pairspace.errors import PairspaceError, located, some
from pairspace.features.cache import Cache, open_cache
from pairspace.features.layers import choose_layers, joined_shape, plain_layers
from pairspace.features.writer import write_cache
from pairspace.storage.files import PathLike, atomic
from pairspace.storage.ownership import require_replaceable
from pairspace.storage.pickles import load_npz, load_pickle
from pairspace.storage.torch_files import load_torch

log = logging.getLogger(__name__)


def import_features(
    file: PathLike,
    dataset: PathLike | Dataset,
    out: PathLike,
    backbone: str | None = None,
    overwrite: bool = False,
    dtype: str = "float32",
) -> Cache:
    """Make a cache from features made elsewhere. `backbone` labels them in every result.

    A `.npy` has one row for each row of the data set, in its order. A `.npz` with `features` and `image`,
    or a torch-saved {features, files}, is matched by name. A row is a vector, or an array with its channels last.
    """
    path, dataset = Path(file), read_dataset(dataset)
    features, names = _read(path)
    if not isinstance(features, np.ndarray) or features.ndim < 2 or features.dtype.kind not in "fiu":
        raise PairspaceError(f"{path} does not hold a matrix of numbers. Give one row of features for each image.")
    if names is not None:
        features = features[_rows_by_name(path, names, features, dataset)]
    with located(f"Importing {path}"):
        return write_cache(out, dataset, features, backbone or f"features of {path.name}", overwrite, dtype)


def export_features(cache: PathLike | Cache, out: PathLike, overwrite: bool = False) -> None:
    """Write a `.npz` that needs no pickle: every plain layer, `features` for the last, and the labels."""
    cache = open_cache(cache)
    require_replaceable(Path(out), overwrite, "a .npz of features", _is_export)
    dataset = cache.dataset
    usual = choose_layers(cache.shapes, (), cache.path)
    usual = [layer for layer in usual if cache.shapes[layer][:-1] == cache.shapes[usual[-1]][:-1]]
    layers = {layer: [layer] for layer in plain_layers(cache.shapes) if layer != usual[-1]} | {"features": usual}
    arrays: dict[str, Any] = {
        "image": dataset.images,
        "state": dataset.states,
        "object": dataset.objects,
        "split": dataset.splits,
    }
    arrays |= {"state_name": dataset.vocabulary.states, "object_name": dataset.vocabulary.objects, "split_name": SPLITS}
    arrays |= {"group": dataset.groups} if dataset.groups else {}
    with atomic(Path(out)) as temporary:
        with temporary.open("wb") as file:
            np.savez(file, pairs=dataset.pairs, backbone=cache.backbone, **arrays)
        with zipfile.ZipFile(temporary, "a") as archive:
            for name, own in layers.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, cache, own)


def _write_npy(file: IO[bytes], cache: Cache, layers: list[str]) -> None:
    """In the type that they are stored in, and a chunk at a time, since they may be larger than memory."""
    layouts, rows = [cache.layouts[layer] for layer in layers], np.arange(len(cache.dataset))
    dtype, shape = np.result_type(*(each.dtype for each in layouts)), (len(rows), *joined_shape(cache.shapes, layers))
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    for part in layouts[0].chunks(rows):
        file.write(cache.features(layers, part).astype(dtype, copy=False).tobytes())


def _is_export(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"features.npy", "backbone.npy", "pairs.npy", "split_name.npy"} <= set(archive.namelist())
    return False


def _read(path: Path) -> tuple[Any, list[str] | None]:
    if path.suffix.lower() == ".npy":
        return load_pickle(path), None
    held = load_npz(path, ("features", "files", "image")) if path.suffix.lower() == ".npz" else load_torch(path)
    names = held.get("files", held.get("image")) if isinstance(held, dict) else None
    if not np.iterable(names) or "features" not in held:
        raise PairspaceError(f"{path} lacks `features`, or the images' names in `files` or `image`. Save it with both.")
    features = held["features"].detach().float().numpy() if hasattr(held["features"], "detach") else held["features"]
    return features, [os.fsdecode(name) if isinstance(name, bytes) else str(name) for name in names]


def _rows_by_name(path: Path, names: list[str], features: np.ndarray, dataset: Dataset) -> list[int]:
    """An exact name wins. Otherwise names may be spelled in any way that a table's may."""
    if len(names) != len(features):
        raise PairspaceError(f"{path} has {len(features):,} rows of features and {len(names):,} names. Save it again.")
    exact, loose = defaultdict(list), defaultdict(list)
    for row, name in enumerate(names):
        exact[name.replace("\\", "/")].append(row)
        loose[loose_name(plain_path(name))].append(row)
    found = [
        exact.get(image) or loose.get(key := loose_name(plain_path(image))) or loose[PHOTO_ENDING.sub("", key)]
        for image in dataset.images
    ]
    if absent := [image for image, rows in zip(dataset.images, found, strict=True) if not rows]:
        raise PairspaceError(
            f"{path} has no features for {len(absent):,} images: {some(absent, 3)}. Its names, such as "
            f"{some(names[:1])}, must be spelled as the data set's are."
        )
    owners: dict[int, str] = {}
    for image, (first, *others) in zip(dataset.images, found, strict=True):
        if any((features[row] != features[first]).any() for row in others):
            raise PairspaceError(
                f"{path} has different features for {image} in rows {some([first, *others])}. Keep one."
            )
        if owners.setdefault(first, image) != image:
            raise PairspaceError(f"{path}: {names[first]} could be {owners[first]} or {image}. Give exact names.")
    if unused := len(names) - len({row for rows in found for row in rows}):
        log.info(f"{unused:,} rows of {path} are for images that the data set does not list, and are left out.")
    return [rows[0] for rows in found]
