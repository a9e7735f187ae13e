"""The mean of the weights over an epoch, which is steadier than the weights at its end."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

_SAMPLES = 16  # in an epoch: neighbouring steps differ too little to be worth a pass over the weights


class EpochMean:
    def __init__(self, module: nn.Module, steps: int) -> None:
        self.weights = [weight.data for weight in module.parameters()]
        self.means = [weight.clone() for weight in self.weights]
        self.sampled = range(steps - 1, -1, -max(1, steps // _SAMPLES))[::-1]

    def after_step(self, step: int) -> None:
        if step == self.sampled[0]:
            torch._foreach_copy_(self.means, self.weights)
        elif step in self.sampled:
            torch._foreach_lerp_(self.means, self.weights, 1 / (1 + self.sampled.index(step)))

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        last = [weight.clone() for weight in self.weights]
        torch._foreach_copy_(self.weights, self.means)
        try:
            yield
        finally:
            torch._foreach_copy_(self.weights, last)
