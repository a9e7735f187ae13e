"""The random numbers of training. Each head of a stack draws what it would draw alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 15


class Noise:
    """A stream of random numbers for each head of a stack."""

    def __init__(self) -> None:
        self.generators: list[torch.Generator] = []  # on a GPU, one for each head
        self._streams = [np.random.SFC64(0)]  # on the CPU, where they are several times quicker than torch's

    def seed(self, seeds: Sequence[int], device: torch.device) -> None:
        """Start one stream for each head. Generators are kept, since a CUDA graph refers to them."""
        if device.type == "cpu":
            self._streams = [np.random.SFC64(seed) for seed in seeds]
            return
        if len(self.generators) != len(seeds):
            self.generators = [torch.Generator(device) for _ in seeds]
        for generator, seed in zip(self.generators, seeds, strict=True):
            generator.manual_seed(seed)

    def levels(self, shape: Sequence[int], device: torch.device) -> Tensor:
        """Draw int16 values, uniform on 0 to LEVELS − 1. `shape` is [..., images, width]."""
        if device.type == "cpu":
            count = math.prod(shape[-2:])
            draws = math.ceil(count / 4)  # each has 64 bits, which make four values
            parts = [stream.random_raw(draws).view(np.int16)[:count] for stream in self._streams]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts)
            values &= LEVELS - 1
            return torch.from_numpy(values).view(*shape)
        levels = torch.empty((len(self.generators), *shape[-2:]), dtype=torch.int16, device=device)
        for head_levels, generator in zip(levels, self.generators, strict=True):
            head_levels.random_(generator=generator)
        return levels.view(*shape)

    def integers(self, count: int, device: torch.device) -> Tensor:
        """Draw [count] int64 of 45 random bits, so that a remainder by the length of a list is uniform."""
        high, middle, low = self.levels((3, count), device).long()
        return (high * LEVELS + middle) * LEVELS + low
