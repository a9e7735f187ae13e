"""Recipes: the settings that a head has unless others are given."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.heads import ByBenchmark, Head, find_head
from pairspace.heads.declaration import build_options, head_options, parse_for
from pairspace.heads.registry import BUILT_IN, unread_settings
from pairspace.settings import CACHE_SETTINGS, FIELDS, FINETUNE_SETTINGS, KNOWN, Settings

_TABLES = ("paper", "tuned", "quickened", "perfected")  # a head's, of which each changes those before it
RECIPES = {"default": _TABLES[:2], "quick": _TABLES[:3], "best": _TABLES, "paper": _TABLES[:1]}
_LEAST_STEPS, _LEAST_TUNED_STEPS = 1000, 200
_ONLY_WITH = {"power": ("standardise", True), "step_epochs": ("schedule", "step"), "step_factor": ("schedule", "step")}
_GIVES_WAY_TO = {"tune_cutoff": "cutoff", "relative_lr": "backbone_lr"}
FINE_TUNING = {  # the default recipe's, for any head and backbone
    **{"warm_start": True, "relative_lr": 2e-3, "fixed_norms": True, "crops": "mild"},
    **{"schedule": "cosine", "warmup": 0.2, "average": True},
}
AFTER_A_WARM_START = {"batch_size": 64, "epochs": 8}
_VIEWS = 2  # with `unfreeze`


def resolve(
    given: Mapping[str, Any],
    recipe: str,
    dataset: Dataset,
    finetuning: bool,
    say: Callable[[int, str], object],
    released: Collection[str] = (),
) -> dict[str, Any]:
    """Every setting and option of a head: as given, else the recipe's, else its default.

    A head in `released` gets the recipe as the first release had it.
    """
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
    usual, least = _recipe(recipe, head, dataset, finetuning, given)
    if recipe in ("quick", "best") and not getattr(head, RECIPES[recipe][-1]):
        nearest = "quick" if head.quickened else "default"
        say(logging.INFO, f"The head {method} has no {recipe} recipe, so it takes the settings of the {nearest} one.")
    if method in released and recipe in ("default", "paper"):
        (usual, least), present = _released_recipe(recipe, head, dataset, finetuning), usual
        if any(usual.get(name) != present.get(name) for name in (usual | present).keys() - given.keys()):
            say(
                logging.WARNING,
                f"An older pairspace began this folder, so {method} keeps the {recipe} recipe as it was then. "
                "Choose another --out for the present one.",
            )
    usual["epochs"] = max(own := usual.get("epochs", Settings.epochs), least)
    if head.learns and "epochs" not in given and least > own:
        say(
            logging.INFO,
            f"{own:,} epochs would be too few steps on so few photos, so {method} gets {least:,}. "
            "Pass --epochs to choose.",
        )
    values = {name: each.default for name, each in (FIELDS | head_options(head)).items()}
    values |= {name: parse_for(head, name, value) for name, value in (usual | head.fixed).items()}
    for name in head.fixed.keys() & given.keys():
        if given[name] != values[name]:
            raise PairspaceError(f"The head {method} always has {name} {values[name]}. Leave {name} out.")
    values |= given
    for name, other in _GIVES_WAY_TO.items():
        if other in given and name in values:
            if given.get(name) and given[other] != KNOWN[other].default:
                raise PairspaceError(f"{name} and {other} decide the same thing. Give one of them.")
            values[name] = given.get(name, KNOWN[name].default)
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
    usual, least = _recipe(recipe, head, dataset, finetuning, {})
    return usual | {"epochs": max(usual.get("epochs", Settings.epochs), least)}


def for_dataset(value: Any, dataset: Dataset) -> Any:
    if not isinstance(value, ByBenchmark):
        return value
    benchmark = recognise(dataset)
    return getattr(value, benchmark.name.replace("-", "_")) if benchmark else value.ut_zappos


def has_own_epochs(head: type[Head]) -> bool:
    tables = (vars(base).get(name, {}) for base in head.__mro__ if base not in BUILT_IN for name in _TABLES)
    return any("epochs" in table for table in tables)


def _recipe(
    recipe: str, head: type[Head], dataset: Dataset, finetuning: bool, given: Mapping[str, Any]
) -> tuple[dict[str, Any], int]:
    """Its settings, and the fewest epochs that it allows."""
    tables = look_up(RECIPES, recipe, "recipe")
    frozen = not finetuning or given.get("warm_start", recipe != "paper")
    usual = _head_defaults(head, dataset, tables if frozen else ["paper_end_to_end"])
    if finetuning:
        usual = {name: value for name, value in usual.items() if name not in CACHE_SETTINGS}
    if recipe == "paper":
        return usual, 0
    if finetuning:
        usual |= FINE_TUNING | ({"views": _VIEWS} if given.get("unfreeze") else {})
        if not frozen:  # the head needs its own epochs
            return usual, _least_epochs(head, usual, dataset, is_tuned=False)
        usual["lr"] = usual.get("lr", Settings.lr) / 2  # as the batches are smaller
        return usual | AFTER_A_WARM_START, _epochs_for(_LEAST_TUNED_STEPS, AFTER_A_WARM_START, dataset)
    return usual, _least_epochs(head, usual, dataset, is_tuned=usual != _head_defaults(head, dataset, ["paper"]))


def _released_recipe(recipe: str, head: type[Head], dataset: Dataset, finetuning: bool) -> tuple[dict[str, Any], int]:
    """It had the end-to-end settings on frozen features too, and nothing of its own for fine-tuning."""
    paper = _head_defaults(head, dataset, ["paper_end_to_end"])
    usual = paper if finetuning or recipe == "paper" else _head_defaults(head, dataset, ["paper_end_to_end", "tuned"])
    return usual, 0 if recipe == "paper" else _least_epochs(head, usual, dataset, is_tuned=usual != paper)


def _least_epochs(head: type[Head], usual: Mapping[str, Any], dataset: Dataset, is_tuned: bool) -> int:
    """Epochs that were chosen for 23,000 photos are far too few steps on a thousand. A user's own are kept."""
    return 0 if has_own_epochs(head) else _epochs_for(_LEAST_TUNED_STEPS if is_tuned else _LEAST_STEPS, usual, dataset)


def _epochs_for(steps: int, usual: Mapping[str, Any], dataset: Dataset) -> int:
    return -(-steps // max(1, -(-len(dataset.rows("train")) // usual.get("batch_size", Settings.batch_size))))


def _head_defaults(head: type[Head], dataset: Dataset, tables: Sequence[str]) -> dict[str, Any]:
    """A class's own epochs, and the defaults of its own options, beat the settings that it inherits."""
    own = vars(head)
    declared = {*getattr(own.get("Options"), "__annotations__", ()), *{"epochs"} & own.get("paper", {}).keys()}
    return {
        name: for_dataset(value, dataset)
        for table in tables
        for name, value in getattr(head, table).items()
        if table in own or name not in declared
    }
