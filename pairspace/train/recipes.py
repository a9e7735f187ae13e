"""Recipes: the settings that a head has unless others are given."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.heads import ByBenchmark, Head, find_head
from pairspace.heads.declaration import build_options, head_options, parse_for
from pairspace.heads.registry import BUILT_IN, unread_settings
from pairspace.settings import CACHE_SETTINGS, FIELDS, FINETUNE_SETTINGS, KNOWN, Settings

_LEAST_STEPS, _LEAST_TUNED_STEPS = 1000, 200
_ONLY_WITH = {"power": ("standardise", True), "step_epochs": ("schedule", "step"), "step_factor": ("schedule", "step")}


def resolve(
    given: Mapping[str, Any], recipe: str, dataset: Dataset, finetuning: bool, say: Callable[[int, str], object]
) -> dict[str, Any]:
    """Every setting and option of a head: as given, else the recipe's, else its default."""
    head = find_head(method := FIELDS["head"].parse(given.get("head", Settings.head)))
    given = {name: parse_for(head, name, value) for name, value in given.items()}
    elsewhere = CACHE_SETTINGS if finetuning else FINETUNE_SETTINGS
    for name in sorted({*elsewhere, *unread_settings(head)} & given.keys()):
        if given.pop(name) in (KNOWN[name].default, head.fixed.get(name)):
            continue
        if name in elsewhere:
            home = "training on a cache" if finetuning else "`pairspace finetune`"
            raise PairspaceError(f"{name} is a setting of {home}. Leave it out here.")
        say(logging.WARNING, f"The head {method} has no use for {name}, which is left out.")
    usual = recipe_settings(recipe, head, dataset, finetuning)
    own = _head_defaults(head, dataset, tuned=not finetuning).get("epochs", Settings.epochs)
    if recipe == "default" and head.learns and "epochs" not in given and usual["epochs"] > own:
        say(
            logging.INFO,
            f"{own:,} epochs would be too few steps on so few photos, so {method} gets {usual['epochs']:,}. "
            "Pass --epochs to choose.",
        )
    values = {name: each.default for name, each in (FIELDS | head_options(head)).items()}
    values |= {name: parse_for(head, name, value) for name, value in (usual | head.fixed).items()}
    for name in head.fixed.keys() & given.keys():
        if given[name] != values[name]:
            raise PairspaceError(f"The head {method} always has {name} {values[name]}. Leave {name} out.")
    values |= given
    for name, (other, needed) in _ONLY_WITH.items():
        if values[other] != needed:
            if given.get(name, FIELDS[name].default) != FIELDS[name].default:
                raise PairspaceError(f"{name} does nothing here. Add --{other}{f' {needed}' * (needed is not True)}.")
            values[name] = FIELDS[name].default
    if values["warmup"] >= values["epochs"]:
        raise PairspaceError(
            f"The warm-up would last all {values['epochs']} epochs. Lower --warmup, which counts epochs."
        )
    build_options(head, values)  # its own checks
    return values


def idle_settings(given: Mapping[str, Any]) -> set[str]:
    """Those that do nothing beside the others that are given."""
    return {name for name, (other, needed) in _ONLY_WITH.items() if given.get(other, needed) != needed}


def recipe_settings(recipe: str, head: type[Head], dataset: Dataset, finetuning: bool = False) -> dict[str, Any]:
    """What a recipe changes from the defaults."""
    paper, default = _head_defaults(head, dataset, tuned=False), _head_defaults(head, dataset, tuned=not finetuning)
    # Epochs that were chosen for 23,000 photos are far too few steps on a thousand. A user's own are kept.
    least = 0 if has_own_epochs(head) else _LEAST_STEPS if default == paper else _LEAST_TUNED_STEPS
    steps = max(1, -(-len(dataset.rows("train")) // default.get("batch_size", Settings.batch_size)))
    enough = {"epochs": max(default.get("epochs", Settings.epochs), -(-least // steps))}
    return look_up({"default": default | enough, "paper": paper}, recipe, "recipe")


def has_own_epochs(head: type[Head]) -> bool:
    tables = (vars(base).get(name, {}) for base in head.__mro__ if base not in BUILT_IN for name in ("paper", "tuned"))
    return any("epochs" in table for table in tables)


def _head_defaults(head: type[Head], dataset: Dataset, tuned: bool) -> dict[str, Any]:
    """A class's own epochs, and the defaults of its own options, beat the settings that it inherits."""
    benchmark, own = recognise(dataset), vars(head)
    column = (benchmark.name if benchmark else "ut-zappos").replace("-", "_")
    declared = {*getattr(own.get("Options"), "__annotations__", ()), *{"epochs"} & own.get("paper", {}).keys()}
    return {
        name: getattr(value, column) if isinstance(value, ByBenchmark) else value
        for table in ("paper", "tuned")[: 1 + tuned]
        for name, value in getattr(head, table).items()
        if table in own or name not in declared
    }
