"""One head in training: its optimiser's state, its history, and its best weights so far."""

import json
import logging
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.eval import evaluate
from pairspace.train.examples import predict_probabilities
from pairspace.train.plan import Plan
from pairspace.train.run import CHECKPOINT, build_head, end_run
from pairspace.train.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

_CHANCE_CHECK_EPOCH = 5


class Trainee:
    def __init__(self, plan: Plan, folder: Path, device: torch.device) -> None:
        self.plan, self.settings, self.folder = plan, plan.settings, folder
        self.head = build_head(plan.task, plan.settings).to(device)
        self.means = [torch.zeros_like(weight) for weight in self.head.parameters()]  # Adam's two moments
        self.squares = [torch.zeros_like(weight) for weight in self.head.parameters()]
        self.best = {name: tensor.clone() for name, tensor in self.head.state_dict().items()}
        self.history: list[dict[str, float]] = []
        self.failure: str | None = None
        self._candidates = plan.mask.kept(plan.cache.dataset.seen) if plan.mask else None

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history)

    @property
    def best_epoch(self) -> int:
        return 1 + int(np.argmax([entry["auc"] for entry in self.history]))

    @property
    def done(self) -> bool:
        patience = self.settings.patience
        stalled = patience is not None and self.epoch > 0 and self.epoch - self.best_epoch >= patience
        return self.failure is not None or stalled or self.epoch >= self.settings.epochs

    def epoch_seeds(self) -> tuple[int, int]:
        """For the coming epoch's batches and for its noise. With these, resuming needs no random state."""
        order, noise = np.random.SeedSequence([self.settings.seed, self.epoch]).generate_state(2, np.uint64)
        return int(order), int(noise)

    def close_epoch(self, loss: float, val_features: Tensor) -> None:
        """Validate, and keep the weights if they are the best so far."""
        probabilities = predict_probabilities(self.head, val_features)
        if not math.isfinite(loss) or not all(np.isfinite(part).all() for part in probabilities):
            self.failure = f"it diverged in epoch {self.epoch + 1}"
            return
        dataset = self.plan.cache.dataset
        states, objects = dataset.states[dataset.rows("val")], dataset.objects[dataset.rows("val")]
        result = evaluate(*probabilities, states, objects, dataset.seen, self._candidates)
        accuracies = {"state_accuracy": result.state_accuracy, "object_accuracy": result.object_accuracy}
        self.history.append({"epoch": self.epoch + 1, "loss": loss, **result.published.figures(), **accuracies})
        if self.best_epoch == self.epoch:
            for name, tensor in self.head.state_dict().items():
                self.best[name].copy_(tensor)
        if self.epoch == _CHANCE_CHECK_EPOCH or (self.done and self.epoch < _CHANCE_CHECK_EPOCH):
            self._warn_if_at_chance({"state": states, "object": objects})

    def finish(self) -> None:
        if self.failure:
            end_run(self.folder, self.plan, None, history=self.history, failure=self.failure)
        else:
            end_run(self.folder, self.plan, self.best, history=self.history, best_epoch=self.best_epoch)

    def save_checkpoint(self) -> None:
        save_tensors(self.folder / CHECKPOINT, self._state(), history=json.dumps(self.history))

    def load_checkpoint(self) -> None:
        if not (self.folder / CHECKPOINT).exists():
            return
        try:
            tensors, notes = load_tensors(self.folder / CHECKPOINT, "The run starts again from its first epoch.")
        except PairspaceError as error:
            log.warning(error)
            return
        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])
        self.history = json.loads(notes["history"])
        log.info(f"Resuming {self.folder.name} after epoch {self.epoch}.")

    def _state(self) -> dict[str, Tensor]:
        parts = {
            "head": self.head.state_dict().items(),
            "best": self.best.items(),
            "mean": enumerate(self.means),
            "square": enumerate(self.squares),
        }
        return {f"{part}/{name}": tensor for part, items in parts.items() for name, tensor in items}

    def _warn_if_at_chance(self, labels: dict[str, np.ndarray]) -> None:
        """Chance is always naming the commonest class, give or take two standard errors."""
        findings = []
        for kind, values in labels.items():
            best, share = (
                max(entry[f"{kind}_accuracy"] for entry in self.history),
                np.bincount(values).max() / len(values),
            )
            if best > share + 2 * math.sqrt(share * (1 - share) / len(values)):
                return
            findings.append(f"{kind} accuracy {best:.1%}, against {share:.1%} for the commonest {kind}")
        log.warning(
            f"{self.folder.name}: validation is still at chance after epoch {self.epoch} ({'; '.join(findings)}). "
            "Check that the labels belong to the photos, or try another --lr."
        )
