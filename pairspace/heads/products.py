"""Linear layers through oneDNN, for CPUs on which torch's default float32 product is slow."""

from typing import Any

import torch
from torch import Tensor


class OneDnnLinear(torch.autograd.Function):
    """x @ weight.T + bias, for a two-dimensional x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        for_x = _product(gradient, weight.T) if ctx.needs_input_grad[0] else None
        return for_x, _product(gradient.T, x.T), gradient.sum(0)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
