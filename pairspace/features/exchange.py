"""Moving features that already exist: in from other programs, out to them, and from several caches into one."""

import hashlib
import logging
import os
import zipfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from pairspace.data import SPLITS, Dataset, read_dataset
from pairspace.data.images import PHOTO_ENDING
from pairspace.data.paths import loose_name, plain_path
from pairspace.data.splits import with_stored_split
from pairspace.errors import PairspaceError, located, some
from pairspace.features.cache import Cache, open_cache
from pairspace.features.folder import hold_cache_folder
from pairspace.features.layers import (
    THUMBNAIL,
    THUMBNAIL_LAYOUT,
    Layout,
    choose_layers,
    choose_layout,
    count_views,
    finite_rows,
    part_name,
    plain_layers,
    view_name,
)
from pairspace.features.spec import FeatureSpec
from pairspace.features.writer import write_rows
from pairspace.shapes import joined_shape
from pairspace.storage.files import PathLike
from pairspace.storage.ownership import lone_file
from pairspace.storage.torch_files import load_torch
from pairspace.storage.unpickle import load_npz, load_pickle

log = logging.getLogger(__name__)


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
    spec = FeatureSpec(
        backbone=backbone,
        features_sha256=_check_and_hash(features, dataset, layout),
        shape=None if layout.is_float32_vector else layout.shape,
        dtype=dtype,
    )
    with hold_cache_folder(out, overwrite) as folder:
        folder.require_no_other(spec)
        if folder.current and not overwrite:
            dataset = with_stored_split(dataset, folder.current.dataset)
        no_fingerprints = [""] * len(dataset)
        cache = folder.begin(dataset, no_fingerprints, spec, {"features": layout})
        for rows in layout.chunks(np.arange(len(dataset))):
            write_rows(cache, rows, {"features": np.asarray(features[rows], np.float32)})
        return folder.finish(cache, dataset, {})


def _check_and_hash(features: np.ndarray, dataset: Dataset, layout: Layout) -> str:
    """Hash the features as float32, and refuse values that the layout's type cannot hold."""
    digest = hashlib.sha256()
    limits = np.finfo(layout.dtype)
    largest = 0.0
    for rows in layout.chunks(np.arange(len(dataset))):  # `features` may be a file larger than memory
        chunk = np.asarray(features[rows])
        finite = finite_rows(chunk)
        if not finite.all():
            row = rows[finite.argmin()]
            raise PairspaceError(
                f"Row {row} of the features ({dataset.images[row]}) has NaN or infinity. Compute it again."
            )
        peaks = np.abs(chunk, dtype=np.float64).reshape(len(rows), -1).max(axis=1)
        largest = max(largest, float(peaks.max()))
        if largest > float(limits.max):
            row = rows[peaks.argmax()]
            raise PairspaceError(
                f"Row {row} of the features ({dataset.images[row]}) reaches {largest:,.7g}, and {layout.dtype} holds "
                f"at most {float(limits.max):,.7g}. {_range_remedy(largest)}"
            )
        digest.update(np.ascontiguousarray(chunk, np.float32).data)
    if 0 < largest < float(limits.smallest_normal):
        raise PairspaceError(
            f"The features reach only {largest:.3g}, too little for {layout.dtype}. {_range_remedy(largest)}"
        )
    return digest.hexdigest()


def _range_remedy(largest: float) -> str:
    """What to do with features of this size, which their type cannot hold."""
    limits = np.finfo(np.float32)
    if float(limits.smallest_normal) <= largest <= float(limits.max):
        return "Use --dtype float32."
    return "Divide all the features by one number, so that they are near 1."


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
    path = Path(file)
    dataset = read_dataset(dataset)
    features, names = _read_features(path)
    if not isinstance(features, np.ndarray) or features.ndim < 2 or features.dtype.kind not in "fiu":
        raise PairspaceError(f"{path} does not hold a matrix of numbers. Give one row of features for each image.")
    if names is not None:
        features = features[_rows_by_name(path, names, features, dataset)]
    with located(f"Importing {path}"):
        return write_cache(out, dataset, features, backbone or f"features of {path.name}", overwrite, dtype)


def _read_features(path: Path) -> tuple[Any, list[str] | None]:
    """Read a file's features, and the name of each row's image if the format has names."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return load_pickle(path), None
    contents = load_npz(path, ("features", "files", "image")) if suffix == ".npz" else load_torch(path)
    names = contents.get("files", contents.get("image")) if isinstance(contents, dict) else None
    if not np.iterable(names) or "features" not in contents:
        raise PairspaceError(f"{path} lacks `features`, or the images' names in `files` or `image`. Save it with both.")
    features = contents["features"]
    if hasattr(features, "detach"):  # a tensor
        is_double = features.element_size() == 8  # its values may lie outside float32's range
        features = (features if is_double else features.float()).detach().numpy()
    return features, [os.fsdecode(name) if isinstance(name, bytes) else str(name) for name in names]


def _rows_by_name(path: Path, names: list[str], features: np.ndarray, dataset: Dataset) -> list[int]:
    """Choose the row of `features` for each image of the data set."""
    if len(names) != len(features):
        raise PairspaceError(f"{path} has {len(features):,} rows of features and {len(names):,} names. Save it again.")
    matches = _matching_rows(names, dataset.images)
    absent = [image for image, rows in zip(dataset.images, matches, strict=True) if not rows]
    if absent:
        raise PairspaceError(
            f"{path} has no features for {len(absent):,} images: {some(absent, 3)}. Its names, such as "
            f"{some(names[:1])}, must be spelled as the data set's are."
        )
    owners: dict[int, str] = {}
    for image, rows in zip(dataset.images, matches, strict=True):
        first = rows[0]
        if any((features[row] != features[first]).any() for row in rows[1:]):
            raise PairspaceError(f"{path} has different features for {image} in rows {some(rows)}. Keep one.")
        if owners.setdefault(first, image) != image:
            raise PairspaceError(f"{path}: {names[first]} could be {owners[first]} or {image}. Give exact names.")
    used = {row for rows in matches for row in rows}
    if unused := len(names) - len(used):
        log.info(f"{unused:,} rows of {path} are for images that the data set does not list, and are left out.")
    return [rows[0] for rows in matches]


def _matching_rows(names: Sequence[str], images: Sequence[str]) -> list[list[int]]:
    """List the rows that name each image. An exact name wins; otherwise any spelling that a table may use will do."""
    exact = defaultdict(list)
    loose = defaultdict(list)
    for row, name in enumerate(names):
        exact[name.replace("\\", "/")].append(row)
        loose[loose_name(plain_path(name))].append(row)
    matches = []
    for image in images:
        if image in exact:
            matches.append(exact[image])
        else:
            name = loose_name(plain_path(image))
            matches.append(loose[name] or loose[PHOTO_ENDING.sub("", name)])
    return matches


def export_features(cache: PathLike | Cache, out: PathLike, overwrite: bool = False) -> None:
    """Write a `.npz` that needs no pickle: every plain layer, `features` for the last, and the labels."""
    cache = open_cache(cache)
    usual = choose_layers(cache.shapes, (), cache.path)
    last = usual[-1]
    members = {layer: [layer] for layer in plain_layers(cache.shapes) if layer != last}
    members["features"] = [layer for layer in usual if cache.shapes[layer][:-1] == cache.shapes[last][:-1]]
    dataset = cache.dataset
    labels: dict[str, Any] = {
        "pairs": dataset.pairs,
        "backbone": cache.backbone,
        "image": dataset.images,
        "state": dataset.states,
        "object": dataset.objects,
        "split": dataset.splits,
        "state_name": dataset.vocabulary.states,
        "object_name": dataset.vocabulary.objects,
        "split_name": SPLITS,
    }
    if dataset.groups:
        labels["group"] = dataset.groups
    with lone_file(Path(out), overwrite, "a .npz of features", _is_export) as temporary:
        with temporary.open("wb") as file:
            np.savez(file, **labels)
        with zipfile.ZipFile(temporary, "a") as archive:
            for name, layers in members.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_npy(member, cache, layers)


def _write_npy(file: IO[bytes], cache: Cache, layers: list[str]) -> None:
    """Write layers side by side, in their stored type. They go a chunk at a time, as they may not fit in memory."""
    layouts = [cache.layouts[layer] for layer in layers]
    dtype = np.result_type(*[layout.dtype for layout in layouts])
    shape = (len(cache.dataset), *joined_shape(cache.shapes_of(layers)))
    np.lib.format.write_array_header_1_0(file, {"descr": dtype.str, "fortran_order": False, "shape": shape})
    for rows in layouts[0].chunks(np.arange(len(cache.dataset))):
        file.write(cache.features(layers, rows).astype(dtype, copy=False).tobytes())


def _is_export(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"features.npy", "backbone.npy", "pairs.npy", "split_name.npy"} <= set(archive.namelist())
    return False


def join_caches(caches: Sequence[PathLike | Cache], out: PathLike, overwrite: bool = False) -> Cache:
    """Put several caches of one data set side by side.

    Their layers are copied into a new cache, as `1_stage4`, `2_stage12` and so on.
    """
    parts = [open_cache(cache) for cache in caches]
    if len(parts) < 2 or any(part.spec.parts for part in parts):
        raise PairspaceError("Give two or more caches to join, none of them itself joined.")
    reference = max(parts, key=lambda part: any(part.fingerprints))  # imported features have no fingerprints
    for part in parts:
        other_photos = any(part.fingerprints) and part.fingerprints != reference.fingerprints
        if other_photos or part.dataset.digest() != reference.dataset.digest():
            raise PairspaceError(
                f"{part.path} and {reference.path} differ in their photos, labels or splits, so their rows do not "
                "match. Extract both from the data set as it now is."
            )
    sources = {}
    layouts = {}
    for number, part in enumerate(parts, 1):
        for layer in plain_layers(part.shapes):
            for view in range(1 + count_views(part.layouts, [layer])):
                name = part_name(view_name(layer, view), number)
                sources[name] = (part, layer, view)
                layouts[name] = part.layouts[layer]
    thumbnails = next((part.thumbnails() for part in parts if THUMBNAIL in part.layouts), None)
    if thumbnails is not None:
        layouts[THUMBNAIL] = THUMBNAIL_LAYOUT
    spec = FeatureSpec(backbone=" + ".join(part.backbone for part in parts), parts=tuple(part.spec for part in parts))
    groups = next((part.dataset.groups for part in parts if part.dataset.groups), None)
    dataset = replace(reference.dataset, groups=groups)

    with hold_cache_folder(out, overwrite) as folder:
        if any(Path(part.path).resolve() == folder.path for part in parts):
            raise PairspaceError(f"{out} is one of the caches to join. Choose another --out.")
        folder.require_no_other(spec)
        cache = folder.begin(dataset, reference.fingerprints, spec, layouts)
        for name, (part, layer, view) in sources.items():
            for rows in layouts[name].chunks(np.arange(len(dataset))):
                write_rows(cache, rows, {name: part.features([layer], rows, view)})
        if thumbnails is not None and THUMBNAIL in cache.layouts:
            write_rows(cache, np.arange(len(dataset)), {THUMBNAIL: thumbnails})
        return folder.finish(cache, dataset, reference.skipped)
