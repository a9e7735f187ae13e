"""The loop that trains heads on cached features: an epoch, its validation, and a checkpoint or the end."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from pairspace.heads.kgsp import KGSP
from pairspace.runs.record import Figures
from pairspace.runs.scores import Features, ProductScores
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.train.batches import FeatureBatches, TrainingFeatures
from pairspace.train.learner import Learner
from pairspace.train.trainer import Trainer

log = logging.getLogger(__name__)

_MOST_VALUES = 1 << 26  # in a layer's output, when a stack is validated as a whole


class Training:
    """One learner, or a stack of them, from its beginning or its checkpoint.

    Of learners that differ only in how they score, one leads and takes the steps, and the others follow its weights.
    Each is left with a checkpoint after this `share` of its epochs, unless it is done by then.
    """

    def __init__(
        self, learners: Sequence[Learner], features: TrainingFeatures, bar: tqdm, cuda_graph: bool, share: float = 1.0
    ) -> None:
        self.features = features
        self.bar = bar
        self.cuda_graph = cuda_graph and learners[0].head.capturable
        self.share = share
        for learner in learners:
            if features.standardise:
                learner.head.standardise.load_state_dict(features.standardise.state_dict())
            learner.begin()
            self._shorten_bar(min(learner.state.epoch, learner.plan.settings.epochs))
        # Those with the same batches stand side by side.
        self.learners = sorted(learners, key=lambda learner: learner.state.epoch_seeds())
        self._new_trainer()
        if self.trainer and self.trainer.scheduler and self.cuda_graph and features.device.type == "cuda":
            log.info("A CUDA graph would fix the learning rate, so runs with a schedule or a warm-up take none.")

    @property
    def done(self) -> bool:
        return not self.learners

    def run(self) -> None:
        while not self.done:
            losses = self.train_epoch()
            self.end_epoch(losses)

    def train_epoch(self, after_step: Callable[[], None] | None = None) -> list[Figures]:
        """Each leader's mean losses. It writes no file and calls no callback, so another thread may run it."""
        began = time.monotonic()
        if self.trainer:
            losses = self.trainer.train_epoch(after_step)
        else:
            (learner,) = self.learners
            with seeded(learner.plan.settings.seed, learner.device):
                learner.head.memorise(self.features.train)
            losses = [{"loss": 0.0}]
        self._count_time(began)
        return losses

    def end_epoch(self, losses: Sequence[Figures]) -> None:
        """Validate each learner, and let go of those that are done."""
        began = time.monotonic()
        if self.trainer:
            with self.trainer.averaged():
                self._lead_followers()
                for (leader, *followers), loss, scored in zip(self.families, losses, self._validation(), strict=True):
                    leader.end_epoch(loss, scored)
                    for follower in followers:
                        follower.end_epoch(loss, self.features.held_out.validation)
            self._lead_followers()
        else:
            self.learners[0].end_epoch(losses[0], self.features.held_out.validation)
        self._count_time(began)
        best = max(learner.state.best_score for learner in self.learners)
        self.bar.set_postfix_str(f"best val {self.learners[0].plan.selected_by} {100 * best:.1f}", refresh=False)
        self.bar.update(len(self.learners))

        going_on = [learner for learner in self.learners if not self._leave(learner)]
        if len(going_on) < len(self.learners):  # they go on in a smaller stack
            self.learners = going_on
            self._new_trainer()
        for learner in self.learners:
            if learner.run.checkpoint_is_due():
                learner.run.checkpoint(learner.state.checkpoint())

    def _new_trainer(self) -> None:
        families = defaultdict(list)
        for learner in self.learners:
            families[learner.plan.training_key, learner.state.epoch].append(learner)
        self.families = list(families.values())  # each is a leader, and then its followers
        self.trainer: Trainer | None = None
        if self.learners and self.learners[0].head.learns:
            states = [family[0].state for family in self.families]
            batches = FeatureBatches(self.features, states[0].settings, len(states))
            self.trainer = Trainer(states, batches, self.cuda_graph)

    @torch.no_grad()
    def _lead_followers(self) -> None:
        for leader, *followers in self.families:
            for follower in followers:
                follower.state.follow(leader.state)
                follower.head.epochs_done = leader.head.epochs_done

    def _count_time(self, began: float) -> None:
        """The heads of a stack share its time."""
        seconds = (time.monotonic() - began) / len(self.families)
        for learner in self.learners:
            learner.state.seconds += seconds

    def _leave(self, learner: Learner) -> bool:
        """Store the run if it is done, or its checkpoint if it has had its share, and say whether either is so."""
        state = learner.state
        last_epoch = epochs_at(self.share, state.settings)
        if learner.has_failed:
            learner.fail()
        elif state.done:
            learner.finish(self.features.held_out)
        elif self.share < 1 and state.epoch >= last_epoch:
            learner.pause()
        else:
            if state.epoch >= last_epoch:
                self._shorten_bar(-1)  # it still rises, and gets another
            return False
        self._shorten_bar(max(0, last_epoch - state.epoch - bool(state.failure)))
        return True

    @torch.no_grad()
    def _validation(self) -> Sequence[Features | ProductScores]:
        """For each leader, the features to score; or its scores, where one product can give those of all."""
        assert self.trainer is not None
        features = self.features.held_out.validation
        leaders = [family[0] for family in self.families]
        first = leaders[0]
        heads = len(leaders)
        if first.plan.head_code or not isinstance(first.head, KGSP) or not isinstance(features, Tensor):
            return [features] * heads
        widest = max(len(weight) for weight in first.head.parameters())
        temperatures = {learner.head.options.temperature for learner in leaders}
        if len(temperatures) > 1 or heads * widest * len(features) > _MOST_VALUES:
            return [features] * heads
        inputs = self.features.validation_inputs
        with true_float32():
            scores = self.trainer.head.eval().probabilities(inputs[None] if heads > 1 else inputs)
        states, objects = (part.reshape(heads, len(inputs), -1).cpu().numpy() for part in scores)
        return list(map(ProductScores, states, objects, [leader.head.logarithms for leader in leaders]))

    def _shorten_bar(self, epochs: int) -> None:
        """Take epochs that need no training from the total, so that the rate and the time left stay true."""
        self.bar.total = (self.bar.total or 0) - epochs


def epochs_at(share: float, settings: Settings) -> int:
    return math.ceil(round(share * settings.epochs, 6))
