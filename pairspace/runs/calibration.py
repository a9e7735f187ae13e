"""From features to calibrated probabilities of pairs, for any run."""

import logging
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.heads import Head
from pairspace.runs.folder import CALIBRATION
from pairspace.runs.novelty import Novelty
from pairspace.runs.run import Run, open_run
from pairspace.runs.score_curve import ScoreSample, curve_logits, fit_curve, plain_curve
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_CLOSE_SHARE = 0.07  # of held-out photos that may be too close to call, at most
_CLOSE_GAP = 0.2  # a larger lead over the second pair is never too close
_VALUES = 1 << 22  # scores at a time


class PairProbabilities(nn.Module):
    """[photos, *task.shape] features, as a cache has them, to [photos, states × objects] float32 probabilities.

    It holds the run's head, mask, bias and calibration. `bias` and `candidates`, which is [states, objects] bool,
    replace the run's own. Beside it stand `novelty` and `close_gap`, which tell when a photo is unsure.
    """

    unseen: Tensor  # [pairs] bool
    candidates: Tensor  # [pairs] bool
    curve: Tensor
    floor: Tensor  # [pairs]: what each candidate gets whatever its score, since some photos fit no pattern

    def __init__(self, run: PathLike | Run, bias: float | None = None, candidates: np.ndarray | None = None) -> None:
        super().__init__()
        run = open_run(run)
        self.head, self.bias = run.head(), run.bias if bias is None else float(bias)
        if not math.isfinite(self.bias):
            raise PairspaceError(f"The bias is {bias}. Give a finite number.")
        if candidates is None:
            candidates = run.mask.kept(run.seen) if run.mask else np.ones_like(run.seen)
        stored = run.tensors(CALIBRATION) if CALIBRATION in run.record["checksums"] else {}
        self.novelty = Novelty.stored(stored) if stored else None
        curve, self.close_gap = plain_curve(1.0 if self.head.factorises else getattr(self.head, "scale", 1.0)), 0.0
        if run.is_fitted:
            self.close_gap = float(stored["close_gap"])
        elif stored:
            curve, gaps = fit_curve(ScoreSample.stored(stored), self.bias, self.head.factorises)
            self.close_gap = close_gap(gaps)
        else:
            log.warning(
                f"{run.path} holds no calibration, so its probabilities may be too high or too low, and no photo is "
                "marked as unsure. Train it again with --overwrite, or use `pairspace fit`."
            )
        self.unseen = nn.Buffer(torch.tensor(~run.seen).flatten())
        self.candidates, self.curve = nn.Buffer(torch.tensor(candidates).flatten()), nn.Buffer(curve)
        self.floor_share = float(stored.get("floor", 0))
        self.floor = nn.Buffer(self.floor_share * self.candidates / self.candidates.sum())
        self.eval().requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        scores = all_scores(self.head, features)
        logits = curve_logits(scores, self.unseen, self.bias, self.curve, self.head.factorises)
        return logits.masked_fill(~self.candidates, -math.inf).softmax(1) * (1 - self.floor_share) + self.floor


def all_scores(head: Head, features: Tensor) -> Tensor:
    """[photos, pairs]: the scores by which the head ranks pairs, before any bias."""
    if not head.factorises:
        return head.scorer()(head.standardise(features)).float()
    states, objects = head(features)
    return (states[:, :, None] * objects[:, None]).flatten(1).float()


def blocks(photos: int, pairs: int) -> Iterator[slice]:
    """Photos whose scores for every pair take little memory."""
    size = min(1024, max(1, _VALUES // pairs))
    return (slice(start, start + size) for start in range(0, photos, size))


def close_gap(gaps: Tensor) -> float:
    """The lead of the first pair over the second under which a photo is too close to call, given held-out leads."""
    return min(_CLOSE_GAP, float(gaps.quantile(_CLOSE_SHARE, interpolation="lower")))
