"""`fit`, from top to bottom: read, cross-validate, choose, learn from every photo, and report."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pairspace.data import Dataset
from pairspace.data.dataset import TEST, TRAIN
from pairspace.data.leaks import PhotoIndex, SplitLeaks
from pairspace.errors import PairspaceError, counted, look_up, some
from pairspace.features import Cache
from pairspace.features.cache import Data
from pairspace.fit.cross_validation import (
    Fold,
    cross_validate,
    folds_to_try,
    learning_curve,
    nearest_learnt,
    specimen_groups,
)
from pairspace.fit.ensemble import Ensemble
from pairspace.fit.examples import ROOT, Examples, learn_member
from pairspace.fit.feature_choice import candidates_of, choose_features, sample_of
from pairspace.fit.source import EXTRACTION, LARGE_SET, LAYOUT, RECIPES, GivenCache, GivenPhotos, read_source
from pairspace.fit.tuning import try_fine_tuning
from pairspace.heads.blend import BLEND
from pairspace.report import write_report
from pairspace.report.writer import require_report_folder
from pairspace.runs import Run, open_run
from pairspace.runs.calibration import Novelty, close_gap
from pairspace.runs.folder import stored_run
from pairspace.runs.photo_index import index_of
from pairspace.runs.provenance import backbone_photos, index_tensors
from pairspace.runs.record import (
    ANSWERS,
    CALIBRATION,
    OWN_CACHE,
    PAIRS,
    PHOTOS,
    WEIGHTS,
    CacheReference,
    RunRecord,
    array_hash,
)
from pairspace.runs.writer import Checkpoint, RunWriter
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress
from pairspace.settings import Settings
from pairspace.storage.files import PathLike
from pairspace.storage.ownership import REPORT_FOLDER

log = logging.getLogger(__name__)

_FILES = (WEIGHTS, PAIRS, PHOTOS, CALIBRATION, ANSWERS)
_NOVELTY_PHOTOS = 2048


def fit(
    dataset: Data,
    out: PathLike,
    *,
    recipe: str | None = None,
    seed: int = 0,
    all_photos: bool = False,
    device: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> Run:
    """Make the run `out`, and its report, from folders of photos, a table of them, or a cache.

    It chooses features and a head by cross-validation, calibrates the head, and trains it on every photo but those of
    the data set's own test split. With `all_photos` it trains on those too. The same call resumes, or leaves a finished
    run as it is. `Estimate(run)` has the figures of the report.

    The `recipe` quick reads ResNet18 alone, default tries DINOv2 too, and best also tries fine-tuning.
    `options` are the `pattern`, `columns`, `images` and `missing` of `read_dataset`, and the `backbone`, `weights`,
    `size`, `view`, `layers` and `skip_unreadable` of `extract`. `device` runs the backbones. Heads learn on the CPU.
    """
    for name in options:
        look_up(dict.fromkeys(LAYOUT + EXTRACTION), name, "option")
    settings = Settings(head=BLEND, standardise=True, power=ROOT, seed=seed)
    choose_device(device)
    run = RunWriter(out, overwrite, [_path_of(dataset), options.get("backbone"), options.get("weights")])
    require_report_folder(run.path / REPORT_FOLDER)
    recipe = recipe or _recipe_so_far(run)
    look_up(dict.fromkeys(RECIPES), recipe, "recipe")
    source = read_source(dataset, recipe, device, options)
    if source.dataset.seen.size < 2:
        raise PairspaceError("All the photos have the same labels, so there is nothing to tell apart. Add others.")
    all_photos |= source.dataset.default_split  # a test split that was drawn for want of one is not the user's
    inputs = {"source": run.source_among(source.identities()), "all_photos": all_photos}
    key = {"head": BLEND, "seed": settings.seed, **inputs}
    with run:
        if run.holds(key):
            source.repair(open_run(run.path))
        else:
            as_learnt = _as_learnt(source.dataset, all_photos)
            reference = source.reference(run.path)
            _require_test_apart(as_learnt)
            tuned_on = _backbone_photos(reference)
            _require_new_to_backbone(as_learnt, source.fingerprints, tuned_on)
            sampled = _sampled_before(run, source)
            checkpoint = run.resume(key)
            if checkpoint is None:
                has_own_cache = source.cache is None
                record = RunRecord(
                    settings=settings.as_dict(),
                    inputs=inputs,
                    cache=reference,
                    states=source.dataset.vocabulary.states,
                    objects=source.dataset.vocabulary.objects,
                    labels="partial" if source.dataset.is_mostly_partial else "full",
                    recipe=recipe,
                    fit={"own_cache": has_own_cache, **sampled},
                )
                run.begin(record, (*_FILES, OWN_CACHE) if has_own_cache else _FILES)
            _fit(source, run, settings, all_photos, checkpoint, tuned_on.values())
        write_report(run.path, cache=source.cache)
    return open_run(run.path)


def _recipe_so_far(run: RunWriter) -> str:
    """The recipe of the fitted run that is in the folder and is not to be replaced, or else the default."""
    stored = None if run.overwrite else stored_run(run.path)
    if stored and stored.record.fit and stored.record.recipe:
        return stored.record.recipe
    return "default"


def _sampled_before(run: RunWriter, source: GivenCache | GivenPhotos) -> dict[str, Any]:
    """The backbones that a sample chose for an earlier run here, with the same labels. The others then read nothing."""
    for folder in (run.workplace, run.path):
        stored = stored_run(folder)
        if stored and stored.record.fit and "sampled" in stored.record.fit and _needs_sample(source):
            vocabulary = source.dataset.vocabulary
            if (stored.record.states, stored.record.objects) == (vocabulary.states, vocabulary.objects):
                return {"sampled": stored.record.fit["sampled"]}
    return {}


def _needs_sample(source: GivenCache | GivenPhotos) -> bool:
    return isinstance(source, GivenPhotos) and len(source.backbones) > 1 and len(source.dataset) > LARGE_SET


def _features(source: GivenCache | GivenPhotos, run: RunWriter, all_photos: bool, seed: int) -> Cache:
    """The cache to choose from. Of many photos, a sample first chooses the backbones, and the record notes them."""
    if isinstance(source, GivenCache):
        return source.cache
    if not _needs_sample(source):
        return source.features(run.workplace)
    findings = run.record.fit or {}
    if "sampled" not in findings:
        backbones, verdicts = source.choose_backbones(_as_learnt(source.dataset, all_photos), run.workplace, seed)
        findings = findings | {"sampled": {"backbones": backbones, "features": [one.as_dict() for one in verdicts]}}
        run.begin(replace(run.record, fit=findings))
    return source.features(run.workplace, findings["sampled"]["backbones"])


def _fit(
    source: GivenCache | GivenPhotos,
    run: RunWriter,
    settings: Settings,
    all_photos: bool,
    checkpoint: Checkpoint | None,
    tuned_on: Iterable[PhotoIndex],
) -> None:
    seed = settings.seed
    cache = _features(source, run, all_photos, seed)
    dataset = _as_learnt(cache.dataset, all_photos)
    rows = dataset.rows("train")
    test_images = len(dataset) - len(rows)
    if test_images:
        log.info(f"The test split of {counted(test_images, 'photo')} stays out. --all-photos learns from it too.")
    groups = specimen_groups(cache, rows)
    every_layer = isinstance(source, GivenPhotos) and (source.recipe == "quick" or "layers" in source.extraction)
    sample = sample_of(dataset, rows, seed)
    chosen, verdicts = choose_features(cache, sample, candidates_of(cache, every_layer), seed)
    examples, standardise = Examples.load(cache, rows, chosen)
    folds = folds_to_try(examples, groups, seed)
    steps: dict[str, Any] = {"features": [verdict.as_dict() for verdict in verdicts]}
    if isinstance(source, GivenPhotos) and source.recipe == "best":
        fold = folds[0][0]
        cache, tuned, verdicts = try_fine_tuning(source, cache, run.workplace, rows, fold, chosen, seed)
        steps["tuning"] = {"kept": bool(tuned), "features": [verdict.as_dict() for verdict in verdicts]}
        if tuned:  # its backbone has learnt from every other fold's photos
            chosen, folds = tuned, ([fold], [])
            examples, standardise = Examples.load(cache, rows, chosen)
    log.info(f"The features that do best on held-out photos are those of {chosen.name}.")
    layers = chosen.layers
    photos = index_of(cache, layers, dataset)
    for known in tuned_on:
        photos = photos.with_training_of(known)

    notes = {"cache": cache.identity, "groups": array_hash(groups), "features": chosen.name}
    if checkpoint and checkpoint.notes == notes:
        log.info("Resuming cross-validation.")
    else:
        checkpoint = Checkpoint({}, notes)
    validation = cross_validate(examples, rows, groups, folds, seed, checkpoint, run)
    ensemble, answers = validation.chosen
    weights = _learn_blend(examples, ensemble, seed) | standardise.state_dict(prefix="standardise.")

    calibration = _novelty(cache, layers, rows, validation.folds[0]).tensors()
    calibration["floor"] = torch.tensor(ensemble.floor)
    calibration["close_gap"] = torch.tensor(close_gap(torch.tensor(answers.gaps)))
    held_out = answers.tensors("photos") | nearest_learnt(cache, rows, examples.labels, validation.folds)
    if validation.new_pairs:
        held_out |= validation.new_pairs.tensors("pairs")
    files = {
        WEIGHTS: weights,
        PAIRS: {"seen": examples.pair_counts() > 0},
        PHOTOS: index_tensors(photos),
        CALIBRATION: calibration,
        ANSWERS: held_out,
    }
    trials = [
        {"members": list(trial.ensemble.members), "loss": trial.ensemble.loss, **trial.answers.figures()}
        for trial in validation.trials
    ]
    findings = {
        "folds": len(validation.folds),
        "members": ensemble.members,
        "estimate": answers.figures(),
        "trials": trials,
        "images": len(rows),
        "test_images": test_images,
        "options": dict(chosen.options),
        "learning_curve": learning_curve(groups, validation, seed),
        **steps,
    }
    run.finish(
        files,
        settings=replace(settings, layers=layers, power=chosen.power).as_dict(),
        cache=CacheReference.to(cache, run.path),
        shape=examples.task.shape,
        states=dataset.vocabulary.states,
        objects=dataset.vocabulary.objects,
        fit=(run.record.fit or {}) | findings,
    )


def _path_of(data: Data) -> PathLike | None:
    if isinstance(data, Cache):
        return data.path
    return data if isinstance(data, str | Path) else None


def _as_learnt(dataset: Dataset, all_photos: bool) -> Dataset:
    """The data set with its validation photos in training, and with `all_photos` its test photos too."""
    stays_out = (dataset.splits == TEST) & (not all_photos)
    return replace(dataset, splits=np.where(stays_out, TEST, TRAIN).astype(np.int8))


def _require_test_apart(dataset: Dataset) -> None:
    if not len(dataset.rows("train")):
        raise PairspaceError("Every photo is in the test split. Mark some as train, or pass --all-photos.")
    if leak := SplitLeaks.of(dataset).paths:
        raise PairspaceError(f"{leak} Keep each photo in one split, or pass --all-photos to have no test split.")


def _require_new_to_backbone(
    dataset: Dataset, fingerprints: Sequence[str], tuned_on: Mapping[Path, PhotoIndex]
) -> None:
    """Refuse photos that fine-tuning learnt from or chose its epoch by. No fold could hold those out."""
    rows = dataset.rows("train")
    photos = PhotoIndex.of(dataset, fingerprints)
    for folder, known in tuned_on.items():
        is_used = np.logical_or.reduce(known.overlap(photos))
        if used := [dataset.images[row] for row in rows[is_used[rows]]]:
            raise PairspaceError(
                f"The backbone of {folder} was fine-tuned on {len(used):,} of these {len(rows):,} photos, or on their "
                f"copies or groups: {some(used, 2)}. The estimate and the probabilities would flatter. Leave those "
                f"photos out, choose another --backbone, or predict with {folder} itself."
            )


def _backbone_photos(cache: CacheReference) -> dict[Path, PhotoIndex]:
    """The photos of each run that fine-tuned a backbone of this cache, by the run's folder."""
    tuned_on = {}
    for origin, known in backbone_photos(cache.spec, cache.path).items():
        if known is None:
            raise PairspaceError(
                f"The photos that {origin} learnt from are no longer known, and may be among these. "
                "Restore the run that made it, with its cache, or choose another --backbone."
            )
        tuned_on[origin] = known
    return tuned_on


def _learn_blend(examples: Examples, ensemble: Ensemble, seed: int) -> dict[str, Tensor]:
    """The tensors of a `Blend` that has learnt from every example, with each member's weight multiplied in."""
    tensors = {"places": examples.terms.places}
    offsets = {}
    with progress("Learning from every photo", len(ensemble.members), "head") as bar:
        for name, weight in ensemble.members.items():
            member = learn_member(name, examples, seed)
            learnt = member.learnt()
            learnt.weight = weight * learnt.weight
            learnt.bias = weight * learnt.bias
            tensors |= learnt.state_dict(prefix=f"members.{name}.")
            offsets[name] = member.offsets
            bar.update()
    return tensors | {"offsets": ensemble.offsets(offsets, examples.priors())}


def _novelty(cache: Cache, layers: Sequence[str], rows: np.ndarray, fold: Fold) -> Novelty:
    samples = []
    for places in fold:
        stride = -(-len(places) // _NOVELTY_PHOTOS)
        samples.append(torch.from_numpy(cache.features(layers, rows[places[::stride]])))
    return Novelty.of(*samples)
