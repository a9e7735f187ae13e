"""From features to each photo's best pairs, their probabilities, and any reason to be unsure."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.runs.calibration import PairProbabilities, blocks
from pairspace.runs.candidates import candidate_pairs
from pairspace.runs.evaluation import choose_mask
from pairspace.runs.head_outputs import ProductScores, probabilities, score_images
from pairspace.runs.run import Run
from pairspace.runtime.hardware import choose_device, true_float32
from pairspace.runtime.seeding import seeded
from pairspace.storage.files import PathLike

UNLIKE, CLOSE = "unlike the training photos", "too close to call"


class Named(NamedTuple):
    pairs: np.ndarray  # [photos, topk] pair indices, best first; −1 where the candidates run out
    probabilities: np.ndarray  # [photos, topk]
    states: np.ndarray  # [photos, states] probabilities
    objects: np.ndarray
    reasons: list[str | None]  # why each is unsure


class Namer:
    """A run's head, with its own bias and mask or with others.

    bias: what is added to the score of each pair that was not in training.
    world: "open" for every pair, "closed" for those of the run's data set, or "seen" for those of its training.
    feasibility, threshold, mask_seen: the mask, as `evaluate_run` takes it.
    """

    def __init__(
        self,
        run: Run,
        *,
        bias: float | None = None,
        world: str = "open",
        feasibility: PathLike | None = None,
        threshold: float | None = None,
        mask_seen: bool | None = None,
        device: str = "auto",
    ) -> None:
        self.run, self.world, self.device = run, world, choose_device(device)
        self.mask = choose_mask(run, feasibility, threshold, mask_seen)
        self.candidates = candidate_pairs(run, world, self.mask)
        self.model = PairProbabilities(run, bias, self.candidates).to(self.device)
        self.head, self.bias = self.model.head, self.model.bias

    @torch.no_grad()
    def __call__(self, features: Tensor, topk: int) -> Named:
        """Pairs are ranked by the evaluator's own kernels, so that ties fall as they do in a run's figures."""
        features, model = features.to(self.device), self.model
        scores = score_images(self.head, features)
        pairs = scores.top_pairs(self.run.seen, self.candidates, self.bias, topk)
        parts = [self._read_off(features[rows], pairs[rows]) for rows in blocks(len(pairs), self.candidates.size)]
        chances, states, objects, gaps, unlike = (torch.cat(each).cpu().numpy() for each in zip(*parts, strict=True))
        if not self.run.is_fitted:  # a trained run gives its head's own
            states, objects = scores if isinstance(scores, ProductScores) else probabilities(self.head, features)
        reasons = [
            UNLIKE if far else CLOSE if gap < model.close_gap else None for far, gap in zip(unlike, gaps, strict=True)
        ]
        chances = np.minimum.accumulate(chances, axis=1)  # rounding must not put them out of order
        return Named(pairs, chances, states, objects, reasons)

    def caption(self) -> str:
        mask, backbone = f"mask {self.mask}" if self.mask else "no mask", self.run.extraction["backbone"]
        bias = f" Pairs are ranked by the head's score, plus {self.bias:.3g} if unseen." * bool(self.bias)
        return f"{self.world.capitalize()} world, {mask}, backbone {backbone}.{bias}"

    def _read_off(self, features: Tensor, pairs: np.ndarray) -> tuple[Tensor, ...]:
        with true_float32(), seeded(self.run.settings.seed, self.device):
            every, novelty = self.model(features), self.model.novelty
        best, table = every.topk(min(2, every.shape[1])).values, every.unflatten(1, self.candidates.shape)
        gaps = best[:, 0] - best[:, 1:].sum(1)
        unlike = novelty(features) > novelty.limit if novelty else torch.zeros(len(features), dtype=torch.bool)
        chances = every.gather(1, torch.from_numpy(pairs).clamp(min=0).to(self.device))
        return chances, table.sum(2), table.sum(1), gaps, unlike
