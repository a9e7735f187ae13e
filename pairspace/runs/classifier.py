"""A run's head, mask, bias and calibration as one module, for `predict`, `evaluate --photos` and `export` alike."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError, look_up
from pairspace.eval import Stream, top_pairs
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import partial_label_mask
from pairspace.heads.base import checked_probabilities
from pairspace.heads.pairs import blocks
from pairspace.runs.calibration import (
    EVEN_ODDS,
    SCORES_AT_A_TIME,
    Novelty,
    ScoreSample,
    all_scores,
    close_gap,
    curve_logits,
    factorised_scores,
    fit_curve,
    plain_curve,
)
from pairspace.runs.coverage import cuts_of, threshold_for
from pairspace.runs.estimate import Estimate
from pairspace.runs.evaluation import mask_phrase, refuse_idle_mask_options
from pairspace.runs.provenance import photos_of
from pairspace.runs.record import CALIBRATION
from pairspace.runs.run import Run, open_run
from pairspace.runtime.hardware import choose_device, true_float32
from pairspace.runtime.seeding import GENERATORS, random_states, seeded
from pairspace.settings import parse_setting
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

UNLIKE = "unlike the training photos"
CLOSE = "too close to call"
UNLIKELY = "likelier wrong than right"
UNDER_PROMISE = "not sure enough for the accuracy that was asked for"


class TopPairs(NamedTuple):
    """What a classifier says of some photos."""

    pairs: np.ndarray  # [photos, topk] pair indices, best first; −1 where the candidates run out
    probabilities: np.ndarray  # [photos, topk]
    states: np.ndarray  # [photos, states] probabilities
    objects: np.ndarray
    reasons: list[str | None]  # why each is unsure


class Classifier(nn.Module):
    """Maps [photos, *shape] features, as a cache has them, to [photos, states × objects] float32 probabilities.

    bias: what is added to the score of each pair that was not in training. With "validation" a trained run answers as
        its figures do: with the bias that was best there, and with its head's own probabilities of states and objects.
    world: "open" for every pair, "closed" for those of the run's data set, or "seen" for those of its training.
    feasibility, threshold, mask_seen: the mask, as `evaluate_run` takes it.
    min_accuracy: how often the photos that are not unsure must be named rightly, as held-out photos bear out.
    """

    unseen: Tensor  # [pairs] bool
    allowed: Tensor  # [pairs] bool: the candidates
    curve: Tensor
    floor: Tensor  # [pairs]: what each candidate gets whatever its score, since some photos fit no pattern

    def __init__(
        self,
        run: PathLike | Run,
        *,
        bias: float | Literal["validation"] | None = None,
        world: str = "open",
        feasibility: PathLike | None = None,
        threshold: float | None = None,
        mask_seen: bool | None = None,
        min_accuracy: float | None = None,
        device: str = "auto",
    ) -> None:
        super().__init__()
        self.run = run = open_run(run)
        self.world = world
        self.device = choose_device(device)
        self.mask = choose_mask(run, feasibility, threshold, mask_seen)
        self.candidates = _candidates(run, world, self.mask)
        self.as_validated = bias == "validation" and not run.is_fitted
        self.bias = _choose_bias(run, bias)
        self.head = run.load_head()
        self.has_products = self.head.factorises and not self.head.logarithms
        self.draws = bool(run.record.head_code) and self._draws_as_it_scores()
        self.unseen = nn.Buffer(torch.tensor(~run.seen).flatten())
        self.allowed = nn.Buffer(torch.tensor(self.candidates).flatten())
        self.min_accuracy = min_accuracy
        self.least_probability = EVEN_ODDS
        self._calibrate()
        if min_accuracy is not None:
            self._promise(min_accuracy)
        self.eval().requires_grad_(False).to(self.device)

    def forward(self, features: Tensor) -> Tensor:
        return self._calibrated(all_scores(self.head, features))

    @torch.no_grad()
    def logits(self, features: Tensor) -> Tensor:
        """[photos, pairs] on the CPU, whose softmax is the probabilities but for their floor."""
        with true_float32(), self._repeatably():
            return self._logits(all_scores(self.head, features.to(self.device))).cpu()

    def doubts(self, features: Tensor, probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Two [photos] bool: whether each is unlike the training photos, and whether its first pair is in doubt."""
        in_doubt = self._is_close(probabilities) | (probabilities.amax(1) < self.least_probability)
        if self.novelty is None:
            return torch.zeros_like(in_doubt), in_doubt
        return self.novelty(self.head.task.pooled(features)) > self.novelty.limit, in_doubt

    @torch.no_grad()
    def top_pairs(self, features: Tensor, topk: int) -> TopPairs:
        """Each photo's best pairs, ranked by the evaluator's kernels so that ties fall as in a run's figures."""
        features = features.to(self.device)
        places = blocks(len(features), self.candidates.size, SCORES_AT_A_TIME)
        with true_float32(), self._repeatably():
            parts = [self._describe(features[rows], topk) for rows in places]
        columns = [torch.cat(column).cpu().numpy() for column in zip(*parts, strict=True)]
        pairs, of_pairs, states, objects, *doubts = columns
        of_pairs = np.minimum.accumulate(of_pairs, axis=1)  # rounding must not put them out of order
        return TopPairs(pairs, of_pairs, states, objects, list(map(self._reason, *doubts)))

    def caption(self) -> str:
        mask = mask_phrase(self.mask, self.head.own_mask())
        text = f"{self.world.capitalize()} world, {mask}, backbone {self.run.backbone}."
        if self.bias:
            text += f" Pairs are ranked by the head's score, plus {self.bias:.3g} if unseen."
        if self.min_accuracy:
            text += f" A photo is unsure under a probability of {self.least_probability:.3f}."
        return text

    def _calibrate(self) -> None:
        run = self.run
        self._validated = np.empty(0), np.empty(0, bool), np.empty(0, int)  # as `cuts_of` takes them
        stored = run.tensors(CALIBRATION) if CALIBRATION in run.record.checksums else {}
        if not stored:
            log.warning(
                f"{run.path} holds no calibration, so its probabilities may be too high or too low, and it cannot "
                "tell an unusual photo. Train it again with --overwrite, or use `pairspace fit`."
            )
        self.novelty = Novelty.stored(stored) if stored else None
        if "sample.scores" in stored:
            curve, first, second, hits = fit_curve(ScoreSample.stored(stored), self.bias, self.has_products)
            self.close_gap = close_gap(first - second)
            self._validated = first.numpy(), hits.numpy(), np.arange(len(hits))
        else:  # its scores stand as they are, as a blend's do
            curve = plain_curve(1.0 if self.head.factorises else getattr(self.head, "scale", 1.0))
            self.close_gap = float(stored.get("close_gap", 0))
        self.curve = nn.Buffer(curve)
        self.floor_share = float(stored.get("floor", 0))
        self.floor = nn.Buffer(self.floor_share * self.allowed / self.allowed.sum())

    def _promise(self, accuracy: float) -> None:
        """Let one threshold on the first pair's probability take the place of the usual doubts."""
        if self.world != "open" or self.mask or (self.run.is_fitted and self.bias):
            raise PairspaceError(
                "--min-accuracy rests on held-out photos that were named among all pairs, with no mask or bias. "
                "Leave out --world, --bias and any mask."
            )
        cuts = Estimate(self.run).cuts() if self.run.is_fitted else cuts_of(*self._validated)
        self.least_probability = threshold_for(cuts, accuracy, self.run.path)
        self.close_gap = 0.0

    def _logits(self, scores: Tensor) -> Tensor:
        logits = curve_logits(scores, self.unseen, self.bias, self.curve, self.has_products)
        return logits.masked_fill(~self.allowed, -math.inf)

    def _calibrated(self, scores: Tensor) -> Tensor:
        return self._logits(scores).softmax(1) * (1 - self.floor_share) + self.floor

    def _reason(self, is_unlike: bool, in_doubt: bool, is_close: bool) -> str | None:
        if is_unlike:
            return UNLIKE
        if not in_doubt:
            return None
        if self.min_accuracy:
            return UNDER_PROMISE
        return CLOSE if is_close else UNLIKELY

    def _is_close(self, probabilities: Tensor) -> Tensor:
        best = probabilities.topk(min(2, probabilities.shape[1])).values
        return best[:, 0] - best[:, 1:].sum(1) < self.close_gap

    def _describe(self, features: Tensor, topk: int) -> tuple[Tensor, ...]:
        """For one block: its best pairs, their probabilities, those of states and of objects, and three doubts."""
        scores, pairs = self._ranked(features, topk)
        of_all = self._calibrated(scores)
        of_pairs = of_all.gather(1, pairs.clamp(min=0).to(self.device))
        table = of_all.unflatten(1, self.candidates.shape)
        states, objects = self.head(features) if self.as_validated else (table.sum(2), table.sum(1))
        return pairs, of_pairs, states, objects, *self.doubts(features, of_all), self._is_close(of_all)

    def _ranked(self, features: Tensor, topk: int) -> tuple[Tensor, Tensor]:
        """The head's [photos, pairs] scores, and the [photos, topk] best pairs."""
        if self.head.factorises:
            states, objects = checked_probabilities(self.head, features)
            scores = factorised_scores(self.head, states, objects)
            ranking = self.run.seen, self.candidates, self.bias, topk
            pairs = top_pairs(states, objects, *ranking, logarithms=self.head.logarithms)
        else:
            scores = all_scores(self.head, features)
            pairs = Stream(self.run.seen, self.candidates, topk).shortlist(scores).top(self.bias)
        return scores, torch.from_numpy(pairs)

    @torch.no_grad()
    def _draws_as_it_scores(self) -> bool:
        """Whether a user's own head draws from the global generators even in evaluation."""
        with GENERATORS, seeded(0):
            before = random_states()
            all_scores(self.head, torch.ones(2, *self.head.task.shape))
            return random_states() != before

    @contextmanager
    def _repeatably(self) -> Iterator[None]:
        """Lend the caller's generators to a head that draws, one thread at a time. For any other, leave them alone."""
        if not self.draws:
            yield
            return
        with GENERATORS, seeded(self.run.settings.seed, self.device):
            yield


def _choose_bias(run: Run, bias: float | str | None) -> float:
    if bias == "validation":
        return run.bias
    try:
        value = float(bias or 0)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise PairspaceError(f"The bias is {bias}. Give a finite number, or validation.")
    return value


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
