"""Learning from partners: a photo's state is swapped for a partner's, which makes pairs that have no photos.

Each photo is encoded as a state part and an object part. One partner shares its state, and another its object.
The photo's pair must then be told from the first one's state part and the second one's object part. The other halves
of the two partners make a further pair, which is often one that training lacks.

    pairspace --plugin examples/partners.py train caches/ut-zappos.zarr --out runs/partners --head partners
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads import HEADS, Batch, PairHead, Task, option
from pairspace.settings import Settings


class Partners(PairHead):
    @dataclass(frozen=True)
    class Options:
        width: int = option(256, "Of the state part, and of the object part.", least=1)
        swapped: float = option(1.0, "The weight of the pairs that are made from partners.", least=0)
        joint: float = option(0.5, "The weight of the pair's own score, beside its labels'.", least=0, scoring=True)

    title = "Partners"
    needs_partners = ("state", "object")
    paper: ClassVar[dict[str, Any]] = {"epochs": 12, "lr": 2e-3, "average": True}

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        width = self.options.width
        self.encode = nn.Sequential(nn.Linear(task.width, 2 * width), nn.LayerNorm(2 * width), nn.ReLU(), nn.Dropout())
        self.states = nn.Linear(width, task.states)
        self.objects = nn.Linear(width, task.objects)
        self.compose = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, width))
        self.state_vectors = nn.Parameter(torch.randn(task.states, width) / width)
        self.object_vectors = nn.Parameter(torch.randn(task.objects, width) / width)

    def parts(self, features: Tensor) -> tuple[Tensor, ...]:
        """The state part and the object part, each [images, width]."""
        return self.encode(features).chunk(2, dim=1)

    def pair_logits(self, state_part: Tensor, object_part: Tensor) -> Tensor:
        """[images, states × objects]."""
        composed = self.compose(torch.cat([state_part, object_part], dim=1))
        return ((composed @ self.state_vectors.T)[:, :, None] + (composed @ self.object_vectors.T)[:, None]).flatten(1)

    def pair_loss(self, state_part: Tensor, object_part: Tensor, states: Tensor, objects: Tensor) -> Tensor:
        return F.cross_entropy(self.pair_logits(state_part, object_part), states * self.task.objects + objects)

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        same_state = batch.partners["state"]
        same_object = batch.partners["object"]
        state_part, object_part = self.parts(batch.features)
        lent_state, other_object = self.parts(same_state.features)
        other_state, lent_object = self.parts(same_object.features)

        state_logits = self.states(state_part)
        self.log("state_accuracy", (state_logits.argmax(1) == batch.states).float().mean())
        labels = F.cross_entropy(state_logits, batch.states) + F.cross_entropy(self.objects(object_part), batch.objects)
        rebuilt = self.pair_loss(lent_state, lent_object, batch.states, batch.objects)
        new = self.pair_loss(other_state, other_object, same_object.states, same_state.objects)
        return {
            "labels": labels,
            "pair": self.pair_loss(state_part, object_part, batch.states, batch.objects),
            "swapped": self.options.swapped * (rebuilt + new) / 2,
        }

    def scorer(self) -> Callable[[Tensor], Tensor]:
        def score(features: Tensor) -> Tensor:
            state_part, object_part = self.parts(features)
            by_labels = self.states(state_part)[:, :, None] + self.objects(object_part)[:, None]
            return by_labels.flatten(1) + self.options.joint * self.pair_logits(state_part, object_part)

        return score


HEADS["partners"] = Partners
