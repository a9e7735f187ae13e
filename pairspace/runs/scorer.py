"""Evaluating the many runs of one report alike, with each run's head applied only once."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pairspace.errors import PairspaceError, some
from pairspace.feasibility import Mask
from pairspace.feasibility.mask import BOTH, WORLDS
from pairspace.features import Cache
from pairspace.runs.classifier import choose_mask
from pairspace.runs.evaluation import SPLIT_NAMES, Evaluation, leads_with_exact
from pairspace.runs.run import Run
from pairspace.runs.run_predictions import RunPredictions

log = logging.getLogger(__name__)

_THRESHOLDS = 50


class Scorer:
    """Evaluates the runs of one data set under one k, and remembers what it evaluated so that it can warn of it.

    With the world "both", figures are of the open world unless another is asked for. `masking` is for `choose_mask`.
    """

    def __init__(
        self,
        world: str = "open",
        topk: int = 1,
        cache: Cache | None = None,
        device: str = "auto",
        allow_leaks: bool = False,
        masking: Mapping[str, Any] | None = None,
    ) -> None:
        self.worlds = WORLDS if world == BOTH else (world,)
        self.world = self.worlds[0]
        self.topk = topk
        self.masking = {name: value for name, value in (masking or {}).items() if value is not None}
        self.exact: bool | None = None  # as `Evaluation` takes it
        self._given_cache = cache
        self._device = device
        self.allow_leaks = allow_leaks
        self._runs: list[Run] = []
        self._caches: dict[str, Cache] = {}  # by the identity that runs record
        self._masks: dict[Path, Mask | None] = {}
        self._predictions: dict[Path, RunPredictions] = {}
        self._evaluations: dict[tuple[Path, str, str, Mask | None], Evaluation] = {}

    def choose_figures(self, runs: Sequence[Run]) -> None:
        """Give all these runs one kind of headline figures, exact or published, so that they can share a table."""
        if finished := [run for run in runs if run.status == "finished"]:
            self.exact = leads_with_exact(finished[0].seen, finished)

    def cache(self, run: Run) -> Cache:
        """The run's cache, which must hold the same data set as those of the other runs."""
        self._runs.append(run)
        identity = run.record.cache.identity
        if identity not in self._caches:
            cache = run.cache(self._given_cache)
            for other in self._caches.values():
                if other.dataset.digest() != cache.dataset.digest():
                    raise PairspaceError(
                        f"{cache.path} and {other.path} differ in their images, labels or splits, so their "
                        "runs cannot share a table. Make a report for each."
                    )
            self._caches[identity] = cache
        return self._caches[identity]

    def predictions(self, run: Run) -> RunPredictions:
        if run.path not in self._predictions:
            predictions = RunPredictions(run, self.cache(run), self._device, self.allow_leaks)
            first = next(iter(self._predictions.values()), predictions)
            are_folds = run.settings.folds or first.run.settings.folds
            if not are_folds and (first.dataset.splits != predictions.dataset.splits).any():
                raise PairspaceError(
                    f"{run.path} and {first.run.path} leave out different photos as leaks, so they cannot share a "
                    "table. Make a report for each, or pass --allow-leaks to score every photo."
                )
            self._predictions[run.path] = predictions
        return self._predictions[run.path]

    def mask(self, run: Run) -> Mask | None:
        if run.path not in self._masks:
            self._masks[run.path] = choose_mask(run, **self.masking)
        return self._masks[run.path]

    def evaluate(self, run: Run, split: str, mask: Mask | None, world: str | None = None) -> Evaluation:
        """An evaluation that is shown, or that ranks what is shown. `warn` will speak of it."""
        world = world or self.world
        key = (run.path, split, world, mask)
        if key not in self._evaluations:
            self._evaluations[key] = Evaluation(self.predictions(run), split, world, mask, self.topk, self.exact)
        return self._evaluations[key]

    def warn(self, prefix: str = "") -> list[str]:
        """Log and return every reason to doubt what was scored. Runs with one reason share a warning."""
        by_reason: dict[str, dict[str, str]] = defaultdict(dict)  # reason -> a run's name -> its text

        def add(run: Run, text: str, split: str = "", variant: str = "") -> None:
            reason = split + re.sub(r"\(.*\)|\d", "", text)  # the text without its figures
            by_reason[reason].setdefault(run.path.resolve().name, f"{split}{variant}: {text}")

        for run in self._runs:
            for text in run.warnings():
                add(run, text)
        for (path, split, world, mask), evaluation in self._evaluations.items():
            run = self._predictions[path].run
            phrases = evaluation.conditions.phrases()
            variant = ""
            if world != self.world:
                variant += f", {phrases['world']}"
            if mask is not self.mask(run):
                variant += f", {phrases['mask']}"
            for text in evaluation.warnings():
                if text not in run.warnings():
                    add(run, text, f", {SPLIT_NAMES[split]} split", variant)

        warnings = []
        for texts in by_reason.values():
            first, *others = texts
            warning = prefix + first + texts[first]
            if others:
                warning += f" Likewise {some(others, 3)}."
            log.warning(warning)
            warnings.append(warning)
        return warnings


class ThresholdScan(NamedTuple):
    """The validation scores of one head under masks that go from removing nothing to removing nearly all."""

    masks: list[Mask]
    scores: np.ndarray  # [masks, seeds]
    removed: np.ndarray  # [masks] the share of all pairs that each removes

    @property
    def best(self) -> int:
        """The place of the mask with the best mean score. Of equals, it is the one that removes least."""
        return int(np.argmax(self.scores.mean(axis=1)))


def scan_thresholds(runs: Sequence[Run], mask: Mask, scorer: Scorer) -> ThresholdScan:
    """Score the seeds of one setting on validation, at thresholds that span a mask's feasibility scores."""
    seen = runs[0].seen
    removable = np.isfinite(mask.feasibility.scores) & (mask.mask_seen | ~seen)
    masks = [replace(mask, threshold=threshold) for threshold in _thresholds(mask.feasibility.scores[removable])]
    seeds = [scorer.predictions(run) for run in runs]
    # These evaluations bypass the scorer, which would warn of thresholds that no table shows.
    scores = [
        [Evaluation(seed, "val", scorer.world, trial, scorer.topk, scorer.exact).score for seed in seeds]
        for trial in masks
    ]
    removed = [np.mean(~trial.kept(seen)) for trial in masks]
    return ThresholdScan(masks, np.array(scores), np.array(removed))


def _thresholds(feasibility: np.ndarray) -> list[float]:
    values = np.unique(feasibility)
    if len(values) < 2:  # there is nothing to tune, so the one threshold removes nothing
        return [float(values[0] - 1) if len(values) else -1.0]
    step = (values[-1] - values[0]) / _THRESHOLDS
    # They are rounded, so that a threshold can be typed back exactly as it is printed.
    decimals = 1 - int(np.floor(np.log10(step)))
    return np.unique((values[0] + step * np.arange(-1, _THRESHOLDS)).round(decimals)).tolist()
