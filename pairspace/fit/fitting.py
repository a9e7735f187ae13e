"""`fit`, from top to bottom: read, cross-validate, choose, learn from every photo, and report."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pairspace.data import Dataset
from pairspace.data.leaks import guard_against_leaks, leaked_paths
from pairspace.errors import PairspaceError, look_up
from pairspace.features import Cache
from pairspace.features.inspection import Data
from pairspace.fit import recording
from pairspace.fit.blending import Weights
from pairspace.fit.checkpoint import Checkpoint
from pairspace.fit.duplicates import nearest_learnt
from pairspace.fit.examples import Examples, readable_layers
from pairspace.fit.priors import prior_scores
from pairspace.fit.rounds import Round
from pairspace.fit.source import EXTRACTION, LAYOUT, as_learnt, read_source
from pairspace.fit.validation import LEARNERS, cross_validate
from pairspace.report import write_report
from pairspace.report.writer import require_report_folder
from pairspace.runs import Run, open_run
from pairspace.runs import folder as files
from pairspace.runs.calibration import close_gap
from pairspace.runs.known_photos import KnownPhotos, sketch
from pairspace.runs.novelty import MOST_PHOTOS, Novelty
from pairspace.runs.provenance import backbone_runs, photos_of
from pairspace.runs.replacing import require_run_folder
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress
from pairspace.settings import parse_setting
from pairspace.storage.files import PathLike, local_path, sole_writer
from pairspace.storage.ownership import REPORT_FOLDER

log = logging.getLogger(__name__)


def fit(
    dataset: Data,
    out: PathLike,
    *,
    seed: int = 0,
    all_photos: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> Run:
    """Make the run `out`, and its report, from folders of photos, a table of them, or a cache.

    It chooses a head by cross-validation, calibrates it, and trains it on every photo but those of the data set's own
    test split. With `all_photos` it trains on those too. The same call resumes, or leaves a finished run as it is.
    `Estimate(run)` has the figures of the report.

    `options` are the `pattern`, `columns`, `images` and `missing` of `read_dataset`, and the `backbone`, `weights`,
    `size`, `view`, `layers` and `skip_unreadable` of `extract`. `device` runs the backbone. Heads learn on the CPU.
    """
    for name in options:
        look_up(dict.fromkeys(LAYOUT + EXTRACTION), name, "option")
    folder, seed = local_path(out), parse_setting("seed", seed)
    choose_device(device)
    require_run_folder(
        folder, overwrite, [dataset.path if isinstance(dataset, Cache) else _path(dataset), options.get("weights")]
    )
    require_report_folder(folder / REPORT_FOLDER)
    source = read_source(
        dataset, {name: value for name, value in options.items() if value not in (None, False, (), {})}, folder
    )
    if source.dataset.seen.size < 2:
        raise PairspaceError("All the photos have the same labels, so there is nothing to tell apart. Add others.")
    all_photos |= source.dataset.default_split  # a test split that was drawn for want of one is not the user's
    request = {"source": source.identity, "seed": seed, "all_photos": all_photos}
    with sole_writer(folder):
        if recording.needs_fitting(folder, request, overwrite):
            _require_test_apart(as_learnt(source.dataset, all_photos))
            recording.begin(folder, source, request)
            _fit(source.features(folder, device), folder, seed, all_photos)
        write_report(folder, cache=source.cache)
    return open_run(folder)


def _require_test_apart(dataset: Dataset) -> None:
    if not len(dataset.rows("train")):
        raise PairspaceError("Every photo is in the test split. Mark some as train, or pass --all-photos.")
    if leak := leaked_paths(dataset)[0]:
        raise PairspaceError(f"{leak} Keep each photo in one split, or pass --all-photos to have no test split.")


def _path(dataset: Data) -> PathLike | None:
    return dataset if isinstance(dataset, str | Path) else None


def _fit(cache: Cache, folder: Path, seed: int, all_photos: bool) -> None:
    dataset, layers = as_learnt(cache.dataset, all_photos), readable_layers(cache)
    rows = dataset.rows("train")
    if tested := len(dataset) - len(rows):
        log.info(f"The {tested:,} photos of the test split stay out. --all-photos learns from them too.")
    guard_against_leaks(dataset, cache.fingerprints, allowed=False)
    photos = KnownPhotos.of(dataset, cache.fingerprints, sketch(cache, layers))
    photos, tuned_on = _with_the_backbones(photos, cache)

    examples, standardise = Examples.load(cache, layers, rows)
    checkpoint = Checkpoint(folder / files.CHECKPOINT, cache.identity)
    rounds, trials, (weights, answers), new_pairs = cross_validate(cache, rows, examples, seed, checkpoint)
    head = _learn_from_all(examples, weights, seed) | standardise.state_dict(prefix="standardise.")

    calibration = _novelty(cache, layers, rows, rounds[0]).tensors()
    calibration |= {
        "floor": torch.tensor(weights.floor),
        "close_gap": torch.tensor(close_gap(torch.tensor(answers.gaps))),
    }
    kept = {
        files.WEIGHTS: head,
        files.PAIRS: {"seen": examples.pair_counts() > 0},
        files.PHOTOS: photos.tensors(),
        files.CALIBRATION: calibration,
        files.ANSWERS: answers.tensors("photos")
        | (new_pairs.tensors("pairs") if new_pairs else {})
        | nearest_learnt(cache, rows, examples.labels, rounds),
    }
    found = {
        "folds": len(rounds),
        "members": weights.members,
        "estimate": answers.figures(),
        "trials": [{"members": [*own.members], "loss": own.loss, **said.figures()} for own, said in trials],
        "test_images": tested,
        "backbone_images": int(tuned_on[rows].sum()),
    }
    recording.finish(
        folder,
        found,
        kept,
        settings=recording.settings_of(seed, tuple(layers)).as_dict(),
        cache=files.cache_record(cache, folder),
        feature_width=examples.features.shape[1],
        **asdict(dataset.vocabulary),
    )


def _with_the_backbones(photos: KnownPhotos, cache: Cache) -> tuple[KnownPhotos, np.ndarray]:
    """A fine-tuned backbone has learnt from photos too. Also [images] bool: which of the cache's those are."""
    own, tuned_on = photos, np.zeros(len(cache.dataset), bool)
    for earlier in backbone_runs(cache.extraction, cache.path):
        if known := photos_of(earlier):
            photos, tuned_on = photos.with_training_of(known), tuned_on | known.overlap(own).trained
        else:
            log.warning(f"The cache of {earlier.path} is gone. If it had these photos, the estimate flatters.")
    return photos, tuned_on


def _learn_from_all(examples: Examples, weights: Weights, seed: int) -> dict[str, Tensor]:
    """The tensors of a `Blend`, with each member's weight multiplied in."""
    tensors, offsets = {"places": examples.places}, {}
    with progress("Learning from every photo", len(weights.members), "head") as bar:
        for name, weight in weights.members.items():
            member, offsets[name] = LEARNERS[name](examples, seed)
            member.weight, member.bias = weight * member.weight, weight * member.bias
            tensors |= member.state_dict(prefix=f"members.{name}.")
            bar.update()
    return tensors | {"offsets": weights.offsets(offsets, prior_scores(examples))}


def _novelty(cache: Cache, layers: list[str], rows: np.ndarray, round_: Round) -> Novelty:
    samples = (rows[places[:: -(-len(places) // MOST_PHOTOS)]] for places in round_)
    return Novelty.of(*(torch.from_numpy(cache.features(layers, sample)) for sample in samples))
