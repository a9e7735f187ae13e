"""The head that `fit` makes: a weighted sum of other heads, each of which scores states, objects and common pairs.

Each such score is a term. A pair's score is its state's term, plus its object's, plus its own if it is common.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL, Batch, Task
from pairspace.heads.pairs import PairHead
from pairspace.settings import Settings

BLEND = "blend"  # its name in a run's settings
_COMMON_PAIRS = 256  # that get a term of their own


class Terms:
    """Which term belongs to each state, object and pair, given the [states, objects] counts of photos."""

    def __init__(self, counts: Tensor) -> None:
        self.states, self.objects = counts.shape
        most = _COMMON_PAIRS if min(counts.shape) > 1 else 0
        commonest = counts.flatten().argsort(descending=True, stable=True)[:most]
        self.common = commonest[counts.flatten()[commonest] > 0]  # the indices of the pairs that have a term
        self.count = self.states + self.objects + len(self.common)
        self.places = torch.full((counts.numel(),), self.count)  # [pairs]: each one's term, or one past the last
        self.places[self.common] = torch.arange(self.states + self.objects, self.count)

    def of_photos(self, batch: Batch) -> Tensor:
        """[photos, 3]: the terms of its state, its object and its pair, or one past the last for each that it lacks."""
        has_state = batch.states != NO_LABEL
        has_object = batch.objects != NO_LABEL
        states = batch.states.where(has_state, self.count)
        objects = (batch.objects + self.states).where(has_object, self.count)
        pairs = (batch.states * self.objects + batch.objects).clamp(min=0)
        return torch.stack([states, objects, self.places[pairs].where(has_state & has_object, self.count)], dim=1)

    def pair_scores(self, terms: Tensor) -> Tensor:
        return pair_scores(terms, self.places, self.states, self.objects)


def pair_scores(terms: Tensor, places: Tensor, states: int, objects: int) -> Tensor:
    """[images, terms] -> [images, pairs]. `places` is each pair's own term, or one past the last if it has none."""
    of_labels = terms[:, :states, None] + terms[:, None, states : states + objects]
    of_pairs = F.pad(terms, (0, 1)).index_select(1, places)
    return of_labels.flatten(1) + of_pairs


def gaussian_kernel(features: Tensor, landmarks: Tensor) -> Tensor:
    """[images, landmarks]. It is about 1/e for two unrelated photos with standardised features."""
    squares = features.square().sum(1, keepdim=True) + landmarks.square().sum(1)
    distances = torch.addmm(squares, features, landmarks.T, alpha=-2)
    return (distances / (-2 * features.shape[1])).exp()


class LinearTerms(nn.Module):
    """Maps [images, width] features to [images, terms]. It is what a blend keeps of a head that has learnt."""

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


class KernelTerms(LinearTerms):
    """Terms that are linear in how like a photo is to each of some training photos."""

    landmarks: Tensor  # [landmarks, width]

    def inputs(self, features: Tensor) -> Tensor:
        return gaussian_kernel(features, self.landmarks)


class NetworkTerms(LinearTerms):
    """Terms that are linear in one hidden layer."""

    hidden_weight: Tensor
    hidden_bias: Tensor

    def inputs(self, features: Tensor) -> Tensor:
        return F.linear(features, self.hidden_weight, self.hidden_bias).relu()


_STORED_AS = {"linear": LinearTerms, "logistic": LinearTerms, "kernel": KernelTerms, "network": NetworkTerms}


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
            first, *others = [member(features) for member in self.members.values()]
            return pair_scores(sum(others, first), self.places, self.task.states, self.task.objects) + self.offsets

        return score


def _make_members(head: Blend, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Give the blend a member for each that is about to be loaded."""
    for name, kind in _STORED_AS.items():
        start = f"{prefix}members.{name}."
        tensors = {key.removeprefix(start): value for key, value in state.items() if key.startswith(start)}
        if tensors:
            head.members[name] = kind(**{key: torch.empty_like(value) for key, value in tensors.items()})
