"""What a blend answers for the photos that each round held out."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN
from pairspace.fit.blending import Scored, Weights
from pairspace.fit.examples import Examples
from pairspace.runs.answers import FoldAnswers
from pairspace.runs.calibration import blocks


def judge(
    weights: Weights, rounds: Sequence[Scored], examples: Examples, rows: np.ndarray, groups: np.ndarray
) -> FoldAnswers:
    """`rows` and `groups` are those of the rounds' photos, one round after another."""
    parts = [
        _judge(weights.scores(each, block, examples), each.labels[block], each.unseen, weights.floor, examples.shape)
        for each in rounds
        for block in blocks(len(each.labels), len(each.unseen))
    ]
    return FoldAnswers(rows, groups, *(torch.cat(column).numpy() for column in zip(*parts, strict=True)))


def _judge(scores: Tensor, labels: Tensor, unseen: Tensor, floor: float, shape: tuple[int, int]) -> tuple[Tensor, ...]:
    states, objects = (
        (label[:, None] == torch.arange(size)) | (label[:, None] == UNKNOWN)
        for label, size in zip(labels.T, shape, strict=True)
    )
    fits = (states[:, :, None] & objects[:, None]).flatten(1)
    unfloored = scores.softmax(1)
    best, pairs = unfloored.topk(2)
    first, second = (best * (1 - floor) + floor / scores.shape[1]).T
    own_scores = scores.where(fits, -math.inf)
    of_seen, of_unseen = (scores.where(kind, -math.inf).max(1) for kind in (~unseen, unseen))
    return (
        labels,
        torch.stack([pairs[:, 0] // shape[1], pairs[:, 0] % shape[1]], 1),
        first,
        (own_scores.double().logsumexp(1) - scores.logsumexp(1)).exp(),  # with no floor, which would hide the worst
        (scores > own_scores.amax(1, keepdim=True)).sum(1),
        first - second,
        of_seen.values - of_unseen.values,
        fits.gather(1, torch.stack([of_seen.indices, of_unseen.indices], 1)),
    )
