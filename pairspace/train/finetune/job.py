"""Fine-tuning: from photos to a run that holds its own backbone and its own cache."""

import copy
import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from pairspace.backbones.loading import Backbone, load_backbone, stored_names
from pairspace.data import Dataset, read_dataset
from pairspace.extract.division import follow, leading
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import update_cache
from pairspace.heads import Head
from pairspace.runs.folder import cache_record
from pairspace.runs.replacing import require_run_folder
from pairspace.runs.run import Run, open_run
from pairspace.runtime.ranks import Ranks, joined_ranks
from pairspace.storage.files import FINE_TUNED_FILE, PathLike, local_path, sole_writer
from pairspace.storage.tensors import save_tensors
from pairspace.train.calibrating import Reference
from pairspace.train.config import given_settings, recorded_run, warn_of_other_inputs
from pairspace.train.finetune.planning import Choices, plan_finetuning
from pairspace.train.finetune.tuner import Tuner
from pairspace.train.finetune.warm_start import frozen_head, starting_head
from pairspace.train.plan import Plan
from pairspace.train.recording import Epoch, Watch
from pairspace.train.training import needs_training

log = logging.getLogger(__name__)


def finetune(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    config: PathLike | None = None,
    backbone: str | None = None,
    weights: PathLike | None = None,
    view: str | None = None,
    size: str | int | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> Run:
    """Train a backbone and a head together. The same call resumes, from within an epoch.

    `view` and `size` are as for `extract`. `settings` are fields of `Settings`, among them `unfreeze` and `start`.
    At the end the best epoch's backbone is stored and run over the data set, so that the run evaluates like any other.
    `distributed` divides each batch among the ranks of torchrun or srun, all of which must make this call.
    """
    dataset, folder, given = read_dataset(dataset), local_path(out), given_settings(config, settings)
    choices = Choices(recipe, backbone, str(weights) if weights else None, view, size)
    choices = choices.after(again) if (again := recorded_run(config)) else choices
    watch = Watch(tensorboard, callback).checked()
    require_run_folder(folder, overwrite, [given.get("start"), choices.backbone, choices.weights])
    start = open_run(given["start"]) if given.get("start") else None
    if start:
        start.require_trained("Its head has no loss to fine-tune with. Start from a run of `train`, or from none.")
    plan, photos, initial = plan_finetuning(dataset, folder, choices, start, given, skip_unreadable, overwrite)
    warn_of_other_inputs(config, plan)
    lent = starting_head(start, plan) if start else None

    def first_head() -> Head:
        return lent or frozen_head(photos.dataset, initial, plan, choices.recipe, str(ranks.device))

    with joined_ranks(distributed, device, folder) as ranks, sole_writer(folder) if ranks.leads else nullcontext():
        tuner = None
        if ranks.from_lead(ranks.leads and needs_training(folder, plan, overwrite)):
            tuner = Tuner(plan, folder, copy.deepcopy(initial.backbone.model), initial.preprocessing, ranks)
            began = choices._replace(weights=choices.weights and str(Path(choices.weights).resolve()))._asdict()
            began = {name: value for name, value in began.items() if value}
            tuner.run(*tuner.begin(watch, first_head if start or plan.settings.warm_start else None, **began))
        if not ranks.leads:
            follow(ranks)
            return open_run(folder)
        with leading(ranks) as helpers:
            update = partial(update_cache, dataset, plan.origin.path, skip_unreadable=skip_unreadable, helpers=helpers)
            if not tuner:  # the run is finished, but its cache may need repair
                update(_tuned_extractor(folder, initial, plan, ranks), any_precision=True)
            elif tuner.trainee.failure and not tuner.trainee.start:
                tuner.trainee.finish()
            else:
                checksums = {FINE_TUNED_FILE: _store_backbone(tuner, initial.backbone, folder)}
                cache = update(_tuned_extractor(folder, initial, plan, ranks), overwrite=True)
                reference = Reference.read(plan, cache, ranks.device)
                tuner.trainee.finish(reference, cache=cache_record(cache, folder), finetuned=True, checksums=checksums)
    _tell_the_gain(run := open_run(folder), start)
    return run


def _tell_the_gain(run: Run, start: Run | None) -> None:
    figure = run.selected_by
    if run.failure:
        log.warning(f"Fine-tuning stopped early: {run.failure}. Try a lower --relative-lr or --lr.")
    if "start" in run.record:
        before, after = (100 * entry[figure] for entry in (run.record["start"], run.validations[run.best_epoch or 0]))
        outcome = f"raised it to {after:.1f}, in epoch {run.best_epoch}" if run.best_epoch else "gave nothing"
        log.info(
            f"The frozen start had a validation {figure} of {before:.1f}, and fine-tuning {outcome}. "
            "Those figures are from training, which rounds differently from the run's cache."
        )
    elif start and run.validation[figure] < start.validation.get(figure, 0):
        log.warning(
            f"Fine-tuning ended at a validation {figure} of {100 * run.validation[figure]:.1f}, under the "
            f"{100 * start.validation[figure]:.1f} of {start.path}. Add --warm-start to keep the start unless an epoch "
            f"beats it{', and --fixed-norms to keep its features' * (not run.settings.fixed_norms)}."
        )


def _tuned_extractor(folder: Path, initial: Extractor, plan: Plan, ranks: Ranks) -> Extractor:
    tuned = load_backbone(weights=folder / FINE_TUNED_FILE)
    return Extractor(
        tuned, initial.preprocessing, str(ranks.device), plan.settings.precision, initial.layers, widens=True
    )


def _store_backbone(tuner: Tuner, initial: Backbone, folder: Path) -> str:
    """Returns the file's checksum."""
    name, weights = f"{initial.name.removesuffix(', fine-tuned')}, fine-tuned", tuner.trainee.best_weights("backbone")
    return save_tensors(
        folder / FINE_TUNED_FILE, stored_names(initial.model, weights), architecture=initial.architecture, name=name
    )
