"""Training a backbone with a head, on one rank or on several: a plan, or the better of two strengths."""

import copy
import logging
import time
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from pairspace.heads import Head
from pairspace.runs.folder import discard_trials, trial_folder
from pairspace.runs.titles import trials_text
from pairspace.runs.writer import RunWriter, read_checkpoint
from pairspace.runtime.progress import progress
from pairspace.runtime.ranks import Ranks
from pairspace.train.learner import TUNED_FILES, Epoch, Learner
from pairspace.train.photo_batches import PhotoBatches
from pairspace.train.start import Candidate, Choices, frozen_head
from pairspace.train.strength import trial_plans, winner
from pairspace.train.trainer import Trainer

log = logging.getLogger(__name__)

_CHECKPOINT_INTERVALS = 2  # a backbone's checkpoint is large, so it is saved half as often as a head's


class Tuning:
    """The trainings of one command. All ranks call its methods together, and only rank 0 writes.

    A head that comes trained is the `lent_head`, or else is trained on the backbone's frozen features.
    """

    def __init__(self, ranks: Ranks, callback: Callable[[Epoch], object] | None, lent_head: Head | None) -> None:
        self.ranks = ranks
        self.callback = callback
        self.lent_head = lent_head
        self._frozen_heads: dict[Choices, Head] = {}

    def run(
        self, candidate: Candidate, run: RunWriter, title: str = "Fine-tuning", trial: Path | None = None
    ) -> Learner:
        """Train to the end, and leave a checkpoint. It goes on from its own checkpoint, or else from a `trial`'s."""
        plan = candidate.plan
        model = copy.deepcopy(candidate.backbone.model).to(self.ranks.device, memory_format=torch.channels_last)
        learner = Learner(plan, run, self.ranks.device, self.callback, model)
        assert plan.source.spec.preprocessing is not None
        batches = PhotoBatches(plan.dataset, model, learner.head, plan.source.spec.preprocessing, self.ranks)
        self._begin(candidate, learner, batches, trial)
        if not learner.state.done:
            tune(learner, batches, title)
            if self.ranks.leads and not learner.state.failure:
                learner.pause()
        return learner

    def choose(self, candidates: Mapping[str, Candidate], run: RunWriter) -> tuple[Candidate, Path | None]:
        """Try each strength. Return the one that validation prefers, and its trial's folder if that ran in full."""
        if self.ranks.leads:
            run.begin(candidates["gentle"].plan.record(run.path, {}), TUNED_FILES)  # so that the folder is a run's
        tried = trial_plans({strength: candidate.plan for strength, candidate in candidates.items()})
        trials = {name: self._trial(name, candidates[name]._replace(plan=plan), run) for name, plan in tried.items()}
        strength = winner(trials)
        plan = candidates[strength].plan
        if self.ranks.leads:
            log.info(f"The better strength is {strength}, since {trials_text(trials, plan.selected_by)}.")
        whole_trial = trial_folder(run.workplace, strength) if tried[strength].key == plan.key else None
        return candidates[strength]._replace(plan=replace(plan, trials=trials)), whole_trial

    def _trial(self, strength: str, candidate: Candidate, run: RunWriter) -> float | None:
        """The best validation figure of a trial's start and epochs, or None if it diverges."""
        trial = RunWriter(trial_folder(run.workplace, strength), overwrite=True)
        with trial if self.ranks.leads else nullcontext():
            if self.ranks.leads:
                trial.discard_if_code_changed(candidate.plan.key)
            state = self.run(candidate, trial, f"Trying {strength}").state
        return None if state.failure else state.best_score

    def _begin(self, candidate: Candidate, learner: Learner, batches: PhotoBatches, trial: Path | None) -> None:
        """Bring every rank to the same state: a checkpoint's, or a new one with any first head."""
        ranks = self.ranks
        state = learner.state
        run = learner.run
        is_resumed = ranks.from_lead(ranks.leads and learner.begin(ranks=ranks.count, **candidate.choices.as_json()))
        if not is_resumed and not learner.plan.has_start:
            return
        if not is_resumed:
            if trial and ranks.leads:
                state.restore(read_checkpoint(trial), learner.plan.steps)
                run.restart_history(state.history)
            elif not trial:
                self._take_first_head(candidate, learner, batches)
            if ranks.leads:
                run.checkpoint(state.checkpoint())
                discard_trials(run.workplace)
            ranks.tell_all()
        if not ranks.leads:
            state.restore(read_checkpoint(run.workplace), learner.plan.steps)
        ranks.tell_all()  # so that none reads a checkpoint which rank 0 has gone on to delete

    def _take_first_head(self, candidate: Candidate, learner: Learner, batches: PhotoBatches) -> None:
        if self.ranks.leads:
            first = self.lent_head or self._frozen_head(candidate)
            learner.head.load_state_dict(first.state_dict(), strict=False)  # but for a tuned cutoff
            learner.state.earlier_epochs = first.epochs_done
        self.ranks.tell_all()  # the others wait here for as long as that takes, since NCCL would give up
        if learner.plan.settings.warm_start:
            features = batches.first_validation_features()
            if self.ranks.leads:
                learner.validate_start(features)

    def _frozen_head(self, candidate: Candidate) -> Head:
        plan, backbone, choices = candidate
        if choices not in self._frozen_heads:
            self._frozen_heads[choices] = frozen_head(plan, backbone, choices.recipe, str(self.ranks.device))
        return self._frozen_heads[choices]


def tune(learner: Learner, batches: PhotoBatches, title: str = "Fine-tuning") -> None:
    """Train to the end, from wherever the learner stands."""
    state = learner.state
    ranks = batches.ranks
    trainer = Trainer([state], batches)
    batches.open(state, learner.run.path)

    def photos_done() -> int:
        return state.epoch * batches.examples + min(state.step * state.settings.batch_size, batches.examples)

    def after_step() -> None:
        bar.update(photos_done() - bar.n)
        state.seconds = time.monotonic() - began
        if ranks.leads and learner.run.checkpoint_is_due(_CHECKPOINT_INTERVALS):
            trainer.note_progress()
            learner.run.checkpoint(state.checkpoint())

    began = time.monotonic() - state.seconds
    total = state.settings.epochs * batches.examples
    with closing(batches), progress(title, total, "img", photos_done()) as bar:
        while not state.done:
            (losses,) = trainer.train_epoch(after_step)
            with trainer.averaged():
                features = batches.validation_features()
                if ranks.leads:
                    learner.end_epoch(losses, features)
            state.history, state.start, state.failure = ranks.from_lead([state.history, state.start, state.failure])
            if state.history:
                bar.set_postfix_str(f"val {state.selected_by} {100 * state.history[-1][state.selected_by]:.1f}")
