"""Attributes as Operators (Nagarajan and Grauman, 2018): each state is a matrix that acts on an object's vector."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, ByBenchmark, Task, WordOptions
from pairspace.heads.layers import Linear
from pairspace.heads.pairs import PairHead, SeenPairs, Words, distance_scorer, per_distinct
from pairspace.options import option
from pairspace.settings import Settings


class AttributesAsOperators(PairHead):
    @dataclass(frozen=True)
    class Options(WordOptions):
        margin: float = option(0.5, "Of the triplet loss.", least=0)
        aux_weight: float = option(1.0, "The weight of the state and object classifiers.", least=0)

    title = "AoP"
    paper: ClassVar[dict[str, Any]] = {
        "batch_size": ByBenchmark(512, 512, 128),
        "epochs": 1000,
        "aux_weight": ByBenchmark(1000, 1, 1),
    }
    capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        words = Words(task, trainable=False)
        self.seen = SeenPairs(task, self.noise)
        self.objects = nn.Parameter(words.objects)
        self.operators = nn.Parameter(torch.eye(words.width).repeat(task.states, 1, 1))
        self.image = nn.Sequential(Linear(task.width, words.width), nn.ReLU())
        self.state_classifier = Linear(words.width, task.states)
        self.object_classifier = Linear(words.width, task.objects)
        # Object o was seen in the states partners[starts[o]:][:counts[o]].
        by_object = self.seen.objects.argsort(stable=True)
        self.partners = nn.Buffer(self.seen.states[by_object], persistent=False)
        self.counts = nn.Buffer(self.seen.objects.bincount(minlength=task.objects), persistent=False)
        self.starts = nn.Buffer(self.counts.cumsum(0) - self.counts, persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        positive, negative = self.seen.contrast(self._embed, batch)
        partners = self._draw_partners(batch.objects)
        triplet = F.triplet_margin_loss(self.image(batch.features), positive, negative, self.options.margin)
        state_loss = F.cross_entropy(self.state_classifier(positive), batch.states)
        object_loss = F.cross_entropy(self.object_classifier(positive), batch.objects)
        auxiliary = state_loss + object_loss
        # The commutator is symmetric in its states, so in sorted order more images share one.
        lower = batch.states.minimum(partners)
        higher = batch.states.maximum(partners)
        commutator = per_distinct(self._commutator, lower, higher, batch.objects)
        return triplet + self.options.aux_weight * auxiliary + commutator.mean()

    def scorer(self) -> Callable[[Tensor], Tensor]:
        pairs = (self.objects @ self.operators.mT).relu_()  # [states, objects, width]
        return distance_scorer(self.image, pairs.flatten(0, 1))

    def rate_factor(self, parameter: str) -> float:
        return 0.1 if parameter == "operators" else 1.0

    def act(self, states: Tensor, vectors: Tensor) -> Tensor:
        """ReLU(M[state] · vector), for each row."""
        state_count = len(self.operators)
        if not vectors.is_cpu:  # every state acts on every row: a copy of a matrix for each row would take gigabytes
            moved = vectors @ self.operators.flatten(0, 1).T  # [rows, states × width]
            wanted = torch.arange(len(states), device=states.device) * state_count + states
            return moved.view(-1, vectors.shape[1]).index_select(0, wanted).relu()
        order = states.argsort(stable=True)  # a CPU goes state by state, for which a GPU would have to wait
        groups = vectors[order].split(states.bincount(minlength=state_count).tolist())
        parts = []
        for group, operator in zip(groups, self.operators.unbind(), strict=True):
            if len(group):
                parts.append(group @ operator.T)
        return torch.cat(parts)[order.argsort()].relu()

    def _draw_partners(self, objects: Tensor) -> Tensor:
        """Draw, for each object, one of the states that it was seen in."""
        drawn = self.noise.integers(len(objects), objects.device) % self.counts[objects]
        return self.partners[self.starts[objects] + drawn]

    def _embed(self, states: Tensor, objects: Tensor) -> Tensor:
        return self.act(states, F.embedding(objects, self.objects))

    def _commutator(self, first: Tensor, second: Tensor, objects: Tensor) -> Tensor:
        """How far apart an object ends up when two states act on it in either order, squared."""
        once = per_distinct(self._embed, torch.cat([first, second]), objects.repeat(2))
        one_way, other_way = self.act(torch.cat([second, first]), once).chunk(2)
        return (one_way - other_way).float().square().sum(1)
