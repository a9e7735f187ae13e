"""All that decides a run: its settings, resolved, and the inputs that they name."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.data.dataset import Dataset
from pairspace.data.leaks import guard_against_leaks
from pairspace.data.partial import hide_labels
from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility import Feasibility, Mask, read_feasibility
from pairspace.heads import HEADS, Task
from pairspace.settings import FILE_SETTINGS, FINETUNE_SETTINGS, Settings, names_a_file, parse_setting
from pairspace.train.criteria import choose_criterion

_LEAST_STEPS = 1000


class Source(Protocol):
    """Where features come from: a cache, or photos and a backbone that is being fine-tuned."""

    path: Path
    identity: str
    dataset: Dataset
    widths: dict[str, int]
    extraction: dict[str, Any]
    fingerprints: list[str]


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    source: Source
    dataset: Dataset  # the source's, less any labels that the settings hide
    feasibility: Feasibility | None
    criterion: str

    @property
    def task(self) -> Task:
        width = sum(self.source.widths[layer] for layer in self.settings.layers)
        return Task(width, *self.dataset.vocabulary.shape, self.feasibility.scores if self.feasibility else None)

    @property
    def mask(self) -> Mask | None:
        return Mask(self.feasibility, self.settings.threshold, self.settings.mask_seen) if self.feasibility else None

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Hashes of what was read, so that a moved file is the same input and an edited one is not."""
        hashes = {"source": self.source.identity}
        if self.feasibility:
            hashes["feasibility"] = _hash(np.nan_to_num(self.feasibility.scores, nan=np.inf))
        if self.settings.partial:
            hashes["partial"] = _hash(self.dataset.states < 0)
        return hashes

    @property
    def key(self) -> dict[str, Any]:
        return run_key(self.settings, self.inputs)


def run_key(settings: Settings, inputs: Mapping[str, str]) -> dict[str, Any]:
    """Two runs with equal keys are the same run."""
    return settings.as_dict() | dict.fromkeys(FILE_SETTINGS) | dict(inputs)


class Planner:
    """Makes plans for one source, reading each input file once."""

    def __init__(self, source: Source, recipe: str, finetuning: bool = False) -> None:
        self.source, self.finetuning = source, finetuning
        self.recipe = recipe_settings(recipe, source.dataset)
        self._read: dict[tuple[Any, ...], Any] = {}

    def plan(self, given: Mapping[str, Any]) -> Plan:
        given = {name: parse_setting(name, value) for name, value in given.items()}
        if not self.finetuning and (misplaced := [name for name in FINETUNE_SETTINGS if name in given]):
            raise PairspaceError(f"{misplaced[0]} is a setting of `pairspace finetune`. Leave it out here.")
        values: dict[str, Any] = Settings(**self.recipe | given).as_dict()
        for name, value in look_up(HEADS, values["head"], "head").fixed.items():
            if given.get(name, value) != value:
                raise PairspaceError(f"The head {values['head']} always has {name} {value}. Leave {name} out.")
            values[name] = value
        values["layers"] = values["layers"] or list(self.source.widths)[-1:]
        for layer in values["layers"]:
            look_up(self.source.widths, layer, f"layer in {self.source.path} named")
        values |= {name: str(Path(value).resolve()) for name, value in values.items() if names_a_file(name, value)}

        dataset, feasibility = self.source.dataset, None
        self._once(self._guard, values["allow_leaks"])
        if values["partial"]:
            dataset = self._once(hide_labels, dataset, values["partial"], values["partial_seed"])
        if values["feasibility"]:
            feasibility = self._once(read_feasibility, values["feasibility"], dataset.vocabulary)
        elif values["threshold"] or values["mask_seen"]:
            raise PairspaceError("threshold and mask_seen do nothing without scores. Add --feasibility FILE.")
        values["pseudo_labels"] = _strategy(values["pseudo_labels"], dataset, feasibility)
        if dataset.is_partial and feasibility:
            values["mask_seen"] = blind_mask(Mask(feasibility), dataset.seen, given.get("mask_seen")).mask_seen
        plan = Plan(Settings(**values), self.source, dataset, feasibility, choose_criterion(dataset))
        if plan.mask:
            plan.mask.kept(dataset.seen)  # a mask that leaves nothing fails here, before any folder is written
        return plan

    def _guard(self, allow_leaks: bool) -> None:
        guard_against_leaks(self.source.dataset, self.source.fingerprints, allow_leaks)

    def _once(self, read: Any, *arguments: Any) -> Any:
        if (read, *arguments) not in self._read:
            self._read[read, *arguments] = read(*arguments)
        return self._read[read, *arguments]


def recipe_settings(recipe: str, dataset: Dataset) -> dict[str, Any]:
    """What a recipe changes from the defaults of `Settings`."""
    benchmark = recognise(dataset)
    paper = {"epochs": benchmark.paper_epochs} if benchmark else {}
    # The paper's 50 epochs are 4,500 steps on its smallest benchmark, and far too few on a thousand photos.
    steps = max(1, -(-len(dataset.rows("train")) // Settings.batch_size))
    enough = {"epochs": max(Settings.epochs, -(-_LEAST_STEPS // steps))}
    return look_up({"default": paper or enough, "paper": paper}, recipe, "recipe")


def blind_mask(mask: Mask, seen: np.ndarray, mask_seen: bool | None = None) -> Mask:
    """The mask for a run on partial labels, to which the seen pairs are unknown."""
    if mask_seen is False:
        raise PairspaceError(
            "With partial labels the seen pairs are unknown, so no mask can spare them. Leave out --no-mask-seen."
        )
    scores = mask.feasibility.scores
    if seen.any() and (scores[seen] == 1).all() and len(np.unique(scores[~seen])) > 2:
        raise PairspaceError(
            f"{mask.feasibility.name} scores every seen pair exactly 1, as CompCos's formula does, so it gives "
            "away the seen pairs. With partial labels, use scores from outside knowledge."
        )
    return Mask(mask.feasibility, mask.threshold, mask_seen=True)


def _strategy(name: str, dataset: Dataset, feasibility: Feasibility | None) -> str:
    if not dataset.is_partial:
        if name not in ("auto", "none"):
            raise PairspaceError("No training label is missing, so there is nothing to pseudo-label. Add --partial.")
        return "none"
    if name == "knowledge" and not feasibility:
        raise PairspaceError("Knowledge-guided pseudo-labels need scores. Add --feasibility FILE.")
    return name if name != "auto" else "knowledge" if feasibility else "none"


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
