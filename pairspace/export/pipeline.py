"""All that `predict` does to a photo, as one module of plain torch operations."""

import torch
from torch import Tensor, nn

from pairspace.backbones.network import Normalise
from pairspace.backbones.stages import pool, run_stages
from pairspace.export.resizing import plain_view
from pairspace.extract.extractor import Extractor
from pairspace.features.layers import part_name
from pairspace.runs import Predictor


class _Backbone(nn.Module):
    def __init__(self, extractor: Extractor) -> None:
        super().__init__()
        self.model, self.normalise = extractor.backbone.model, Normalise(extractor.preprocessing)
        self.preprocessing, self.layers = extractor.preprocessing, extractor.layers
        self.dtype = getattr(torch, extractor.dtype)

    def forward(self, photos: Tensor) -> list[Tensor]:
        """Rounded as the cache stores them."""
        pixels = plain_view(photos, self.preprocessing)
        layers = pool(run_stages(self.model, self.normalise(pixels).contiguous()), self.layers, pixels)
        return [layer.to(self.dtype).float() for layer in layers]


class Pipeline(nn.Module):
    """[photos, height, width, 3] uint8 -> [photos, pairs] probabilities, and if asked [photos] bool for unsure."""

    def __init__(self, predictor: Predictor, with_unsure: bool) -> None:
        super().__init__()
        self.backbones = nn.ModuleList(map(_Backbone, predictor.extractors))
        self.probabilities, self.with_unsure = predictor.namer.model, with_unsure
        names = [
            part_name(layer, part) if len(predictor.extractors) > 1 else layer
            for part, extractor in enumerate(predictor.extractors, 1)
            for layer in extractor.layers
        ]
        self.read = [names.index(layer) for layer in predictor.run.settings.layers]
        self.eval().requires_grad_(False)
        if (task := self.probabilities.head.task).text:  # its prompts are fetched at first use, which cannot be traced
            self.probabilities(torch.ones(1, *task.shape))

    def forward(self, photos: Tensor) -> tuple[Tensor, ...]:
        layers = [layer for backbone in self.backbones for layer in backbone(photos)]
        features = torch.cat([layers[place] for place in self.read], dim=-1)
        probabilities = self.probabilities(features)
        if not self.with_unsure:
            return (probabilities,)
        best, novelty = probabilities.topk(2).values, self.probabilities.novelty
        assert novelty is not None
        return probabilities, (best[:, 0] - best[:, 1] < self.probabilities.close_gap) | (
            novelty(features) > novelty.limit
        )
