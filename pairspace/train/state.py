"""One model in training: its weights, its optimiser's moments, its history, and its best weights so far."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.backbones.weights import current_names
from pairspace.errors import PairspaceError
from pairspace.heads import Head
from pairspace.runs.record import Figures
from pairspace.runs.writer import Checkpoint
from pairspace.settings import Settings
from pairspace.upgrade import upgrade_checkpoint

_RECENT = 1 / 4  # validation still rises while its best is in this last share of the epochs
_LEAST_SIZE = 1e-3  # of a tensor under a relative rate, so that one of zeros learns too


class Rate(NamedTuple):
    """How fast one parameter learns and decays."""

    lr: float
    weight_decay: float


class TrainingState:
    """All that a checkpoint holds. `selected_by` names the figure of the history that chooses the weights to keep.

    For `both_worlds` it also keeps those of the epoch with the best `closed_auc`.
    """

    def __init__(
        self,
        head: nn.Module,
        settings: Settings,
        rates: list[Rate],
        selected_by: str,
        backbone: nn.Module | None = None,
        both_worlds: bool = False,
    ) -> None:
        self.both_worlds = both_worlds
        self.head = head
        self.settings = settings
        self.selected_by = selected_by
        self.model = nn.ModuleDict({"head": head, "backbone": backbone} if backbone else {"head": head})
        self.parameters = list(self.model.parameters())
        self.rates = rates  # one for each parameter
        self.moments = [_new_moments(weight) for weight in self.parameters]
        self.history: list[Figures] = []
        self.start: Figures | None = None  # the figures of weights that came trained, and may be kept
        self.failure: str | None = None
        self.earlier_epochs = 0  # that the head had before this training
        self.seconds = 0.0  # that its epochs have taken
        self.keep_weights()
        self.closed_best = self.best
        # Within an epoch:
        self.step = 0
        self.loss_sums: Figures = {}
        self.mean_weights: list[Tensor] = []

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history)

    @property
    def uncounted_epochs(self) -> int:
        """How many of the first epochs are a stage of the head's training, and no candidates."""
        first = self.head.first_counted_epoch if isinstance(self.head, Head) else 1
        return max(0, first - 1 - self.earlier_epochs)

    @property
    def best_entry(self) -> Figures:
        """The first of the best validations, among which is the start's."""
        entries = self.history[self.uncounted_epochs :]
        if self.start:
            entries.insert(0, self.start)
        return max(entries, key=lambda entry: entry[self.selected_by], default={"epoch": 0, self.selected_by: 0.0})

    @property
    def best_epoch(self) -> int:
        """The epoch whose weights are kept, or 0 for the start."""
        return int(self.best_entry["epoch"])

    @property
    def closed_epoch(self) -> int | None:
        """The epoch that is best in the closed world, if that is kept and every epoch was validated there."""
        entries = self.history[self.uncounted_epochs :]
        if not self.both_worlds or not entries or "closed_auc" not in entries[0]:
            return None
        return int(max(entries, key=lambda entry: entry["closed_auc"])["epoch"])

    @property
    def has_closed_weights(self) -> bool:
        """Whether the closed world has an epoch of its own."""
        return self.closed_epoch not in (None, self.best_epoch)

    @property
    def best_score(self) -> float:
        return self.best_entry[self.selected_by]

    @property
    def done(self) -> bool:
        settings = self.settings
        since_best = self.epoch - max(self.best_epoch, self.uncounted_epochs)
        if self.failure is not None or (settings.patience is not None and since_best >= settings.patience):
            return True
        still_rises = since_best < _RECENT * self.epoch
        return self.epoch >= (settings.last_epoch if still_rises else settings.epochs)

    def epoch_seeds(self) -> tuple[int, int]:
        """The seeds of the coming epoch's batches and of its noise."""
        return derive_seeds(self.settings.seed, self.epoch)

    def record_epoch(self, losses: Figures, figures: Figures) -> Figures:
        """Add an epoch to the history, keep its weights if they are the best so far, and return its entry."""
        entry = {"epoch": self.epoch + 1, **losses, **figures}
        self.history.append(entry)
        if self.best_epoch == self.epoch:
            self.keep_weights()
        if self.closed_epoch == self.epoch:
            self.closed_best = self._copy_weights() if self.has_closed_weights else self.best
        return entry

    def keep_weights(self) -> None:
        self.best = self._copy_weights()

    def follow(self, leader: "TrainingState") -> None:
        """Take the present weights and moments of a state that trains for this one too."""
        for ours, theirs in zip(self._present().values(), leader._present().values(), strict=True):
            ours.copy_(theirs)
        for moments, leaders in zip(self.moments, leader.moments, strict=True):
            moments["step"].copy_(leaders["step"])

    def last_tensors(self) -> dict[str, Tensor]:
        """What a finished run needs for more epochs, beside its kept weights."""
        return self._present() | {"counts": torch.tensor(self._counts())}

    def closed_weights(self) -> dict[str, Tensor]:
        return _under("head.", self.closed_best)

    def best_weights(self, part: str = "head") -> dict[str, Tensor]:
        """The kept weights of the head, or of the backbone."""
        return _under(f"{part}.", self.best)

    def checkpoint(self) -> Checkpoint:
        notes = {
            "history": self.history,
            "start": self.start,
            "earlier_epochs": self.earlier_epochs,
            "seconds": self.seconds,
            "counts": self._counts(),
            "step": self.step,
            "losses": self.loss_sums,
        }
        mean_weights = {f"epoch_mean/{place}": tensor for place, tensor in enumerate(self.mean_weights)}
        closed = {f"closed/{name}": tensor for name, tensor in self.closed_best.items() if self.has_closed_weights}
        return Checkpoint(self._tensors() | mean_weights | closed, notes)

    def restore(self, checkpoint: Checkpoint, steps: int) -> None:
        """Go on from a checkpoint. An epoch has this many `steps`."""
        stored = dict(checkpoint.tensors)
        if "backbone" in self.model:  # its library may have renamed its tensors since
            for prefix in ("now/backbone.", "best/backbone."):
                weights = {name: stored.pop(prefix + name) for name in _under(prefix, stored)}
                stored |= {
                    prefix + name: tensor for name, tensor in current_names(self.model.backbone, weights).items()
                }
        mean_weights = [stored.pop(f"epoch_mean/{place}") for place in range(len(_under("epoch_mean/", stored)))]
        closed = {name: stored.pop(f"closed/{name}") for name in _under("closed/", stored)}
        gain = stored.get("now/head.standardise.gain")
        if gain is not None:  # only a head with tiny or huge features has one
            self.head.get_submodule("standardise").gain = gain.to(self.parameters[0].device)
            self.keep_weights()
        tensors = self._tensors()
        if {name: tensor.shape for name, tensor in tensors.items()} != {name: it.shape for name, it in stored.items()}:
            raise PairspaceError("The checkpoint does not fit the head. The run starts again.")
        for name, tensor in tensors.items():
            tensor.copy_(stored[name])
        notes = upgrade_checkpoint(checkpoint.notes, steps, len(self.parameters))
        for moments, count in zip(self.moments, notes["counts"], strict=True):
            moments["step"].fill_(count)
        self.history = notes["history"]
        self.closed_best = closed or self.best
        self.seconds = notes.get("seconds", 0.0)
        self.start = notes["start"]
        self.earlier_epochs = notes["earlier_epochs"]
        self.step = notes["step"]
        self.loss_sums = notes["losses"]
        self.mean_weights = mean_weights

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    def _counts(self) -> list[float]:
        return [moments["step"].item() for moments in self.moments]

    def _tensors(self) -> dict[str, Tensor]:
        return self._present() | {f"best/{name}": tensor for name, tensor in self.best.items()}

    def _present(self) -> dict[str, Tensor]:
        """The weights as they stand, and the optimiser's moments."""
        tensors = {f"now/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for place, moments in enumerate(self.moments):
            tensors[f"mean/{place}"] = moments["exp_avg"]
            tensors[f"square/{place}"] = moments["exp_avg_sq"]
        return tensors


def head_rates(head: Head) -> list[Rate]:
    """The rate of each of a head's parameters: that of its group, if it is in one, or else the run's."""
    settings = head.settings
    group_of = {}
    for group in head.parameter_groups():
        if not isinstance(group, dict) or "params" not in group or group.keys() - {"params", "lr", "weight_decay"}:
            raise PairspaceError(
                f"Give each parameter group of {settings.head} as a dict of params, lr and weight_decay."
            )
        for weight in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
            if weight in group_of or weight not in set(head.parameters()):
                raise PairspaceError(
                    f"Put only its own parameters in the groups of {settings.head}, and each only once."
                )
            group_of[weight] = group
    rates = []
    for name, weight in head.named_parameters():
        group = group_of.get(weight, {})
        lr = group.get("lr", settings.lr * head.rate_factor(name))
        rates.append(Rate(lr, group.get("weight_decay", settings.weight_decay)))
    return rates


def backbone_rates(backbone: nn.Module, settings: Settings) -> list[Rate]:
    """The rate of each of a backbone's parameters."""
    if not settings.relative_lr:
        return [Rate(settings.backbone_lr, settings.weight_decay) for _ in backbone.parameters()]
    sizes = [math.sqrt(weight.detach().cpu().double().square().mean()) for weight in backbone.parameters()]
    # Adam would turn even a faint decay of large weights into full steps, so a relative rate has none.
    return [Rate(settings.relative_lr * max(size, _LEAST_SIZE), 0.0) for size in sizes]


def derive_seeds(*position: int) -> tuple[int, int]:
    """Two seeds for a point in a run. Since all randomness comes from these, resuming needs no random state."""
    first, second = np.random.SeedSequence(position).generate_state(2, np.uint64)
    return int(first), int(second)


def _new_moments(weight: Tensor) -> dict[str, Tensor]:
    """A parameter's state, under the names that torch's Adam and SGD give it."""
    mean = torch.zeros_like(weight)
    step = torch.zeros((), device=weight.device)
    return {"step": step, "exp_avg": mean, "exp_avg_sq": torch.zeros_like(weight), "momentum_buffer": mean}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
