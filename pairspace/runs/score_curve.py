"""A rising curve from a trained run's biased scores to calibrated logits. Since it rises, no pair changes rank."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.runs.minimising import minimise

_RANKS = 40  # kept of a photo's seen pairs, and of its unseen ones
_TINY = 1e-30


class ScoreSample(NamedTuple):
    """Validation photos' scores in brief: enough to calibrate under any bias, however many pairs there are."""

    scores: Tensor  # [photos, columns]: the true pair's, and then those at certain ranks among the candidates
    unseen: Tensor  # [photos, columns] bool
    counts: Tensor  # [columns]: how many pairs each stands for, and 0 for the true pair's

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray, seen: np.ndarray, candidates: np.ndarray) -> Self:
        """From [photos, pairs] scores, each photo's true pair, and [pairs] bool."""
        values, flags, counts = [scores[np.arange(len(truth)), truth, None]], [~seen[truth, None]], [0]
        for unseen in (False, True):
            if size := int(np.count_nonzero(own := candidates & (seen != unseen))):
                edges = np.unique([0, *np.geomspace(1, size, _RANKS).round().astype(int), *range(min(size, 4))])
                ranked = np.sort(scores.compress(own, axis=1), axis=1)
                values.append(ranked.take(size - 1 - (edges[:-1] + edges[1:] - 1) // 2, axis=1))
                flags.append(np.full(values[-1].shape, unseen))
                counts += np.diff(edges).tolist()
        return cls(torch.from_numpy(np.hstack(values)), torch.from_numpy(np.hstack(flags)), torch.tensor(counts))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        scores, unseen, counts = zip(*parts, strict=True)
        return cls(torch.cat(scores), torch.cat(unseen), counts[0])

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> Self:
        return cls(*(tensors[f"sample.{name}"] for name in cls._fields))

    def tensors(self) -> dict[str, Tensor]:
        return {f"sample.{name}": tensor for name, tensor in self._asdict().items()}


def curve_logits(scores: Tensor, unseen: Tensor, bias: float, curve: Tensor, products: bool) -> Tensor:
    """A function of `scores + bias × unseen` that rises. `curve` has four positive numbers.

    Where scores are `products` of probabilities, those of one kind of pair start at 0 and the other's at the size of
    the bias. The curve is a logarithm from each of those two points, so that small scores are told apart in both.
    """
    if not products:
        return curve[0] * (scores + bias * unseen)
    favoured, gap = unseen if bias >= 0 else ~unseen, abs(bias)
    below = torch.where(favoured, gap, scores.clamp(max=gap))
    above = torch.where(favoured, scores, (scores - gap).clamp(min=0))
    return curve[0] * (above + curve[1] + _TINY).log() + curve[2] * (below + _TINY).log() + curve[3] * (above + below)


def plain_curve(scale: float) -> Tensor:
    """For a run that was not calibrated. With no bias, it gives the head's own probabilities."""
    return torch.tensor([scale, 0.0, 0.0, 0.0])


def fit_curve(sample: ScoreSample, bias: float, products: bool) -> tuple[Tensor, Tensor]:
    """The curve under which the true pairs are likeliest, and each photo's gap between its two best probabilities."""
    scores = sample.scores.double()
    finite = scores.isfinite()  # a head may rule a pair out
    scores, counts = scores.where(finite, 0), sample.counts.double() * finite
    spread = float(scores.std(1).mean().nan_to_num()) or 1.0
    start = torch.tensor([0.7, 1e-4, 0.1, 0.3] if products else [1 / spread, 1, 1, 1]).double().log()

    def log_probabilities(logs: Tensor) -> Tensor:
        logits = curve_logits(scores, sample.unseen, bias, logs.exp(), products)
        return logits - (logits + counts.log()).logsumexp(1, keepdim=True)

    def loss(logs: Tensor) -> Tensor:
        truths = log_probabilities(logs)[finite[:, 0], 0]
        return ((logs - start).square().sum() / 18 - truths.sum()) / max(1, len(truths))  # a weak pull to the start

    logs = minimise(loss, start)
    first, second = (log_probabilities(logs).exp() * (counts > 0)).topk(2).values.T
    return logs.exp().float(), first - second
