"""A backbone as a function from uint8 pixels to the features of its layers."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pairspace.backbones.fast_resnet import FoldedResNet, is_plain_resnet
from pairspace.backbones.pooling import pool, run_stages
from pairspace.backbones.preprocessing import Preprocessing

Network = Callable[[Tensor], list[Tensor]]  # [batch, height, width, 3] uint8 -> each layer's [batch, ..., channels]


class Normalise(nn.Module):
    """[batch, height, width, 3] uint8 -> [batch, 3, height, width], channels last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean = torch.tensor(preprocessing.mean)
        std = torch.tensor(preprocessing.std)
        width, _ = preprocessing.size
        self.bgr = preprocessing.bgr
        # Repeated along a row of pixels, because broadcasting over three channels does not vectorise.
        self.register_buffer("scale", (1 / (255 * std)).repeat(width), persistent=False)
        self.register_buffer("shift", (-mean / std).repeat(width), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(2).float().mul_(self.scale).add_(self.shift)
        images = rows.view(pixels.shape)
        if self.bgr:
            images = images.flip(3)
        return images.permute(0, 3, 1, 2)


def plain_network(model: Any, preprocessing: Preprocessing, layers: Sequence[str]) -> Network:
    """The model as its library runs it, in float32 on the CPU: the reference for the tuned network."""
    normalise = Normalise(preprocessing)

    def run(pixels: Tensor) -> list[Tensor]:
        stages = run_stages(model, normalise(pixels).contiguous())
        return pool(stages, layers, pixels)

    return run


def tuned_network(
    model: Any, preprocessing: Preprocessing, layers: Sequence[str], device: torch.device, dtype: torch.dtype
) -> Network:
    """A copy of the model for inference, in the form that runs fastest on this device and in this precision."""
    normalise = Normalise(preprocessing).to(device)
    if is_plain_resnet(model):
        folded = FoldedResNet(model, preprocessing.size, device, dtype)

        def run_folded(pixels: Tensor) -> list[Tensor]:
            stages = folded(normalise(pixels).to(dtype))
            return pool(stages, layers, pixels)

        return run_folded

    moved = copy.deepcopy(model).to(device, memory_format=torch.channels_last)

    def run(pixels: Tensor) -> list[Tensor]:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            stages = run_stages(moved, normalise(pixels))
            return pool(stages, layers, pixels)

    return run
