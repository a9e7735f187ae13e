"""The labelled features that `fit` learns from, and the terms that their labels come down to."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN
from pairspace.errors import PairspaceError
from pairspace.features import Cache
from pairspace.features.layers import ALL, choose_layers
from pairspace.heads.standardise import Standardise

POWER = 0.5
_COMMON_PAIRS = 256  # that get a term of their own. Any other pair is scored by its state and its object.


@dataclass(frozen=True, eq=False)
class Examples:
    features: Tensor  # [photos, width], standardised
    labels: Tensor  # [photos, 2]: the state and the object, or UNKNOWN
    shape: tuple[int, int]
    common: Tensor  # the indices of the pairs that have a term of their own

    @classmethod
    def load(cls, cache: Cache, layers: list[str], rows: np.ndarray) -> tuple[Self, Standardise]:
        dataset, features = cache.dataset, torch.from_numpy(cache.features(layers, rows))
        standardise = Standardise(features.shape[1], POWER).fit(features, [cache.widths[layer] for layer in layers])
        standardise.in_place(features)
        labels = torch.from_numpy(np.stack([dataset.states[rows], dataset.objects[rows]], 1)).long()
        examples = cls(features, labels, dataset.vocabulary.shape, torch.empty(0, dtype=torch.int64))
        counts = examples.pair_counts().flatten()
        commonest = counts.argsort(descending=True, stable=True)[: _COMMON_PAIRS * (min(examples.shape) > 1)]
        return replace(examples, common=commonest[counts[commonest] > 0]), standardise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, places: np.ndarray) -> Self:
        return replace(self, features=self.features[places], labels=self.labels[places])

    @property
    def terms(self) -> int:
        """A member scores each state, each object and each common pair."""
        return sum(self.shape) + len(self.common)

    @property
    def places(self) -> Tensor:
        """[pairs]: each pair's own term, or one past the last."""
        places = torch.full((self.shape[0] * self.shape[1],), self.terms)
        return places.index_copy_(0, self.common, torch.arange(sum(self.shape), self.terms))

    @property
    def pairs(self) -> Tensor:
        """[photos] pair indices, or UNKNOWN."""
        states, objects = self.labels.T
        return (states * self.shape[1] + objects).where((self.labels != UNKNOWN).all(1), UNKNOWN)

    def pair_counts(self) -> Tensor:
        """[states, objects]: of the fully labelled photos."""
        return self.pairs[self.pairs != UNKNOWN].bincount(minlength=self.shape[0] * self.shape[1]).view(self.shape)

    def own_terms(self) -> Tensor:
        """[photos, 3]: the terms of its state, its object and its pair, or one past the last for each that it lacks."""
        first = (self.labels + torch.tensor([0, self.shape[0]])).where(self.labels != UNKNOWN, self.terms)
        return torch.column_stack([first, self.places[self.pairs].where(self.pairs != UNKNOWN, self.terms)])


def readable_layers(cache: Cache) -> list[str]:
    """Every layer that is one vector for each photo."""
    layers = choose_layers(cache.shapes, [ALL], cache.path)
    if len(cache.shapes[layers[0]]) > 1:
        raise PairspaceError(f"Every layer of {cache.path} keeps its shape. Extract a pooled one too, such as stage4.")
    return layers
