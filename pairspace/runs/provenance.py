"""Whether a run may be scored on a cache: that it has the run's features, and photos that the run has not learnt."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.leaks import Leaks, Overlap, PhotoIndex, group_numbers
from pairspace.errors import PairspaceError
from pairspace.features import Cache, FeatureSpec, open_cache
from pairspace.features.record import cache_identity
from pairspace.runs.record import PHOTOS, RunFolder, array_hash
from pairspace.storage.files import FINE_TUNED_FILE, PathLike

log = logging.getLogger(__name__)

_VALUES_AT_A_TIME = 1 << 22


def index_of(cache: Cache, layers: Sequence[str], dataset: Dataset | None = None) -> PhotoIndex:
    """The index of a cache's photos, as `dataset` splits them. Imported ones are known by these layers' features."""
    sketches = None if any(cache.fingerprints) else _sketches(cache, layers)
    return PhotoIndex.of(dataset or cache.dataset, cache.fingerprints, sketches)


def index_tensors(index: PhotoIndex) -> dict[str, Tensor]:
    """An index as a run stores it."""
    return {name: torch.from_numpy(column) for name, column in index.arrays().items()}


def stored_index(run: RunFolder) -> PhotoIndex | None:
    if PHOTOS not in run.record.checksums:
        return None
    return PhotoIndex.from_arrays({name: tensor.numpy() for name, tensor in run.tensors(PHOTOS).items()})


def photos_of(run: RunFolder, at_hand: Cache | None = None) -> PhotoIndex | None:
    """The photos that a run was made from. If it stores no index of them, its own cache may still tell."""
    if index := stored_index(run):
        return index
    identity = run.record.cache.identity
    with suppress(PairspaceError):
        cache = at_hand if at_hand and at_hand.identity == identity else open_cache(run.find_cache())
        if cache.identity == identity:
            return index_of(cache, run.record.settings["layers"], dataset_of(run, cache))
    return None


def dataset_of(run: RunFolder, cache: Cache) -> Dataset:
    """The cache's data set as the run splits it, which for a fold is anew."""
    settings = run.record.settings
    if not settings["folds"]:
        return cache.dataset
    recorded = run.record.inputs.get("groups")  # only if they shaped its fold
    groups = group_numbers(cache.dataset, cache.fingerprints) if recorded else np.arange(len(cache.dataset))
    if recorded not in (None, array_hash(groups)):
        raise PairspaceError(f"The groups of {cache.path} differ from those of the fold {run.path}. Sweep again.")
    return fold_dataset(cache.dataset, settings["folds"], settings["fold"], groups)


def check_cache(run: RunFolder, cache: Cache, dataset: Dataset) -> tuple[Overlap | None, list[str]]:
    """What the run had of `dataset`, which is the cache's as the run splits it, and any doubts about the features."""
    trained_on = run.record.cache
    known = photos_of(run, cache)
    if cache.identity == trained_on.identity:
        return known and known.own_overlap(dataset, cache.fingerprints), []
    photos = index_of(cache, run.record.settings["layers"], dataset)
    same_data = cache_identity(cache.dataset, cache.fingerprints, run.spec.as_json()) == trained_on.identity
    cause = "it was made in another way" if same_data else "its photos, labels or splits differ"
    doubts = [f"{cache.path} is not the cache that the run was trained on: {cause}."]
    if cache.spec.features_sha256 != run.spec.features_sha256:
        same = known.same_features(photos) if known else np.empty(0, bool)
        different = int((~same).sum())
        if not len(same) and same_data:
            different = len(dataset)
        if 2 * different > len(same):
            raise PairspaceError(
                f"{cache.path} has other features than {run.path} was trained on, for {different:,} of the same "
                "photos. Use features from the same model, or train on these."
            )
        if different:
            doubts.append(f"{different:,} photos have other features there than the run was trained on.")
        elif not len(same):
            doubts.append("Its features cannot be compared with the run's, and may come from another model.")
    return known and known.overlap(photos), doubts


def inherit(photos: PhotoIndex, dataset: Dataset, earlier: RunFolder, held_out: Sequence[str]) -> PhotoIndex:
    """Add the training photos of a run whose weights a new one builds on. It must not have learnt these splits."""
    known = photos_of(earlier)
    if known is None:
        log.warning(f"The cache of {earlier.path} is gone or has changed. Be sure that it had this run's split.")
        return photos
    Leaks(earlier.path, dataset, known.overlap(photos)).refuse(*held_out)
    return photos.with_training_of(known)


def backbone_runs(spec: FeatureSpec, cache: PathLike) -> Iterator[RunFolder]:
    """The runs that fine-tuned the backbones of a cache, which may lie in one of them."""
    for source in spec.sources:
        if not source.backbone.endswith(", fine-tuned") or not source.weights_file:
            continue
        for folder in (Path(source.weights_file).parent, Path(cache).parent):
            with suppress(PairspaceError):
                run = RunFolder(folder)
                if FINE_TUNED_FILE in run.record.checksums and run.spec.weights_sha256 == source.weights_sha256:
                    yield run
                    break
        else:
            log.warning(f"The run that made {source.weights_file} is gone. Be sure that it had this split.")


def _sketches(cache: Cache, layers: Sequence[str]) -> np.ndarray:
    """[images] int64: two float32 projections of each photo's features."""
    width = sum(cache.widths[layer] for layer in layers)
    directions = np.sin(np.outer(np.arange(1, width + 1) ** 2, [1, 2]))  # as good as random
    size = max(1, _VALUES_AT_A_TIME // width)
    parts = []
    for start in range(0, len(cache.dataset), size):
        rows = np.arange(start, min(start + size, len(cache.dataset)))
        features = cache.features(layers, rows).reshape(len(rows), -1)
        parts.append((features @ directions / width).astype(np.float32))
    return np.concatenate(parts).view(np.int64)[:, 0]
