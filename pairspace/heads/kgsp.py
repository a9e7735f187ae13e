"""KG-SP (Karthik, Mancini and Akata, 2022): one MLP for states, and another for objects. VisProd is its linear case."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL, Batch, ByBenchmark, Head, Task
from pairspace.heads.layers import MlpOptions, cross_entropy, mlp, table_rows
from pairspace.heads.pseudo_labels import PseudoLabels
from pairspace.options import option
from pairspace.settings import Settings


class KGSP(Head):
    @dataclass(frozen=True)
    class Options(MlpOptions):
        temperature: float = option(1.0, "What logits are divided by when scoring.", above=0, scoring=True)
        logarithms: bool = option(False, "Add the bias to the logarithm of a pair's probability.", scoring=True)
        balance: float = field(
            default=0.0,
            metadata={
                "help": "How much of the pairs' frequency in training is discounted.",
                "least": 0,
                "most": 1,
                "needs_seen_pairs": True,
            },
        )

    title = "KG-SP"
    paper: ClassVar[dict[str, Any]] = {"epochs": ByBenchmark(200, 50, 80)}
    tuned: ClassVar[dict[str, Any]] = {
        "depth": 2,
        "widths": 256,
        "balance": 0.25,
        "average": True,
        "temperature": 2,
        "lr": 2e-3,
        "epochs": 6,
    }
    quickened: ClassVar[dict[str, Any]] = {"balance": 0}
    perfected: ClassVar[dict[str, Any]] = {"balance": 0.25, "epochs": 5}
    takes_partial_labels = stackable = capturable = True
    stack_options = ("dropout", "temperature")

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.logarithms = self.options.logarithms
        self.states = mlp(task.width, task.states, self.options, self.noise)
        self.objects = mlp(task.width, task.objects, self.options, self.noise)
        self.pseudo_labels = PseudoLabels(task, settings, self.noise)
        self._balance = Balance(task, self.options.balance)

    def loss(self, batch: Batch) -> Tensor:
        state_logits, object_logits = self._balance(self.states(batch.features), self.objects(batch.features), batch)
        states, objects = self.pseudo_labels(state_logits, object_logits, batch.states, batch.objects)
        return cross_entropy(state_logits, states) + cross_entropy(object_logits, objects)

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        states = self.states(features) / self.options.temperature
        objects = self.objects(features) / self.options.temperature
        return states.softmax(-1), objects.softmax(-1)


class VisProd(KGSP):
    """VisProd (Misra, Gupta and Hebert, 2017): a linear classifier for states, and another for objects."""

    title = "VisProd"
    reads = ("depth", "temperature", "logarithms", "balance")
    fixed: ClassVar[dict[str, Any]] = {"depth": 1}
    paper: ClassVar[dict[str, Any]] = {"batch_size": 512, "epochs": 800}  # a linear head needs far more steps
    tuned: ClassVar[dict[str, Any]] = {
        "balance": 0.25,
        "average": True,
        "temperature": 2,
        "batch_size": 256,
        "lr": 3e-3,
        "epochs": 30,
    }
    perfected: ClassVar[dict[str, Any]] = {"balance": 0.25}


class Balance(nn.Module):
    """Keeps a head from learning how common each pair is, which would tell against rare and unseen ones.

    In training it adds `strength` × log p(state | true object) to the states' logits, and likewise for objects.
    The classifiers then need not learn that part, and score without it.
    """

    by_object: Tensor  # [..., objects, states]
    by_state: Tensor  # [..., states, objects]

    def __init__(self, task: Task, strength: float) -> None:
        super().__init__()
        self.strength = strength
        if strength:
            assert task.counts is not None
            counts = torch.tensor(task.counts).float()
            states = counts.sum(1).clamp(min=1)
            objects = counts.sum(0).clamp(min=1)
            # How much commoner a pair is than its state and its object would make it. Halves keep rare ones near 1.
            lift = (counts + 0.5) / (torch.outer(states, objects) / states.sum() + 0.5)
            self.register_buffer("by_object", strength * (lift.T * states).log(), persistent=False)
            self.register_buffer("by_state", strength * (lift * objects).log(), persistent=False)

    def forward(self, state_logits: Tensor, object_logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.strength:
            return state_logits, object_logits
        return (
            state_logits + table_rows(self.by_object, batch.objects) * (batch.objects != NO_LABEL)[..., None],
            object_logits + table_rows(self.by_state, batch.states) * (batch.states != NO_LABEL)[..., None],
        )
