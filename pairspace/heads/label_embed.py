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
        width = self.options.embedding
        self.words = Words(task, trainable=not self.options.freeze_vectors)
        self.seen = SeenPairs(task, self.noise)
        self.image = nn.Sequential(Linear(task.width, width), nn.ReLU())
        # The MLP's first layer stands apart, since it is applied to each word and not to each pair.
        self.first = Linear(2 * self.words.width, 2 * width)
        self.rest = nn.Sequential(nn.ReLU(), Linear(2 * width, width), nn.ReLU())

    def loss(self, batch: Batch) -> Tensor:
        positive, negative = self.seen.contrast(self._embed, batch)
        return F.triplet_margin_loss(self.image(batch.features), positive, negative, self.options.margin)

    def scorer(self) -> Callable[[Tensor], Tensor]:
        state_terms, object_terms = self.words.affine(self.first)
        pairs = torch.cat([self.rest(state_term + object_terms) for state_term in state_terms])
        return distance_scorer(self.image, pairs)

    def _embed(self, states: Tensor, objects: Tensor) -> Tensor:
        state_terms, object_terms = self.words.affine(self.first)
        return self.rest(F.embedding(states, state_terms) + F.embedding(objects, object_terms))
