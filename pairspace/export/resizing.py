"""Pillow's resizing and our centre crop, as matrix products that a graph can hold for photos of any size."""

from collections.abc import Callable

import torch
from torch import Tensor

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import look_up


def _cubic(x: Tensor) -> Tensor:
    """Keys's, with a = −0.5."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, -0.5 * (x - 1) * (x - 2) * (x - 2) * (x < 2))


def _lanczos(x: Tensor) -> Tensor:
    angle = torch.pi * x.clamp(min=1e-6)
    return 3 * angle.sin() * (angle / 3).sin() / angle.square() * (x < 3)


# The weight of a pixel at a distance x ≥ 0.
FILTERS: dict[str, Callable[[Tensor], Tensor]] = {
    "bilinear": lambda x: (1 - x).clamp(min=0),
    "bicubic": _cubic,
    "lanczos": _lanczos,
}


def plain_view(pixels: Tensor, preprocessing: Preprocessing) -> Tensor:
    """[photos, any height, any width, 3] uint8 -> the same photos at the size that the backbone reads."""
    weigh = look_up(FILTERS, preprocessing.interpolation, "interpolation that can be exported named")
    lengths = [torch.scalar_tensor(length, dtype=torch.int64) for length in (pixels.shape[2], pixels.shape[1])]
    planes = pixels.permute(0, 3, 1, 2).float()
    for length, kept in zip(lengths, preprocessing.size, strict=True):  # across, then down, and rounded after each
        resized = torch.tensor(kept) if preprocessing.whole else preprocessing.resize * length // torch.min(*lengths)
        places = torch.arange(kept) + ((resized - kept) / 2).round().long()
        # Between the centres of an old pixel and a new one, counted in the larger of the two.
        apart = (2 * torch.arange(planes.shape[-1])[:, None] + 1) * resized - (2 * places + 1) * length
        weights = weigh(apart.float().abs() / (2 * torch.max(length, resized)))
        weights = weights / weights.sum(0).clamp(min=1e-6) * ((places >= 0) & (places < resized))
        planes = (planes @ weights + 0.5).floor().clamp(0, 255).mT
    return planes.permute(0, 2, 3, 1).to(torch.uint8)
