"""Whether a run may be scored on a cache: that it has the run's features, and photos that the run has not learnt."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.features.cache import cache_identity
from pairspace.runs.folder import PHOTOS, RunFolder, find_cache
from pairspace.runs.known_photos import KnownPhotos, sketch
from pairspace.runs.leaks import Leaks
from pairspace.storage.files import FINE_TUNED_FILE, PathLike

log = logging.getLogger(__name__)


def photos_of(run: RunFolder, at_hand: Cache | None = None) -> KnownPhotos | None:
    """An older run has no record of them, but its cache may still tell."""
    if PHOTOS in run.record["checksums"]:
        return KnownPhotos.from_tensors(run.tensors(PHOTOS))
    settings, identity = run.record["settings"], run.record["cache"]["identity"]
    with suppress(PairspaceError):
        if at_hand and at_hand.identity == identity:
            return KnownPhotos.of(_as_trained(at_hand.dataset, settings), at_hand.fingerprints)
        if (own := open_cache(find_cache(run))).identity == identity:
            return KnownPhotos.of(_as_trained(own.dataset, settings), own.fingerprints, sketch(own, settings["layers"]))
    return None


def compare(run: RunFolder, cache: Cache, dataset: Dataset) -> tuple[Leaks, list[str]]:
    """The leaks into `dataset`, which is the cache's as the run splits it, and any doubts about the features."""
    recorded, known = run.record["cache"], photos_of(run, cache)
    if cache.identity == recorded["identity"]:
        return Leaks(run.path, dataset, known and known.overlap(KnownPhotos.of(dataset, cache.fingerprints))), []
    photos = KnownPhotos.of(dataset, cache.fingerprints, sketch(cache, run.record["settings"]["layers"]))
    same_data = cache_identity(cache.dataset, cache.fingerprints, recorded["extraction"]) == recorded["identity"]
    cause = "it was made in another way" if same_data else "its photos, labels or splits differ"
    doubts = [f"{cache.path} is not the cache that the run was trained on: {cause}."]
    if cache.extraction.get("features_sha256") != recorded["extraction"].get("features_sha256"):
        same = known.same_features(photos) if known else np.empty(0, bool)
        others = np.count_nonzero(~same) if len(same) else len(dataset) * same_data
        if 2 * others > len(same):
            raise PairspaceError(
                f"{cache.path} has other features than {run.path} was trained on, for {others:,} of the same photos. "
                "Use features from the same model, or train on these."
            )
        if others:
            doubts.append(f"{others:,} photos have other features there than the run was trained on.")
        elif not len(same):
            doubts.append("Its features cannot be compared with the run's, and may come from another model.")
    return Leaks(run.path, dataset, known and known.overlap(photos)), doubts


def inherit(photos: KnownPhotos, dataset: Dataset, earlier: RunFolder, held_out: Sequence[str]) -> KnownPhotos:
    """Add the training photos of a run whose weights a new one builds on. It must not have learnt these splits."""
    known = photos_of(earlier)
    if known is None:
        log.warning(f"The cache of {earlier.path} is gone or has changed. Be sure that it had this run's split.")
        return photos
    Leaks(earlier.path, dataset, known.overlap(photos)).refuse(*held_out)
    return photos.with_training_of(known)


def backbone_runs(extraction: Mapping[str, Any], cache: PathLike) -> Iterator[RunFolder]:
    """The runs that fine-tuned the backbones of a cache, which may lie in one of them."""
    for part in extraction.get("parts", [extraction]):
        if not part["backbone"].endswith(", fine-tuned") or "weights_file" not in part:
            continue
        for folder in (Path(part["weights_file"]).parent, Path(cache).parent):
            with suppress(PairspaceError):
                run = RunFolder(folder)
                tuned = run.record["cache"]["extraction"].get("weights_sha256")
                if FINE_TUNED_FILE in run.record["checksums"] and tuned == part["weights_sha256"]:
                    yield run
                    break
        else:
            log.warning(f"The run that made {part['weights_file']} is gone. Be sure that it had this split.")


def _as_trained(dataset: Dataset, settings: Mapping[str, Any]) -> Dataset:
    """Older folds went by photo."""
    folds = settings["folds"]
    return fold_dataset(dataset, folds, settings["fold"], np.arange(len(dataset))) if folds else dataset
