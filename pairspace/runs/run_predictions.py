"""Evaluating a run on the images of a cache."""

import logging
from typing import Any, Literal, overload

import numpy as np

from pairspace.data.leaks import Leaks, leaves_out_leaks
from pairspace.errors import PairspaceError, look_up
from pairspace.eval.result import Ranking
from pairspace.feasibility import Mask
from pairspace.feasibility.mask import BOTH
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


@overload
def evaluate_run(
    run: PathLike | Run, split: str = ..., *, world: Literal["both"], **choices: Any
) -> dict[str, Evaluation]: ...
@overload
def evaluate_run(run: PathLike | Run, split: str = ..., *, world: str = ..., **choices: Any) -> Evaluation: ...
def evaluate_run(  # type: ignore[misc]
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
) -> Evaluation | dict[str, Evaluation]:
    """Score a run under its own mask, if it has one. `feasibility` is another file of scores, or "none".

    The `world` "both" gives an evaluation for each world, by name. Unless `allow_leaks`, copies of training photos and
    members of their groups are left out, and a `cache` that holds out the training photos themselves is refused.
    """
    run = open_run(run)
    run.require_trained("It has no seen/unseen curve. Use `evaluate_photos`, or `pairspace evaluate RUN --photos`.")
    if split == "train":
        raise PairspaceError("The training split has no unseen images. Evaluate val or test.")
    mask = choose_mask(run, feasibility, threshold, mask_seen)
    predictions = RunPredictions(run, run.cache(cache), device, allow_leaks)
    evaluation = Evaluation(predictions, split, "open" if world == BOTH else world, mask, topk)
    evaluation.figures()  # so that bad arguments fail here, and not at first use
    for warning in evaluation.warnings():
        log.warning(warning)
    return evaluation.both_worlds() if world == BOTH else evaluation


class RunPredictions(Predictions):
    """A run's scores for the images of a cache, less its leaks. A split is read when it is first needed."""

    run: Run

    def __init__(self, run: Run, cache: Cache, device: str = "auto", allow_leaks: bool = False) -> None:
        self.run = run
        self.cache = run.cache(cache)
        self.device = choose_device(device)
        self._is_own_cache = cache.identity == run.record.cache.identity
        self._allow_leaks = allow_leaks or (self._is_own_cache and run.settings.allow_leaks)
        self.leaves_out_leaks = leaves_out_leaks(cache.dataset, self._allow_leaks)
        whole = dataset_of(run, cache)
        overlap, self._doubts = check_cache(run, cache, whole)
        self._leaks = Leaks(run.path, whole, overlap, self.leaves_out_leaks)
        self.dataset = self._leaks.scored
        self.seen = run.seen
        self.names = self.dataset.vocabulary.states, self.dataset.vocabulary.objects
        self.criterion = run.criterion
        self._scores: dict[tuple[str, int | None], Scores] = {}  # by split and epoch
        self._head_masks: dict[int | None, str | None] = {}  # by epoch, once a split is scored

    def title(self, *worlds: str) -> str:
        epochs = {world: self.run.epoch_for(world) for world in worlds or ["open"]}
        if len(set(epochs.values())) == 1:
            return f"{self.run.path}, epoch {epochs.popitem()[1]}"
        return f"{self.run.path}, " + " and ".join(f"epoch {epoch} when {world}" for world, epoch in epochs.items())

    def images(self, split: str) -> list[str]:
        return [self.dataset.images[row] for row in self.dataset.rows(split)]

    def scores(self, split: str, world: str) -> Scores:
        if split != "val" and self.run.settings.folds:
            raise PairspaceError(
                f"{self.run.path} is a fold, with seen pairs of its own. "
                f"Train its settings without --folds to test them."
            )
        epoch = self.run.epoch_for(world)
        if (split, epoch) not in self._scores:
            self._leaks.require_rest(split)
            rows = self.dataset.rows(split)
            if not len(rows):
                raise PairspaceError(f"{self.cache.path} has no {split} images. Choose another --split.")
            features = held_out_features(self.cache, self.run.settings.layers, rows, self.device)
            head = self.run.load_head(world).to(self.device)
            self._head_masks[epoch] = head.own_mask()
            self._scores[split, epoch] = score_images(head, features)
        return self._scores[split, epoch]

    def labels(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        return self.dataset.labels(split)

    def world_pairs(self, split: str, world: str) -> np.ndarray:
        closed = self.dataset.closed_world(split) | self.seen
        return look_up({"open": np.ones_like(closed), "closed": closed}, world, "world")

    def rank(self, split: str, world: str, candidates: np.ndarray, topk: int) -> Ranking:
        scores = self.scores(split, world)
        if self.criterion != "accuracy":
            require_both_kinds(self.dataset, split)
        return scores.rank(self.labels(split), self.seen, [candidates], topk)[0]

    def recorded_bias(self, world: str, mask: Mask | None, topk: int) -> float | None:
        as_validated = self._is_own_cache and world == "open" and mask is self.run.mask and topk == 1
        return self.run.bias if self.criterion != "auc" or as_validated else None

    def conditions(self, split: str, world: str, mask: Mask | None, topk: int) -> Conditions:
        self.scores(split, world)
        head_mask = self._head_masks[self.run.epoch_for(world)]
        mask_name = str(mask) if mask else None
        return Conditions(split, world, mask_name, topk, self.cache.backbone, self.run.labels, head_mask)

    def origin(self, split: str, world: str) -> dict[str, Any]:
        return {
            "run": str(self.run.path),
            "epoch": self.run.epoch_for(world),
            "leaked_images": self.leaked(split),
            "leaks_left_out": self.leaves_out_leaks,
        }

    def leaked(self, split: str) -> int | None:
        return self._leaks.count(split)

    def refuse_leaks(self, split: str) -> None:
        overlap = self._leaks.overlap
        if self._allow_leaks or self._is_own_cache:
            return
        if not overlap or overlap.trained[self._leaks.dataset.rows(split)].any():
            held_out = ["val"] if self.run.settings.folds else ["val", "test"]
            self._leaks.refuse(*held_out)

    def warnings(self, split: str) -> list[str]:
        return [*self._doubts, *self._leaks.warnings(split), *self.run.warnings()]
