"""What the labels alone say of each pair. Calibration decides how much each of these counts."""

import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN
from pairspace.fit.examples import Examples

FIRST_WEIGHTS = (0.5, 0.5, 1.0)


def prior_scores(examples: Examples) -> Tensor:
    """[3, pairs]: how common its state and its object are; how much commoner than that it is; whether it is unseen."""
    counts = examples.pair_counts().float()
    states, objects = (
        (labels[labels != UNKNOWN].bincount(minlength=size) + 0.5) / ((labels != UNKNOWN).sum() + 0.5 * size)
        for labels, size in zip(examples.labels.T, examples.shape, strict=True)
    )
    apart = torch.outer(states, objects)
    together = (counts + 0.5) / (counts.sum() * apart + 0.5)
    return torch.stack([apart.log(), together.log(), -(counts == 0).float()]).flatten(1)
