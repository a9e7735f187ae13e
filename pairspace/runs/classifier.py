"""A run's head, mask, bias and calibration as one module, for `predict`, `evaluate --photos` and `export` alike."""

import logging
import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import partial_label_mask
from pairspace.runs.calibration import (
    Novelty,
    ScoreSample,
    all_scores,
    blocks,
    close_gap,
    curve_logits,
    fit_curve,
    plain_curve,
)
from pairspace.runs.evaluation import refuse_idle_mask_options
from pairspace.runs.provenance import photos_of
from pairspace.runs.record import CALIBRATION
from pairspace.runs.run import Run, open_run
from pairspace.runs.scores import ProductScores, probabilities, score_images
from pairspace.runtime.hardware import choose_device, true_float32
from pairspace.runtime.seeding import seeded
from pairspace.settings import parse_setting
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

UNLIKE = "unlike the training photos"
CLOSE = "too close to call"


class TopPairs(NamedTuple):
    """What a classifier says of some photos."""

    pairs: np.ndarray  # [photos, topk] pair indices, best first; −1 where the candidates run out
    probabilities: np.ndarray  # [photos, topk]
    states: np.ndarray  # [photos, states] probabilities
    objects: np.ndarray
    reasons: list[str | None]  # why each is unsure


class Classifier(nn.Module):
    """Maps [photos, *shape] features, as a cache has them, to [photos, states × objects] float32 probabilities.

    Each of these replaces the run's own:
    bias: what is added to the score of each pair that was not in training.
    world: "open" for every pair, "closed" for those of the run's data set, or "seen" for those of its training.
    feasibility, threshold, mask_seen: the mask, as `evaluate_run` takes it.
    """

    unseen: Tensor  # [pairs] bool
    allowed: Tensor  # [pairs] bool: the candidates
    curve: Tensor
    floor: Tensor  # [pairs]: what each candidate gets whatever its score, since some photos fit no pattern

    def __init__(
        self,
        run: PathLike | Run,
        *,
        bias: float | None = None,
        world: str = "open",
        feasibility: PathLike | None = None,
        threshold: float | None = None,
        mask_seen: bool | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__()
        self.run = run = open_run(run)
        self.world = world
        self.device = choose_device(device)
        self.mask = choose_mask(run, feasibility, threshold, mask_seen)
        self.candidates = _candidates(run, world, self.mask)
        self.bias = run.bias if bias is None else float(bias)
        if not math.isfinite(self.bias):
            raise PairspaceError(f"The bias is {bias}. Give a finite number.")
        self.head = run.head()
        self.unseen = nn.Buffer(torch.tensor(~run.seen).flatten())
        self.allowed = nn.Buffer(torch.tensor(self.candidates).flatten())
        self._calibrate()
        self.eval().requires_grad_(False).to(self.device)

    def forward(self, features: Tensor) -> Tensor:
        scores = all_scores(self.head, features)
        logits = curve_logits(scores, self.unseen, self.bias, self.curve, self.head.factorises)
        return logits.masked_fill(~self.allowed, -math.inf).softmax(1) * (1 - self.floor_share) + self.floor

    def doubts(self, features: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Two [photos] bool: whether each is unlike the training photos, and whether it is too close to call."""
        best = probabilities.topk(min(2, probabilities.shape[1])).values
        close = best[:, 0] - best[:, 1:].sum(1) < self.close_gap
        if self.novelty is None:
            return torch.zeros_like(close), close
        return self.novelty(features) > self.novelty.limit, close

    @torch.no_grad()
    def top_pairs(self, features: Tensor, topk: int) -> TopPairs:
        """Each photo's best pairs, ranked by the evaluator's kernels so that ties fall as in a run's figures."""
        features = features.to(self.device)
        scores = score_images(self.head, features)
        pairs = scores.top_pairs(self.run.seen, self.candidates, self.bias, topk)
        parts = [self._describe(features[rows], pairs[rows]) for rows in blocks(len(pairs), self.candidates.size)]
        columns = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
        of_pairs, states, objects, unlike, close = columns
        if not self.run.is_fitted:  # a trained run gives its head's own
            states, objects = scores if isinstance(scores, ProductScores) else probabilities(self.head, features)
        of_pairs = np.minimum.accumulate(of_pairs, axis=1)  # rounding must not put them out of order
        return TopPairs(pairs, of_pairs, states, objects, list(map(_reason, unlike, close)))

    def caption(self) -> str:
        mask = f"mask {self.mask}" if self.mask else "no mask"
        text = f"{self.world.capitalize()} world, {mask}, backbone {self.run.spec.backbone}."
        if self.bias:
            text += f" Pairs are ranked by the head's score, plus {self.bias:.3g} if unseen."
        return text

    def _calibrate(self) -> None:
        run = self.run
        stored = run.tensors(CALIBRATION) if CALIBRATION in run.record.checksums else {}
        if not stored:
            log.warning(
                f"{run.path} holds no calibration, so its probabilities may be too high or too low, and no photo is "
                "marked as unsure. Train it again with --overwrite, or use `pairspace fit`."
            )
        self.novelty = Novelty.stored(stored) if stored else None
        if "sample.scores" in stored:
            curve, gaps = fit_curve(ScoreSample.stored(stored), self.bias, self.head.factorises)
            self.close_gap = close_gap(gaps)
        else:  # its scores stand as they are, as a blend's do
            curve = plain_curve(1.0 if self.head.factorises else getattr(self.head, "scale", 1.0))
            self.close_gap = float(stored.get("close_gap", 0))
        self.curve = nn.Buffer(curve)
        self.floor_share = float(stored.get("floor", 0))
        self.floor = nn.Buffer(self.floor_share * self.allowed / self.allowed.sum())

    def _describe(self, features: Tensor, pairs: np.ndarray) -> tuple[Tensor, ...]:
        """For one block: the probabilities of these pairs, of states and of objects, and the two doubts."""
        with true_float32(), seeded(self.run.settings.seed, self.device):
            of_all = self(features)
        table = of_all.unflatten(1, self.candidates.shape)
        of_pairs = of_all.gather(1, torch.from_numpy(pairs).clamp(min=0).to(self.device))
        return of_pairs, table.sum(2), table.sum(1), *self.doubts(features, of_all)


def choose_mask(
    run: Run, feasibility: PathLike | None = None, threshold: float | None = None, mask_seen: bool | None = None
) -> Mask | None:
    """The run's own mask, with whichever of these are given in its place. `feasibility` may be "none"."""
    mask = run.mask
    if feasibility is not None:
        mask = None if feasibility == "none" else Mask(read_feasibility(feasibility, run.vocabulary))
    if mask is None:
        refuse_idle_mask_options(threshold, mask_seen)
        return None
    if threshold is not None:
        mask = replace(mask, threshold=parse_setting("threshold", threshold))
    if run.is_partial:
        return partial_label_mask(mask, run.seen, mask_seen)
    return mask if mask_seen is None else replace(mask, mask_seen=mask_seen)


def _candidates(run: Run, world: str, mask: Mask | None) -> np.ndarray:
    """[states, objects] bool: the pairs that the run may name."""
    look_up(dict.fromkeys(("open", "closed", "seen")), world, "world")
    candidates = np.ones_like(run.seen) if world == "open" else run.seen
    if world == "closed":
        photos = photos_of(run)
        if photos is None:
            raise PairspaceError(
                f"{run.path} does not record its pairs, and its cache is gone. Use --world seen or open."
            )
        candidates = candidates | photos.pairs(run.seen.shape)
    if mask:
        candidates = candidates & mask.kept(run.seen)
    if not candidates.any():
        raise PairspaceError(f"No pair of {run.path} is left to name in the {world} world. Use --world open.")
    return candidates


def _reason(is_unlike: bool, is_close: bool) -> str | None:
    if is_unlike:
        return UNLIKE
    return CLOSE if is_close else None
