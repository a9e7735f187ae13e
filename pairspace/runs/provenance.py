"""Whether a run may be scored on a cache: that it has the run's features, and photos that the run has not learnt."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import TRAIN, UNKNOWN, Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.leaks import Leaks, Overlap, PhotoIndex, group_numbers
from pairspace.errors import PairspaceError, counted
from pairspace.features import Cache, FeatureSpec, open_cache
from pairspace.features.likeness import Likeness
from pairspace.features.near_copies import near_copies
from pairspace.features.record import cache_identity
from pairspace.runs.backbones import find_backbone, is_tuned
from pairspace.runs.photo_index import index_of
from pairspace.runs.record import OWN_CACHE, PHOTOS, RunFolder, array_hash
from pairspace.storage.files import PathLike

if TYPE_CHECKING:
    from pairspace.runs.run import Run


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
            index = index_of(cache, run.record.settings["layers"], dataset_of(run, cache))
            return index._replace(originals=np.zeros_like(index.originals))  # such a run left no near-copy out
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
            doubts.append(f"It has other features than the run was trained on for {counted(different, 'photo')}.")
        elif not len(same):
            doubts.append("Its features cannot be compared with the run's, and may come from another model.")
    return known and known.overlap(photos), doubts


def training_rows(run: RunFolder, cache: Cache) -> np.ndarray:
    """The rows of its own cache that a run learnt from. A fitted run's are not only those of the training split."""
    known = photos_of(run, cache)
    assert known is not None
    return np.flatnonzero(known.splits[: len(cache.dataset)] == TRAIN)  # any that it inherited come after


class LearntPhotos:
    """The photos that a run was trained or validated on, with which new ones are compared."""

    def __init__(self, run: "Run", cache: Cache, rows: np.ndarray) -> None:
        self.likeness = Likeness(cache, run.settings.layers, rows)
        self.thumbnails = cache.thumbnails(rows)
        dataset = cache.dataset
        states = _renumbered(dataset.states[rows], dataset.vocabulary.states, run.vocabulary.states)
        objects = _renumbered(dataset.objects[rows], dataset.vocabulary.objects, run.vocabulary.objects)
        self.labels = np.stack([states, objects], axis=1)  # as the run numbers them

    @classmethod
    def of(cls, run: "Run") -> Self | None:
        """Read them from the run's own cache, or from the one that has taken its place."""
        try:
            cache = run.cache(run.find_cache(), any_labels=True)
            overlap, _ = check_cache(run, cache, cache.dataset)
        except PairspaceError:
            return None
        rows = np.flatnonzero(overlap.trained | overlap.copied | overlap.validated) if overlap else np.empty(0, int)
        return cls(run, cache, rows) if len(rows) else None

    def are_repeated(self, features: np.ndarray, thumbnails: np.ndarray | None, labels: np.ndarray) -> np.ndarray:
        """[photos] bool: whether each new photo is a near-copy of one of these. Without thumbnails, features tell."""
        if thumbnails is None or self.thumbnails is None:
            return self.likeness.originals(features) >= 0
        copies, _ = near_copies(thumbnails, labels, self.thumbnails, self.labels)
        return np.isin(np.arange(len(labels)), copies)


def inherit(
    photos: PhotoIndex, dataset: Dataset, earlier: Mapping[Path, PhotoIndex | None], held_out: Sequence[str]
) -> PhotoIndex:
    """Add the training photos of the runs or backbones that a new run builds on. None may have learnt these splits."""
    for origin, known in earlier.items():
        if known:
            Leaks(origin, dataset, known.overlap(photos)).refuse(*held_out)
            photos = photos.with_training_of(known)
        elif held_out:
            raise PairspaceError(
                f"The photos that {origin} learnt from are no longer known, and may be held out here. Restore the run "
                "that made it, with its cache, or pass --allow-leaks if you are sure that it had this split."
            )
    return photos


def backbone_photos(spec: FeatureSpec, cache: PathLike) -> dict[Path, PhotoIndex | None]:
    """The photos that each fine-tuned backbone of a cache was made from, by its run's folder or else by its file."""
    return dict(_tuned_on(source, cache) for source in spec.sources if is_tuned(source))


def _tuned_on(source: FeatureSpec, cache: PathLike) -> tuple[Path, PhotoIndex | None]:
    file = Path(str(source.weights_file))
    for folder in (file.parent, Path(cache).parent):
        with suppress(PairspaceError):
            run = RunFolder(folder)
            if run.record.finetuned and run.spec.weights_sha256 == source.weights_sha256:
                return run.path, photos_of(run)
    if stored := find_backbone(source, cache):
        return stored.path, stored.photos
    with suppress(PairspaceError):  # a replaced run leaves its cache, which has the photos that it was fine-tuned on
        if Path(cache).resolve() == file.resolve().with_name(OWN_CACHE):
            left = open_cache(cache)
            if RunFolder(file.parent).record.earlier_cache == left.identity:
                return file, PhotoIndex.of(left.dataset, left.fingerprints)
    return file, None


def _renumbered(labels: np.ndarray, names: Sequence[str], new_names: Sequence[str]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(new_names)}
    return np.array([*(numbers.get(name, UNKNOWN) for name in names), UNKNOWN])[labels]  # UNKNOWN picks the last
