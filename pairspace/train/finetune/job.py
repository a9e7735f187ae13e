"""Fine-tuning: from photos to a run that holds its own backbone and its own cache."""

import hashlib
import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, cast

from pairspace.backbones.loading import Backbone, load_backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract.division import follow, leading
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import readable_part, update_cache
from pairspace.extract.new_photos import recorded_backbone
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.features import Cache
from pairspace.features.cache import cache_identity
from pairspace.features.layers import ALL
from pairspace.heads import find_head
from pairspace.runs.folder import MANIFEST, OWN_CACHE, cache_record
from pairspace.runs.replacing import require_run_folder
from pairspace.runs.run import Run, open_run
from pairspace.runtime.ranks import Ranks, joined_ranks
from pairspace.settings import parse_setting
from pairspace.storage.files import FINE_TUNED_FILE, PathLike, local_path, sole_writer
from pairspace.storage.tensors import save_tensors
from pairspace.train.calibrating import Reference
from pairspace.train.config import given_settings, recorded_run, warn_of_other_inputs
from pairspace.train.finetune.tuner import Tuner
from pairspace.train.finetune.warm_start import starting_head
from pairspace.train.plan import Plan, Planner
from pairspace.train.recording import Epoch, Watch
from pairspace.train.training import needs_training


@dataclass
class _Photos:
    """Stands where a frozen run has its cache."""

    path: Path
    identity: str
    dataset: Dataset
    shapes: dict[str, tuple[int, ...]]
    extraction: dict[str, Any]
    fingerprints: list[str]


def finetune(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    config: PathLike | None = None,
    backbone: str | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    tensorboard: bool = False,
    callback: Callable[[Epoch], object] | None = None,
    **settings: Any,
) -> Run:
    """Train a backbone and a head together. The same call resumes, from within an epoch.

    `settings` are fields of `Settings`, among them `backbone_lr`, `unfreeze` and `start`. At the end the best
    epoch's backbone is stored and run over the data set, so that the run evaluates like any other.
    `distributed` divides each batch among the ranks of torchrun or srun, all of which must make this call.
    """
    dataset, folder, given = read_dataset(dataset), local_path(out), given_settings(config, settings)
    if again := recorded_run(config):
        began = again.record["environment"]
        recipe, backbone, weights = (
            began.get("recipe", recipe),
            backbone or began.get("backbone"),
            weights or began.get("weights"),
        )
    watch = Watch(tensorboard, callback).checked()
    require_run_folder(folder, overwrite, [given.get("start"), backbone, weights])
    start = open_run(given["start"]) if given.get("start") else None
    if start:
        start.require_trained("Its head has no loss to fine-tune with. Start from a run of `train`, or from none.")
    initial = _initial_extractor(start, recipe, backbone, weights, given)
    if not overwrite and not start and (folder / MANIFEST).exists():  # an older release may have begun it
        with suppress(PairspaceError):  # `needs_training` says what is wrong with the run
            initial = initial.continuing({"preprocessing": Run(folder).extraction.get("preprocessing")})
    plan = _plan(dataset, folder, initial, start, recipe, given, skip_unreadable)
    warn_of_other_inputs(config, plan)
    first_head = starting_head(start, plan) if start else None

    with joined_ranks(distributed, device, folder) as ranks, sole_writer(folder) if ranks.leads else nullcontext():
        tuner = None
        if ranks.from_lead(ranks.leads and needs_training(folder, plan, overwrite)):
            tuner = Tuner(plan, folder, initial.backbone.model, initial.preprocessing, ranks)
            if first_head:
                tuner.trainee.head.load_state_dict(first_head.state_dict())
            began = {"recipe": recipe, "backbone": backbone, "weights": weights and str(Path(weights).resolve())}
            tuner.run(*tuner.begin(watch, **{name: value for name, value in began.items() if value}))
        if not ranks.leads:
            follow(ranks)
            return open_run(folder)
        with leading(ranks) as helpers:
            update = partial(update_cache, dataset, plan.origin.path, skip_unreadable=skip_unreadable, helpers=helpers)
            if not tuner:  # the run is finished, but its cache may need repair
                update(_tuned_extractor(folder, initial, ranks), any_precision=True)
            elif tuner.trainee.failure:
                tuner.trainee.finish()
            else:
                checksums = {FINE_TUNED_FILE: _store_backbone(tuner, initial.backbone, folder)}
                cache = update(_tuned_extractor(folder, initial, ranks), overwrite=True)
                reference = Reference.read(plan, cache, ranks.device)
                tuner.trainee.finish(reference, cache=cache_record(cache, folder), finetuned=True, checksums=checksums)
    return open_run(folder)


def _initial_extractor(
    start: Run | None, recipe: str, backbone: str | None, weights: PathLike | None, given: dict[str, Any]
) -> Extractor:
    """It says what the backbone is before training, and is never run."""
    if start and not backbone:
        network = recorded_backbone(start.extraction, weights or start.own_backbone)
    else:
        network = load_backbone(backbone, weights)
    if start and "preprocessing" in start.extraction:
        preprocessing = Preprocessing(**start.extraction["preprocessing"])
    else:
        preprocessing = recipe_preprocessing(recipe, network.model.pretrained_cfg, "crop")
    layers = parse_setting("layers", given.get("layers", start.settings.layers if start else ()))
    return Extractor(network, preprocessing, "cpu", layers=() if layers == (ALL,) else layers)


def _tuned_extractor(folder: Path, initial: Extractor, ranks: Ranks) -> Extractor:
    tuned = load_backbone(weights=folder / FINE_TUNED_FILE)
    return Extractor(tuned, initial.preprocessing, str(ranks.device), layers=initial.layers)


def _plan(
    dataset: Dataset,
    folder: Path,
    initial: Extractor,
    start: Run | None,
    recipe: str,
    given: dict[str, Any],
    skip_unreadable: bool,
) -> Plan:
    if start and start.settings.folds:
        raise PairspaceError(
            f"{start.path} and this run differ in folds. Start from a run on the whole training split."
        )
    extraction, (readable, fingerprints) = initial.record(), readable_part(dataset, skip_unreadable)
    decisive = {key: extraction[key] for key in ("weights_sha256", "preprocessing")}
    origin = json.dumps([cache_identity(readable, fingerprints, decisive), start and start.record["checksums"]])
    identity = hashlib.sha256(origin.encode()).hexdigest()
    photos = _Photos(folder / OWN_CACHE, identity, readable, initial.shapes, extraction, fingerprints)
    kept = ("head", "layers", "standardise", "power", *find_head(start.settings.head).reads) if start else ()
    inherited = {name: start.settings.as_dict()[name] for name in kept if start and name in start.key}
    if start and given.get("head", start.settings.head) != start.settings.head:
        inherited = {}
    plan = Planner(cast(Cache, photos), recipe, finetuning=True).plan(inherited | given)
    if not find_head(plan.settings.head).learns:
        raise PairspaceError(f"The head {plan.settings.head} has no loss to fine-tune with. Choose another --head.")
    if plan.settings.standardise and not start:
        raise PairspaceError("Standardising takes its means from a cache. Give a standardised run as --start.")
    return plan


def _store_backbone(tuner: Tuner, initial: Backbone, folder: Path) -> str:
    """Returns the file's checksum."""
    name, weights = f"{initial.name.removesuffix(', fine-tuned')}, fine-tuned", tuner.trainee.best_weights("backbone")
    return save_tensors(folder / FINE_TUNED_FILE, weights, architecture=initial.architecture, name=name)
