"""What fine-tuning is to begin from, and its plan. It has photos where a frozen run has a cache."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

from pairspace.backbones.loading import load_backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Dataset
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import readable_part
from pairspace.extract.new_photos import recorded_backbone
from pairspace.extract.recipes import RECIPE_POOLS, parse_size, recipe_preprocessing
from pairspace.features import Cache
from pairspace.features.cache import cache_identity
from pairspace.features.layers import ALL
from pairspace.heads import find_head
from pairspace.runs.folder import MANIFEST, OWN_CACHE
from pairspace.runs.released import released_heads
from pairspace.runs.run import Run
from pairspace.settings import Settings, parse_setting
from pairspace.train.plan import Plan, Planner
from pairspace.train.recipes import recipe_settings


class Choices(NamedTuple):
    """Those that are no settings. A run records them, so that its run.json can train it again."""

    recipe: str
    backbone: str | None
    weights: str | None
    view: str | None
    size: str | int | None

    def after(self, run: Run) -> "Choices":
        """With the run's, where none was made. The first release knew only centre crops."""
        began = ({"view": "crop"} if released_heads([run.path]) and not run.settings.start else {}) | run.record[
            "environment"
        ]
        own = {name: value or began.get(name) for name, value in self._asdict().items()}
        return Choices(**own | {"recipe": began.get("recipe", self.recipe)})


@dataclass
class Photos:
    path: Path
    identity: str
    dataset: Dataset  # those that can be read
    shapes: dict[str, tuple[int, ...]]
    extraction: dict[str, Any]
    fingerprints: list[str]


def plan_finetuning(
    dataset: Dataset,
    folder: Path,
    choices: Choices,
    start: Run | None,
    given: Mapping[str, Any],
    skip_unreadable: bool,
    overwrite: bool,
) -> tuple[Plan, Photos, Extractor]:
    """The extractor says what the backbone is before training, and is never run."""
    if start and start.settings.folds:
        raise PairspaceError(
            f"{start.path} and this run differ in folds. Start from a run on the whole training split."
        )
    given, released = _inherited(start, given) | dict(given), released_heads([] if overwrite else [folder])
    initial = _initial_extractor(dataset, choices, start, given, bool(released))
    if not overwrite and not start and (folder / MANIFEST).exists():  # an older release may have begun it
        with suppress(PairspaceError):  # `needs_training` says what is wrong with the run
            initial = initial.continuing({"preprocessing": Run(folder).extraction.get("preprocessing")})

    extraction, (readable, fingerprints) = initial.record(), readable_part(dataset, skip_unreadable)

    def identity_of(weights_sha256: str) -> str:
        decisive = {"weights_sha256": weights_sha256, "preprocessing": extraction["preprocessing"]}
        origin = json.dumps([cache_identity(readable, fingerprints, decisive), start and start.record["checksums"]])
        return hashlib.sha256(origin.encode()).hexdigest()

    identity = identity_of(extraction["weights_sha256"])
    with suppress(PairspaceError):  # the run there may know the same weights by another hash
        if (stored := Run(folder).key["source"]) != identity and stored in map(identity_of, initial.backbone.hashes()):
            identity = stored
    photos = Photos(folder / OWN_CACHE, identity, readable, initial.shapes, extraction, fingerprints)
    plan = Planner(cast(Cache, photos), choices.recipe, finetuning=True, released=released).plan(given)
    if not find_head(plan.settings.head).learns:
        raise PairspaceError(f"The head {plan.settings.head} has no loss to fine-tune with. Choose another --head.")
    if plan.settings.standardise and not start and not plan.settings.warm_start:
        raise PairspaceError("Standardising takes its means from frozen features. Add --warm-start, or --start RUN.")
    return plan, photos, initial


def _inherited(start: Run | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that make the start's head what it is."""
    if not start or given.get("head", start.settings.head) != start.settings.head:
        return {}
    kept = {"head", "layers", "standardise", "power", *find_head(start.settings.head).reads}
    kept -= {"tune_cutoff"} if "cutoff" in given else set()
    return {name: value for name, value in start.settings.as_dict().items() if name in kept}


def _initial_extractor(
    dataset: Dataset, choices: Choices, start: Run | None, given: Mapping[str, Any], released: bool
) -> Extractor:
    recipe, backbone, weights, view, size = choices
    if start and not backbone:
        network = recorded_backbone(start.extraction, weights or start.own_backbone)
    else:
        network = load_backbone(backbone, weights)
    if start and "preprocessing" in start.extraction:
        preprocessing = Preprocessing(**start.extraction["preprocessing"])
        seen = "whole" if preprocessing.whole else "crop"
        if view not in (None, seen) or (size is not None and parse_size(size) != preprocessing.size):
            raise PairspaceError(
                f"{start.path} saw photos with --view {seen} --size {'x'.join(map(str, preprocessing.size))}. "
                "Leave out --view and --size, or leave out --start."
            )
    else:
        preprocessing = recipe_preprocessing(
            recipe, network.model.pretrained_cfg, view or ("crop" if released else None), size
        )
    head = find_head(parse_setting("head", given.get("head", Settings.head)))
    layers = parse_setting(
        "layers", given.get("layers", recipe_settings(recipe, head, dataset, True).get("layers", ()))
    )
    if layers == (ALL,):
        layers = start.extraction.get("layers", ()) if start else ()
    return Extractor(network, preprocessing, "cpu", layers=layers, pools=() if released else RECIPE_POOLS[recipe])
