"""A backbone as a function from uint8 pixels to pooled features."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pairspace.extract.images import Preprocessing
from pairspace.extract.resnet import FoldedResNet, is_plain_resnet

Network = Callable[[Tensor], list[Tensor]]  # [batch, height, width, 3] uint8 -> each stage's [batch, width]
STAGES = 4


class Normalise(nn.Module):
    """[batch, height, width, 3] uint8 -> [batch, 3, height, width], channels last in memory."""

    scale: Tensor
    shift: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        mean, std = torch.tensor(preprocessing.mean), torch.tensor(preprocessing.std)
        # Repeated along a row of pixels, because broadcasting over three channels does not vectorise.
        self.register_buffer("scale", (1 / (255 * std)).repeat(preprocessing.crop), persistent=False)
        self.register_buffer("shift", (-mean / std).repeat(preprocessing.crop), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(2).float().mul_(self.scale).add_(self.shift)
        return rows.view(pixels.shape).permute(0, 3, 1, 2)


def pooled_stages(model: Any, images: Tensor, earlier: bool = True) -> list[Tensor]:
    """The mean of each of a timm model's last stages. The last is the model's own pooled feature."""
    if not earlier or not hasattr(model, "forward_intermediates"):
        return [model(images).float()]
    final, maps = model.forward_intermediates(images)
    means = [feature_map.float().mean((2, 3)) for feature_map in maps[-STAGES:-1]]
    return [*means, model.forward_head(final, pre_logits=True).float()]


def plain_network(model: Any, preprocessing: Preprocessing) -> Network:
    """The model as timm runs it, in float32 on the CPU: the reference for the tuned network."""
    normalise = Normalise(preprocessing)
    return lambda pixels: pooled_stages(model, normalise(pixels).contiguous())


def tuned_network(model: Any, preprocessing: Preprocessing, device: torch.device, dtype: torch.dtype) -> Network:
    normalise = Normalise(preprocessing).to(device)
    if is_plain_resnet(model):
        folded = FoldedResNet(model, preprocessing.crop, device, dtype)
        return lambda pixels: folded(normalise(pixels).to(dtype))
    moved = copy.deepcopy(model).to(device, memory_format=torch.channels_last)

    def run(pixels: Tensor) -> list[Tensor]:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return pooled_stages(moved, normalise(pixels))

    return run
