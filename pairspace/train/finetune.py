"""Fine-tuning: from photos to a run that holds its own backbone and its own cache."""

import copy
import logging
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from typing import Any

import torch

from pairspace.backbones.load import Backbone, load_backbone, stored_names
from pairspace.data import Dataset, read_dataset
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features
from pairspace.extract.shards import follow, leading
from pairspace.extract.update import update_cache
from pairspace.features import Cache
from pairspace.heads import Head
from pairspace.runs import Run, open_run
from pairspace.runs.record import OWN_CACHE, CacheReference, RunFolder
from pairspace.runs.scores import StoredRows
from pairspace.runs.writer import RunWriter, read_checkpoint
from pairspace.runtime.progress import progress
from pairspace.runtime.ranks import Ranks, joined_ranks
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.tensors import save_tensors
from pairspace.train.config import given_settings, recorded_run, warn_of_other_inputs
from pairspace.train.learner import Epoch, HeldOut, Learner
from pairspace.train.photo_batches import PhotoBatches
from pairspace.train.plan import Plan
from pairspace.train.start import Choices, frozen_head, plan_finetuning, starting_head
from pairspace.train.trainer import Trainer

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVALS = 2  # a backbone's checkpoint is large, so it is saved half as often as a head's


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
    dataset = read_dataset(dataset)
    given = given_settings(config, settings)
    choices = Choices(recipe, backbone, str(weights) if weights else None, view, size)
    if earlier := recorded_run(config):
        choices = choices.filled_from(earlier)
    run = RunWriter(out, overwrite, [given.get("start"), choices.backbone, choices.weights], tensorboard)
    start = open_run(given["start"]) if given.get("start") else None
    plan, initial = plan_finetuning(dataset, run, choices, start, given, skip_unreadable)
    warn_of_other_inputs(config, plan.inputs)
    lent_head = starting_head(start, plan) if start else None

    def first_head() -> Head:
        return lent_head or frozen_head(plan, initial, choices.recipe, str(ranks.device))

    with joined_ranks(distributed, device, run.path) as ranks, run if ranks.leads else nullcontext():
        learner = None
        if ranks.from_lead(ranks.leads and not run.holds(plan.key)):
            model = copy.deepcopy(initial.model).to(ranks.device, memory_format=torch.channels_last)
            learner = Learner(plan, run, ranks.device, callback, model)
            assert plan.source.spec.preprocessing is not None
            batches = PhotoBatches(plan.dataset, model, learner.head, plan.source.spec.preprocessing, ranks)
            _begin(learner, batches, choices, first_head if start or plan.settings.warm_start else None)
            tune(learner, batches)
        if ranks.leads:
            _finish(learner, plan, initial, dataset, run, ranks, skip_unreadable)
        else:
            follow(ranks)
    finished = open_run(run.path)
    if ranks.leads:
        _tell_the_gain(finished, start)
    return finished


def _begin(learner: Learner, batches: PhotoBatches, choices: Choices, first_head: Callable[[], Head] | None) -> None:
    """Bring every rank to the same state: a checkpoint's, or a new one with any first head. Only rank 0 writes."""
    ranks = batches.ranks
    has_checkpoint = ranks.from_lead(ranks.leads and learner.begin(ranks=ranks.count, **choices.as_json()))
    if first_head and not has_checkpoint:
        if ranks.leads:
            first = first_head()
            learner.head.load_state_dict(first.state_dict(), strict=False)  # but for a tuned cutoff
            learner.state.earlier_epochs = first.epochs_done
        ranks.tell_all()  # the others wait here for as long as that takes, since NCCL would give up
        if learner.plan.settings.warm_start:
            features = batches.first_validation_features()
            if ranks.leads:
                learner.validate_start(features)
        if ranks.leads:
            learner.run.checkpoint(learner.state.checkpoint())
        has_checkpoint = ranks.from_lead(True)
    if has_checkpoint and not ranks.leads:
        learner.state.restore(read_checkpoint(learner.run.workplace), learner.plan.steps)


def tune(learner: Learner, batches: PhotoBatches) -> None:
    """Train to the end, from wherever the learner stands."""
    state = learner.state
    ranks = batches.ranks
    trainer = Trainer([state], batches)
    batches.open(state, learner.run.path)

    def photos_done() -> int:
        return state.epoch * batches.examples + min(state.step * state.settings.batch_size, batches.examples)

    def after_step() -> None:
        bar.update(photos_done() - bar.n)
        if ranks.leads and learner.run.checkpoint_is_due(_CHECKPOINT_INTERVALS):
            trainer.note_progress()
            learner.run.checkpoint(state.checkpoint())

    total = state.settings.epochs * batches.examples
    with closing(batches), progress("Fine-tuning", total, "img", photos_done()) as bar:
        while not state.done:
            (losses,) = trainer.train_epoch(after_step)
            with trainer.averaged():
                features = batches.validation_features()
                if ranks.leads:
                    learner.end_epoch(losses, features)
            state.history, state.start, state.failure = ranks.from_lead([state.history, state.start, state.failure])
            bar.set_postfix_str(f"best val {state.selected_by} {100 * state.best_score:.1f}")
    if ranks.leads and not state.failure:
        learner.run.checkpoint(state.checkpoint())  # extraction comes next, and may be interrupted


def _finish(
    learner: Learner | None,
    plan: Plan,
    initial: Backbone,
    dataset: Dataset,
    run: RunWriter,
    ranks: Ranks,
    skip_unreadable: bool,
) -> None:
    """Store the best backbone, its cache and the run. With no learner, only repair a finished run's cache."""

    def update(layers: tuple[str, ...], weights_file: str | None, **options: bool) -> Cache:
        """`weights_file` is the backbone's place as the cache records it, which is part of the cache's identity."""
        tuned = load_backbone(weights=run.workplace / FINE_TUNED_FILE)
        spec = describe_features(tuned, layers=layers, preprocessing=plan.source.spec.preprocessing)
        spec = replace(spec, weights_file=weights_file)
        extractor = Extractor(spec, str(ranks.device), plan.settings.precision, backbone=tuned, widens=True)
        return update_cache(
            dataset, run.workplace / OWN_CACHE, extractor, skip_unreadable=skip_unreadable, helpers=helpers, **options
        )

    with leading(ranks) as helpers:
        if learner is None:
            stored = RunFolder(run.path).spec
            update(stored.layers, stored.weights_file, any_precision=True)
        elif learner.has_failed or (learner.state.failure and run.is_replacing):
            learner.fail()
        else:
            weights = stored_names(initial.model, learner.state.best_weights("backbone"))
            name = initial.name
            if learner.state.best_epoch:  # else the start was kept, and its weights are as they were
                name = f"{name.removesuffix(', fine-tuned')}, fine-tuned"
            file = run.workplace / FINE_TUNED_FILE
            checksum = save_tensors(file, weights, architecture=initial.architecture, name=name)
            cache = update(plan.source.spec.layers, str(run.path.resolve() / FINE_TUNED_FILE), overwrite=True)
            training = StoredRows(cache, plan.settings.layers, plan.dataset.rows("train"), ranks.device)
            validation = StoredRows(cache, plan.settings.layers, plan.dataset.rows("val"), ranks.device)
            learner.finish(
                HeldOut.of(plan, training, validation),
                cache=CacheReference.to(cache, run.path),
                finetuned=True,
                checksums={FINE_TUNED_FILE: checksum},
            )


def _tell_the_gain(run: Run, start: Run | None) -> None:
    figure = run.selected_by
    if run.failure:
        log.warning(f"Fine-tuning stopped early: {run.failure}. Try a lower --relative-lr or --lr.")
    if run.record.start:
        outcome = "gave nothing"
        if run.best_epoch:
            outcome = f"raised it to {100 * run.history[run.best_epoch - 1][figure]:.1f}, in epoch {run.best_epoch}"
        log.info(
            f"The frozen start had a validation {figure} of {100 * run.record.start[figure]:.1f}, and fine-tuning "
            f"{outcome}. Those figures are from training, which rounds differently from the run's cache."
        )
    elif start and run.validation[figure] < start.validation.get(figure, 0):
        remedy = "Add --warm-start to keep the start unless an epoch beats it"
        if not run.settings.fixed_norms:
            remedy += ", and --fixed-norms to keep its features"
        log.warning(
            f"Fine-tuning ended at a validation {figure} of {100 * run.validation[figure]:.1f}, under the "
            f"{100 * start.validation[figure]:.1f} of {start.path}. {remedy}."
        )
