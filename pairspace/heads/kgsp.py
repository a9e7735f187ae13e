"""KG-SP (Karthik, Mancini and Akata, 2022): one MLP for states, and another for objects."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from pairspace.heads.balance import Balance
from pairspace.heads.base import Batch, ByBenchmark, Head, Task
from pairspace.heads.layers import MlpOptions, cross_entropy, mlp
from pairspace.heads.pseudo_labels import PseudoLabels
from pairspace.options import option
from pairspace.settings import Settings


class KGSP(Head):
    @dataclass(frozen=True)
    class Options(MlpOptions):
        temperature: float = option(1.0, "What logits are divided by when scoring.", above=0)
        balance: float = option(0.0, "How much of the pairs' frequency in training is discounted.", least=0, most=1)

    title = "KG-SP"
    paper: ClassVar[dict[str, Any]] = {"epochs": ByBenchmark(200, 50, 80)}
    tuned: ClassVar[dict[str, Any]] = {
        "layers": "all",
        "standardise": True,
        "power": 0.5,
        "average": True,
        "temperature": 2,
        "lr": 1e-3,
        "epochs": 12,
    }
    quickened: ClassVar[dict[str, Any]] = {"depth": 2, "widths": 256, "lr": 2e-3, "epochs": 6}
    perfected: ClassVar[dict[str, Any]] = {"balance": 0.25, "epochs": 8}
    takes_partial_labels = stackable = capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.states = mlp(task.width, task.states, self.options, self.noise)
        self.objects = mlp(task.width, task.objects, self.options, self.noise)
        self.pseudo_labels = PseudoLabels(task, settings, self.noise)
        self._balance = Balance(task, self.options.balance)

    def loss(self, batch: Batch) -> Tensor:
        state_logits, object_logits = self._balance(self.states(batch.features), self.objects(batch.features), batch)
        states, objects = self.pseudo_labels(state_logits, object_logits, batch.states, batch.objects)
        return cross_entropy(state_logits, states) + cross_entropy(object_logits, objects)

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        states, objects = (logits(features) / self.options.temperature for logits in (self.states, self.objects))
        return states.softmax(-1), objects.softmax(-1)
