"""torch's layers, able to run a stack of heads at once: every parameter then has a first dimension."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL
from pairspace.heads.noise import LEVELS, Noise
from pairspace.heads.products import OneDnnLinear
from pairspace.options import option
from pairspace.runtime.hardware import default_products_are_slow
from pairspace.settings import Settings


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 2:
            if x.is_cpu and x.ndim == 2 and self._gains_from_onednn():
                return OneDnnLinear.apply(x, self.weight, self.bias)
            return F.linear(x, self.weight, self.bias)
        # Neighbours in a stack may share a batch. Their weights then make one wide, efficient product.
        (heads, outputs, inputs), batches = self.weight.shape, len(x)
        y = torch.baddbmm(self.bias.view(batches, -1, 1), self.weight.view(batches, -1, inputs), x.mT)
        return y.view(heads, outputs, -1).mT

    def _gains_from_onednn(self) -> bool:
        large = self.weight.numel() >= 100_000  # under this, oneDNN's cost per call outweighs the gain
        plain = torch.is_autocast_enabled("cpu") or torch.compiler.is_exporting()
        return large and not plain and default_products_are_slow()


class LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if self.weight.ndim == 1:
            return super().forward(x)
        return torch.addcmul(self.bias[:, None], F.layer_norm(x, self.normalized_shape), self.weight[:, None])


class Dropout(nn.Module):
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
        return x * torch.ge(levels, self.cut, out=levels).to(x.dtype).mul_(self.scale.to(x.dtype))

    def draw(self, shape: tuple[int, int], device: torch.device) -> Tensor | None:
        """Which units to drop, or None outside training."""
        return self.noise.levels(shape, device) < self.cut if self.training else None

    def between(self, hidden: Tensor, layer: nn.Linear, dropped: Tensor | None = None) -> Tensor:
        """layer(dropout(relu(hidden))) for a very large `hidden`, which is overwritten so that no copy is kept."""
        if not self.training:
            return layer(hidden.relu_())
        if dropped is None:
            dropped = self.draw((hidden.shape[:-1].numel(), hidden.shape[-1]), hidden.device)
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


def mlp(width: int, outputs: int, settings: Settings | MlpOptions, noise: Noise) -> nn.Sequential:
    """Each hidden layer has LayerNorm, ReLU and dropout, but the last of several has ReLU alone unless asked."""
    hidden = hidden_widths(settings)
    layers: list[nn.Module] = []
    for number, size in enumerate(hidden, 1):
        if number == len(hidden) > 1 and not getattr(settings, "regularise_last", False):
            layers += [Linear(width, size), nn.ReLU(inplace=True)]
        else:
            layers += [Linear(width, size), LayerNorm(size), nn.ReLU(inplace=True), Dropout(settings.dropout, noise)]
        width = size
    return nn.Sequential(*layers, Linear(width, outputs))


def hidden_widths(settings: Settings | MlpOptions) -> tuple[int, ...]:
    """depth − 1 widths: the leading ones of `widths`, with the first repeated if there are too few."""
    count = settings.depth - 1
    return settings.widths[:1] * (count - len(settings.widths)) + settings.widths[:count] if count else ()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """[..., images, classes] and [..., images] -> [...], the mean over images. NO_LABEL counts as zero."""
    classes_second = logits if logits.ndim == 2 else logits.mT
    return F.cross_entropy(classes_second, labels, ignore_index=NO_LABEL, reduction="none").mean(-1)


def table_rows(table: Tensor, indices: Tensor) -> Tensor:
    """[..., rows, columns] and [..., images] -> [..., images, columns]. A missing index reads any row."""
    return table.gather(-2, indices.clamp(min=0)[..., None].expand(*indices.shape, table.shape[-1]))
