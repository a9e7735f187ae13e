"""Fine-tuning: from photos to a run that holds its own backbone and its own cache."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from pairspace.backbones.load import Backbone, load_backbone
from pairspace.backbones.weights import stored_names
from pairspace.data import Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features
from pairspace.extract.shards import follow, leading
from pairspace.extract.update import update_cache
from pairspace.features import Cache
from pairspace.features.layers import part_of
from pairspace.runs import Run, open_run
from pairspace.runs.backbones import photos_note
from pairspace.runs.record import CHECKPOINT, OWN_CACHE, CacheReference, RunFolder
from pairspace.runs.scores import StoredRows
from pairspace.runs.writer import RunWriter
from pairspace.runtime.ranks import Ranks, joined_ranks
from pairspace.settings import parse_setting
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.tensors import save_tensors
from pairspace.train.config import given_settings, recorded_run, warn_of_other_inputs
from pairspace.train.learner import Epoch, Learner
from pairspace.train.plan import Plan
from pairspace.train.start import Candidate, Choices, lent_source, plan_finetuning, starting_head, with_validation
from pairspace.train.strength import AUTO
from pairspace.train.tuning import Tuning
from pairspace.train.validation import HeldOut

log = logging.getLogger(__name__)


def finetune(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    strength: str = AUTO,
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

    `strength` is gentle or bold, or auto to let trials on validation choose.
    `view` and `size` are as for `extract`. `settings` are fields of `Settings`, among them `unfreeze` and `start`.
    At the end the best epoch's backbone is stored and run over the data set, so that the run evaluates like any other.
    `distributed` divides each batch among the ranks of torchrun or srun, all of which must make this call.
    """
    dataset = read_dataset(dataset, split=False, one_kind=True)
    given = given_settings(config, settings)
    choices = Choices(recipe, backbone, str(weights) if weights else None, view, size)
    if earlier := recorded_run(config):
        choices = choices.filled_from(earlier)
    run = RunWriter(out, overwrite, [given.get("start"), choices.backbone, choices.weights], tensorboard)
    start = open_run(given["start"]) if given.get("start") else None
    if start and start.is_fitted:  # its head has no loss, and has learnt from the validation photos
        log.info(f"{start.path} lends its backbone, layers, view and size. A fitted head cannot be fine-tuned.")
        choices = choices.with_features_of(start)
        layers = start.settings.layers
        if start.spec.parts:
            layers = tuple(layer.partition("_")[2] for layer in layers if part_of(layer) == lent_source(start)[0])
        given = {"layers": layers, **given, "start": None}
        start = None
    dataset = with_validation(dataset, _needs_unseen(dataset, choices.recipe, start, given))
    candidates = plan_finetuning(dataset, run, choices, start, given, strength, skip_unreadable)
    first = next(iter(candidates.values()))
    warn_of_other_inputs(config, first.plan.inputs)
    lent_head = starting_head(start, first.plan) if start else None

    with joined_ranks(distributed, device, run.path) as ranks, run if ranks.leads else nullcontext():
        tuning = Tuning(ranks, callback, lent_head)
        earlier = ranks.from_lead(ranks.leads and _earlier_choice(candidates, run))
        chosen = candidates.get(earlier, first)
        learner = None
        if ranks.from_lead(ranks.leads and not run.holds(chosen.plan.key)):
            whole_trial = None
            if len(candidates) > 1 and not earlier:
                chosen, whole_trial = tuning.choose(candidates, run)
            learner = tuning.run(chosen, run, trial=whole_trial)
        if ranks.leads:
            _finish(learner, chosen.plan, chosen.backbone, dataset, run, ranks, skip_unreadable)
        else:
            follow(ranks)
    finished = open_run(run.path)
    if ranks.leads:
        _tell_the_gain(finished, start)
    return finished


def _needs_unseen(dataset: Dataset, recipe: str, start: Run | None, given: Mapping[str, Any]) -> bool:
    """Whether a data set with no split must get the compositional one, as `extract` would give it."""
    if "select" in given:
        return parse_setting("select", given["select"]) != "accuracy"
    if start:
        return start.settings.select != "accuracy"
    return recipe == "paper" or dataset.is_mostly_partial or bool(given.get("partial"))


def _earlier_choice(candidates: Mapping[str, Candidate], run: RunWriter) -> str | None:
    """The strength of the run in the folder, if it is one of these and is past its trials."""
    with suppress(PairspaceError):
        stored = Run(run.workplace)
        if stored.status == "finished" or (run.workplace / CHECKPOINT).exists():
            return next((name for name, candidate in candidates.items() if candidate.plan.key == stored.key), None)
    return None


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

    def update(layers: tuple[str, ...], weights_file: str | None, **options: Any) -> Cache:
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
            photos = photos_note(plan.photos)
            checksum = save_tensors(file, weights, architecture=initial.architecture, name=name, photos=photos)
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
