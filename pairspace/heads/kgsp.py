"""KG-SP (Karthik, Mancini and Akata, 2022): one MLP for states, and another for objects."""

from torch import Tensor, nn

from pairspace.heads.base import Batch, Head, Task
from pairspace.heads.layers import Dropout, LayerNorm, Linear, cross_entropy
from pairspace.heads.pseudo_labels import PseudoLabels
from pairspace.settings import Settings


class KGSP(Head):
    stackable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.states = self._classifier(task.width, task.states, settings)
        self.objects = self._classifier(task.width, task.objects, settings)
        self.pseudo_labels = PseudoLabels(task, settings, self.noise)

    def loss(self, batch: Batch) -> Tensor:
        state_logits, object_logits = self.states(batch.features), self.objects(batch.features)
        states, objects = self.pseudo_labels(state_logits, object_logits, batch.states, batch.objects)
        return cross_entropy(state_logits, states) + cross_entropy(object_logits, objects)

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.states(features).softmax(-1), self.objects(features).softmax(-1)

    def _classifier(self, width: int, classes: int, settings: Settings) -> nn.Sequential:
        """Each hidden layer has LayerNorm, ReLU and dropout, except that the last of several has ReLU alone."""
        hidden = hidden_widths(settings)
        layers: list[nn.Module] = []
        for number, size in enumerate(hidden, 1):
            if number == len(hidden) > 1:
                layers += [Linear(width, size), nn.ReLU(inplace=True)]
            else:
                dropout = Dropout(settings.dropout, self.noise)
                layers += [Linear(width, size), LayerNorm(size), nn.ReLU(inplace=True), dropout]
            width = size
        return nn.Sequential(*layers, Linear(width, classes))


def hidden_widths(settings: Settings) -> tuple[int, ...]:
    """depth − 1 widths: the leading ones of `widths`, with the first repeated if there are too few."""
    count = settings.depth - 1
    return settings.widths[:1] * (count - len(settings.widths)) + settings.widths[:count]
