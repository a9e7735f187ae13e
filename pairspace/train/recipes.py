"""Recipes: the settings that a head has unless others are given."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.features import FeatureSpec
from pairspace.heads import ByBenchmark, Head, MlpOptions, find_head
from pairspace.heads.kgsp import KGSP
from pairspace.heads.options import build_options, parse_for, settings_of
from pairspace.heads.registry import BUILT_IN, RECIPE_TABLES, unused_settings
from pairspace.settings import COLOURS, FIELDS, Settings, Trait, parse_setting, settings_with

Values = dict[str, Any]
Say = Callable[[int, str], object]  # takes a level of logging and a message

# The tables of a head that each recipe reads.
RECIPES = {"default": RECIPE_TABLES[:2], "quick": RECIPE_TABLES[:3], "best": RECIPE_TABLES, "paper": RECIPE_TABLES[:1]}
# What every head reads outside the paper recipe, unless it says otherwise.
INPUT = {"layers": "all", "standardise": True, "power": 0.5}
FINE_TUNING = {  # what every recipe but the paper's adds, for any head and backbone. It is the gentle strength
    "warm_start": True,
    "relative_lr": 2e-3,
    "fixed_norms": True,
    "crops": "mild",
    "flips": False,  # a state may depend on left and right
    "schedule": "cosine",
    "warmup": 0.2,
    "average": True,
}
_TUNING_EPOCHS = 6  # after a warm start
_FEW_PHOTOS = 8000  # with fewer, fine-tuning needs the steps that smaller batches give
_VIEWS_WITH_UNFREEZE = 2
MOST_EPOCHS = 10  # times a recipe's, while validation still rises
_LEAST_STEPS = 1000  # at a published rate
_LEAST_TUNED_STEPS = 200  # at one of our own, which are higher


def choose_recipe(given: str | None, spec: FeatureSpec) -> str:
    """The recipe that was given, or else the one that these features were extracted by."""
    if given is not None:
        return given
    if all(source.preprocessing and not source.preprocessing.draft for source in spec.sources):
        return "paper"  # no other decodes JPEGs in full
    layers = [layer for source in spec.sources for layer in source.layers]
    if COLOURS in layers and any(layer.endswith(".cov") for layer in layers):
        return "best"
    return "default"


def resolve(given: Mapping[str, Any], recipe: str, dataset: Dataset, finetuning: bool, say: Say) -> Values:
    """Every setting and option of a head: as given, else the recipe's, else its default."""
    method = parse_setting("head", given.get("head", Settings.head))
    head = find_head(method)
    given = _applicable(given, method, finetuning, say)
    usual, least_epochs = _recipe(recipe, head, dataset, finetuning, given)
    epochs = usual.get("epochs", Settings.epochs)
    usual["epochs"] = max(epochs, least_epochs)
    if head.learns and "epochs" not in given and least_epochs > epochs:
        say(
            logging.INFO,
            f"{epochs:,} epochs would be too few steps on so few photos, so {method} gets {least_epochs:,}. "
            "Pass --epochs to choose.",
        )

    values = {name: option.default for name, option in settings_of(head).items()}
    values |= {name: parse_for(head, name, value) for name, value in (usual | head.fixed).items()}
    for name in head.fixed.keys() & given.keys():
        if given[name] != values[name]:
            raise PairspaceError(f"The head {method} always has {name} {values[name]}. Leave {name} out.")
    if issubclass(head, KGSP) and given.get("select") == "accuracy":
        values["balance"] = 0.0  # it gives up accuracy on common pairs for the sake of unseen ones
    values |= given
    is_mlp = isinstance(build_options(head, values), MlpOptions)  # it also runs the head's own checks
    if is_mlp and "widths" in given and "depth" not in given and "depth" not in head.fixed:
        values["depth"] = max(values["depth"], len(values["widths"]) + 1)  # or a width would go unused
    has_set_length = finetuning or recipe == "paper" or values["folds"] or _sets_own_epochs(head)
    if head.learns and not has_set_length and not given.keys() & {"epochs", "most_epochs"}:
        values["most_epochs"] = MOST_EPOCHS * values["epochs"]
    if values["most_epochs"] and values["folds"]:
        raise PairspaceError("Folds are compared at one epoch. Leave out --most-epochs.")
    _settle_rivals(values, given, head)
    _reset_idle(values, given)
    if values["warmup"] >= values["epochs"]:
        raise PairspaceError(
            f"The warm-up would last all {values['epochs']} epochs. Lower --warmup, which counts epochs."
        )
    return values


def idle_settings(values: Mapping[str, Any]) -> set[str]:
    """The settings that have no effect, given these values of the others."""
    idle = set()
    for name, declared in FIELDS.items():
        other, needed = declared.metadata.get("needs", (None, None))
        if other in values and values[other] != needed:
            idle.add(name)
    return idle


def recipe_settings(recipe: str, head: type[Head], dataset: Dataset, finetuning: bool = False) -> Values:
    """What a recipe changes from the defaults."""
    usual, least_epochs = _recipe(recipe, head, dataset, finetuning, {})
    return usual | {"epochs": max(usual.get("epochs", Settings.epochs), least_epochs)}


def for_dataset(value: Any, dataset: Dataset) -> Any:
    """A head's default, which may differ by benchmark."""
    if not isinstance(value, ByBenchmark):
        return value
    benchmark = recognise(dataset)
    return getattr(value, benchmark.name.replace("-", "_")) if benchmark else value.ut_zappos


def _applicable(given: Mapping[str, Any], method: str, finetuning: bool, say: Say) -> Values:
    """The given values, parsed, less those that this head or this command has no use for."""
    head = find_head(method)
    unused = unused_settings(head)
    elsewhere = settings_with(Trait.CACHE_ONLY if finetuning else Trait.FINETUNE_ONLY)
    kept = {}
    for name, value in given.items():
        option = unused.get(name) or look_up(settings_of(head), name, "setting")
        value = option.parse(value)
        if name not in unused and name not in elsewhere:
            kept[name] = value
        elif value in (option.default, head.fixed.get(name)):
            continue
        elif name in elsewhere:
            home = "training on a cache" if finetuning else "`pairspace finetune`"
            raise PairspaceError(f"{name} is a setting of {home}. Leave it out here.")
        else:
            say(logging.WARNING, f"The head {method} has no use for {name}, which is left out.")
    return kept


def _settle_rivals(values: Values, given: Values, head: type[Head]) -> None:
    """Where two settings decide one thing, a given one replaces the recipe's other."""
    options = settings_of(head)
    for name, option in options.items():
        rival = option.metadata.get("yields_to")
        if rival in given:
            if given.get(name) and given[rival] != options[rival].default:
                raise PairspaceError(f"{name} and {rival} decide the same thing. Give one of them.")
            values[name] = given.get(name, option.default)


def _reset_idle(values: Values, given: Values) -> None:
    """Give each setting that has no effect its default, so that two runs do not differ in it."""
    for name in sorted(idle_settings(values)):
        default = FIELDS[name].default
        if given.get(name, default) != default:
            other, needed = FIELDS[name].metadata["needs"]
            flag = f"--{other}" if needed is True else f"--{other} {needed}"
            raise PairspaceError(f"{name} does nothing here. Add {flag}.")
        values[name] = default


def _recipe(recipe: str, head: type[Head], dataset: Dataset, finetuning: bool, given: Values) -> tuple[Values, int]:
    """A recipe's settings, and the fewest epochs that it allows."""
    tables = look_up(RECIPES, recipe, "recipe")
    starts_frozen = not finetuning or given.get("warm_start", recipe != "paper")
    usual = _head_defaults(head, dataset, tables if starts_frozen else ["paper_end_to_end"])
    if finetuning:
        usual = {name: value for name, value in usual.items() if name not in settings_with(Trait.CACHE_ONLY)}
    if recipe == "paper":
        return usual, 0
    has_own_rate = usual.get("lr") != _head_defaults(head, dataset, ["paper"]).get("lr")
    if starts_frozen and not head.uses_text:
        usual = INPUT | usual
    if not finetuning:
        return usual, _least_epochs(head, usual, dataset, _LEAST_TUNED_STEPS if has_own_rate else _LEAST_STEPS)
    usual |= FINE_TUNING
    if given.get("unfreeze"):
        usual["views"] = _VIEWS_WITH_UNFREEZE
    if not starts_frozen:  # the head needs its own epochs
        return usual, _least_epochs(head, usual, dataset, _LEAST_STEPS)
    usual["lr"] = usual.get("lr", Settings.lr) / 2  # as the batches are smaller
    usual["batch_size"] = 32 if len(dataset.rows("train")) < _FEW_PHOTOS else 64
    return usual | {"epochs": _TUNING_EPOCHS}, 0


def _least_epochs(head: type[Head], usual: Values, dataset: Dataset, steps: int) -> int:
    """Epochs that were chosen for 23,000 photos are far too few steps on a thousand."""
    return 0 if _sets_own_epochs(head) else _epochs_for(steps, usual, dataset)


def _sets_own_epochs(head: type[Head]) -> bool:
    """Whether a user's head says how many epochs it gets outside the paper recipe."""
    users_classes = [base for base in head.__mro__ if base not in BUILT_IN]
    tables = [vars(base).get(table, {}) for base in users_classes for table in (*RECIPE_TABLES[1:], "fixed")]
    return any("epochs" in table for table in tables)


def _epochs_for(steps: int, usual: Mapping[str, Any], dataset: Dataset) -> int:
    steps_an_epoch = -(-len(dataset.rows("train")) // usual.get("batch_size", Settings.batch_size))
    return -(-steps // max(1, steps_an_epoch))


def _head_defaults(head: type[Head], dataset: Dataset, tables: Sequence[str]) -> Values:
    """The values in these tables. A class's own epochs and options' defaults beat a table that it inherits."""
    declared = vars(head)
    protected = set(getattr(declared.get("Options"), "__annotations__", ()))
    if "epochs" in declared.get("paper", {}):
        protected.add("epochs")
    values = {}
    for table in tables:
        for name, value in getattr(head, table).items():
            if table in declared or name not in protected:
                values[name] = for_dataset(value, dataset)
    return values
