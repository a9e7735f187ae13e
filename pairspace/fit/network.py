"""A network with one hidden layer, which classifies states and objects apart. It needs many photos."""

import torch
import torch.nn.functional as F
from torch import nn

from pairspace.fit.discriminant import Learnt
from pairspace.fit.examples import Examples
from pairspace.heads import Batch, Head, Task
from pairspace.heads.blend import NetworkMember
from pairspace.heads.layers import Dropout, Linear, cross_entropy
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.train.optimiser import Optimiser, Schedule, new_slots

_HIDDEN = 512
_DROPOUT = 0.1, 0.3  # of the features, and of the hidden units


class Network(Head):
    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.hidden, self.out = Linear(task.width, _HIDDEN), Linear(_HIDDEN, task.states + task.objects)
        first, second = (Dropout(rate, self.noise) for rate in _DROPOUT)
        self.layers = nn.Sequential(first, self.hidden, nn.ReLU(), second, self.out)

    def loss(self, batch: Batch) -> torch.Tensor:
        states, objects = self.layers(batch.features).split([self.task.states, self.task.objects], 1)
        return cross_entropy(states, batch.states) + cross_entropy(objects, batch.objects)


@torch.enable_grad()
def learn_network(examples: Examples, seed: int) -> Learnt:
    settings = Settings(optimizer="adamw", lr=1.5e-3, weight_decay=0.3, schedule="cosine", warmup=0.5, epochs=10)
    steps = -(-len(examples) // settings.batch_size)
    with seeded(seed):
        network = Network(Task(examples.features.shape[1], *examples.shape), settings)
        network.noise.seed([seed], examples.features.device)
        optimiser = Optimiser(settings, [(new_slots(network), Schedule.of(settings, steps))])
        for _ in range(settings.epochs):
            for rows in torch.randperm(len(examples)).tensor_split(steps):
                loss = network.loss(Batch(examples.features[rows], *examples.labels[rows].T))
                optimiser.step([torch.autograd.grad(loss, list(network.parameters()))])
    hidden, out, common = network.hidden.state_dict(prefix="hidden_"), network.out.state_dict(), len(examples.common)
    member = NetworkMember(
        weight=F.pad(out["weight"], (0, 0, 0, common)), bias=F.pad(out["bias"], (0, common)), **hidden
    )
    return Learnt(member, torch.zeros(examples.shape).flatten())
