"""Two heads of a user of release 0.1.0, after the steps in CHANGELOG.md. Edit them only with a new step there."""
# ruff: noqa: RUF012

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from pairspace.heads import ByBenchmark, Head, MlpOptions, PairHead, WordOptions, Words, layers


class WordSum(PairHead):
    """An image's embedding should point along the sum of its two words."""

    @dataclass(frozen=True)
    class Options(WordOptions):
        scale: float = 50.0

    paper = {"epochs": 30, "scale": 20}  # its own defaults

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.words = Words(task, trainable=True)
        self.image = nn.Linear(task.width, self.words.width)
        self.scale = self.options.scale

    def scorer(self):
        pairs = F.normalize((self.words.states[:, None] + self.words.objects).flatten(0, 1))
        return lambda features: F.normalize(self.image(features)) @ pairs.T

    def loss(self, batch):
        logits = self.scale * self.scorer()(batch.features)
        return F.cross_entropy(logits, batch.states * self.task.objects + batch.objects)


class Warming(Head):
    """Two MLPs. The objects' learns at half the rate, and its loss gains weight with each epoch."""

    @dataclass(frozen=True)
    class Options(MlpOptions):
        temperature: float = 1.0

    paper = {"depth": 2, "dropout": 0.2, "weight_decay": ByBenchmark(1e-5, 1e-4, 1e-3)}
    tuned = {"standardise": True, "temperature": 2}

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.states = layers.mlp(task.width, task.states, self.options, self.noise)
        self.objects = layers.mlp(task.width, task.objects, self.options, self.noise)
        self.register_buffer("warmth", torch.ones(()))

    def begin_epoch(self, epochs_done):
        self.warmth.fill_(1 + epochs_done)

    def rate_factor(self, parameter):
        return 0.5 if parameter.startswith("objects") else 1.0

    def loss(self, batch):
        states = layers.cross_entropy(self.states(batch.features), batch.states)
        return states + self.warmth * layers.cross_entropy(self.objects(batch.features), batch.objects)

    def probabilities(self, features):
        return tuple((mlp(features) / self.options.temperature).softmax(-1) for mlp in (self.states, self.objects))


OWN_HEADS = {"word-sum": WordSum, "warming": Warming}
