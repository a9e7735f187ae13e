"""One plan on its way to a run: it is begun or resumed, validated after each epoch, calibrated and stored."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.eval import Outcomes, paired_bootstrap
from pairspace.eval.inputs import InvalidScore
from pairspace.eval.result import Ranking
from pairspace.heads import Batch, Head
from pairspace.heads.pairs import blocks
from pairspace.runs.calibration import SCORES_AT_A_TIME, Novelty, ScoreSample, all_scores, pooled
from pairspace.runs.criteria import figures, is_benchmark
from pairspace.runs.probe import PROBE_PHOTOS, can_probe, take_probe
from pairspace.runs.provenance import index_tensors
from pairspace.runs.record import CALIBRATION, OWN_CACHE, PAIRS, PHOTOS, PROBE, WEIGHTS, Figures
from pairspace.runs.scores import Features, ProductScores, Scores, score_images
from pairspace.runs.writer import RunWriter, epoch_figures
from pairspace.runtime.hardware import training_precision, true_float32
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.storage.files import FINE_TUNED_FILE
from pairspace.train.plan import Plan
from pairspace.train.state import TrainingState, backbone_rates, head_rates

log = logging.getLogger(__name__)

_FILES = (WEIGHTS, PAIRS, PHOTOS, CALIBRATION, PROBE)
TUNED_FILES = (*_FILES, FINE_TUNED_FILE, OWN_CACHE)
_CHANCE_CHECK_EPOCH, _CHANCE_CHECK_STEPS = 5, 100  # training is not called at chance before both
_LEAST_CHANCE_PHOTOS = 30  # with fewer in validation, a head that has learnt can look like chance
# Every run of a sweep pays for its calibration, so that takes at most this many photos, scores and features' values.
_TRAINING_PHOTOS, _VALIDATION_PHOTOS = 1024, 512
_MOST_SCORES, _MOST_VALUES = 1 << 25, 1 << 25
_LEAST_PHOTOS = 32  # whatever that costs
_RESAMPLES = 200


class Epoch(NamedTuple):
    """What a callback is given when an epoch has been validated."""

    run: Path
    settings: Settings
    number: int  # from 1
    figures: dict[str, float]  # the training loss and its terms, and the validation figures as fractions


class HeldOut(NamedTuple):
    """What a run is validated and calibrated on. Runs on the same features share it."""

    validation: Features
    sample: Tensor  # the features of some of those photos
    truth: np.ndarray  # and their pair indices
    novelty: Novelty
    probe: Batch  # a few training photos, on the CPU

    @classmethod
    def of(cls, plan: Plan, training: Features, validation: Features) -> Self:
        """From features as the cache has them. With no training photos, half of the sample stands in for those."""
        room = _MOST_VALUES // math.prod(plan.task.shape)
        places = _spread(len(validation), min(_VALIDATION_PHOTOS, room, _MOST_SCORES // plan.dataset.seen.size))
        sample = validation[places]
        usual = training[_spread(len(training), min(_TRAINING_PHOTOS, room))]
        others = sample
        if not len(usual):
            usual = sample[::2]
            others = sample[1::2] if len(sample) > 1 else sample
        novelty = Novelty.of(pooled(usual).cpu(), pooled(others).cpu())
        truth = plan.dataset.true_pairs("val")[places]
        return cls(validation, sample, truth, novelty, _probe_batch(plan, training, validation))


class Learner:
    """A plan's head in training, with any backbone, and the writer of its run."""

    def __init__(
        self,
        plan: Plan,
        run: RunWriter,
        device: torch.device,
        callback: Callable[[Epoch], object] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        self.plan = plan
        self.run = run
        self.device = device
        self.callback = callback
        self.head = plan.build_head().to(device)
        rates = head_rates(self.head)
        if backbone:
            rates += backbone_rates(backbone, plan.settings)
        self.state = TrainingState(self.head, plan.settings, rates, plan.selected_by, backbone)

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
            needed = TUNED_FILES if "backbone" in self.state.model else _FILES
            self.run.begin(self.plan.record(self.run.path, environment), needed)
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
            entry = state.record_epoch(losses, validate(self.head, self.plan, features))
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
        head = plan.build_head().to(self.device)  # as the run will be opened: a stack may still hold the other
        head.load_state_dict(weights)
        head.epochs_done = state.earlier_epochs + state.best_epoch
        tuned = _tune(head, plan, held_out.validation)
        if tuned or not state.best_epoch:
            weights = head.state_dict()
            outcome["kept"] = state.best_entry | tuned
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
            CALIBRATION: _sample_scores(head, plan, held_out).tensors() | held_out.novelty.tensors(),
        }
        if plan.head_code and can_probe(head):
            on_cpu = plan.build_head()
            on_cpu.load_state_dict(weights)
            on_cpu.epochs_done = head.epochs_done
            files[PROBE] = take_probe(on_cpu, held_out.probe)
        self.run.finish(
            files,
            earlier_epochs=state.earlier_epochs,
            history=state.history,
            best_epoch=state.best_epoch,
            start=state.start,
            failure=state.failure,
            **outcome,
        )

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


def validate(head: Head, plan: Plan, features: Features | ProductScores) -> Figures:
    """The figures of an epoch's history, with validation's bias. Scores may stand for the features."""
    scores = features if isinstance(features, ProductScores) else score_images(head, features)
    ranking = _rank(scores, plan)
    found = figures(ranking.outcomes, plan.criterion, plan.exact)
    found["state_accuracy"] = ranking.state_accuracy
    found["object_accuracy"] = ranking.object_accuracy
    if plan.settings.select == "closed":
        closed = _rank(scores, plan, plan.dataset.closed_world("val"))
        found["closed_auc"] = figures(closed.outcomes, "auc", plan.exact)["auc"]
    found["bias"] = ranking.outcomes.best_bias() if plan.criterion == "auc" else 0.0
    return found


def _rank(scores: Scores, plan: Plan, world: np.ndarray | None = None) -> Ranking:
    """Rank the validation photos among the pairs of a world, by default all, that the plan's mask keeps."""
    seen = plan.dataset.seen
    candidates = world
    if plan.mask:
        candidates = plan.mask.kept(seen) if world is None else world & plan.mask.kept(seen)
    return scores.rank(plan.dataset.labels("val"), seen, candidates)


def _tune(head: Head, plan: Plan, features: Features) -> Figures:
    """The head's figures after its `choose_on_validation`, or none if that did not use validation.

    A mask that the head chooses is undone unless it clearly gains. The papers have no such test, so their recipe on
    their benchmarks has none.
    """
    trials: list[float] = []

    def score() -> float:
        trials.append(validate(head, plan, features)[plan.selected_by])
        return trials[-1]

    untuned = {name: buffer.clone() for name, buffer in head.named_buffers()}
    first_mask = head.own_mask()
    head.choose_on_validation(score)
    is_published = plan.recipe == "paper" and is_benchmark(plan.source.dataset.seen)
    if head.own_mask() != first_mask and not is_published:
        tuned = {name: buffer.clone() for name, buffer in head.named_buffers()}
        after = _rank(score_images(head, features), plan).outcomes
        head.load_state_dict(untuned, strict=False)
        if _clearly_gains(after, _rank(score_images(head, features), plan).outcomes, plan):
            head.load_state_dict(tuned, strict=False)
    return validate(head, plan, features) if trials else {}


def _clearly_gains(masked: Outcomes, unmasked: Outcomes, plan: Plan) -> bool:
    """Whether a mask that was chosen on validation gains more than its photos' noise and its risk to other pairs.

    A mask that just spares n unseen pairs rules out about one in n of the others, and that share of the figure.
    """

    def figure(outcomes: Outcomes) -> float:
        return figures(outcomes, plan.criterion, plan.exact)[plan.criterion]

    unseen_pairs = len(np.unique(plan.dataset.true_pairs("val")[~masked.is_seen]))
    _, least_gain, _ = paired_bootstrap([masked], [unmasked], figure, _RESAMPLES)
    return least_gain * unseen_pairs > figure(masked)


def _sample_scores(head: Head, plan: Plan, held_out: HeldOut) -> ScoreSample:
    features, truth = held_out.sample, held_out.truth
    seen = plan.dataset.seen.ravel()
    candidates = plan.mask.kept(plan.dataset.seen).ravel() if plan.mask else np.ones_like(seen)
    possible = candidates[truth]
    if possible.any() and not possible.all():  # a masked pair says nothing of the others
        features, truth = features[possible], truth[possible]
    samples = []
    with torch.no_grad(), true_float32(), seeded(plan.settings.seed, features.device):
        for block in blocks(len(truth), len(seen), SCORES_AT_A_TIME):
            scores = all_scores(head.eval(), features[block]).cpu().numpy()
            samples.append(ScoreSample.of(scores, truth[block], seen, candidates))
    return ScoreSample.joined(samples)


def _probe_batch(plan: Plan, training: Features, validation: Features) -> Batch:
    """The first few training photos, or validation photos if the head learns from none."""
    features, rows = (training, plan.rows) if len(training) else (validation, plan.dataset.rows("val"))
    places = np.arange(min(PROBE_PHOTOS, len(features)))
    states = torch.from_numpy(plan.dataset.states[rows[places]]).long()
    objects = torch.from_numpy(plan.dataset.objects[rows[places]]).long()
    return Batch(features[places].cpu(), states, objects)


def _spread(count: int, most: int) -> np.ndarray:
    """At most this many places, evenly spread over `count`."""
    return np.linspace(0, count - 1, min(max(most, _LEAST_PHOTOS), count)).astype(int)
