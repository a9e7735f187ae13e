"""The training step, for one head or for several of one shape as a batched product."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from pairspace.heads import Head
from pairspace.runtime.hardware import PRECISIONS, keep_freed_memory, training_precision
from pairspace.runtime.seeding import seeded
from pairspace.train.averaging import EpochMean
from pairspace.train.cuda_graphs import CudaGraphs
from pairspace.train.examples import Examples
from pairspace.train.trainee import Trainee

_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


class Stack:
    """Each head keeps its own batches, noise and optimiser settings, and learns what it would alone."""

    def __init__(self, trainees: Sequence[Trainee], examples: Examples, cuda_graph: bool = True) -> None:
        keep_freed_memory()
        self.trainees = sorted(trainees, key=Trainee.epoch_seeds)  # those with the same batches side by side
        self.examples, self.device = examples, examples.val_features.device
        settings = self.trainees[0].settings
        self.batch_size = settings.batch_size
        self.dtype = PRECISIONS[training_precision(settings.precision, self.device)]
        self.head = _stacked([trainee.head for trainee in self.trainees])
        steps = -(-len(examples) // self.batch_size)
        self.adam = _Adam(self.head, self.trainees, steps)
        self.mean = EpochMean(self.head, steps) if settings.average else None
        self.loss_sums = torch.zeros(len(trainees), device=self.device)
        captured = cuda_graph and self.head.capturable and self.device.type == "cuda"
        self.graphs = CudaGraphs(self.head.noise, self.device) if captured else None

    def train_epoch(self) -> Tensor:
        """Each head's mean loss, in the order of `self.trainees`. Nothing here waits for the device."""
        order_seeds, noise_seeds = zip(*(trainee.epoch_seeds() for trainee in self.trainees), strict=True)
        self.head.train().noise.seed(noise_seeds, self.device)
        self.loss_sums.zero_()
        for trainee in self.trainees:
            trainee.begin_epoch()
        with seeded(noise_seeds[0], self.device):  # a head that draws from the global generators is never stacked
            for step, rows in enumerate(self.examples.epoch(_shared(order_seeds), self.batch_size)):
                rows = rows[0] if len(self.trainees) == 1 else rows
                if self.graphs:
                    self.graphs.run(self.step, rows)
                else:
                    self.step(rows)
                if self.mean:
                    self.mean.after_step(step)
        return self.loss_sums / len(self.examples)

    def close_epoch(self, losses: Tensor) -> None:
        with self.mean.in_place_of_weights() if self.mean else nullcontext():
            for trainee, loss in zip(self.trainees, losses.tolist(), strict=True):
                trainee.close_epoch(loss, self.examples.val_features)

    def step(self, rows: Tensor) -> None:
        batch = self.examples.batch(rows)
        if rows.ndim == 2:  # a shared batch's features stay shared; its labels are repeated for each head
            repeats = len(self.trainees) // len(rows)
            states, objects = (labels.repeat_interleave(repeats, dim=0) for labels in (batch.states, batch.objects))
            batch = batch._replace(states=states, objects=objects)
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            losses = self.head.loss(batch)
        losses.sum().backward()
        self.adam.step()
        self.loss_sums.add_(losses.detach(), alpha=rows.shape[-1])


class _Adam:
    """torch's fused Adam, called on each head's slice of the stack with that head's rate and decay."""

    def __init__(self, head: Head, trainees: Sequence[Trainee], steps_per_epoch: int) -> None:
        self.parameters, self.heads = list(head.parameters()), len(trainees)
        # (rate, decay) -> for each tensor: its place, then its weights, two moments and step count
        members = defaultdict(list)
        for index, trainee in enumerate(trainees):
            tensors = zip(trainee.rates(), trainee.head.parameters(), trainee.means, trainee.squares, strict=True)
            for number, (rate, weight, *moments) in enumerate(tensors):
                entry = ((number, index), weight.data, *moments, weight.new_tensor(trainee.epoch * steps_per_epoch))
                members[rate, trainee.settings.weight_decay].append(entry)
        self.groups: dict[tuple[float, float], list[Any]] = {
            key: [list(column) for column in zip(*entries, strict=True)] for key, entries in members.items()
        }

    def step(self) -> None:
        """Update every head, and free the gradients."""
        slices: list[Sequence[Tensor]] = []
        for parameter in self.parameters:
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            slices.append(gradient.unbind() if self.heads > 1 else [gradient])
            parameter.grad = None
        for (rate, decay), (places, weights, means, squares, steps) in self.groups.items():
            gradients = [slices[number][index] for number, index in places]
            adam(weights, gradients, means, squares, [], steps, fused=True, lr=rate, weight_decay=decay, **_ADAM)


def _shared(seeds: Sequence[int]) -> Sequence[int]:
    """Each seed once if all are shared by as many heads, which then share their batches; else one for each head."""
    distinct = list(dict.fromkeys(seeds))
    evenly = list(seeds) == [seed for seed in distinct for _ in range(len(seeds) // len(distinct))]
    return distinct if evenly else seeds


def _stacked(heads: Sequence[Head]) -> Head:
    """One head whose tensors have a first dimension more. The given heads become views of it."""
    if len(heads) == 1:
        for tensor in (*heads[0].parameters(), *heads[0].buffers()):
            tensor.data = tensor.data.clone()  # let go of any stack that it was part of
        return heads[0]
    stack = copy.deepcopy(heads[0], {id(heads[0].task): heads[0].task})
    for whole, *parts in zip(*([*head.parameters(), *head.buffers()] for head in (stack, *heads)), strict=True):
        whole.data = torch.stack([part.data for part in parts])
        for part, view in zip(parts, whole.data, strict=True):
            part.data = view
    return stack
