"""The head that `fit` makes: a weighted sum of members, each of which scores states, objects and common pairs."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Task
from pairspace.heads.pairs import PairHead
from pairspace.settings import Settings

BLEND = "blend"  # its name in a run's settings


class Member(nn.Module):
    """Linear. It maps [images, width] features to [images, states + objects + common pairs] terms."""

    weight: Tensor  # [terms, inputs]
    bias: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(self.inputs(features), self.weight, self.bias)

    def inputs(self, features: Tensor) -> Tensor:
        return features


class KernelMember(Member):
    """Linear in how like a photo is to each of some training photos."""

    landmarks: Tensor  # [landmarks, width]

    def inputs(self, features: Tensor) -> Tensor:
        return likeness(features, self.landmarks)


class NetworkMember(Member):
    """Linear in one hidden layer."""

    hidden_weight: Tensor
    hidden_bias: Tensor

    def inputs(self, features: Tensor) -> Tensor:
        return F.linear(features, self.hidden_weight, self.hidden_bias).relu()


MEMBERS = {"linear": Member, "kernel": KernelMember, "network": NetworkMember}


class Blend(PairHead):
    """Its scores are calibrated logits. Its members and their sizes are those of the weights that it loads."""

    learns = False
    offsets: Tensor  # [pairs]: the part of each score that depends on no image
    places: Tensor  # [pairs]: as `pair_scores` takes them

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.members = nn.ModuleDict()
        self.offsets = nn.Buffer(torch.zeros(task.states * task.objects))
        self.places = nn.Buffer(torch.zeros(task.states * task.objects, dtype=torch.int64))
        self.register_load_state_dict_pre_hook(_make_members)

    def scorer(self) -> Callable[[Tensor], Tensor]:
        def score(features: Tensor) -> Tensor:
            first, *others = (member(features) for member in self.members.values())
            return pair_scores(sum(others, first), self.places, self.task.states, self.task.objects) + self.offsets

        return score


def pair_scores(terms: Tensor, places: Tensor, states: int, objects: int) -> Tensor:
    """[images, terms] -> [images, pairs]. `places` is each pair's own term, or one past the last if it has none."""
    both = terms[:, :states, None] + terms[:, None, states : states + objects]
    own = F.pad(terms, (0, 1)).index_select(1, places)
    return both.flatten(1) + own


def likeness(features: Tensor, landmarks: Tensor) -> Tensor:
    """[images, landmarks]: a Gaussian kernel, about 1/e for two unrelated photos with standardised features."""
    squares = features.square().sum(1, keepdim=True) + landmarks.square().sum(1)
    return (torch.addmm(squares, features, landmarks.T, alpha=-2) / (-2 * features.shape[1])).exp()


def _make_members(head: Blend, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    for name, kind in MEMBERS.items():
        start = f"{prefix}members.{name}."
        if own := {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}:
            head.members[name] = kind(**{key: torch.empty_like(value) for key, value in own.items()})
