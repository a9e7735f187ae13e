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
        words, self.seen = Words(task, trainable=False), SeenPairs(task, self.noise)
        self.objects = nn.Parameter(words.objects)
        self.operators = nn.Parameter(torch.eye(words.width).repeat(task.states, 1, 1))
        self.image = nn.Sequential(Linear(task.width, words.width), nn.ReLU())
        self.state_classifier = Linear(words.width, task.states)
        self.object_classifier = Linear(words.width, task.objects)
        # Object o was seen in the states partners[starts[o]:][:counts[o]].
        self.partners = nn.Buffer(self.seen.states[self.seen.objects.argsort(stable=True)], persistent=False)
        self.counts = nn.Buffer(self.seen.objects.bincount(minlength=task.objects), persistent=False)
        self.starts = nn.Buffer(self.counts.cumsum(0) - self.counts, persistent=False)

    def loss(self, batch: Batch) -> Tensor:
        positive, negative = self.seen.contrast(self._embed, batch)
        states = batch.states
        drawn = self.noise.integers(len(states), states.device) % self.counts[batch.objects]
        partners = self.partners[self.starts[batch.objects] + drawn]

        triplet = F.triplet_margin_loss(self.image(batch.features), positive, negative, self.options.margin)
        auxiliary = F.cross_entropy(self.state_classifier(positive), states) + F.cross_entropy(
            self.object_classifier(positive), batch.objects
        )
        commutator = per_distinct(self._commutator, states.minimum(partners), states.maximum(partners), batch.objects)
        return triplet + self.options.aux_weight * auxiliary + commutator.mean()

    def _embed(self, states: Tensor, objects: Tensor) -> Tensor:
        return self.act(states, F.embedding(objects, self.objects))

    def _commutator(self, first: Tensor, second: Tensor, objects: Tensor) -> Tensor:
        """How far apart an object ends up when two states act on it in either order, squared."""
        once = per_distinct(self._embed, torch.cat([first, second]), objects.repeat(2))
        one_way, other_way = self.act(torch.cat([second, first]), once).chunk(2)
        return (one_way - other_way).float().square().sum(1)

    def act(self, states: Tensor, vectors: Tensor) -> Tensor:
        """ReLU(M[state] · vector), for each row."""
        if not vectors.is_cpu:  # every state acts on every row: a copy of a matrix for each row would take gigabytes
            moved = vectors @ self.operators.flatten(0, 1).T  # [rows, states × width]
            own = torch.arange(len(states), device=states.device) * len(self.operators) + states
            return moved.view(-1, vectors.shape[1]).index_select(0, own).relu()
        order = states.argsort(stable=True)  # a CPU goes state by state, for which a GPU would have to wait
        groups = vectors[order].split(states.bincount(minlength=len(self.operators)).tolist())
        parts = [
            group @ operator.T for group, operator in zip(groups, self.operators.unbind(), strict=True) if len(group)
        ]
        return torch.cat(parts)[order.argsort()].relu()

    def scorer(self) -> Callable[[Tensor], Tensor]:
        return distance_scorer(self.image, (self.objects @ self.operators.mT).relu_().flatten(0, 1))

    def rate_factor(self, parameter: str) -> float:
        return 0.1 if parameter == "operators" else 1.0
