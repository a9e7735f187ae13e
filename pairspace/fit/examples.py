"""The labelled features that `fit` learns from, and how one of its heads learns from them."""

import math
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN
from pairspace.errors import PairspaceError
from pairspace.features import Cache
from pairspace.features.layers import ALL, choose_layers
from pairspace.heads import Batch, Head, Task
from pairspace.heads.base import loss_terms
from pairspace.heads.blend import Terms
from pairspace.heads.layers import product
from pairspace.heads.logistic import label_shares
from pairspace.heads.members import MEMBERS, Member
from pairspace.heads.standardise import Standardise
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.train.state import TrainingState, head_rates
from pairspace.train.trainer import Loss, Trainer

ROOT = 0.5


class Candidate(NamedTuple):
    """Some features that `fit` might read, with the power that they are raised to and the members' options."""

    name: str
    layers: tuple[str, ...]
    power: float = ROOT
    options: Mapping[str, float] = {}


@dataclass(frozen=True, eq=False)
class Examples:
    """Standardised features with their labels. A part of them keeps the task and the terms of the whole."""

    features: Tensor  # [photos, width]
    labels: Tensor  # [photos, 2]: the state and the object, or UNKNOWN
    task: Task
    terms: Terms
    options: Mapping[str, float] = field(default_factory=dict)  # of the members, where they are not the defaults

    @classmethod
    def of(cls, features: Tensor, labels: Tensor, shape: tuple[int, int]) -> Self:
        """The examples of a vocabulary with this many states and objects."""
        counts = _pair_counts(labels, shape)
        return cls(features, labels, Task(features.shape[1], *shape, counts=counts.numpy()), Terms(counts))

    @classmethod
    def load(cls, cache: Cache, rows: np.ndarray, candidate: Candidate) -> tuple[Self, Standardise]:
        """These rows of a cache, and what standardised them."""
        _, layers, power, options = candidate
        dataset = cache.dataset
        features = torch.from_numpy(cache.features(layers, rows))
        standardise = Standardise(features.shape[1], power)
        standardise.fit_in_place(features, cache.shapes_of(layers))
        labels = torch.from_numpy(dataset.labels_of(rows)).long()
        return replace(cls.of(features, labels, dataset.vocabulary.shape), options=options), standardise

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, places: np.ndarray | Tensor) -> Self:
        return replace(self, features=self.features[places], labels=self.labels[places])

    @property
    def shape(self) -> tuple[int, int]:
        return self.task.states, self.task.objects

    @property
    def batch(self) -> Batch:
        return Batch(self.features, *self.labels.T)

    @property
    def pairs(self) -> Tensor:
        """[photos] pair indices, or UNKNOWN."""
        return _pairs(self.labels, self.shape)

    def narrowed(self) -> Self:
        """The same points, turned into no more columns than photos. Every member but the network scores them alike."""
        photos, width = self.features.shape
        if width <= photos:
            return self
        variances, directions = torch.linalg.eigh(product(self.features, self.features).double())
        features = (directions * variances.clamp(min=0).sqrt()).float() * math.sqrt(photos / width)
        return replace(self, features=features, task=Task(photos, *self.shape, counts=self.task.counts))

    def pair_counts(self) -> Tensor:
        """[states, objects]: the fully labelled photos of each pair."""
        return _pair_counts(self.labels, self.shape)

    def priors(self) -> Tensor:
        """[3, pairs]: what the labels alone say of each pair.

        They are how common its state and its object are, how much commoner than that it is, and -1 if it is unseen.
        """
        counts = self.pair_counts().float()
        states = label_shares(self.labels[:, 0], self.task.states)
        objects = label_shares(self.labels[:, 1], self.task.objects)
        if_independent = torch.outer(states, objects)
        lift = (counts + 0.5) / (counts.sum() * if_independent + 0.5)
        return torch.stack([if_independent.log(), lift.log(), -(counts == 0).float()]).flatten(1)


class ExampleBatches:
    """Shuffled batches of about equal size, for a trainer."""

    def __init__(self, examples: Examples, batch_size: int) -> None:
        self.all = examples
        self.examples = len(examples)
        self.steps = -(-len(examples) // batch_size)

    def epoch(self, head: Head, states: Sequence[TrainingState]) -> Generator[Tensor, None, None]:
        yield from torch.randperm(self.examples).tensor_split(self.steps)

    def loss(self, head: Head, rows: Tensor) -> Loss:
        terms = loss_terms(head, self.all[rows].batch)
        return Loss(terms["loss"], terms, len(rows))


@torch.enable_grad()
def learn_member(name: str, examples: Examples, seed: int) -> Member:
    """One of the heads in `MEMBERS`, which has learnt from the examples."""
    settings = Settings(head=name, seed=seed, options=examples.options, **MEMBERS[name].paper)
    with seeded(seed):
        head = MEMBERS[name](examples.task, settings)
        if head.learns:
            head.noise.seed([seed], examples.features.device)
            state = TrainingState(head, settings, head_rates(head), selected_by="epoch")
            trainer = Trainer([state], ExampleBatches(examples, settings.batch_size))
            for _ in range(settings.epochs):
                trainer.train_epoch()
        else:
            head.memorise(examples.batch)
    return head.eval()


def readable_layers(cache: Cache) -> list[str]:
    """Every layer that is one vector for each photo."""
    layers = choose_layers(cache.shapes, [ALL], cache.path)
    if len(cache.shapes[layers[0]]) > 1:
        raise PairspaceError(f"Every layer of {cache.path} keeps its shape. Extract a pooled one too, such as stage4.")
    return layers


def _pairs(labels: Tensor, shape: tuple[int, int]) -> Tensor:
    states, objects = labels.T
    return (states * shape[1] + objects).where((labels != UNKNOWN).all(1), UNKNOWN)


def _pair_counts(labels: Tensor, shape: tuple[int, int]) -> Tensor:
    pairs = _pairs(labels, shape)
    return pairs[pairs != UNKNOWN].bincount(minlength=shape[0] * shape[1]).view(shape)
