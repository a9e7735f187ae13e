"""relu(conv(x) + residual) on channels-last tensors, as each kind of hardware runs it best."""

from typing import Protocol

import torch
from torch import Tensor, nn

from pairspace.backbones.winograd import Winograd
from pairspace.runtime.hardware import has_onednn

CPU_BATCH = 16  # images that one core takes at a time
Size = tuple[int, int]  # width, height


class Convolution(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`residual` may be overwritten."""


def fastest_convolution(conv: nn.Conv2d, size: Size, relu: bool) -> Convolution:
    """`size` is that of the input."""
    weight = conv.weight
    if weight.device.type != "cpu" or not has_onednn() or weight.dtype == torch.float16:
        return Portable(conv, relu)
    if weight.dtype == torch.bfloat16:
        supported = torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return OneDnn(conv, size, relu) if supported else Portable(conv, relu)
    shape = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    if relu and shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1):
        return Winograd(conv)
    return OneDnn(conv, size, relu)


class Portable:
    def __init__(self, conv: nn.Conv2d, relu: bool) -> None:
        conv.weight.data = conv.weight.data.contiguous(memory_format=torch.channels_last)
        self.conv, self.relu = conv, relu

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.conv(x) if residual is None else self.conv(x).add_(residual)
        return y.relu_() if self.relu else y


class OneDnn:
    """The operators that torch.compile emits, called directly so that no C compiler is needed.

    Weights are packed once, not on every call, and the sum and ReLU cost no pass over memory.
    """

    def __init__(self, conv: nn.Conv2d, size: Size, relu: bool) -> None:
        geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        weight = conv.weight.contiguous(memory_format=torch.channels_last)
        input_shape = (CPU_BATCH, conv.in_channels, size[1], size[0])
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)
        self.arguments = (packed, conv.bias, *geometry)
        self.activation = "relu" if relu else "none"

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(x, *self.arguments, self.activation, [], "")
        fused = torch.ops.mkldnn._convolution_pointwise_.binary
        return fused(residual, x, *self.arguments, "add", None, self.activation, [], "")
