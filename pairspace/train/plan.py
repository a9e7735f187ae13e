"""All that decides a run: its settings, resolved, and the inputs that they name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility import Feasibility, Mask, read_feasibility
from pairspace.features import Cache
from pairspace.heads import HEADS, Task
from pairspace.settings import FILE_SETTINGS, Settings, parse_setting


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    cache: Cache
    feasibility: Feasibility | None

    @property
    def task(self) -> Task:
        width = sum(self.cache.widths[layer] for layer in self.settings.layers)
        return Task(width, *self.cache.dataset.vocabulary.shape)

    @property
    def mask(self) -> Mask | None:
        return Mask(self.feasibility, self.settings.threshold, self.settings.mask_seen) if self.feasibility else None

    def inputs(self) -> dict[str, str]:
        """Hashes of what was read, so that a moved file is the same input and an edited one is not."""
        hashes = {"cache": self.cache.identity}
        if self.feasibility:
            scores = np.nan_to_num(self.feasibility.scores, nan=np.inf)
            hashes["feasibility"] = hashlib.sha256(scores.tobytes()).hexdigest()
        return hashes


def run_key(settings: Settings, inputs: Mapping[str, str]) -> dict[str, Any]:
    """Two runs with equal keys are the same run."""
    return settings.as_dict() | dict.fromkeys(FILE_SETTINGS) | dict(inputs)


class Planner:
    """Makes plans for one cache, reading each input file once."""

    def __init__(self, cache: Cache, recipe: str) -> None:
        self.cache = cache
        self.recipe = recipe_settings(recipe, cache.dataset)
        self._feasibility: dict[str, Feasibility] = {}

    def plan(self, given: Mapping[str, Any]) -> Plan:
        given = {name: parse_setting(name, value) for name, value in given.items()}
        settings = Settings(**self.recipe | given)
        fixed = look_up(HEADS, settings.head, "head").fixed
        for name, value in fixed.items():
            if given.get(name, value) != value:
                raise PairspaceError(f"The head {settings.head} always has {name} {value}. Leave {name} out.")
        for layer in settings.layers:
            look_up(self.cache.widths, layer, f"layer in {self.cache.path} named")
        files = {name: str(Path(given[name]).resolve()) for name in FILE_SETTINGS if given.get(name)}
        layers = settings.layers or list(self.cache.widths)[-1:]
        settings = Settings(**settings.as_dict() | fixed | files | {"layers": layers})

        file = settings.feasibility
        if file is None and (settings.threshold or settings.mask_seen):
            raise PairspaceError("threshold and mask_seen do nothing without scores. Add --feasibility FILE.")
        if file and file not in self._feasibility:
            self._feasibility[file] = read_feasibility(file, self.cache.dataset.vocabulary)
        return Plan(settings, self.cache, self._feasibility[file] if file else None)


def recipe_settings(recipe: str, dataset: Dataset) -> dict[str, Any]:
    """What a recipe changes from the defaults of `Settings`."""
    benchmark = recognise(dataset)
    paper = {"epochs": benchmark.paper_epochs} if benchmark else {}
    return look_up({"default": paper, "paper": paper}, recipe, "recipe")
