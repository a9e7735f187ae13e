"""Nearest neighbours: the closest training images vote for a state and for an object. Nothing is trained."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL, Batch, Head, Task
from pairspace.options import option
from pairspace.runtime.nearest import Index
from pairspace.settings import Settings

_TEMPERATURE = 0.07  # of the softmax over cosines that weighs the votes
_FLOOR = 1e-4  # shared among all classes, so that pairs with no vote for one part are ranked by the other


class NearestNeighbours(Head):
    @dataclass(frozen=True)
    class Options:
        neighbors: int = option(20, "How many training photos vote.", least=1)

    title = "k-NN"
    fixed: ClassVar[dict[str, Any]] = {"epochs": 1}
    learns = False
    takes_partial_labels = True
    features: Tensor
    states: Tensor
    objects: Tensor

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.features = nn.Buffer(torch.empty(0))
        self.states = nn.Buffer(torch.empty(0))
        self.objects = nn.Buffer(torch.empty(0))
        self.indexes: dict[torch.device, Index] = {}
        self.register_load_state_dict_pre_hook(_make_room)

    def memorise(self, examples: Batch) -> None:
        self.features = examples.features.cpu()
        self.states = examples.states.cpu()
        self.objects = examples.objects.cpu()
        self.indexes = {}

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if features.device not in self.indexes:
            self.indexes[features.device] = Index(self.features.cpu().numpy(), features.device)
        index = self.indexes[features.device]
        found_cosines, found_rows = index.search(features.cpu().numpy(), self.options.neighbors)
        cosines = torch.from_numpy(found_cosines).to(self.states.device)  # [images, neighbours]
        rows = torch.from_numpy(found_rows).to(self.states.device)
        weights = (cosines / _TEMPERATURE).softmax(1)
        state_probs = _votes(weights, self.states[rows], self.task.states)
        object_probs = _votes(weights, self.objects[rows], self.task.objects)
        return state_probs, object_probs


def _make_room(head: NearestNeighbours, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give the head's buffers the sizes of those that are about to be loaded."""
    head.memorise(Batch(state[f"{prefix}features"], state[f"{prefix}states"], state[f"{prefix}objects"]))


def _votes(weights: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Each class's share of the votes, [images, classes], from [images, neighbours] weights and labels."""
    totals = weights.new_full((len(labels), classes), _FLOOR / classes)
    totals.scatter_add_(1, labels.clamp(min=0), weights * (labels != NO_LABEL))
    return totals / totals.sum(1, keepdim=True)
