"""Evaluating a run on the images of a cache."""

import logging
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, look_up
from pairspace.eval.result import Ranking
from pairspace.feasibility import Mask
from pairspace.features import Cache
from pairspace.runs.classifier import choose_mask
from pairspace.runs.criteria import require_both_kinds
from pairspace.runs.evaluation import Conditions, Evaluation, Predictions
from pairspace.runs.provenance import check_cache, dataset_of
from pairspace.runs.run import Run, open_run
from pairspace.runs.scores import Scores, held_out_features, score_images
from pairspace.runtime.hardware import choose_device
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)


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
    predictions = RunPredictions(run, run.cache(cache), device, allow_leaks)
    evaluation = Evaluation(predictions, split, world, mask, topk)
    evaluation.figures()  # so that bad arguments fail here, and not at first use
    for warning in evaluation.warnings():
        log.warning(warning)
    return evaluation


class RunPredictions(Predictions):
    """A run's scores for the images of a cache. A split is read when it is first needed."""

    run: Run

    def __init__(self, run: Run, cache: Cache, device: str = "auto", allow_leaks: bool = False) -> None:
        self.run = run
        self.cache = run.cache(cache)
        self.device = choose_device(device)
        self.dataset = dataset_of(run, cache)
        self.title = f"{run.path}, epoch {run.best_epoch}"
        self.seen = run.seen
        self.names = self.dataset.vocabulary.states, self.dataset.vocabulary.objects
        self.criterion = run.criterion
        self._leaks, self._doubts = check_cache(run, cache, self.dataset)
        self._is_own_cache = cache.identity == run.record.cache.identity
        # The leaks of a run's own cache were allowed when it was trained.
        self._allow_leaks = allow_leaks or self._is_own_cache
        self._scores: dict[str, Scores] = {}

    def scores(self, split: str) -> Scores:
        if split != "val" and self.run.settings.folds:
            raise PairspaceError(
                f"{self.run.path} is a fold, with seen pairs of its own. "
                f"Train its settings without --folds to test them."
            )
        if split not in self._scores:
            rows = self.dataset.rows(split)
            if not len(rows):
                raise PairspaceError(f"{self.cache.path} has no {split} images. Choose another --split.")
            features = held_out_features(self.cache, self.run.settings.layers, rows, self.device)
            self._scores[split] = score_images(self.run.head().to(self.device), features)
        return self._scores[split]

    def labels(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        return self.dataset.labels(split)

    def world_pairs(self, split: str, world: str) -> np.ndarray:
        closed = self.dataset.closed_world(split) | self.seen
        return look_up({"open": np.ones_like(closed), "closed": closed}, world, "world")

    def rank(self, split: str, candidates: np.ndarray, topk: int) -> Ranking:
        scores = self.scores(split)
        if self.criterion != "accuracy":
            require_both_kinds(self.dataset, split)
        return scores.rank(self.labels(split), self.seen, candidates, topk)

    def first_pairs(self, split: str, candidates: np.ndarray, bias: float) -> np.ndarray:
        return self.scores(split).top_pairs(self.seen, candidates, bias)[:, 0]

    def recorded_bias(self, world: str, mask: Mask | None, topk: int) -> float | None:
        as_validated = self._is_own_cache and world == "open" and mask is self.run.mask and topk == 1
        return self.run.bias if self.run.is_partial or as_validated else None

    def conditions(self, split: str, world: str, mask: Mask | None, topk: int) -> Conditions:
        return Conditions(split, world, str(mask) if mask else None, topk, self.cache.backbone, self.run.labels)

    def origin(self, split: str) -> dict[str, Any]:
        return {"run": str(self.run.path), "epoch": self.run.best_epoch, "leaked_images": self.leaked(split)}

    def leaked(self, split: str) -> int | None:
        return self._leaks.count(split)

    def refuse_leaks(self, split: str) -> None:
        if not self._allow_leaks and self.leaked(split):
            held_out = ["val"] if self.run.settings.folds else ["val", "test"]
            self._leaks.refuse(*held_out)

    def warnings(self, split: str) -> list[str]:
        return [*self._doubts, *self._leaks.warnings(split), *self.run.warnings()]
