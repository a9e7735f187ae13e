"""A run's figures on one split, together with all the conditions that they hold under."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.folds import fold_dataset
from pairspace.data.groups import group_numbers
from pairspace.errors import PairspaceError, look_up
from pairspace.eval import Outcomes, Point, Result
from pairspace.eval.classes import PerClass, per_class, per_class_json
from pairspace.eval.result import Ranking
from pairspace.eval.worlds import world_variants
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import blind_mask, removed_by
from pairspace.features import Cache
from pairspace.runs.criteria import figures, require_both_kinds
from pairspace.runs.head_outputs import Scores, score_images
from pairspace.runs.held_out import held_out_features
from pairspace.runs.provenance import compare
from pairspace.runs.run import Run, array_hash, open_run
from pairspace.runtime.hardware import choose_device
from pairspace.settings import parse_setting
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)


class Predictions:
    """A run's scores for the images of a cache. A split is read when it is first needed."""

    def __init__(self, run: Run, cache: Cache, device: str = "auto", allow_leaks: bool = False) -> None:
        self.run, self.cache, self.device = run, run.cache(cache), choose_device(device)
        self.dataset = _fold(run, cache) if run.settings.folds else cache.dataset
        self.leaks, self.doubts = compare(run, cache, self.dataset)
        # The leaks of a run's own cache were allowed when it was trained.
        self.allow_leaks = allow_leaks or cache.identity == run.record["cache"]["identity"]
        self._splits: dict[str, Scores] = {}

    def scores(self, split: str) -> Scores:
        if split != "val" and self.run.settings.folds:
            raise PairspaceError(
                f"{self.run.path} is a fold, with seen pairs of its own. "
                f"Train its settings without --folds to test them."
            )
        if split not in self._splits:
            rows = self.dataset.rows(split)
            if not len(rows):
                raise PairspaceError(f"{self.cache.path} has no {split} images. Choose another --split.")
            features = held_out_features(self.cache, self.run.settings.layers, rows, self.device)
            self._splits[split] = score_images(self.run.head().to(self.device), features)
        return self._splits[split]


def _fold(run: Run, cache: Cache) -> Dataset:
    """A run records its groups if they shaped its fold."""
    dataset, recorded = cache.dataset, run.record["inputs"].get("groups")
    groups = group_numbers(dataset, cache.fingerprints) if recorded else np.arange(len(dataset))
    if recorded not in (None, array_hash(groups)):
        raise PairspaceError(f"The groups of {cache.path} differ from those of the fold {run.path}. Sweep again.")
    return fold_dataset(dataset, run.settings.folds or 1, run.settings.fold, groups)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """A run's figures on one split, in one world and under one mask."""

    predictions: Predictions
    split: str
    world: str = "open"
    mask: Mask | None = None
    topk: int = 1

    @property
    def run(self) -> Run:
        return self.predictions.run

    @cached_property
    def ranking(self) -> Ranking:
        if not self.predictions.allow_leaks and self.leaked:
            self.predictions.leaks.refuse(*["val", "test"][: 1 if self.run.settings.folds else 2])
        return self._ranking

    @cached_property
    def _ranking(self) -> Ranking:
        dataset, scores = self.predictions.dataset, self.predictions.scores(self.split)
        if self.run.criterion != "accuracy":
            require_both_kinds(dataset, self.split)
        return scores.rank(dataset.labels(self.split), self.run.seen, self.candidates, self.topk)

    @property
    def outcomes(self) -> Outcomes:
        return self.ranking.outcomes

    @cached_property
    def result(self) -> Result:
        """The curves over the bias. For a run on partial labels they assume what it was not told: the seen pairs."""
        return self.ranking.result(warn=False)

    def figures(self) -> dict[str, float]:
        """The headline figures, as fractions: the published four, or with partial labels those at zero bias."""
        return figures(self.outcomes, self.run.criterion)

    @property
    def score(self) -> float:
        """The figure that runs are chosen by."""
        return self.figures()[self.run.criterion]

    @cached_property
    def bias(self) -> float:
        """The bias to deploy: that of the best harmonic mean on validation, or zero with partial labels."""
        own_cache = self.predictions.cache.identity == self.run.record["cache"]["identity"]
        if self.run.is_partial or (own_cache and (self.world, self.mask, self.topk) == ("open", self.run.mask, 1)):
            return self.run.bias
        return (self if self.split == "val" else replace(self, split="val"))._ranking.outcomes.best_bias()

    @property
    def deployed(self) -> Point:
        return self.result.at(self.bias)

    @property
    def candidates(self) -> np.ndarray:
        """[states, objects] bool."""
        return self._unmasked & self.mask.kept(self.run.seen) if self.mask else self._unmasked

    @property
    def _unmasked(self) -> np.ndarray:
        closed = self.predictions.dataset.closed_world(self.split) | self.run.seen
        return look_up({"open": np.ones_like(closed), "closed": closed}, self.world, "world")

    def predicted_pairs(self) -> np.ndarray:
        """[images] the first pair predicted for each image of the split, at the deployed bias."""
        return self.predictions.scores(self.split).top_pairs(self.run.seen, self.candidates, self.bias)[:, 0]

    def per_class(self) -> PerClass:
        """State accuracy over the images of each state, and object accuracy over those of each object."""
        dataset = self.predictions.dataset
        names = dataset.vocabulary.states, dataset.vocabulary.objects
        return per_class(self.outcomes, dataset.labels(self.split), names)

    def both_worlds(self) -> dict[str, "Evaluation"]:
        """The same predictions in each world, and without the mask too if there is one. Logs any further warnings."""
        found = {name: replace(self, world=world, mask=mask) for name, world, mask in world_variants(self.mask)}
        said = set(self.warnings())
        for name, evaluation in found.items():
            for warning in (text for text in evaluation.warnings() if text not in said):
                log.warning(f"{name}: {warning}")
        return found

    def conditions(self) -> dict[str, Any]:
        """Figures are comparable only where all of these are equal."""
        return {
            "split": self.split,
            "world": self.world,
            "mask": str(self.mask) if self.mask else None,
            "topk": self.topk,
            "backbone": self.predictions.cache.backbone,
            "labels": self.run.labels,
        }

    @property
    def leaked(self) -> int | None:
        """How many of the split's photos the run was trained on, or None if an older run cannot tell."""
        return self.predictions.leaks.count(self.split)

    def warnings(self) -> list[str]:
        """Every reason to doubt these figures."""
        curve = [] if self.run.criterion != "auc" else self.result.warnings()
        return [
            *self.predictions.doubts,
            *self.predictions.leaks.warnings(self.split),
            *self.run.warnings(),
            *curve,
        ]

    def removed(self) -> dict[str, int]:
        """What the mask takes from the candidates. True pairs are those of this split's images."""
        return removed_by(self._unmasked, self.candidates, self.predictions.dataset.true_pairs(self.split))

    def as_dict(self) -> dict[str, Any]:
        curves: dict[str, Any] = {}
        if self.run.criterion != "accuracy":
            curves = {**self.result.published.figures(), "exact": self.result.exact.figures()}
            curves["deployed"] = self.deployed._asdict()
        return {
            **self.figures(),
            **curves,
            "state_accuracy": self.ranking.state_accuracy,
            "object_accuracy": self.ranking.object_accuracy,
            **self.conditions(),
            "mask_removed": self.removed() if self.mask else None,
            "seen_images": int(self.outcomes.is_seen.sum()),
            "unseen_images": int((~self.outcomes.is_seen).sum()),
            "run": str(self.run.path),
            "epoch": self.run.best_epoch,
            "leaked_images": self.leaked,
            "warnings": self.warnings(),
            **per_class_json(self.per_class()),
        }


def evaluate_run(
    run: PathLike | Run,
    split: str = "test",
    *,
    world: str = "open",
    topk: int = 1,
    feasibility: PathLike | None = None,
    threshold: float | None = None,
    mask_seen: bool | None = None,
    cache: PathLike | Cache | None = None,
    device: str = "auto",
    allow_leaks: bool = False,
) -> Evaluation:
    """Score a run under its own mask, if it has one. `feasibility` is another file of scores, or "none".

    A `cache` whose split holds photos that the run was trained on is refused, unless `allow_leaks`.
    """
    run = open_run(run)
    run.require_trained("It has no seen/unseen curve. Use `evaluate_photos`, or `pairspace evaluate RUN --photos`.")
    if split == "train":
        raise PairspaceError("The training split has no unseen images. Evaluate val or test.")
    mask = choose_mask(run, feasibility, threshold, mask_seen)
    evaluation = Evaluation(Predictions(run, run.cache(cache), device, allow_leaks), split, world, mask, topk)
    evaluation.figures()  # bad arguments fail here, and not at first use
    for warning in evaluation.warnings():
        log.warning(warning)
    return evaluation


def choose_mask(
    run: Run, feasibility: PathLike | None = None, threshold: float | None = None, mask_seen: bool | None = None
) -> Mask | None:
    mask = run.mask
    if feasibility is not None:
        mask = None if feasibility == "none" else Mask(read_feasibility(feasibility, run.vocabulary))
    if mask is None:
        if threshold is not None or mask_seen:
            raise PairspaceError("--threshold and --mask-seen do nothing without scores. Add --feasibility FILE.")
        return None
    if threshold is not None:
        mask = replace(mask, threshold=parse_setting("threshold", threshold))
    if run.is_partial:
        return blind_mask(mask, run.seen, mask_seen)
    return mask if mask_seen is None else replace(mask, mask_seen=mask_seen)
