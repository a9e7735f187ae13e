"""A backbone as a function from uint8 pixels to the features of its layers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.resnet import FoldedResNet, is_plain_resnet
from pairspace.backbones.stages import pool, run_stages

Network = Callable[[Tensor], list[Tensor]]  # [batch, height, width, 3] uint8 -> each layer's [batch, ..., channels]


class Normalise(nn.Module):
    """[batch, height, width, 3] uint8 -> [batch, 3, height, width], channels last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Repeated along a row of pixels, because broadcasting over three channels does not vectorise.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.size[0]), persistent=False)
        self.register_buffer("shift", (-mean / std).repeat(preprocessing.size[0]), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(2).float().mul_(self.scale).add_(self.shift)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


def plain_network(model: Any, preprocessing: Preprocessing, layers: Sequence[str]) -> Network:
    """The model as its library runs it, in float32 on the CPU: the reference for the tuned network."""
    normalise = Normalise(preprocessing)
    return lambda pixels: pool(run_stages(model, normalise(pixels).contiguous()), layers, pixels)


def tuned_network(
    model: Any, preprocessing: Preprocessing, layers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> Network:
    normalise = Normalise(preprocessing).to(device)
    if is_plain_resnet(model):
        folded = FoldedResNet(model, preprocessing.size, device, dtype)
        return lambda pixels: pool(folded(normalise(pixels).to(dtype)), layers, pixels)
    moved = copy.deepcopy(model).to(device, memory_format=torch.channels_last)

    def run(pixels: Tensor) -> list[Tensor]:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return pool(run_stages(moved, normalise(pixels)), layers, pixels)

    return run
