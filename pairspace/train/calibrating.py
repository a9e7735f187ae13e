"""What a trained run keeps so that its predictions have a calibrated probability, and can be unsure."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.heads import Head
from pairspace.runs.calibration import all_scores, blocks
from pairspace.runs.held_out import Features, StoredRows
from pairspace.runs.novelty import Novelty, pooled
from pairspace.runs.score_curve import ScoreSample
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded
from pairspace.train.plan import Plan

_TRAINING_PHOTOS, _VALIDATION_PHOTOS = 1024, 512  # at most: every run of a sweep pays for these
_SCORES, _VALUES = 1 << 25, 1 << 25  # at most, unless that leaves very few photos
_LEAST_PHOTOS = 32


class Reference(NamedTuple):
    """Some validation photos, and what the training photos are like. Runs on the same features share it."""

    features: Tensor
    truth: np.ndarray  # their pair indices
    novelty: Novelty
    validation: Features  # all of them

    @classmethod
    def of(cls, plan: Plan, training: Features, validation: Features) -> Self:
        """From features as the cache has them. With no training photos, half of the validation photos stand in."""
        room = _VALUES // math.prod(plan.task.shape)
        places = _spread(len(validation), min(_VALIDATION_PHOTOS, room, _SCORES // plan.dataset.seen.size))
        features, usual = validation[places], training[_spread(len(training), min(_TRAINING_PHOTOS, room))]
        usual, others = (usual, features) if len(usual) else (features[::2], features[len(features) > 1 :: 2])
        novelty = Novelty.of(pooled(usual).cpu(), pooled(others).cpu())
        return cls(features, plan.dataset.true_pairs("val")[places], novelty, validation)

    @classmethod
    def read(cls, plan: Plan, cache: Cache, device: torch.device) -> Self:
        splits = (StoredRows(cache, plan.settings.layers, plan.dataset.rows(name), device) for name in ("train", "val"))
        return cls.of(plan, *splits)


def calibration_of(head: Head, plan: Plan, reference: Reference) -> dict[str, Tensor]:
    (features, truth, novelty, _), seen = reference, plan.dataset.seen.ravel()
    candidates = plan.mask.kept(plan.dataset.seen).ravel() if plan.mask else np.ones_like(seen)
    if (possible := candidates[truth]).any() and not possible.all():  # a masked pair says nothing of the others
        features, truth = features[possible], truth[possible]
    samples = []
    with torch.no_grad(), true_float32(), seeded(plan.settings.seed, features.device):
        for block in blocks(len(truth), len(seen)):
            scores = all_scores(head.eval(), features[block]).cpu().numpy()
            samples.append(ScoreSample.of(scores, truth[block], seen, candidates))
    return ScoreSample.joined(samples).tensors() | novelty.tensors()


def _spread(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(max(most, _LEAST_PHOTOS), count)).astype(int)
