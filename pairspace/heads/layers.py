"""torch's layers, able to run a stack of heads at once: every parameter then has a first dimension."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL
from pairspace.heads.noise import LEVELS, Noise
from pairspace.options import option
from pairspace.runtime.hardware import default_products_are_slow


class Linear(nn.Linear):
    """A linear layer. In a stack it maps [batches, images, inputs] to [heads, images, outputs]."""

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            if x.is_cpu and x.ndim == 2 and self._gains_from_onednn():
                return OneDnnLinear.apply(x, self.weight, self.bias)
            return F.linear(x, self.weight, self.bias)
        # Neighbours in a stack may share a batch. Their weights then make one wide, efficient product.
        heads, outputs, inputs = self.weight.shape
        batches = len(x)
        bias = self.bias.view(batches, -1, 1)
        weight = self.weight.view(batches, -1, inputs)
        y = torch.baddbmm(bias, weight, x.mT)  # [batches, heads per batch × outputs, images]
        return y.view(heads, outputs, -1).mT

    def _gains_from_onednn(self) -> bool:
        if self.weight.numel() < 100_000:  # oneDNN's cost per call would outweigh the gain
            return False
        if torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting():
            return False
        return default_products_are_slow()


class OneDnnLinear(torch.autograd.Function):
    """x @ weight.T + bias for a matrix x, through oneDNN, for CPUs on which torch's default float32 product is slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        x_gradient = _onednn_linear(gradient, weight.T) if ctx.needs_input_grad[0] else None
        weight_gradient = _onednn_linear(gradient.T, x.T)
        return x_gradient, weight_gradient, gradient.sum(0)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T for large float32 matrices with no gradient, by the quicker library."""
    if x.is_cpu and default_products_are_slow():
        return _onednn_linear(x, weight)
    return x @ weight.T


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(_without_gaps(x), _without_gaps(weight), bias, "none", [], "")


def _without_gaps(matrix: Tensor) -> Tensor:
    """A matrix stored row by row or column by column. oneDNN takes a thousand times as long over a slice."""
    return matrix if matrix.mT.is_contiguous() else matrix.contiguous()


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 1:
            return super().forward(x)
        return torch.addcmul(self.bias[:, None], F.layer_norm(x, self.normalized_shape), self.weight[:, None])


class Dropout(nn.Module):
    """Dropout that draws from a head's `Noise`. A unit is dropped if its random level is under `cut`."""

    cut: Tensor
    scale: Tensor

    def __init__(self, rate: float, noise: Noise) -> None:
        super().__init__()
        cut = min(round(rate * LEVELS), LEVELS - 1)
        # Buffers, so that each head of a stack keeps its own rate.
        self.register_buffer("cut", torch.tensor([[cut]], dtype=torch.int16), persistent=False)
        self.register_buffer("scale", torch.tensor([[LEVELS / (LEVELS - cut)]]), persistent=False)
        self.noise = noise

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        levels = self.noise.levels(x.shape, x.device)
        kept = torch.ge(levels, self.cut, out=levels).to(x.dtype)  # 0 or 1
        return x * kept.mul_(self.scale.to(x.dtype))

    def draw(self, shape: tuple[int, int], device: torch.device) -> Tensor | None:
        """Draw which units to drop, or give None outside training."""
        if not self.training:
            return None
        return self.noise.levels(shape, device) < self.cut

    def between(self, hidden: Tensor, layer: nn.Linear, dropped: Tensor | None = None) -> Tensor:
        """layer(dropout(relu(hidden))) for a very large `hidden`, which is overwritten so that no copy is kept."""
        if not self.training:
            return layer(hidden.relu_())
        if dropped is None:
            rows = hidden.shape[:-1].numel()
            dropped = self.draw((rows, hidden.shape[-1]), hidden.device)
        assert dropped is not None
        with torch.no_grad():  # ReLU gives a zeroed unit no gradient, so the mask need not be kept
            hidden.mul_(~dropped.view(hidden.shape))
        return F.linear(hidden.relu_(), layer.weight * self.scale, layer.bias)


class BatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        if x.numel() > self.num_features:
            return super().forward(x)
        # An epoch's last batch may be a single image, which has no spread.
        return F.batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, training=False, eps=self.eps
        )


@dataclass(frozen=True)
class MlpOptions:
    """A head whose options inherit these takes `depth`, `widths` and `dropout`."""

    depth: int = option(3, "Linear layers in each MLP.", least=1)
    widths: tuple[int, ...] = option((768, 1024), "Hidden widths. A deeper MLP repeats the first.", least=1)
    dropout: float = option(0.5, "Share of hidden units dropped.", least=0, below=1)
    regularise_last: bool = option(False, "Give the last of several hidden layers LayerNorm and dropout too.")

    def __post_init__(self) -> None:
        if not self.widths:
            raise ValueError("widths is empty. Give at least one width.")


def mlp(width: int, outputs: int, options: MlpOptions, noise: Noise) -> nn.Sequential:
    """An MLP whose hidden layers have LayerNorm, ReLU and dropout. The last of several has ReLU alone unless asked."""
    widths = hidden_widths(options)
    layers: list[nn.Module] = []
    for number, hidden_width in enumerate(widths, 1):
        layers.append(Linear(width, hidden_width))
        is_last_of_several = number > 1 and number == len(widths)
        if is_last_of_several and not options.regularise_last:
            layers.append(nn.ReLU(inplace=True))
        else:
            layers += [LayerNorm(hidden_width), nn.ReLU(inplace=True), Dropout(options.dropout, noise)]
        width = hidden_width
    return nn.Sequential(*layers, Linear(width, outputs))


def hidden_widths(options: MlpOptions) -> tuple[int, ...]:
    """An MLP's depth − 1 hidden widths: the leading ones of `widths`, with the first repeated if there are too few."""
    count = options.depth - 1
    if count == 0:
        return ()
    repeats = max(0, count - len(options.widths))
    return options.widths[:1] * repeats + options.widths[:count]


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """[..., images, classes] and [..., images] -> [...], the mean over images. NO_LABEL counts as zero."""
    classes_second = logits if logits.ndim == 2 else logits.mT
    return F.cross_entropy(classes_second, labels, ignore_index=NO_LABEL, reduction="none").mean(-1)


def table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """[..., rows, columns] and [..., images] -> [..., images, columns]. A missing index reads any row."""
    rows = indices.clamp(min=0)[..., None].expand(*indices.shape, table.shape[-1])
    return table.gather(-2, rows)
