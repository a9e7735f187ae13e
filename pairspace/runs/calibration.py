"""What turns a head's scores into calibrated probabilities, and tells a photo that is unlike the training photos."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.heads import Head
from pairspace.heads.base import pair_scorer
from pairspace.heads.standardise import Standardise

SCORES_AT_A_TIME = 1 << 22  # few, since calibrating them takes many copies
_RANKS = 40  # kept of a photo's seen pairs, and of its unseen ones
_TINY = 1e-30
_CLOSE_SHARE = 0.07  # of held-out photos that may be too close to call, at most
_CLOSE_GAP = 0.2  # a larger lead over the second pair is never too close
EVEN_ODDS = 0.5  # a first pair with less probability is likelier wrong than right
_DIRECTIONS = 64
_UNLIKE_SHARE = 0.03  # of a data set's own new photos that count as unlike it
_SEARCH_STEPS = 40


def all_scores(head: Head, features: Tensor) -> Tensor:
    """[photos, pairs]: the scores by which the head ranks pairs, before any bias."""
    if not head.factorises:
        return pair_scorer(head)(head.standardise(features)).float()
    return factorised_scores(head, *head(features))


def factorised_scores(head: Head, states: Tensor, objects: Tensor) -> Tensor:
    """[photos, states] and [photos, objects] probabilities -> [photos, pairs] scores."""
    return combined(states[:, :, None], objects[:, None], logarithms=head.logarithms).flatten(1)


def combined(*probabilities: Tensor, logarithms: bool) -> Tensor:
    """The score of a state's probability and an object's."""
    states, objects = probabilities
    if logarithms:
        return states.float().clamp(min=_TINY).log() + objects.float().clamp(min=_TINY).log()
    return (states * objects).float()


class ScoreSample(NamedTuple):
    """Validation photos' scores in brief: enough to calibrate under any bias, however many pairs there are."""

    scores: Tensor  # [photos, columns]: the true pair's, and then those at certain ranks among the candidates
    unseen: Tensor  # [photos, columns] bool
    counts: Tensor  # [columns]: how many pairs each stands for, and 0 for the true pair's

    @classmethod
    def of(cls, scores: np.ndarray, truth: np.ndarray, seen: np.ndarray, candidates: np.ndarray) -> Self:
        """The sample of [photos, pairs] scores, given each photo's true pair and two [pairs] bool."""
        columns = [scores[np.arange(len(truth)), truth, None]]
        are_unseen = [~seen[truth, None]]
        counts = [0]
        for unseen in (False, True):
            of_kind = candidates & (seen != unseen)
            size = int(np.count_nonzero(of_kind))
            if not size:
                continue
            edges = np.unique([0, *np.geomspace(1, size, _RANKS).round().astype(int), *range(min(size, 4))])
            middles = (edges[:-1] + edges[1:] - 1) // 2  # the rank that stands for each band of ranks
            ascending = np.sort(scores.compress(of_kind, axis=1), axis=1)
            columns.append(ascending.take(size - 1 - middles, axis=1))
            are_unseen.append(np.full(columns[-1].shape, unseen))
            counts += np.diff(edges).tolist()
        return cls(torch.from_numpy(np.hstack(columns)), torch.from_numpy(np.hstack(are_unseen)), torch.tensor(counts))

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
    """Logits that rise with `scores + bias × unseen`, so that no pair changes rank. `curve` has four positive numbers.

    Where scores are `products` of probabilities, those of one kind of pair start at 0 and the other's at the size of
    the bias. The curve is a logarithm from each of those two points, so that small scores are told apart in both.
    """
    if not products:
        return curve[0] * (scores + bias * unseen)
    favoured = unseen if bias >= 0 else ~unseen
    gap = abs(bias)
    below = torch.where(favoured, gap, scores.clamp(max=gap))
    above = torch.where(favoured, scores, (scores - gap).clamp(min=0))
    return curve[0] * (above + curve[1] + _TINY).log() + curve[2] * (below + _TINY).log() + curve[3] * (above + below)


def plain_curve(scale: float) -> Tensor:
    """The curve that, with no bias, gives a head's own probabilities."""
    return torch.tensor([scale, 0.0, 0.0, 0.0])


def fit_curve(sample: ScoreSample, bias: float, products: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The curve under which the true pairs are likeliest, each photo's two best probabilities, and its hit."""
    finite = sample.scores.isfinite()  # a head may rule a pair out
    scores = sample.scores.double().where(finite, 0)
    counts = sample.counts.double() * finite
    spread = float(scores.std(1).mean().nan_to_num()) or 1.0
    start = torch.tensor([0.7, 1e-4, 0.1, 0.3] if products else [1 / spread, 1, 1, 1]).double().log()

    def log_probabilities(logs: Tensor) -> Tensor:
        logits = curve_logits(scores, sample.unseen, bias, logs.exp(), products)
        return logits - (logits + counts.log()).logsumexp(1, keepdim=True)

    def loss(logs: Tensor) -> Tensor:
        truths = log_probabilities(logs)[finite[:, 0], 0]
        pull = (logs - start).square().sum() / 18  # weak, and towards the start
        return (pull - truths.sum()) / max(1, len(truths))

    logs = minimise(loss, start)
    probabilities = log_probabilities(logs).exp()
    first, second = (probabilities * (counts > 0)).topk(2).values.T
    return logs.exp().float(), first, second, finite[:, 0] & (probabilities[:, 0] >= first)


def close_gap(gaps: Tensor) -> float:
    """The lead of the first pair over the second under which a photo is too close to call, given held-out leads."""
    return min(_CLOSE_GAP, float(gaps.quantile(_CLOSE_SHARE, interpolation="lower")))


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The float64 vector near `start` at which a smooth `loss` is least."""
    with torch.inference_mode(False), torch.enable_grad():
        values = start.double().clone().requires_grad_()
        search = torch.optim.LBFGS(
            [values], max_iter=_SEARCH_STEPS, tolerance_change=1e-5, line_search_fn="strong_wolfe"
        )

        def evaluate() -> Tensor:
            search.zero_grad()
            value = loss(values)
            value.backward()
            return value

        search.step(evaluate)
    return values.detach()


class Novelty(nn.Module):
    """How far a photo's features lie off the few directions along which the training photos vary most."""

    directions: Tensor  # [width, directions], orthonormal
    limit: Tensor

    def __init__(self, width: int, directions: int) -> None:
        super().__init__()
        self.standardise = Standardise(width, power=0.5)
        self.directions = nn.Buffer(torch.zeros(width, directions))
        self.limit = nn.Buffer(torch.zeros(()))

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor) -> Self:
        """The novelty of [photos, width] training features. Other photos of the data set set the limit."""
        photos, width = features.shape
        novelty = cls(width, min(_DIRECTIONS, photos // 2, width // 2))
        novelty.standardise.fit_in_place(features.clone())
        novelty.directions = _main_directions(novelty.standardise(features), novelty.directions.shape[1])
        novelty.limit = novelty(held_out).quantile(1 - _UNLIKE_SHARE, interpolation="higher")
        return novelty

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> Self:
        state = {name.removeprefix("novelty."): tensors[name] for name in tensors if name.startswith("novelty.")}
        novelty = cls(*state["directions"].shape)
        novelty.load_state_dict(state)
        return novelty

    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict(prefix="novelty.")

    def forward(self, features: Tensor) -> Tensor:
        """[photos]: above `limit` for a photo that is unlike the training photos."""
        standard = self.standardise(features)
        return (standard - standard @ self.directions @ self.directions.T).square().mean(1)


def _main_directions(features: Tensor, count: int) -> Tensor:
    """The leading principal directions, by subspace iteration, which is far quicker than a whole decomposition."""
    directions = torch.randn(features.shape[1], count, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        directions = torch.linalg.qr(features.T @ (features @ directions)).Q
    return directions
