"""One head in training: its optimiser's state, its history, and its best weights so far."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.eval.inputs import InvalidScore
from pairspace.runs.criteria import figures
from pairspace.runs.folder import CHECKPOINT, MANIFEST
from pairspace.runs.head_outputs import score_images
from pairspace.runs.run import Run, build_head
from pairspace.runtime.hardware import training_precision
from pairspace.runtime.seeding import seeded
from pairspace.storage.tensors import load_tensors, save_tensors
from pairspace.train.plan import Plan
from pairspace.train.recording import begin_run, end_run

log = logging.getLogger(__name__)

_CHANCE_CHECK_EPOCH = 5


class Trainee:
    def __init__(self, plan: Plan, folder: Path, device: torch.device, backbone: nn.Module | None = None) -> None:
        self.plan, self.settings, self.folder, self.device = plan, plan.settings, folder, device
        self.head = build_head(plan.task, plan.settings).to(device)
        self.parts = nn.ModuleDict({"head": self.head} | ({"backbone": backbone} if backbone else {}))
        self.means = [torch.zeros_like(weight) for weight in self.parts.parameters()]  # Adam's two moments
        self.squares = [torch.zeros_like(weight) for weight in self.parts.parameters()]
        self.best = self._copy_weights()
        self.history: list[dict[str, float]] = []
        self.failure: str | None = None
        self._candidates = plan.mask.kept(plan.dataset.seen) if plan.mask else None

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history)

    @property
    def scores(self) -> list[float]:
        """Each epoch's value of the criterion."""
        return [entry[self.plan.criterion] for entry in self.history]

    @property
    def best_epoch(self) -> int:
        return 1 + int(np.argmax(self.scores))

    @property
    def done(self) -> bool:
        patience = self.settings.patience
        stalled = patience is not None and self.epoch > 0 and self.epoch - self.best_epoch >= patience
        return self.failure is not None or stalled or self.epoch >= self.settings.epochs

    def rates(self) -> list[float]:
        """The learning rate of each of the head's parameters."""
        return [self.settings.lr * self.head.rate_factor(name) for name, _ in self.head.named_parameters()]

    def epoch_seeds(self) -> tuple[int, int]:
        """For the coming epoch's batches and for its noise."""
        return derive_seeds(self.settings.seed, self.epoch)

    def begin(self, **environment: Any) -> dict[str, Any]:
        """Go on from a checkpoint of this very plan and return its notes, or else start the folder afresh."""
        self.best = self._copy_weights()
        if (self.folder / CHECKPOINT).exists() and (self.folder / MANIFEST).exists():
            try:
                if (run := Run(self.folder)).status == "training" and run.key == self.plan.key:
                    run.warn_of_changed_code()
                    return self.load_checkpoint()
            except PairspaceError as error:
                log.warning(error)
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
        precision = training_precision(self.settings.precision, self.device)
        begin_run(self.folder, self.plan, {"device": name, "precision": precision, **environment})
        return {}

    def begin_epoch(self) -> None:
        with seeded(self.epoch_seeds()[0], self.device):
            self.head.begin_epoch(self.epoch)

    def close_epoch(self, loss: float, val_features: Tensor) -> None:
        """Validate, and keep the weights if they are the best so far."""
        dataset = self.plan.dataset
        states, objects = dataset.labels("val")
        try:
            if not math.isfinite(loss):
                raise InvalidScore
            ranking = score_images(self.head, val_features).rank((states, objects), dataset.seen, self._candidates)
        except InvalidScore:
            self.failure = f"it diverged in epoch {self.epoch + 1}"
            return
        accuracies = {"state_accuracy": ranking.state_accuracy, "object_accuracy": ranking.object_accuracy}
        headline = figures(ranking.outcomes, self.plan.criterion)
        self.history.append({"epoch": self.epoch + 1, "loss": loss, **headline, **accuracies})
        if self.best_epoch == self.epoch:
            self.history[-1]["bias"] = ranking.outcomes.best_bias() if self.plan.criterion == "auc" else 0.0
            self.best = self._copy_weights()
        check = max(_CHANCE_CHECK_EPOCH, self.settings.epochs // 10)  # a long recipe starts slowly
        if self.epoch == check or (self.done and self.epoch < check):
            self._warn_if_at_chance({"state": states, "object": objects})

    def best_weights(self, part: str) -> dict[str, Tensor]:
        return {name.removeprefix(f"{part}."): tensor for name, tensor in self.best.items() if name.startswith(part)}

    def finish(self, **record: Any) -> None:
        if self.failure:
            end_run(self.folder, self.plan, None, history=self.history, failure=self.failure)
        else:
            weights = self.best_weights("head")
            end_run(self.folder, self.plan, weights, history=self.history, best_epoch=self.best_epoch, **record)

    def save_checkpoint(self, **notes: Any) -> None:
        save_tensors(self.folder / CHECKPOINT, self._state(), notes=json.dumps({"history": self.history, **notes}))

    def load_checkpoint(self) -> dict[str, Any]:
        tensors, texts = load_tensors(self.folder / CHECKPOINT, "The run starts again from its first epoch.")
        if {name: each.shape for name, each in tensors.items()} != {
            name: each.shape for name, each in self._state().items()
        }:
            raise PairspaceError(f"{self.folder / CHECKPOINT} does not fit the head. The run starts again.")
        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])
        notes = json.loads(texts["notes"])
        self.history = notes["history"]
        log.info(f"Resuming {self.folder.name} in epoch {self.epoch + 1}.")
        return notes

    def _copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.clone() for name, tensor in self.parts.state_dict().items()}

    def _state(self) -> dict[str, Tensor]:
        parts = {
            "now": self.parts.state_dict().items(),
            "best": self.best.items(),
            "mean": enumerate(self.means),
            "square": enumerate(self.squares),
        }
        return {f"{part}/{name}": tensor for part, items in parts.items() for name, tensor in items}

    def _warn_if_at_chance(self, labels: dict[str, np.ndarray]) -> None:
        """Chance is always naming the commonest class, give or take two standard errors."""
        findings = []
        for kind, values in labels.items():
            best = max(entry[f"{kind}_accuracy"] for entry in self.history)
            share = np.bincount(values).max() / len(values)
            if best > share + 2 * math.sqrt(share * (1 - share) / len(values)):
                return
            findings.append(f"{kind} accuracy {best:.1%}, against {share:.1%} for the commonest {kind}")
        log.warning(
            f"{self.folder.name}: validation is still at chance after epoch {self.epoch} ({'; '.join(findings)}). "
            "Check that the labels belong to the photos, or try another --lr."
        )


def derive_seeds(*position: int) -> tuple[int, int]:
    """Two seeds for a point in a run. Since all randomness comes from these, resuming needs no random state."""
    first, second = np.random.SeedSequence(position).generate_state(2, np.uint64)
    return int(first), int(second)
