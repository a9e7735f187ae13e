"""All that `predict` does to a photo, as one module of plain torch operations."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pairspace.backbones.network import Normalise
from pairspace.backbones.pooling import pool, run_stages
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import look_up
from pairspace.extract.extractor import Extractor
from pairspace.runs import Predictor
from pairspace.shapes import joinable


class Pipeline(nn.Module):
    """[photos, height, width, 3] uint8 -> [photos, pairs] probabilities, and [photos] bool for unsure."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        encoder = predictor.encoder
        self.backbones = nn.ModuleList(map(_Backbone, encoder.extractors.values()))
        self.classifier = predictor.classifier
        names = [
            encoder.cache_name(layer, part)
            for part, extractor in encoder.extractors.items()
            for layer in extractor.spec.layers
        ]
        self.places = [names.index(layer) for layer in predictor.run.settings.layers]
        self.eval().requires_grad_(False)
        task = self.classifier.head.task
        if task.text:  # its prompts are fetched at first use, which cannot be traced
            self.classifier(torch.ones(1, *task.shape))

    def forward(self, photos: Tensor) -> tuple[Tensor, Tensor]:
        layers = [layer for backbone in self.backbones for layer in backbone(photos)]
        features = torch.cat(joinable([layers[place] for place in self.places]), dim=-1)
        probabilities = self.classifier(features)
        unlike, close = self.classifier.doubts(features, probabilities)
        return probabilities, unlike | close


class _Backbone(nn.Module):
    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        spec = extractor.spec
        assert spec.preprocessing is not None
        self.model = extractor.backbone.model
        self.preprocessing = spec.preprocessing
        self.normalise = Normalise(spec.preprocessing)
        self.layers = spec.layers
        self.dtype = getattr(torch, spec.dtype)

    def forward(self, photos: Tensor) -> list[Tensor]:
        """Each layer's features, rounded as the cache stores them."""
        pixels = plain_view(photos, self.preprocessing)
        layers = pool(run_stages(self.model, self.normalise(pixels).contiguous()), self.layers, pixels)
        return [layer.to(self.dtype).float() for layer in layers]


def _cubic(x: Tensor) -> Tensor:
    """Keys's cubic, with a = −0.5."""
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
    """[photos, any height, any width, 3] uint8 -> the same photos at the size that the backbone reads.

    It is Pillow's resizing and our centre crop, as matrix products that a graph can hold for photos of any size.
    """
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
