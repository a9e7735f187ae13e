"""The one trainer: of a head, of a stack of heads, or of a backbone with a head."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from pairspace.runs.record import Figures
from pairspace.settings import Settings
from pairspace.train.stack import CudaGraphs, stacked
from pairspace.train.state import Rate, TrainingState

_MEAN_SAMPLES = 16  # in an epoch: neighbouring steps differ too little to be worth a pass over the weights


class Loss(NamedTuple):
    """What one step's batch gives."""

    objective: Tensor  # the scalar whose gradient is taken
    terms: dict[str, Tensor]  # the means to record, with one value for each head
    examples: int


class Batches(Protocol):
    """What a trainer learns from. It decides the order, and seeds whatever is random."""

    steps: int  # in an epoch
    examples: int

    def epoch(self, head: Any, states: Sequence[TrainingState]) -> Generator[Any, None, None]:
        """The inputs of each step that is left in the coming epoch."""

    def loss(self, head: Any, inputs: Any) -> Loss: ...


class Trainer:
    """Takes the steps of one state, or of several whose heads have one shape, as a batched product.

    Each head of such a stack keeps its own batches, noise, rates and schedule, and learns what it would alone.
    With `cuda_graph`, the inputs are a tensor and each step is replayed, unless a rate must change.
    """

    def __init__(self, states: Sequence[TrainingState], batches: Batches, cuda_graph: bool = False) -> None:
        self.states = states
        self.batches = batches
        first = states[0]
        self.settings = first.settings
        self.head = stacked([state.head for state in states])
        self.weights = list(self.head.parameters()) if len(states) > 1 else first.parameters
        self.device = self.weights[0].device
        self.optimizer, self.scheduler = _build_optimizer(states, batches.steps)
        self.graphs = None
        if cuda_graph and self.device.type == "cuda" and not self.scheduler:
            self.graphs = CudaGraphs(self.head.noise, self.optimizer, self.device)
        self.sums = {name: torch.full((1,), total, device=self.device) for name, total in first.loss_sums.items()}
        self.means = [weight.detach().clone() for weight in self.weights] if self.settings.average else []
        if first.step and self.means:
            for mean, stored in zip(self.means, first.mean_weights, strict=True):
                mean.copy_(stored)
        stride = max(1, batches.steps // _MEAN_SAMPLES)
        self.sampled_steps = range(batches.steps - 1, -1, -stride)[::-1]

    def train_epoch(self, after_step: Callable[[], object] | None = None) -> list[Figures]:
        """Train to the end of the epoch, and return each state's mean losses. No step waits for the device."""
        first = self.states[0]
        self.head.train()
        first.model.train()
        with closing(self.batches.epoch(self.head, self.states)) as steps:
            for inputs in steps:
                if self.graphs:
                    self.graphs.run(self._step, inputs)
                else:
                    self._step(inputs)
                if self.scheduler:
                    self.scheduler.step()
                if self.means and first.step in self.sampled_steps:
                    self._sample_weights(self.sampled_steps.index(first.step))
                first.step += 1
                if after_step:
                    after_step()
        first.step, first.loss_sums, first.mean_weights = 0, {}, []
        return self._take_losses()

    def note_progress(self) -> None:
        """Put what the epoch has summed so far into the state, for a checkpoint within it."""
        (state,) = self.states
        state.loss_sums = {name: total.item() for name, total in self.sums.items()}
        state.mean_weights = self.means

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within it, the weights are their mean over the epoch, if the settings ask for that."""
        if not self.means:
            yield
            return
        weights = [weight.data for weight in self.weights]
        last = [weight.clone() for weight in weights]
        torch._foreach_copy_(weights, self.means)
        try:
            yield
        finally:
            torch._foreach_copy_(weights, last)

    def _step(self, inputs: Any) -> None:
        loss = self.batches.loss(self.head, inputs)
        loss.objective.backward()
        if len(self.states) > 1:
            self._share_out_gradients()
        if self.settings.clip:
            for state in self.states:
                nn.utils.clip_grad_norm_(state.parameters, self.settings.clip)
        self.optimizer.step()
        for weight in self.weights:
            weight.grad = None
        for name, term in loss.terms.items():
            if name not in self.sums:
                self.sums[name] = torch.zeros(len(self.states), device=self.device)
            self.sums[name].add_(term.detach().reshape(-1), alpha=loss.examples)

    def _share_out_gradients(self) -> None:
        """Give each head of a stack its slice of the stack's gradients."""
        for place, weight in enumerate(self.weights):
            slices = [None] * len(self.states) if weight.grad is None else weight.grad.unbind()
            for state, gradient in zip(self.states, slices, strict=True):
                state.parameters[place].grad = gradient

    def _sample_weights(self, earlier_samples: int) -> None:
        weights = [weight.data for weight in self.weights]
        if earlier_samples:
            torch._foreach_lerp_(self.means, weights, 1 / (1 + earlier_samples))
        else:
            torch._foreach_copy_(self.means, weights)

    def _take_losses(self) -> list[Figures]:
        means = {name: (total / self.batches.examples).tolist() for name, total in self.sums.items()}
        if self.graphs:  # a graph adds to fixed addresses
            torch._foreach_zero_(list(self.sums.values()))
        else:
            self.sums = {}
        by_head = [{name: values[place] for name, values in means.items()} for place in range(len(self.states))]
        return list(map(_with_logged_means, by_head))


def _with_logged_means(means: Figures) -> Figures:
    """Give each logged value its mean over the steps that logged it. One that is no finite number is left out."""
    figures = {}
    for name, mean in means.items():
        kind, _, logged = name.partition("/")
        if kind == "loss":
            figures[name] = mean
        elif kind == "train" and math.isfinite(mean) and means[f"count/{logged}"]:
            figures[name] = mean / means[f"count/{logged}"]
    return figures


class Schedule(NamedTuple):
    """What the rates are multiplied by, at each step from now on. All counts are of steps."""

    kind: str = "constant"
    warmup: int = 0
    total: int = 0
    every: int = 0  # between the falls of the step schedule
    factor: float = 1.0
    done: int = 0

    @classmethod
    def of(cls, settings: Settings, steps: int, done: int = 0) -> "Schedule":
        """The schedule of a run with this many `steps` in an epoch. All constant ones are equal."""
        if settings.schedule == "constant" and not settings.warmup:
            return cls()
        every = steps * (settings.step_epochs or math.ceil(settings.epochs / 3))
        warmup = math.ceil(settings.warmup * steps)
        return cls(settings.schedule, warmup, settings.epochs * steps, every, settings.step_factor, done)

    def __call__(self, steps_from_now: int) -> float:
        step = self.done + steps_from_now
        if step < self.warmup:
            return (step + 1) / self.warmup
        falling = max(1, self.total - self.warmup)
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * (step - self.warmup) / falling)) / 2
        if self.kind == "linear":
            return 1 - (step - self.warmup) / falling
        if self.kind == "step":
            return self.factor ** (step // self.every)
        return 1.0


def _build_optimizer(states: Sequence[TrainingState], steps: int) -> tuple[torch.optim.Optimizer, LambdaLR | None]:
    """One fused optimiser on the states' own moments. Parameters with one rate and schedule share a group."""
    members: dict[tuple[Rate, Schedule], list[nn.Parameter]] = {}
    for state in states:
        schedule = Schedule.of(state.settings, steps, state.epoch * steps + state.step)
        for weight, rate in zip(state.parameters, state.rates, strict=True):
            members.setdefault((rate, schedule), []).append(weight)
    groups = [{"params": weights, **rate._asdict()} for (rate, _), weights in members.items()]
    settings = states[0].settings
    optimizer: torch.optim.Optimizer
    if settings.optimizer == "sgd":
        optimizer = torch.optim.SGD(groups, momentum=settings.momentum, fused=True)
    else:
        adam = torch.optim.AdamW if settings.optimizer == "adamw" else torch.optim.Adam
        optimizer = adam(groups, betas=(settings.momentum, 0.999), fused=True)
    for state in states:
        optimizer.state.update(zip(state.parameters, state.moments, strict=True))
    schedules: list[Any] = [schedule for _, schedule in members]
    if all(schedule == Schedule() for schedule in schedules):
        return optimizer, None
    return optimizer, LambdaLR(optimizer, schedules)
