"""torch's fused Adam, AdamW and SGD, on state that a checkpoint holds, with each head's own rates and schedule."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.sgd import sgd

from pairspace.errors import PairspaceError
from pairspace.heads import Head
from pairspace.settings import Settings

_ADAM: dict[str, Any] = {"beta2": 0.999, "eps": 1e-8, "amsgrad": False}
_SGD: dict[str, Any] = {"dampening": 0, "nesterov": False, "fused": True}
_LEAST_SIZE = 1e-3  # so that a tensor of zeros learns too


class Slot(NamedTuple):
    """One parameter, and all that its update needs."""

    weight: Tensor
    mean: Tensor  # Adam's first moment, or SGD's momentum
    square: Tensor
    updates: Tensor  # how many it has had
    rate: float
    decay: float


def new_slots(head: Head, backbone: nn.Module | None = None) -> list[Slot]:
    """Those of the head's parameters, and then the backbone's."""
    settings, grouped = head.settings, {}
    for group in head.parameter_groups():
        if not isinstance(group, dict) or "params" not in group or group.keys() - {"params", "lr", "weight_decay"}:
            raise PairspaceError(
                f"Give each parameter group of {settings.head} as a dict of params, lr and weight_decay."
            )
        for weight in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if weight in grouped or weight not in set(head.parameters()):
                raise PairspaceError(
                    f"Put only its own parameters in the groups of {settings.head}, and each only once."
                )
            grouped[weight] = group
    decay = settings.weight_decay
    rates = [(weight, settings.lr * head.rate_factor(name), decay) for name, weight in head.named_parameters()]
    for weight in backbone.parameters() if backbone else ():
        # Adam would turn even a faint decay of large weights into full steps, so a relative rate has none.
        relative = settings.relative_lr and settings.relative_lr * max(_size(weight), _LEAST_SIZE)
        rates.append((weight, relative, 0.0) if relative else (weight, settings.backbone_lr, decay))
    return [
        Slot(
            *(weight, torch.zeros_like(weight), torch.zeros_like(weight), torch.zeros((), device=weight.device)),
            rate=grouped.get(weight, {}).get("lr", rate),
            decay=grouped.get(weight, {}).get("weight_decay", decay),
        )
        for weight, rate, decay in rates
    ]


def _size(weight: Tensor) -> float:
    """The root mean square."""
    return weight.detach().cpu().double().square().mean().sqrt().item()


class Schedule(NamedTuple):
    """All counts are of steps."""

    kind: str
    warmup: int
    total: int
    every: int
    factor: float
    start: int

    @classmethod
    def of(cls, settings: Settings, steps: int, start: int = 0) -> "Schedule | None":
        """`steps` make an epoch, and `start` are done. None if the rate never changes."""
        if settings.schedule == "constant" and not settings.warmup:
            return None
        every = steps * (settings.step_epochs or math.ceil(settings.epochs / 3))
        return cls(
            settings.schedule,
            math.ceil(settings.warmup * steps),
            settings.epochs * steps,
            every,
            settings.step_factor,
            start,
        )

    def at(self, steps_since_start: int) -> float:
        """What the rates are multiplied by."""
        step = self.start + steps_since_start
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * (step - self.warmup) / (self.total - self.warmup))) / 2
        return self.factor ** (step // self.every) if self.kind == "step" else 1.0


class Optimiser:
    """Updates several heads' slots. Those with one rate, decay and schedule share a call."""

    def __init__(self, settings: Settings, heads: Sequence[tuple[Sequence[Slot], Schedule | None]]) -> None:
        self.settings, self.steps = settings, 0
        self.one = torch.ones((), device=next((slots[0].updates.device for slots, _ in heads if slots), None))
        self.groups: dict[tuple[float, float, Schedule | None], list[Any]] = defaultdict(list)
        for head, (slots, schedule) in enumerate(heads):
            for place, slot in enumerate(slots):
                self.groups[slot.rate, slot.decay, schedule].append((head, place, (slot.weight.data, *slot[1:4])))

    def step(self, gradients: Sequence[Sequence[Tensor | None]]) -> None:
        """`gradients` are [heads][slots]. As in torch, a parameter that has none is left as it is."""
        settings = self.settings
        if settings.clip:
            for own in ([each for each in head if each is not None] for head in gradients):
                scale = (settings.clip / (nn.utils.get_total_norm(own) + 1e-6)).clamp(max=1)
                for gradient in own:
                    gradient.mul_(scale)
        for (rate, decay, schedule), members in self.groups.items():
            rows = [
                (gradients[head][place], *state) for head, place, state in members if gradients[head][place] is not None
            ]
            if not rows:
                continue
            slopes, weights, means, squares, counts = map(list, zip(*rows, strict=True))
            lr = rate * schedule.at(self.steps) if schedule else rate
            shared: dict[str, Any] = {"lr": lr, "weight_decay": decay, "maximize": False}
            if settings.optimizer == "sgd":
                sgd(weights, slopes, means, momentum=settings.momentum, **_SGD, **shared)
            else:  # torch.optim.adam.adam calls these, but on small heads its own work takes twice as long as theirs
                update = torch._fused_adamw_ if settings.optimizer == "adamw" else torch._fused_adam_
                torch._foreach_add_(counts, [self.one] * len(counts))
                update(weights, slopes, means, squares, [], counts, beta1=settings.momentum, **_ADAM, **shared)
        self.steps += 1
