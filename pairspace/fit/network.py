"""A network for states and another for objects, each with one hidden layer. They need many photos."""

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

_HIDDEN = 384  # for each of the two
_DROPOUT = 0.1, 0.3  # of the features, and of the hidden units


class Network(Head):
    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.hidden = Linear(task.width, 2 * _HIDDEN)  # both networks', as one product
        self.states, self.objects = Linear(_HIDDEN, task.states), Linear(_HIDDEN, task.objects)
        first, second = (Dropout(rate, self.noise) for rate in _DROPOUT)
        self.layers = nn.Sequential(first, self.hidden, nn.ReLU(), second)

    def loss(self, batch: Batch) -> torch.Tensor:
        of_states, of_objects = self.layers(batch.features).chunk(2, dim=1)
        state_loss = cross_entropy(self.states(of_states), batch.states)
        return state_loss + cross_entropy(self.objects(of_objects), batch.objects)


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
    states, objects, common = network.states.state_dict(), network.objects.state_dict(), len(examples.common)
    member = NetworkMember(
        weight=F.pad(torch.block_diag(states["weight"], objects["weight"]), (0, 0, 0, common)),
        bias=F.pad(torch.cat([states["bias"], objects["bias"]]), (0, common)),
        **network.hidden.state_dict(prefix="hidden_"),
    )
    return Learnt(member, torch.zeros(examples.shape).flatten())
