"""The random numbers of training. Each head of a stack draws what it would draw alone."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LEVELS = 1 << 15


class Noise:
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

    def levels(self, like: Tensor) -> Tensor:
        """int16, uniform on 0 to LEVELS − 1, shaped as `like`: [..., images, width]."""
        shape = like.shape[-2:]
        if like.device.type == "cpu":
            count = math.prod(shape)
            raw = [stream.random_raw(-(-count // 4)).view(np.int16)[:count] for stream in self._streams]
            return torch.from_numpy(np.concatenate(raw) & (LEVELS - 1)).view(like.shape)
        levels = torch.empty((len(self.generators), *shape), dtype=torch.int16, device=like.device)
        for own, generator in zip(levels, self.generators, strict=True):
            own.random_(generator=generator)
        return levels.view(like.shape)
