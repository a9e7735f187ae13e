"""A run's figures on one split, together with all the conditions that they hold under."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pairspace.errors import PairspaceError, look_up
from pairspace.eval import Point, Result, evaluate, top_pairs
from pairspace.feasibility import Mask, read_feasibility
from pairspace.features import Cache
from pairspace.files import PathLike
from pairspace.settings import parse_setting
from pairspace.train.examples import predict_probabilities, require_both_kinds
from pairspace.train.run import Run, open_run


class Predictions:
    """A run's probabilities for the images of a cache. Each split is computed once, when first needed."""

    def __init__(self, run: Run, cache: Cache) -> None:
        self.run, self.cache, self.dataset = run, cache, cache.dataset
        self._splits: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def probabilities(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        if split not in self._splits:
            features = self.cache.features(self.run.settings.layers, self.dataset.rows(split))
            self._splits[split] = predict_probabilities(self.run.head(), torch.from_numpy(features))
        return self._splits[split]


@dataclass(frozen=True, eq=False)
class Evaluation:
    predictions: Predictions
    split: str
    world: str = "open"
    mask: Mask | None = None
    topk: int = 1

    @cached_property
    def result(self) -> Result:
        dataset, seen = self.predictions.dataset, self.predictions.run.seen
        require_both_kinds(dataset, self.split)
        rows, candidates = dataset.rows(self.split), self.candidates
        probabilities = self.predictions.probabilities(self.split)
        return evaluate(*probabilities, dataset.states[rows], dataset.objects[rows], seen, candidates, self.topk)

    @cached_property
    def deployed(self) -> Point:
        """The hit rates at the bias of best harmonic mean on validation, which a deployed model would use."""
        validation = self if self.split == "val" else replace(self, split="val")
        return self.result.at(validation.result.outcomes.best_bias())

    @property
    def candidates(self) -> np.ndarray:
        """[states, objects] bool."""
        return self._unmasked & self.mask.kept(self.predictions.run.seen) if self.mask else self._unmasked

    @property
    def _unmasked(self) -> np.ndarray:
        closed = self.predictions.dataset.closed_world(self.split) | self.predictions.run.seen
        return look_up({"open": np.ones_like(closed), "closed": closed}, self.world, "world")

    def predicted_pairs(self) -> np.ndarray:
        """[images] the first pair predicted for each image of the split, at the deployed bias."""
        probabilities = self.predictions.probabilities(self.split)
        return top_pairs(*probabilities, self.predictions.run.seen, self.candidates, self.deployed.bias)[:, 0]

    def conditions(self) -> dict[str, Any]:
        """Figures are comparable only where all of these are equal."""
        return {
            "split": self.split,
            "world": self.world,
            "mask": str(self.mask) if self.mask else None,
            "topk": self.topk,
            "backbone": self.predictions.cache.backbone,
        }

    def removed(self) -> dict[str, int]:
        """What the mask takes from the candidates. True pairs are those of this split's images."""
        dataset, gone = self.predictions.dataset, self._unmasked & ~self.candidates
        rows = dataset.rows(self.split)
        true = np.ravel_multi_index((dataset.states[rows], dataset.objects[rows]), gone.shape)
        return {
            "pairs": int(gone.sum()),
            "of_pairs": int(self._unmasked.sum()),
            "true_pairs": int(gone.take(np.unique(true)).sum()),
            "of_true_pairs": len(np.unique(true)),
            "images": int(gone.take(true).sum()),
        }

    def figures(self) -> dict[str, float]:
        """The headline figures, as fractions."""
        return self.result.published.figures()

    def as_dict(self) -> dict[str, Any]:
        is_seen = self.result.outcomes.is_seen
        return {
            **self.figures(),
            "exact": self.result.exact.figures(),
            "at_validation_bias": self.deployed._asdict(),
            "state_accuracy": self.result.state_accuracy,
            "object_accuracy": self.result.object_accuracy,
            **self.conditions(),
            "mask_removed": self.removed() if self.mask else None,
            "seen_images": int(is_seen.sum()),
            "unseen_images": int((~is_seen).sum()),
            "run": str(self.predictions.run.path),
            "epoch": self.predictions.run.best_epoch,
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
) -> Evaluation:
    """Score a run under its own mask, if it has one. `feasibility` is another file of scores, or "none"."""
    run = open_run(run)
    mask = choose_mask(run, feasibility, threshold, mask_seen)
    evaluation = Evaluation(Predictions(run, run.cache(cache)), split, world, mask, topk)
    evaluation.figures()  # bad arguments fail here, and not at first use
    return evaluation


def choose_mask(
    run: Run,
    feasibility: PathLike | None = None,
    threshold: float | None = None,
    mask_seen: bool | None = None,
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
    return mask if mask_seen is None else replace(mask, mask_seen=mask_seen)
