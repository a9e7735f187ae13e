"""timm's ResNets for inference: batch norm is folded into each convolution, and the sum and ReLU are fused after it."""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.backbones.pooling import Stage, map_stage
from pairspace.backbones.winograd import Winograd
from pairspace.runtime.hardware import has_onednn

CPU_BATCH = 16  # images that one core takes at a time
_FEW_IMAGES = 2
Size = tuple[int, int]  # width, height


class Convolution(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Compute conv(x) + residual, and any ReLU, on channels-last tensors. `residual` may be overwritten."""


class Block(NamedTuple):
    convolutions: list[Convolution]
    shortcut: Convolution | None


def is_plain_resnet(model: Any) -> bool:
    """Whether the model has the original design, with no attention, deep stem or anti-aliasing."""
    from timm.models.resnet import BasicBlock, Bottleneck, ResNet

    if type(model) is not ResNet or type(model.conv1) is not nn.Conv2d or type(model.maxpool) is not nn.MaxPool2d:
        return False
    stages = _stages(model)
    if not all(stage[0].downsample for stage in stages[1:]):
        return False
    plain_types = (nn.Conv2d, nn.BatchNorm2d, nn.ReLU, nn.Identity, nn.Sequential, BasicBlock, Bottleneck)
    modules = [module for part in (model.bn1, model.act1, *stages) for module in part.modules()]
    return all(type(module) in plain_types for module in modules)


class FoldedResNet:
    """A plain ResNet for images of one size, with each convolution in the form that the device runs fastest."""

    def __init__(self, model: Any, size: Size, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.stem = self._fold(model.conv1, model.bn1, size)
        size = _strided(size, 4)  # by the stem and its pooling
        self.stages: list[list[Block]] = []
        for stage in _stages(model):
            blocks = []
            for block in stage:
                folded, size = self._fold_block(block, size)
                blocks.append(folded)
            self.stages.append(blocks)

    def __call__(self, images: Tensor) -> list[Stage]:
        """Run [batch, 3, height, width] images, and give the four stages."""
        # The stem's output is the largest tensor. Two images' worth stays in a CPU's cache until it is pooled.
        part_size = 2 if images.is_cpu else len(images)
        parts = [F.max_pool2d(self.stem(part), 3, 2, 1) for part in images.split(part_size)]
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

    def _fold_block(self, block: Any, size: Size) -> tuple[Block, Size]:
        """Fold a block whose input has this size, and give the size of its output too."""
        shortcut = None
        if block.downsample:
            shortcut = self._fold(block.downsample[0], block.downsample[1], size, relu=False)
        layers = [(block.conv1, block.bn1), (block.conv2, block.bn2)]
        if hasattr(block, "conv3"):  # a bottleneck
            layers.append((block.conv3, block.bn3))
        convolutions = []
        for conv, norm in layers:
            convolutions.append(self._fold(conv, norm, size))
            size = _strided(size, conv.stride[0])
        return Block(convolutions, shortcut), size

    def _fold(self, conv: nn.Conv2d, norm: nn.BatchNorm2d, size: Size, relu: bool = True) -> Convolution:
        folded = nn.utils.fuse_conv_bn_eval(conv, norm).requires_grad_(False).to(self.device, self.dtype)
        return fastest_convolution(folded, size, relu)


def fastest_convolution(conv: nn.Conv2d, size: Size, relu: bool) -> Convolution:
    """Choose how to run a convolution whose input has this size, given its device and precision."""
    weight = conv.weight
    if weight.device.type != "cpu" or not has_onednn() or weight.dtype == torch.float16:
        return TorchConvolution(conv, relu)
    if weight.dtype == torch.bfloat16:
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            return OneDnnConvolution(conv, size, relu)
        return TorchConvolution(conv, relu)
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    if relu and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
        return ByBatchSize(conv, size)
    return OneDnnConvolution(conv, size, relu)


class ByBatchSize:
    """Winograd's convolution, or the direct one for so few images that reading its larger weights would not pay."""

    def __init__(self, conv: nn.Conv2d, size: Size) -> None:
        self.for_many = Winograd(conv)
        self.for_few = OneDnnConvolution(conv, size, relu=True)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        convolution = self.for_few if len(x) <= _FEW_IMAGES else self.for_many
        return convolution(x, residual)


class TorchConvolution:
    """torch's own convolution, which runs on any device."""

    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        self.conv = conv
        self.relu = relu

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.conv(x)
        if residual is not None:
            y.add_(residual)
        return y.relu_() if self.relu else y


class OneDnnConvolution:
    """The operators that torch.compile emits, called directly so that no C compiler is needed.

    Weights are packed once, not on every call, and the sum and ReLU cost no pass over memory.
    """

    def __init__(self, conv: nn.Conv2d, size: Size, relu: bool) -> None:
        width, height = size
        geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        weight = conv.weight.contiguous(memory_format=torch.channels_last)
        input_shape = (CPU_BATCH, conv.in_channels, height, width)
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
        self.arguments = (packed, conv.bias, *geometry)
        self.activation = "relu" if relu else "none"

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *self.arguments, self.activation, [], "")
        fused = torch.ops.mkldnn._convolution_pointwise_.binary
        return fused(residual, x, *self.arguments, "add", None, self.activation, [], "")


def _strided(size: Size, stride: int) -> Size:
    width, height = size
    return math.ceil(width / stride), math.ceil(height / stride)


def _stages(model: Any) -> list[Any]:
    return [model.layer1, model.layer2, model.layer3, model.layer4]
