"""Features in from other programs, and out to them."""

import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data import SPLITS, Dataset, read_dataset
from pairspace.data.pickles import load_pickle
from pairspace.data.torch_files import load_torch
from pairspace.errors import PairspaceError, first_line, located, some
from pairspace.features.cache import Cache, open_cache
from pairspace.features.layers import plain_layers
from pairspace.features.writer import write_cache
from pairspace.files import PathLike, atomic
from pairspace.ownership import (
    require_replaceable,
)


def import_features(
    file: PathLike, dataset: PathLike | Dataset, out: PathLike, backbone: str | None = None, overwrite: bool = False
) -> Cache:
    """Make a cache from features made elsewhere. `backbone` labels them in every result.

    A `.npy` has one row for each row of the data set, in its order. A `.npz` with `features` and `image`,
    or a torch-saved {features, files}, is matched by name.
    """
    path, dataset = Path(file), read_dataset(dataset)
    features, names = _read(path)
    if not isinstance(features, np.ndarray) or features.ndim != 2 or features.dtype.kind not in "fiu":
        raise PairspaceError(f"{path} does not hold a matrix of numbers. Give one row of features for each image.")
    if names is not None:
        features = features[_rows_by_name(path, names, len(features), dataset)]
    with located(f"Importing {path}"):
        return write_cache(out, dataset, features, backbone or f"features of {path.name}", overwrite)


def export_features(cache: PathLike | Cache, out: PathLike, overwrite: bool = False) -> None:
    """Write a `.npz` that needs no pickle: every plain layer, `features` for the last, and the labels."""
    cache = open_cache(cache)
    require_replaceable(Path(out), overwrite, "a .npz of features", _is_export)
    dataset = cache.dataset
    arrays: dict[str, Any] = {layer: cache.features([layer]) for layer in plain_layers(cache.widths)[:-1]}
    arrays["features"] = cache.features()
    arrays |= {"image": dataset.images, "state": dataset.states, "object": dataset.objects, "split": dataset.splits}
    arrays |= {"state_name": dataset.vocabulary.states, "object_name": dataset.vocabulary.objects, "split_name": SPLITS}
    arrays |= {"group": dataset.groups} if dataset.groups else {}
    with atomic(Path(out)) as temporary, temporary.open("wb") as file:
        np.savez(file, pairs=dataset.pairs, backbone=cache.backbone, **arrays)


def _is_export(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return {"features.npy", "backbone.npy", "pairs.npy", "split_name.npy"} <= set(archive.namelist())
    return False


def _read(path: Path) -> tuple[Any, list[str] | None]:
    if path.suffix.lower() == ".npy":
        return load_pickle(path), None
    try:
        held = dict(np.load(path, allow_pickle=False)) if path.suffix.lower() == ".npz" else load_torch(path)
    except (PairspaceError, MemoryError):
        raise
    except Exception as error:  # a damaged zip or header can raise nearly anything
        raise PairspaceError(f"{path} cannot be read: {first_line(error)} Save it again, with plain arrays.") from error
    names = held.get("files", held.get("image")) if isinstance(held, dict) else None
    if names is None or "features" not in held:
        raise PairspaceError(f"{path} lacks `features`, or the images' names in `files` or `image`. Save it with both.")
    features = held["features"]
    return features.detach().float().numpy() if hasattr(features, "detach") else features, [str(name) for name in names]


def _rows_by_name(path: Path, names: list[str], count: int, dataset: Dataset) -> list[int]:
    if len(names) != count:
        raise PairspaceError(f"{path} has {count:,} rows of features and {len(names):,} names. Save it again.")
    row_of = {name.replace("\\", "/"): row for row, name in enumerate(names)}
    if absent := [image for image in dataset.images if image not in row_of]:
        raise PairspaceError(
            f"{path} has no features for {len(absent):,} images: {some(absent, 3)}. Its names, such as "
            f"{some(names, 1).split(', and ')[0]}, must be spelled as the data set's are."
        )
    return [row_of[image] for image in dataset.images]
