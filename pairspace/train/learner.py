"""One plan on its way to a run: it is begun or resumed, validated after each epoch, calibrated and stored."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.eval.inputs import InvalidScore
from pairspace.heads import Head
from pairspace.runs.probe import can_probe, take_probe
from pairspace.runs.provenance import index_tensors
from pairspace.runs.record import CALIBRATION, CLOSED_WEIGHTS, LAST, OWN_CACHE, PAIRS, PHOTOS, PROBE, WEIGHTS, Figures
from pairspace.runs.scores import Features, ProductScores
from pairspace.runs.writer import Checkpoint, RunWriter, epoch_figures
from pairspace.runtime.hardware import training_precision
from pairspace.settings import Settings
from pairspace.storage.files import FINE_TUNED_FILE
from pairspace.train.plan import Plan
from pairspace.train.state import TrainingState, backbone_rates, head_rates
from pairspace.train.validation import HeldOut, choose_on_validation, sample_scores, validate, validate_epoch

log = logging.getLogger(__name__)

_FILES = (WEIGHTS, PAIRS, PHOTOS, CALIBRATION, PROBE)
_FROZEN_FILES = (*_FILES, CLOSED_WEIGHTS, LAST)
TUNED_FILES = (*_FILES, FINE_TUNED_FILE, OWN_CACHE)
_CHANCE_CHECK_EPOCH, _CHANCE_CHECK_STEPS = 5, 100  # training is not called at chance before both
_LEAST_CHANCE_PHOTOS = 30  # with fewer in validation, a head that has learnt can look like chance


class Epoch(NamedTuple):
    """What a callback is given when an epoch has been validated."""

    run: Path
    settings: Settings
    number: int  # from 1
    figures: dict[str, float]  # the training loss and its terms, and the validation figures as fractions


class Learner:
    """A plan's head in training, with any backbone, and the writer of its run.

    One that `keeps_last` stores what more epochs would need. One that extends a run begins from that run's `last`.
    """

    def __init__(
        self,
        plan: Plan,
        run: RunWriter,
        device: torch.device,
        callback: Callable[[Epoch], object] | None = None,
        backbone: nn.Module | None = None,
        keeps_last: bool = False,
        last: Checkpoint | None = None,
    ) -> None:
        self.keeps_last = keeps_last
        self.last = last
        self.plan = plan
        self.run = run
        self.device = device
        self.callback = callback
        self.head = plan.build_head().to(device)
        rates = head_rates(self.head)
        if backbone:
            rates += backbone_rates(backbone, plan.settings)
        self.state = TrainingState(self.head, plan.settings, rates, plan.selected_by, backbone, plan.serves_both_worlds)

    def begin(self, **environment: Any) -> bool:
        """Go on from a checkpoint of this very plan and return True, or else start the folder afresh."""
        self.state.keep_weights()
        if self.head.learns and self.state.uncounted_epochs >= self.plan.settings.epochs and not self.plan.has_start:
            raise PairspaceError(
                f"The epochs of {self.plan.settings.head} count from {self.head.first_counted_epoch}. Raise --epochs."
            )
        is_resumed = self._resume()
        if not is_resumed:
            is_cuda = self.device.type == "cuda"
            environment["device"] = torch.cuda.get_device_name(self.device) if is_cuda else self.device.type
            environment["precision"] = training_precision(self.plan.settings.precision, self.device)
            needed = TUNED_FILES if "backbone" in self.state.model else _FROZEN_FILES
            self.run.begin(self.plan.record(self.run.path, environment), needed)
            if self.last:
                self.state.restore(self.last, self.plan.steps)
        self.run.restart_history(self.state.history)
        return is_resumed

    def validate_start(self, features: Features) -> None:
        """Validate weights that came trained, as epoch 0, which is kept unless a later one beats it."""
        self.state.start = {"epoch": 0, **validate(self.head, self.plan, features)}
        self.state.keep_weights()

    def end_epoch(self, losses: Figures, features: Features | ProductScores) -> None:
        """Validate the head as it stands, on the validation features or on its scores of them."""
        state = self.state
        try:
            if not all(map(math.isfinite, losses.values())):
                raise InvalidScore
            entry = state.record_epoch(losses, validate_epoch(self.head, self.plan, features))
        except InvalidScore:
            state.failure = f"it diverged in epoch {state.epoch + 1}"
            return
        self.run.log(entry)
        if self.callback:
            self.callback(Epoch(self.run.path, state.settings, state.epoch, epoch_figures(entry)))
        check = max(_CHANCE_CHECK_EPOCH, state.settings.epochs // 10)  # a long recipe starts slowly
        check = state.uncounted_epochs + max(check, _CHANCE_CHECK_STEPS // max(1, self.plan.steps))
        if state.epoch == check or (state.done and state.epoch < check):
            self._warn_if_at_chance()

    def pause(self) -> None:
        """Leave a checkpoint that is no interruption, from which a sweep or fine-tuning goes on."""
        checkpoint = self.state.checkpoint()
        checkpoint.notes["paused"] = True
        self.run.checkpoint(checkpoint)

    @property
    def has_failed(self) -> bool:
        """Whether it has nothing to keep. One that diverged from a trained start keeps its best so far."""
        return bool(self.state.failure and not self.state.start)

    def fail(self) -> None:
        self.run.finish({}, status="failed", history=self.state.history, failure=self.state.failure)

    def finish(self, held_out: HeldOut, **outcome: Any) -> None:
        """Store the best weights, with their calibration. `outcome` has further fields of the record."""
        plan, state = self.plan, self.state
        weights = state.best_weights()
        head = self._head_with(weights, state.best_epoch)
        is_tuned = choose_on_validation(head, plan, held_out.validation, plan.selected_by)
        if is_tuned or plan.criterion not in state.best_entry:  # epochs may be validated in the closed world alone
            outcome["kept"] = state.best_entry | validate(head, plan, held_out.validation)
            weights = head.state_dict()
        elif not state.best_epoch:
            outcome["kept"] = state.best_entry
        task = plan.task
        pairs = {
            "seen": plan.dataset.seen,
            "feasibility": task.feasibility,
            "vectors": task.vectors,
            "counts": task.counts,
        }
        files = {
            WEIGHTS: weights,
            PAIRS: {name: torch.tensor(values) for name, values in pairs.items() if values is not None},
            PHOTOS: index_tensors(plan.photos),
            CALIBRATION: sample_scores(head, plan, held_out).tensors() | held_out.novelty.tensors(),
        }
        if plan.head_code and can_probe(head):
            files[PROBE] = take_probe(self._head_with(weights, state.best_epoch).cpu(), held_out.probe)
        if state.closed_epoch and state.has_closed_weights:
            closed_head = self._head_with(state.closed_weights(), state.closed_epoch)
            choose_on_validation(closed_head, plan, held_out.validation, "closed_auc")
            files[CLOSED_WEIGHTS] = closed_head.state_dict()
            outcome["closed_epoch"] = state.closed_epoch
        if self.keeps_last and self.head.learns and plan.settings.schedule == "constant":
            files[LAST] = state.last_tensors()
        self.run.finish(
            files,
            earlier_epochs=state.earlier_epochs,
            history=state.history,
            best_epoch=state.best_epoch,
            parameters=sum(weight.numel() for weight in state.parameters if weight.requires_grad),
            seconds=round(state.seconds, 2),
            start=state.start,
            failure=state.failure,
            **outcome,
        )

    def _head_with(self, weights: dict[str, Tensor], epoch: int) -> Head:
        """A head as the run will be opened. A stack may still hold the one that was trained."""
        head = self.plan.build_head().to(self.device)
        head.load_state_dict(weights)
        head.epochs_done = self.state.earlier_epochs + epoch
        return head

    def _resume(self) -> bool:
        checkpoint = self.run.resume(self.plan.key)
        if checkpoint is None:
            return False
        try:
            self.state.restore(checkpoint, self.plan.steps)
        except PairspaceError as error:
            log.warning(f"{self.run.path}: {error}")
            return False
        self.plan = replace(self.plan, exact=self.run.record.exact)  # one history has one kind of figures
        if not checkpoint.notes.get("paused"):
            log.info(f"Resuming {self.run.path.name} in epoch {self.state.epoch + 1}.")
        return True

    def _warn_if_at_chance(self) -> None:
        """Chance is always naming the commonest class, give or take two standard errors."""
        if len(self.plan.dataset.rows("val")) < _LEAST_CHANCE_PHOTOS:
            return
        findings = []
        for kind, labels in zip(("state", "object"), self.plan.dataset.labels("val"), strict=True):
            best = max(entry[f"{kind}_accuracy"] for entry in self.state.history)
            share = np.bincount(labels).max() / len(labels)
            if best > share + 2 * math.sqrt(share * (1 - share) / len(labels)):
                return
            findings.append(f"{kind} accuracy {best:.1%}, against {share:.1%} for the commonest {kind}")
        when = "at chance"
        remedy = "Check that the labels belong to the photos"
        if self.head.learns:
            when = f"still at chance after epoch {self.state.epoch}"
            remedy += ", or try another --lr, or more --epochs or --most-epochs"
        if self.head.uses_text:
            remedy += ", or extract at the backbone's own size, and give obscure names --aliases"
        log.warning(f"{self.run.path.name}: validation is {when} ({'; '.join(findings)}). {remedy}.")
