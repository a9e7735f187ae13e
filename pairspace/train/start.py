"""What fine-tuning begins from: a split, a backbone, the way that photos are shown to it, and a head."""

import hashlib
import json
import logging
import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pairspace.backbones.load import Backbone, load_backbone
from pairspace.data import Dataset
from pairspace.data.dataset import SPLITS, TEST, VAL
from pairspace.data.readers import with_default_split
from pairspace.data.stratified import hold_out
from pairspace.errors import PairspaceError
from pairspace.extract.differences import feature_differences
from pairspace.extract.extractor import Extractor, recorded_backbone
from pairspace.extract.recipes import describe_features, parse_size
from pairspace.extract.update import readable_part, update_cache
from pairspace.features import FeatureSpec
from pairspace.features.layers import ALL
from pairspace.features.record import cache_identity
from pairspace.heads import Head, find_head
from pairspace.runs import Run
from pairspace.runs.backbones import is_tuned
from pairspace.runs.criteria import has_too_few_unseen
from pairspace.runs.record import OWN_CACHE
from pairspace.runs.writer import RunWriter
from pairspace.settings import Settings, Trait, parse_setting, settings_with
from pairspace.train.plan import PhotoSource, Plan, Planner
from pairspace.train.recipes import MOST_EPOCHS, recipe_settings
from pairspace.train.strength import BOLD_BACKBONE, strength_settings
from pairspace.train.train import train

log = logging.getLogger(__name__)

_PATIENCE = 1_200_000  # photos, or 53 epochs of UT-Zappos: some published recipes have thousands
_VALIDATION_SHARE = 0.15  # of the training photos, where there are only those and test photos
_SHARES_WITH_NO_SPLIT = {VAL: 0.1, TEST: 0.1}
_MOST_HELD_OUT = 2000


class Choices(NamedTuple):
    """The choices of fine-tuning that are no settings. A run records them, so that its run.json can train it again."""

    recipe: str
    backbone: str | None
    weights: str | None
    view: str | None
    size: str | int | None

    def filled_from(self, run: Run) -> "Choices":
        """Fill each choice that was left out from the run's record."""
        recorded = run.record.environment
        filled: Any = {name: value or recorded.get(name) for name, value in self._asdict().items()}
        return Choices(**filled | {"recipe": recorded.get("recipe", self.recipe)})

    def with_features_of(self, run: Run) -> "Choices":
        """Fill each choice that was left out, so as to give the features of a run."""
        if self.backbone:
            raise PairspaceError(f"{run.path} decides the backbone. Leave out --backbone, or leave out --start.")
        _, spec = lent_source(run)
        backbone = recorded_backbone(spec, self.weights)
        assert spec.preprocessing
        return self._replace(
            backbone=backbone.architecture.removesuffix(f"@{spec.commit}"),
            weights=self.weights or spec.weights_file,
            view=self.view or ("whole" if spec.preprocessing.whole else "crop"),
            size=self.size or "x".join(map(str, spec.preprocessing.size)),
        )

    def as_json(self) -> dict[str, Any]:
        choices = self._replace(weights=self.weights and str(Path(self.weights).resolve()))
        return {name: value for name, value in choices._asdict().items() if value}


def lent_source(run: Run) -> tuple[int, FeatureSpec]:
    """The one backbone that a fitted run lends, and its number: a fine-tuned one, or else the first that it reads."""
    sources = run.spec_at_hand.sources_of(run.settings.layers)
    return max(sources.items(), key=lambda item: is_tuned(item[1]))


def with_validation(dataset: Dataset, needs_unseen: bool) -> Dataset:
    """The data set with validation photos, and with test photos too if it has no split at all.

    Unless it `needs_unseen` pairs, every pair stays in training.
    """
    if needs_unseen:
        return with_default_split(dataset, dataset.root)
    if dataset.default_split:
        dataset = dataset.with_splits(np.zeros_like(dataset.splits))
    dataset.require_no_blank_split()
    photos = int(dataset.has_both_labels[dataset.rows("train")].sum())
    if len(dataset.rows("val")) or not photos:
        return dataset
    shares = {VAL: _VALIDATION_SHARE} if len(dataset.rows("test")) else _SHARES_WITH_NO_SPLIT
    held = hold_out(dataset, {split: min(math.ceil(share * photos), _MOST_HELD_OUT) for split, share in shares.items()})
    counts = " and ".join(f"{(held.splits == split).sum():,} as {SPLITS[split]}" for split in shares)
    log.info(f"The data set has no validation photos, so some are held out from training: {counts}.")
    return held


class Candidate(NamedTuple):
    """One way to fine-tune: its plan, its backbone as it is before training, and the choices that gave that."""

    plan: Plan
    backbone: Backbone
    choices: Choices


def plan_finetuning(
    dataset: Dataset,
    run: RunWriter,
    choices: Choices,
    start: Run | None,
    given: Mapping[str, Any],
    strength: str,
    skip_unreadable: bool,
) -> dict[str, Candidate]:
    """The candidate of each strength that may be used."""
    if "select" not in given and has_too_few_unseen(dataset):
        log.info("Few validation photos or none show an unseen pair, so pair accuracy chooses the epoch.")
        given = {**given, "select": "accuracy"}
    if start:
        if start.settings.folds:
            raise PairspaceError(
                f"{start.path} and this run differ in folds. Start from a run on the whole training split."
            )
        given = _inherited(start, given) | dict(given)
    settings_of = strength_settings(strength, choices.recipe, given)
    readable, fingerprints = readable_part(dataset, skip_unreadable)
    planners: dict[Choices, tuple[Planner, Backbone]] = {}
    candidates = {}
    for name, settings in settings_of.items():
        is_free = not (start or choices.backbone or choices.weights)
        own = choices._replace(backbone=BOLD_BACKBONE) if name == "bold" and is_free else choices
        if own not in planners:
            planners[own] = _planner(readable, fingerprints, run, own, start, given)
        planner, backbone = planners[own]
        plan = planner.plan(settings)
        if not find_head(plan.settings.head).learns:
            raise PairspaceError(f"The head {plan.settings.head} has no loss to fine-tune with. Choose another --head.")
        if plan.settings.standardise and not plan.has_start:
            raise PairspaceError(
                "Standardising takes its means from frozen features. Add --warm-start, or --start RUN."
            )
        candidates[name] = Candidate(plan, backbone, own)
    return candidates


def _planner(
    readable: Dataset,
    fingerprints: list[str],
    run: RunWriter,
    choices: Choices,
    start: Run | None,
    given: Mapping[str, Any],
) -> tuple[Planner, Backbone]:
    """The planner for these photos through the chosen backbone, and that backbone."""
    if start and not choices.backbone:
        backbone = recorded_backbone(start.spec, choices.weights or start.own_backbone)
    else:
        backbone = load_backbone(choices.backbone, choices.weights)
    spec = _describe(backbone, readable, choices, start, given)

    def identities(spec: FeatureSpec) -> Iterator[str]:
        for weights_sha256 in backbone.hashes():
            features = {"weights_sha256": weights_sha256, "preprocessing": spec.as_json()["preprocessing"]}
            origin = [cache_identity(readable, fingerprints, features), start and start.record.checksums]
            yield hashlib.sha256(json.dumps(origin).encode()).hexdigest()

    assert spec.preprocessing
    without_profiles = replace(spec, preprocessing=replace(spec.preprocessing, faithful=False))
    identity = next(identities(spec))
    if not run.overwrite:
        identity = run.source_among(chain(identities(spec), identities(without_profiles)))
    if identity not in identities(spec):  # a stored run goes on with the pixels that it began with
        spec = without_profiles
    extractor = Extractor(spec, "cpu", backbone=backbone)
    source = PhotoSource(run.path / OWN_CACHE, identity, extractor.spec, readable, fingerprints, extractor.shapes)
    return Planner(source, choices.recipe), backbone


def frozen_head(plan: Plan, backbone: Backbone, recipe: str, device: str) -> Head:
    """The head that `extract` and `train` would give. Nothing else of them is kept."""
    log.info("First the head is trained on frozen features. Only a --start from `train` or `finetune` saves that.")
    dataset = plan.source.dataset
    of_the_tuning = settings_with(Trait.OPTIMISER | Trait.CACHE_ONLY | Trait.FINETUNE_ONLY)
    settings = {name: value for name, value in plan.settings.as_dict().items() if name not in of_the_tuning}
    head = find_head(plan.settings.head)
    settings["epochs"] = recipe_settings(recipe, head, dataset)["epochs"]  # or `train` would advise --epochs
    if recipe != "paper":
        settings["most_epochs"] = MOST_EPOCHS * settings["epochs"]
    settings["patience"] = -(-_PATIENCE // len(dataset.rows("train")))
    spec = describe_features(backbone, layers=plan.settings.layers, preprocessing=plan.source.spec.preprocessing)
    extractor = Extractor(spec, device, plan.settings.precision, backbone=backbone, widens=True)
    with tempfile.TemporaryDirectory(prefix="pairspace-") as scratch:
        cache = update_cache(dataset, Path(scratch, "cache"), extractor)
        return train(cache, Path(scratch, "frozen"), recipe=recipe, device=device, **settings).load_head()


def starting_head(start: Run, plan: Plan) -> Head:
    """The head of another run. It must have the plan's shape, and must not have learnt what the plan hides."""
    differences = [name for name in settings_with(Trait.MODEL) if start.key[name] != plan.key[name]]
    if start.key["vectors"] != plan.key["vectors"]:
        differences.append("word vectors")
    if "weights_sha256" in feature_differences(plan.source.spec, start.spec):
        differences.append("backbone")
    if start.vocabulary != plan.dataset.vocabulary:
        differences.append("vocabulary")
    elif (start.seen & ~plan.dataset.seen).any():
        differences.append("seen pairs")
    if plan.dataset.is_mostly_partial and not start.is_partial:
        differences.append("labels (it saw both of each image)")
    elif plan.dataset.is_mostly_partial and start.key["partial"] != plan.key["partial"]:
        differences.append("which labels are hidden")
    head = start.load_head()
    if not differences and _shapes(head) != _shapes(plan.build_head()):
        differences = [name for name in plan.settings.options if start.key[name] != plan.key[name]] or ["shape"]
    if differences:
        raise PairspaceError(
            f"The heads of {start.path} cannot be started from: they differ in {' and '.join(differences)}. "
            "Start from a run that was trained as this one will be."
        )
    start.warn_of_changed_code()
    return head


def _shapes(head: Head) -> dict[str, tuple[int, ...]]:
    return {name: weight.shape for name, weight in head.named_parameters()}


def _inherited(start: Run, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that make the start's head what it is."""
    if given.get("head", start.settings.head) != start.settings.head:
        return {}
    inherited = {name: getattr(start.settings, name) for name in settings_with(Trait.MODEL)} | dict(
        start.settings.options
    )
    if "cutoff" in given:
        inherited.pop("tune_cutoff", None)
    return inherited


def _describe(
    backbone: Backbone, dataset: Dataset, choices: Choices, start: Run | None, given: Mapping[str, Any]
) -> FeatureSpec:
    """The features that the head will read. A start decides how photos are shown."""
    preprocessing = start.spec.preprocessing if start else None
    if start and preprocessing:
        view = "whole" if preprocessing.whole else "crop"
        size = preprocessing.size if choices.size is None else parse_size(choices.size)
        if choices.view not in (None, view) or size != preprocessing.size:
            raise PairspaceError(
                f"{start.path} saw photos with --view {view} --size {'x'.join(map(str, preprocessing.size))}. "
                "Leave out --view and --size, or leave out --start."
            )
    head = find_head(parse_setting("head", given.get("head", Settings.head)))
    usual = recipe_settings(choices.recipe, head, dataset, finetuning=True).get("layers", ())
    layers = parse_setting("layers", given.get("layers", usual))
    if layers == (ALL,):
        layers = start.spec.layers if start else ()
    return describe_features(
        backbone, choices.recipe, view=choices.view, size=choices.size, layers=layers, preprocessing=preprocessing
    )
