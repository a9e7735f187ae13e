"""timm's ResNets for inference: batch norm folded into each convolution, the sum and ReLU fused after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.backbones.bare_resnet import BareResNet
from pairspace.backbones.convolutions import Convolution, Size, fastest_convolution
from pairspace.backbones.stages import Stage, map_stage


def is_plain_resnet(model: Any) -> bool:
    """Whether the model has the original design, with no attention, deep stem or anti-aliasing."""
    if isinstance(model, BareResNet):
        return True
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    plain_parts = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential, BasicBlock, Bottleneck)
    return (
        type(model) is ResNet
        and type(model.conv1) is nn.Conv2d
        and type(model.maxpool) is nn.MaxPool2d
        and all(stage[0].downsample for stage in _stages(model)[1:])
        and all(
            type(module) in plain_parts
            for part in (model.bn1, model.act1, *_stages(model))
            for module in part.modules()
        )
    )


class FoldedResNet:
    def __init__(self, model: Any, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        def fold(conv: nn.Conv2d, norm: nn.BatchNorm2d, size: Size, relu: bool = True) -> Convolution:
            folded = nn.utils.fuse_conv_bn_eval(conv, norm).requires_grad_(False).to(device, dtype)
            return fastest_convolution(folded, size, relu)

        self.stem = fold(model.conv1, model.bn1, size)
        size = _shrunk(size, 4)
        self.stages: list[list[tuple[list[Convolution], Convolution | None]]] = []
        for stage in _stages(model):
            self.stages.append([])
            for block in stage:
                shortcut = block.downsample and fold(block.downsample[0], block.downsample[1], size, relu=False)
                convolutions = []
                for number in (1, 2, 3) if hasattr(block, "conv3") else (1, 2):
                    conv = getattr(block, f"conv{number}")
                    convolutions.append(fold(conv, getattr(block, f"bn{number}"), size))
                    size = _shrunk(size, conv.stride[0])
                self.stages[-1].append((convolutions, shortcut))

    def __call__(self, images: Tensor) -> list[Stage]:
        """`images` is [batch, 3, height, width]."""
        # The stem's output is the largest tensor. Two images' worth stays in a CPU's cache until it is pooled.
        parts = [F.max_pool2d(self.stem(part), 3, 2, 1) for part in images.split(2 if images.is_cpu else len(images))]
        x = torch.cat(parts) if len(parts) > 1 else parts[0]
        outputs = []
        for stage in self.stages:
            for convolutions, shortcut in stage:
                residual = shortcut(x) if shortcut else x
                for convolution in convolutions[:-1]:
                    x = convolution(x)
                x = convolutions[-1](x, residual)
            outputs.append(map_stage(x))  # never overwritten, as each later stage begins with a shortcut
        return outputs


def _shrunk(size: Size, stride: int) -> Size:
    return -(-size[0] // stride), -(-size[1] // stride)


def _stages(model: Any) -> list[Any]:
    return [model.layer1, model.layer2, model.layer3, model.layer4]
