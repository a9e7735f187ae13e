"""Attention pooling: states and objects each learn where to look in a feature map.

A material shows in one part of a photo and a shape in another, and the mean over the map blurs both.

    pairspace extract data/ut-zappos --out caches/maps.zarr --size 128x96 --layers stage3.map --dtype float16
    pairspace --plugin examples/attention_pooling.py train caches/maps.zarr --out runs/attention \\
        --head attention --layers stage3.map --set glimpses=4
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads import HEADS, Batch, Head, Task, option
from pairspace.settings import Settings


class Looker(nn.Module):
    """Pools a map under several attention maps, and classifies what they saw."""

    def __init__(self, width: int, glimpses: int, classes: int) -> None:
        super().__init__()
        self.where = nn.Linear(width, glimpses)
        self.what = nn.Sequential(
            nn.Linear(glimpses * width, 512), nn.LayerNorm(512), nn.ReLU(), nn.Dropout(0.5), nn.Linear(512, classes)
        )

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[images, ..., width] -> [images, classes] logits, and [images, glimpses, positions] attention."""
        positions = features.reshape(len(features), -1, features.shape[-1])
        attention = self.where(positions).mT.softmax(-1)
        return self.what((attention @ positions).flatten(1)), attention


class AttentionPooling(Head):
    @dataclass(frozen=True)
    class Options:
        glimpses: int = option(4, "Attention maps for states, and as many for objects.", least=1)
        apart: float = option(0.1, "The weight of keeping the states' attention off the objects'.", least=0)

    title = "Attention pooling"
    paper: ClassVar[dict[str, Any]] = {"epochs": 8, "lr": 1e-3, "standardise": True, "average": True}

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.states = Looker(task.width, self.options.glimpses, task.states)
        self.objects = Looker(task.width, self.options.glimpses, task.objects)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        (states, on_states), (objects, on_objects) = self.states(batch.features), self.objects(batch.features)
        return {
            "labels": F.cross_entropy(states, batch.states) + F.cross_entropy(objects, batch.objects),
            "overlap": self.options.apart * F.cosine_similarity(on_states.mean(1), on_objects.mean(1)).mean(),
        }

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.states(features)[0].softmax(1), self.objects(features)[0].softmax(1)


HEADS["attention"] = AttentionPooling
