"""A head on the validation photos: an epoch's figures, its own choices there, and the sample that calibrates it."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.eval import Outcomes, paired_bootstrap
from pairspace.eval.result import Ranking
from pairspace.heads import Batch, Head
from pairspace.heads.base import scores_some_pairs
from pairspace.heads.pairs import blocks
from pairspace.runs.calibration import SCORES_AT_A_TIME, Novelty, ScoreSample, all_scores
from pairspace.runs.criteria import figures, is_benchmark
from pairspace.runs.probe import PROBE_PHOTOS
from pairspace.runs.record import Figures
from pairspace.runs.scores import Features, ProductScores, score_images
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded
from pairspace.train.plan import Plan

# Every run of a sweep pays for its calibration, so that takes at most this many photos, scores and features' values.
_TRAINING_PHOTOS, _VALIDATION_PHOTOS = 1024, 512
_MOST_SCORES, _MOST_VALUES = 1 << 25, 1 << 25
_LEAST_PHOTOS = 32  # whatever that costs
_RESAMPLES = 200


class HeldOut(NamedTuple):
    """What a run is validated and calibrated on. Runs on the same features share it."""

    validation: Features
    sample: Tensor  # the features of some of those photos
    truth: np.ndarray  # and their pair indices
    novelty: Novelty
    probe: Batch  # a few training photos, on the CPU

    @classmethod
    def of(cls, plan: Plan, training: Features, validation: Features) -> Self:
        """From features as the cache has them. With no training photos, half of the sample stands in for those."""
        room = _MOST_VALUES // math.prod(plan.task.shape)
        places = _spread(len(validation), min(_VALIDATION_PHOTOS, room, _MOST_SCORES // plan.dataset.seen.size))
        sample = validation[places]
        usual = training[_spread(len(training), min(_TRAINING_PHOTOS, room))]
        others = sample
        if not len(usual):
            usual = sample[::2]
            others = sample[1::2] if len(sample) > 1 else sample
        novelty = Novelty.of(plan.task.pooled(usual).cpu(), plan.task.pooled(others).cpu())
        truth = plan.dataset.true_pairs("val")[places]
        return cls(validation, sample, truth, novelty, _probe_batch(plan, training, validation))


def validate_epoch(head: Head, plan: Plan, features: Features | ProductScores) -> Figures:
    """The figures of an epoch's history. Where the closed world chooses it, no other pair need be scored."""
    if plan.settings.select == "closed" and not head.factorises and scores_some_pairs(head):
        (closed,) = _rank(head, plan, features, ["closed"])
        return {"closed_auc": _figure(closed.outcomes, plan), **_accuracies(closed)}
    return validate(head, plan, features)


def validate(head: Head, plan: Plan, features: Features | ProductScores) -> Figures:
    """The open world's figures and bias, and the closed world's AUC if that chooses an epoch too."""
    has_closed = plan.settings.select == "closed" or plan.serves_both_worlds
    ranking, *closed = _rank(head, plan, features, ["open", "closed"] if has_closed else ["open"])
    found = figures(ranking.outcomes, plan.criterion, plan.exact) | _accuracies(ranking)
    if closed:
        found["closed_auc"] = _figure(closed[0].outcomes, plan)
    found["bias"] = ranking.outcomes.best_bias() if plan.criterion == "auc" else 0.0
    return found


def choose_on_validation(head: Head, plan: Plan, features: Features, figure: str) -> bool:
    """Let the head make its own choices by this figure, and say whether it used validation.

    A mask that the head chooses is undone unless it clearly gains. The papers have no such test, so their recipe on
    their benchmarks has none.
    """
    trials: list[float] = []

    def score() -> float:
        trials.append(validate(head, plan, features)[figure])
        return trials[-1]

    untuned = {name: buffer.clone() for name, buffer in head.named_buffers()}
    first_mask = head.own_mask()
    head.choose_on_validation(score)
    is_published = plan.recipe == "paper" and is_benchmark(plan.source.dataset.seen)
    if head.own_mask() != first_mask and not is_published:
        tuned = {name: buffer.clone() for name, buffer in head.named_buffers()}
        (after,) = _rank(head, plan, features, ["open"])
        head.load_state_dict(untuned, strict=False)
        (before,) = _rank(head, plan, features, ["open"])
        if _clearly_gains(after.outcomes, before.outcomes, plan):
            head.load_state_dict(tuned, strict=False)
    return bool(trials)


def sample_scores(head: Head, plan: Plan, held_out: HeldOut) -> ScoreSample:
    """The scores by which the run will be calibrated."""
    features, truth = held_out.sample, held_out.truth
    seen = plan.dataset.seen.ravel()
    candidates = plan.mask.kept(plan.dataset.seen).ravel() if plan.mask else np.ones_like(seen)
    possible = candidates[truth]
    if possible.any() and not possible.all():  # a masked pair says nothing of the others
        features, truth = features[possible], truth[possible]
    samples = []
    with torch.no_grad(), true_float32(), seeded(plan.settings.seed, features.device):
        for block in blocks(len(truth), len(seen), SCORES_AT_A_TIME):
            scores = all_scores(head.eval(), features[block]).cpu().numpy()
            samples.append(ScoreSample.of(scores, truth[block], seen, candidates))
    return ScoreSample.joined(samples)


def _rank(head: Head, plan: Plan, features: Features | ProductScores, worlds: list[str]) -> list[Ranking]:
    """Rank the validation photos in each world, among the pairs that the mask keeps. Scores may stand for features."""
    scores = features if isinstance(features, ProductScores) else score_images(head, features)
    seen = plan.dataset.seen
    kept = plan.mask.kept(seen) if plan.mask else None
    closed = plan.dataset.closed_world("val")
    candidates = {"open": kept, "closed": closed if kept is None else closed & kept}
    return scores.rank(plan.dataset.labels("val"), seen, [candidates[world] for world in worlds])


def _figure(outcomes: Outcomes, plan: Plan) -> float:
    return figures(outcomes, plan.criterion, plan.exact)[plan.criterion]


def _accuracies(ranking: Ranking) -> Figures:
    return {"state_accuracy": ranking.state_accuracy, "object_accuracy": ranking.object_accuracy}


def _clearly_gains(masked: Outcomes, unmasked: Outcomes, plan: Plan) -> bool:
    """Whether a mask that was chosen on validation gains more than its photos' noise and its risk to other pairs.

    A mask that just spares n unseen pairs rules out about one in n of the others, and that share of the figure.
    """
    unseen_pairs = len(np.unique(plan.dataset.true_pairs("val")[~masked.is_seen]))
    _, least_gain, _ = paired_bootstrap([masked], [unmasked], lambda outcomes: _figure(outcomes, plan), _RESAMPLES)
    return least_gain * unseen_pairs > _figure(masked, plan)


def _probe_batch(plan: Plan, training: Features, validation: Features) -> Batch:
    """The first few training photos, or validation photos if the head learns from none."""
    features, rows = (training, plan.rows) if len(training) else (validation, plan.dataset.rows("val"))
    places = np.arange(min(PROBE_PHOTOS, len(features)))
    states = torch.from_numpy(plan.dataset.states[rows[places]]).long()
    objects = torch.from_numpy(plan.dataset.objects[rows[places]]).long()
    return Batch(features[places].cpu(), states, objects, torch.from_numpy(places))


def _spread(count: int, most: int) -> np.ndarray:
    """At most this many places, evenly spread over `count`."""
    return np.linspace(0, count - 1, min(max(most, _LEAST_PHOTOS), count)).astype(int)
