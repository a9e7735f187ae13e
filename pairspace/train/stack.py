"""The training step, for one head or for several of one shape as a batched product."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from threading import Event

import torch
from torch import Tensor

from pairspace.heads import Batch, Head, find_head
from pairspace.heads.outputs import loss_terms
from pairspace.runs.head_outputs import ProductScores
from pairspace.runs.held_out import Features
from pairspace.runs.run import build_head
from pairspace.runtime.hardware import PRECISIONS, training_precision, true_float32
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import random_states, seeded
from pairspace.train.averaging import EpochMean
from pairspace.train.cuda_graphs import CudaGraphs
from pairspace.train.examples import Examples
from pairspace.train.optimiser import Optimiser
from pairspace.train.plan import Plan
from pairspace.train.trainee import Trainee

# Heads that differ only in these settings have one shape and one way of computing their loss.
_FREE = {
    *("lr", "weight_decay", "seed", "epochs", "patience", "schedule", "warmup", "step_epochs", "step_factor"),
    *("feasibility", "threshold", "mask_seen", "select"),
}
_FREE_IF_BUILT_IN = {"dropout", "temperature"}
# How many parameters a stack may have. On a CPU, larger heads fill the cores alone and only crowd the cache.
_MOST_PARAMETERS = {"cpu": 1_000_000, "gpu": 64_000_000}
_MOST_VALUES = 1 << 26  # in a layer's output, when a stack is validated as a whole
_MOST_HEADS = 128  # each holds a lock, and so an open file


class Stack:
    """Each head keeps its own batches, noise and optimiser settings, and learns what it would alone."""

    def __init__(self, trainees: Sequence[Trainee], examples: Examples, cuda_graph: bool = True) -> None:
        self.trainees = sorted(trainees, key=Trainee.epoch_seeds)  # those with the same batches side by side
        self.examples, self.device, self.settings = examples, examples.device, trainees[0].settings
        self.dtype = PRECISIONS[training_precision(self.settings.precision, self.device)]
        self.head = _stacked([trainee.head for trainee in self.trainees])
        self.parameters, heads = list(self.head.parameters()), [trainee.optimising() for trainee in self.trainees]
        self.optimiser = Optimiser(self.settings, heads)
        self.mean = EpochMean(self.head, trainees[0].plan.steps) if self.settings.average else None
        self.loss_sums: dict[str, Tensor] = {}
        captured = cuda_graph and self.head.capturable and self.device.type == "cuda"
        self.graphs = (
            CudaGraphs(self.head.noise, self.device) if captured and not any(each[1] for each in heads) else None
        )

    def train_epoch(self, stop: Event | None = None) -> dict[str, Tensor]:
        """[heads] means of the loss and its terms, in the order of `self.trainees`. Nothing waits for the device."""
        order_seeds, noise_seeds = zip(*(trainee.epoch_seeds() for trainee in self.trainees), strict=True)
        self.head.train().noise.seed(noise_seeds, self.device)
        contained = is_self_contained(self.trainees[0].plan)
        for trainee in () if contained else self.trainees:
            trainee.begin_epoch()
        with (
            nullcontext() if contained else seeded(noise_seeds[0], self.device),
            progress("This epoch", self.trainees[0].plan.steps, "step", inner=True) as bar,
        ):
            for step, rows in enumerate(self.examples.epoch(_shared(order_seeds), self.settings.batch_size)):
                if stop and stop.is_set():
                    break
                rows = rows[0] if len(self.trainees) == 1 else rows
                self.graphs.run(self.step, rows) if self.graphs else self.step(rows)
                if self.mean:
                    self.mean.after_step(step)
                bar.update()
        means = {name: sums / len(self.examples) for name, sums in self.loss_sums.items()}
        for name in means:  # a graph adds to fixed addresses
            self.loss_sums[name].zero_() if self.graphs else self.loss_sums.pop(name)
        return means

    def close_epoch(self, losses: Mapping[str, Tensor]) -> None:
        by_head = zip(*(means.tolist() for means in losses.values()), strict=True)
        with self.mean.in_place_of_weights() if self.mean else nullcontext():
            for trainee, own, scored in zip(self.trainees, by_head, self._validation(), strict=True):
                trainee.close_epoch(dict(zip(losses, own, strict=True)), scored)

    @torch.no_grad()
    def _validation(self) -> Sequence[Features | ProductScores]:
        """For each head, the features to score; or its scores, where one wide product can give those of all."""
        features, first, heads = self.examples.val_features, self.trainees[0], len(self.trainees)
        alike = not first.plan.head_code and len({trainee.settings.temperature for trainee in self.trainees}) == 1
        widest = max(max(weight.shape[1:2], default=0) for weight in self.parameters)
        if heads == 1 or not alike or not isinstance(features, Tensor) or heads * widest * len(features) > _MOST_VALUES:
            return [features] * heads
        with true_float32():
            both = self.head.eval().probabilities(first.head.standardise(features)[None])
        return [ProductScores(*own) for own in zip(*(each.cpu().numpy() for each in both), strict=True)]

    def step(self, rows: Tensor) -> None:
        batch, heads = self.examples.batch(rows), len(self.trainees)
        if rows.ndim == 2:  # a shared batch's features stay shared; its labels are repeated for each head
            batch = Batch(
                batch.features, *(labels.repeat_interleave(heads // len(rows), dim=0) for labels in batch[1:])
            )
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            terms = loss_terms(self.head, batch)
        terms["loss"].sum().backward()
        slices = (
            [each.grad] * heads if heads == 1 or each.grad is None else each.grad.unbind() for each in self.parameters
        )
        self.optimiser.step(list(zip(*slices, strict=True)))
        for parameter in self.parameters:
            parameter.grad = None
        for name, term in terms.items():
            if name not in self.loss_sums:
                self.loss_sums[name] = torch.zeros(heads, device=self.device)
            self.loss_sums[name].add_(term.detach().reshape(heads), alpha=rows.shape[-1])


def is_self_contained(plan: Plan) -> bool:
    """Whether its epochs touch no global state, such as a random generator, so that any thread may run them."""
    return not plan.head_code and find_head(plan.settings.head).stackable and not plan.settings.window


def stacks(plans: Mapping[Path, Plan], device: torch.device, stack: bool) -> Iterator[list[Path]]:
    """The runs, in groups that are quicker together."""
    alike = defaultdict(list)
    for folder, plan in sorted(plans.items(), key=lambda item: item[1].settings.seed):
        free = _FREE if plan.head_code else _FREE | _FREE_IF_BUILT_IN
        alike[tuple(value for name, value in plan.settings.as_dict().items() if name not in free)].append(folder)
    for folders in alike.values():
        size, plan = 1, plans[folders[0]]
        if stack and len(folders) > 1 and find_head(plan.settings.head).stackable and not plan.settings.window:
            head = build_head(plan.task, plan.settings)
            room = _MOST_PARAMETERS["cpu" if device.type == "cpu" else "gpu"]
            size = min(max(1, room // sum(weight.numel() for weight in head.parameters())), _MOST_HEADS)
            size = 1 if plan.head_code and _draws_globally(head) else size
        yield from (folders[start : start + size] for start in range(0, len(folders), size))


def _draws_globally(head: Head) -> bool:
    """Whether its loss uses stock dropout or the like. In a stack, such draws would depend on the other heads."""
    labels = torch.zeros(2, dtype=torch.long)
    with seeded(0):
        before = random_states()
        head.loss(Batch(torch.ones(2, *head.task.shape), labels, labels))
        return random_states() != before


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
