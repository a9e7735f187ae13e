"""Recipes: the settings that a head has unless others are given."""

from collections.abc import Mapping
from typing import Any

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import look_up
from pairspace.heads import ByBenchmark, Head
from pairspace.settings import Settings

_LEAST_STEPS, _LEAST_TUNED_STEPS = 1000, 200


def recipe_settings(recipe: str, head: type[Head], dataset: Dataset, finetuning: bool = False) -> dict[str, Any]:
    """What a recipe changes from the defaults of `Settings`."""
    paper, default = head_defaults(head, dataset, tuned=False), head_defaults(head, dataset, tuned=not finetuning)
    # Epochs that were chosen for 23,000 photos are far too few steps on a thousand.
    least = _LEAST_STEPS if default == paper else _LEAST_TUNED_STEPS
    steps = max(1, -(-len(dataset.rows("train")) // default.get("batch_size", Settings.batch_size)))
    enough = {"epochs": max(default.get("epochs", Settings.epochs), -(-least // steps))}
    return look_up({"default": default | enough, "paper": paper}, recipe, "recipe")


def head_defaults(head: type[Head], dataset: Dataset, tuned: bool) -> dict[str, Any]:
    benchmark = recognise(dataset)
    column = (benchmark.name if benchmark else "ut-zappos").replace("-", "_")
    values = head.paper | (head.tuned if tuned else {})
    return {name: getattr(value, column) if isinstance(value, ByBenchmark) else value for name, value in values.items()}


def has_paper_view(extraction: Mapping[str, Any]) -> bool:
    """Whether photos were cropped as in the paper. Features that were made elsewhere are taken on trust."""
    return not extraction.get("preprocessing", {}).get("whole")
