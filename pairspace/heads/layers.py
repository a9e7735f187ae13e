"""torch's layers, able to run a stack of heads at once: every parameter then has a first dimension."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.hardware import default_products_are_slow
from pairspace.heads.base import NO_LABEL
from pairspace.heads.noise import LEVELS, Noise
from pairspace.heads.products import OneDnnLinear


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
        return large and default_products_are_slow() and not torch.is_autocast_enabled("cpu")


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
        kept = torch.ge(self.noise.levels(x), self.cut, out=torch.empty(x.shape, dtype=torch.int16, device=x.device))
        return x * kept.to(x.dtype).mul_(self.scale.to(x.dtype))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """[..., images, classes] and [..., images] -> [...], the mean over images. NO_LABEL counts as zero."""
    classes_second = logits if logits.ndim == 2 else logits.mT
    return F.cross_entropy(classes_second, labels, ignore_index=NO_LABEL, reduction="none").mean(-1)
