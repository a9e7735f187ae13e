"""LabelEmbed+ (Misra, Gupta and Hebert, 2017): an image lies near an MLP's embedding of its two words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, Task, WordOptions
from pairspace.heads.layers import Linear
from pairspace.heads.pairs import PairHead, SeenPairs, Words, distance_scorer
from pairspace.options import option
from pairspace.settings import Settings


class LabelEmbed(PairHead):
    @dataclass(frozen=True)
    class Options(WordOptions):
        freeze_vectors: bool = option(False, "Leave the word vectors untrained.")
        embedding: int = option(300, "The width of the space that images and pairs share.", least=1)
        margin: float = option(0.5, "Of the triplet loss.", least=0)

    title = "LE+"
    paper: ClassVar[dict[str, Any]] = {"batch_size": 512, "epochs": 2000}
    capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.words, self.seen = Words(task, not self.options.freeze_vectors), SeenPairs(task, self.noise)
        self.image = nn.Sequential(Linear(task.width, self.options.embedding), nn.ReLU())
        self.first = Linear(2 * self.words.width, 2 * self.options.embedding)
        self.rest = nn.Sequential(nn.ReLU(), Linear(2 * self.options.embedding, self.options.embedding), nn.ReLU())

    def loss(self, batch: Batch) -> Tensor:
        positive, negative = self.seen.contrast(self._embed, batch)
        return F.triplet_margin_loss(self.image(batch.features), positive, negative, self.options.margin)

    def _embed(self, states: Tensor, objects: Tensor) -> Tensor:
        for_states, for_objects = self.words.affine(self.first)
        return self.rest(F.embedding(states, for_states) + F.embedding(objects, for_objects))

    def scorer(self) -> Callable[[Tensor], Tensor]:
        for_states, for_objects = self.words.affine(self.first)
        return distance_scorer(self.image, torch.cat([self.rest(state + for_objects) for state in for_states]))
