"""All that decides a run: its settings, resolved, and the inputs that they name."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.groups import group_numbers
from pairspace.data.leaks import guard_against_leaks
from pairspace.data.partial import hide_labels
from pairspace.errors import PairspaceError
from pairspace.feasibility import Feasibility, Mask, read_feasibility
from pairspace.feasibility.mask import blind_mask, gives_away
from pairspace.features.layers import choose_layers, count_views
from pairspace.heads import Task, find_head
from pairspace.heads.code_hash import code_hash
from pairspace.heads.registry import unread_settings
from pairspace.runs.criteria import choose_criterion
from pairspace.runs.folder import RunFolder
from pairspace.runs.known_photos import KnownPhotos, sketch
from pairspace.runs.provenance import backbone_runs, inherit
from pairspace.runs.run import array_hash, run_key
from pairspace.settings import (
    CACHE_SETTINGS,
    FINETUNE_SETTINGS,
    Settings,
    names_a_file,
    parse_setting,
)
from pairspace.train.recipes import has_paper_view, head_defaults, recipe_settings
from pairspace.words.names import plain_vocabulary
from pairspace.words.vectors import word_vectors

log = logging.getLogger(__name__)

_WINDOW_BYTES = 1 << 28
_DECIDE_THE_PHOTOS = ("folds", "fold", "start", "allow_leaks")


class Source(Protocol):
    """Where features come from: a cache, or photos and a backbone that is being fine-tuned."""

    @property
    def path(self) -> Path | str: ...

    identity: str
    dataset: Dataset
    widths: dict[str, int]
    extraction: dict[str, Any]
    fingerprints: list[str]


@dataclass(frozen=True, eq=False)
class Plan:
    settings: Settings
    source: Source
    dataset: Dataset  # the source's, less any labels that the settings hide, or split anew for a fold
    feasibility: Feasibility | None
    criterion: str
    vectors: np.ndarray | None  # of the states, then the objects, for a head that reads them
    photos: KnownPhotos
    head_code: str | None

    @property
    def task(self) -> Task:
        width = sum(self.source.widths[layer] for layer in self.settings.layers)
        scores, seen = (
            self.feasibility.scores if self.feasibility else None,
            None if self.dataset.is_partial else self.dataset.seen,
        )
        return Task(width, *self.dataset.vocabulary.shape, scores, seen, self.vectors)

    @property
    def mask(self) -> Mask | None:
        return Mask(self.feasibility, self.settings.threshold, self.settings.mask_seen) if self.feasibility else None

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Hashes of what was read, so that a moved file is the same input and an edited one is not."""
        hashes = {"source": self.source.identity}
        if self.feasibility:
            hashes["feasibility"] = array_hash(np.nan_to_num(self.feasibility.scores, nan=np.inf))
        if self.settings.partial:
            hashes["partial"] = array_hash(self.dataset.states < 0)
        if self.settings.folds and (
            groups := group_numbers(self.source.dataset, self.source.fingerprints)
        ).max() + 1 < len(groups):
            hashes["groups"] = array_hash(groups)
        if self.vectors is not None:
            hashes["vectors"] = array_hash(self.vectors)
        return hashes

    @property
    def key(self) -> dict[str, Any]:
        return run_key(self.settings, self.inputs)


class Planner:
    """Makes plans for one source, reading each input file once."""

    def __init__(self, source: Source, recipe: str, finetuning: bool = False, memory: float = math.inf) -> None:
        """`memory` is the bytes that training may hold."""
        self.source, self.recipe, self.finetuning, self.memory = source, recipe, finetuning, memory
        self._read: dict[tuple[Any, ...], Any] = {}

    def plan(self, given: Mapping[str, Any]) -> Plan:
        given = {name: parse_setting(name, value) for name, value in given.items()}
        for name in given.keys() & set(CACHE_SETTINGS if self.finetuning else FINETUNE_SETTINGS):
            home = "training on a cache" if self.finetuning else "`pairspace finetune`"
            raise PairspaceError(f"{name} is a setting of {home}. Leave it out here.")
        head = find_head(method := given.get("head", Settings.head))
        for name in sorted(unread_settings(head) & given.keys()):
            self._once(log.warning, f"The head {method} has no use for {name}, which is left out.")
            del given[name]
        recipe = recipe_settings(self.recipe, head, self.source.dataset, self.finetuning)
        values: dict[str, Any] = Settings(**recipe | given).as_dict()
        own = head_defaults(head, self.source.dataset, tuned=not self.finetuning).get("epochs", Settings.epochs)
        if self.recipe == "default" and head.learns and "epochs" not in given and values["epochs"] > own:
            self._once(
                log.info,
                f"{own:,} epochs would be too few steps on so few photos, so the head {method} gets "
                f"{values['epochs']:,}. Pass --epochs to choose.",
            )
        if self.recipe == "paper" and not has_paper_view(self.source.extraction):
            self._once(
                log.warning, f"{self.source.path} was not extracted with --recipe paper, so results will differ."
            )
        for name, value in head.fixed.items():
            if given.get(name, value) != value:
                raise PairspaceError(f"The head {values['head']} always has {name} {value}. Leave {name} out.")
            values[name] = value
        if not values["standardise"]:
            if given.get("power", 1) != 1:
                raise PairspaceError("power is a step of standardising. Add --standardise.")
            values["power"] = 1
        values["layers"] = choose_layers(
            {name: (width,) for name, width in self.source.widths.items()}, values["layers"], self.source.path
        )
        if head.learns and not self.finetuning and "window" not in given:
            values["window"] = self._window(values["layers"], values["augment"])
        if values["window"] and not head.learns:
            raise PairspaceError(f"The head {method} holds every training image at once. Leave out --window.")
        values |= {name: str(Path(value).resolve()) for name, value in values.items() if names_a_file(name, value)}

        dataset, feasibility = self.source.dataset, None
        self._once(self._guard, values["allow_leaks"])
        if values["folds"]:
            if values["partial"] or values["patience"]:
                raise PairspaceError(
                    "Folds are compared at one epoch, on full labels. Leave out --patience and --partial."
                )
            dataset = self._once(self._fold, values["folds"], values["fold"])
        if values["partial"]:
            dataset = self._once(hide_labels, dataset, values["partial"], values["partial_seed"])
        if values["feasibility"]:
            feasibility = self._once(read_feasibility, values["feasibility"], dataset.vocabulary)
        elif values["threshold"] or values["mask_seen"]:
            raise PairspaceError("threshold and mask_seen do nothing without scores. Add --feasibility FILE.")
        if dataset.is_partial and not head.takes_partial_labels:
            raise PairspaceError(f"The head {method} needs both labels of every image. Choose kgsp, compcos or cge.")
        if values["entropy"] and not dataset.is_partial:
            raise PairspaceError("No training label is missing, so there is no entropy to minimise. Add --partial.")
        values["pseudo_labels"] = _strategy(values["pseudo_labels"], dataset, feasibility)
        if values["folds"] and feasibility and gives_away(feasibility, self.source.dataset.seen):
            raise PairspaceError(
                f"{feasibility.name} marks the seen pairs, some of which each fold holds out. "
                f"Use scores from outside knowledge."
            )
        if dataset.is_partial and feasibility:
            values["mask_seen"] = blind_mask(Mask(feasibility), dataset.seen, given.get("mask_seen")).mask_seen
        criterion, words = choose_criterion(dataset), (values["vectors"], values["text_model"], values["aliases"])
        vectors = self._once(self._vectors, *words) if "vectors" in head.reads else None
        photos = self._once(self._photos, tuple(values["layers"]), *map(values.get, _DECIDE_THE_PHOTOS))
        plan = Plan(Settings(**values), self.source, dataset, feasibility, criterion, vectors, photos, code_hash(head))
        if plan.mask:
            plan.mask.kept(dataset.seen)  # a mask that leaves nothing fails here, before any folder is written
        return plan

    def _window(self, layers: Sequence[str], augment: bool) -> int | None:
        """How many rows to hold at a time, if all would take over half of the memory."""
        row = 4 * sum(self.source.widths[layer] for layer in layers)
        need = row * len(self.source.dataset.rows("train")) * (1 + augment * count_views(self.source.widths, layers))
        if need <= self.memory / 2:
            return None
        self._once(
            log.warning,
            f"The training features take {need / 1e9:.1f} GB, and there are {self.memory / 1e9:.1f} GB. "
            f"They are read in shuffled chunks, with --window {_WINDOW_BYTES // row}.",
        )
        return _WINDOW_BYTES // row

    def _guard(self, allow_leaks: bool) -> None:
        guard_against_leaks(self.source.dataset, self.source.fingerprints, allow_leaks)

    def _fold(self, folds: int, fold: int) -> Dataset:
        return fold_dataset(self.source.dataset, folds, fold, self._once(self._groups))

    def _groups(self) -> np.ndarray:
        return group_numbers(self.source.dataset, self.source.fingerprints)

    def _photos(
        self, layers: Sequence[str], folds: int | None, fold: int, start: str | None, allow_leaks: bool
    ) -> KnownPhotos:
        source = self.source
        dataset = self._once(self._fold, folds, fold) if folds else source.dataset
        photos = KnownPhotos.of(dataset, source.fingerprints, None if folds else sketch(source, layers))
        held_out = () if allow_leaks else ("val",) if folds else ("val", "test")
        for earlier in [RunFolder(start)] if start else backbone_runs(source.extraction, source.path):
            photos = inherit(photos, dataset, earlier, held_out)
        return photos

    def _vectors(self, file: str | None, text_model: str | None, aliases: str | None) -> np.ndarray:
        words = plain_vocabulary(self.source.dataset.vocabulary, aliases)
        return word_vectors(words, file, text_model, "cpu", complete=True).astype(np.float32)

    def _once(self, read: Any, *arguments: Any) -> Any:
        if (read, *arguments) not in self._read:
            self._read[read, *arguments] = read(*arguments)
        return self._read[read, *arguments]


def _strategy(name: str, dataset: Dataset, feasibility: Feasibility | None) -> str:
    if not dataset.is_partial:
        if name not in ("auto", "none"):
            raise PairspaceError("No training label is missing, so there is nothing to pseudo-label. Add --partial.")
        return "none"
    if name == "knowledge" and not feasibility:
        raise PairspaceError("Knowledge-guided pseudo-labels need scores. Add --feasibility FILE.")
    return name if name != "auto" else "knowledge" if feasibility else "none"
