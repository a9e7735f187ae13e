"""One head in training: its optimiser's state, its history, and its best weights so far."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.backbones.loading import current_names
from pairspace.errors import PairspaceError
from pairspace.eval.inputs import InvalidScore
from pairspace.runs.folder import CHECKPOINT, MANIFEST, OWN_CACHE
from pairspace.runs.head_outputs import ProductScores
from pairspace.runs.held_out import Features
from pairspace.runs.run import Run, build_head, selected_by
from pairspace.runtime.hardware import training_precision
from pairspace.runtime.seeding import seeded
from pairspace.storage.files import FINE_TUNED_FILE
from pairspace.storage.tensors import load_tensors, save_tensors
from pairspace.train.calibrating import Reference, calibration_of
from pairspace.train.optimiser import Schedule, Slot, new_slots
from pairspace.train.plan import Plan
from pairspace.train.recording import Recorder, Watch
from pairspace.train.validation import deployed_bias, tune, validate

log = logging.getLogger(__name__)

_CHANCE_CHECK_EPOCH = 5


class Trainee:
    def __init__(self, plan: Plan, folder: Path, device: torch.device, backbone: nn.Module | None = None) -> None:
        self.plan, self.settings, self.folder, self.device = plan, plan.settings, folder, device
        self.head = build_head(plan.task, plan.settings).to(device)
        self.parts = nn.ModuleDict({"head": self.head} | ({"backbone": backbone} if backbone else {}))
        self.slots = new_slots(self.head, backbone)
        self.epoch_means: list[Tensor] = []  # of the weights, for one that is saved within an epoch
        self.history: list[dict[str, float]] = []
        self.start: dict[str, float] | None = None  # the figures of weights that came trained, and are a candidate
        self.failure: str | None = None
        self.recorder: Recorder | None = None
        self.selected_by = selected_by(plan.settings, plan.criterion)
        self._keep_weights()

    @property
    def epoch(self) -> int:
        """How many epochs are done."""
        return len(self.history)

    @property
    def validations(self) -> list[dict[str, float]]:
        return [self.start, *self.history] if self.start else self.history

    @property
    def scores(self) -> list[float]:
        """Each validation's value of the figure that chooses the one to keep."""
        return [entry[self.selected_by] for entry in self.validations]

    @property
    def best_entry(self) -> dict[str, float]:
        return self.validations[int(np.argmax(self.scores))]

    @property
    def best_epoch(self) -> int:
        """0 for the start."""
        return int(self.best_entry["epoch"])

    @property
    def done(self) -> bool:
        patience = self.settings.patience
        stalled = patience is not None and self.epoch > 0 and self.epoch - self.best_epoch >= patience
        return self.failure is not None or stalled or self.epoch >= self.settings.epochs

    def optimising(self, step: int = 0) -> tuple[list[Slot], Schedule | None]:
        """What an optimiser needs to go on from this step of the coming epoch."""
        return self.slots, Schedule.of(self.settings, self.plan.steps, self.epoch * self.plan.steps + step)

    def epoch_seeds(self) -> tuple[int, int]:
        """For the coming epoch's batches and for its noise."""
        return derive_seeds(self.settings.seed, self.epoch)

    def begin(self, watch: Watch, **environment: Any) -> dict[str, Any]:
        """Go on from a checkpoint of this very plan and return its notes, or else start the folder afresh."""
        self.recorder = Recorder(self.folder, self.plan, watch)
        self._keep_weights()
        if not (notes := self._resume()):
            name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type
            environment |= {"device": name, "precision": training_precision(self.settings.precision, self.device)}
            self.recorder.begin([FINE_TUNED_FILE, OWN_CACHE] * ("backbone" in self.parts), environment=environment)
        self.recorder.go_on_from(self.history)
        return notes

    def begin_epoch(self) -> None:
        with seeded(self.epoch_seeds()[0], self.device):
            self.head.begin_epoch(self.epoch)

    def validate_start(self, val_features: Features) -> None:
        found, outcomes = validate(self.head, self.plan, val_features)
        self.start = {"epoch": 0, **found, "bias": deployed_bias(outcomes, self.plan)}
        self._keep_weights()

    def close_epoch(self, losses: Mapping[str, float], val_features: Features | ProductScores) -> None:
        """Validate, and keep the weights if they are the best so far."""
        try:
            if not all(map(math.isfinite, losses.values())):
                raise InvalidScore
            found, outcomes = validate(self.head, self.plan, val_features)
        except InvalidScore:
            self.failure = f"it diverged in epoch {self.epoch + 1}"
            return
        self.history.append(entry := {"epoch": self.epoch + 1, **losses, **found})
        if self.best_epoch == self.epoch:
            entry["bias"] = deployed_bias(outcomes, self.plan)
            self._keep_weights()
        if self.recorder:
            self.recorder.add(entry)
        check = max(_CHANCE_CHECK_EPOCH, self.settings.epochs // 10)  # a long recipe starts slowly
        if self.epoch == check or (self.done and self.epoch < check):
            self._warn_if_at_chance(dict(zip(("state", "object"), self.plan.dataset.labels("val"), strict=True)))

    def best_weights(self, part: str) -> dict[str, Tensor]:
        return {name.removeprefix(f"{part}."): tensor for name, tensor in self.best.items() if name.startswith(part)}

    def finish(self, reference: Reference | None = None, **record: Any) -> None:
        """Only a failed run needs no `reference`. One that diverged from a trained start keeps its best so far."""
        assert self.recorder is not None
        if not reference or (self.failure and not self.start):
            self.recorder.end(None, {}, history=self.history, failure=self.failure)
        else:
            weights, kept = self.best_weights("head"), build_head(self.plan.task, self.settings).to(self.device)
            kept.load_state_dict(weights)  # as the run will be opened. Its stack may still hold the head in training.
            if (found := tune(kept, self.plan, reference.validation)) or not self.best_epoch:
                weights, record["kept"] = kept.state_dict(), self.best_entry | found
            record |= {"start": self.start, "failure": self.failure} if self.start else {}
            calibration = calibration_of(kept, self.plan, reference)
            self.recorder.end(weights, calibration, history=self.history, best_epoch=self.best_epoch, **record)

    def pause(self) -> None:
        assert self.recorder is not None
        self.save_checkpoint(paused=True)
        self.recorder.close()

    def save_checkpoint(self, **notes: Any) -> None:
        notes |= {"history": self.history, "start": self.start, "counts": [slot.updates.item() for slot in self.slots]}
        save_tensors(self.folder / CHECKPOINT, self._state(), notes=json.dumps(notes))

    def load_checkpoint(self) -> dict[str, Any]:
        tensors, texts = load_tensors(self.folder / CHECKPOINT, "The run starts again from its first epoch.")
        for part in ("now/backbone.", "best/backbone.") if "backbone" in self.parts else ():
            stored = {name.removeprefix(part): tensors.pop(name) for name in list(tensors) if name.startswith(part)}
            tensors |= {part + name: each for name, each in current_names(self.parts["backbone"], stored).items()}
        if self.settings.standardise and "now/head.standardise.gain" in tensors:  # only some heads have one
            self.head.standardise.gain = torch.ones(self.plan.task.width, device=self.device)
            self._keep_weights()
        state, notes = self._state(), json.loads(texts["notes"])
        if state.keys() != tensors.keys() or any(each.shape != tensors[name].shape for name, each in state.items()):
            raise PairspaceError(f"{self.folder / CHECKPOINT} does not fit the head. The run starts again.")
        for name, tensor in state.items():
            tensor.copy_(tensors[name])
        self.history, self.start = notes["history"], notes.get("start")
        counts = notes.get("counts") or [self.epoch * self.plan.steps + notes.get("step", 0)] * len(self.slots)
        for slot, count in zip(self.slots, counts, strict=True):
            slot.updates.fill_(count)
        if not notes.get("paused"):  # between rounds, which was no interruption
            log.info(f"Resuming {self.folder.name} in epoch {self.epoch + 1}.")
        return notes

    def _resume(self) -> dict[str, Any]:
        try:
            run = Run(self.folder) if all((self.folder / name).exists() for name in (CHECKPOINT, MANIFEST)) else None
            if run and run.status == "training" and run.key == self.plan.key:
                run.warn_of_changed_code()
                return self.load_checkpoint()
        except PairspaceError as error:
            log.warning(error)
        return {}

    def _keep_weights(self) -> None:
        self.best = {name: tensor.clone() for name, tensor in self.parts.state_dict().items()}

    def _state(self) -> dict[str, Tensor]:
        parts = {
            "now": self.parts.state_dict().items(),
            "best": self.best.items(),
            "mean": enumerate(slot.mean for slot in self.slots),
            "square": enumerate(slot.square for slot in self.slots),
            "epoch_mean": enumerate(self.epoch_means),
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
        when = f"still at chance after epoch {self.epoch}" if self.head.learns else "at chance"
        remedies = [
            "Check that the labels belong to the photos",
            *["try more --epochs or another --lr"] * self.head.learns,
            *["extract at the backbone's own size, and give obscure names --aliases"] * self.head.uses_text,
        ]
        log.warning(f"{self.folder.name}: validation is {when} ({'; '.join(findings)}). {', or '.join(remedies)}.")


def derive_seeds(*position: int) -> tuple[int, int]:
    """Two seeds for a point in a run. Since all randomness comes from these, resuming needs no random state."""
    first, second = np.random.SeedSequence(position).generate_state(2, np.uint64)
    return int(first), int(second)
