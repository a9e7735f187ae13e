"""The training loop, for one run or for many."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from pairspace.features import Cache
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import seeded
from pairspace.settings import Settings
from pairspace.storage.files import sole_writer
from pairspace.train.examples import Examples, load_examples
from pairspace.train.optimiser import Schedule
from pairspace.train.plan import Plan
from pairspace.train.recording import Watch
from pairspace.train.stack import Stack, is_self_contained, stacks
from pairspace.train.trainee import Trainee
from pairspace.train.turns import Job, one_by_one, side_by_side

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0
_DECIDE_THE_EXAMPLES = ("layers", "augment", "standardise", "power", "window", "fold")


class Manner(NamedTuple):
    """How runs are trained. None of it changes their results by more than rounding."""

    device: str = "auto"
    cuda_graph: bool = True
    watch: Watch = Watch()
    stack: bool = True
    lock: bool = False  # for a caller that does not hold the runs' folders itself
    share: float = 1.0  # of their epochs, after which they are left with a checkpoint
    abreast: int = 1  # the runs that may share a CPU's cores. Finished ones count, so that resuming rounds alike.


def epochs_at(share: float, settings: Settings) -> int:
    return math.ceil(round(share * settings.epochs, 6))


def train_plans(cache: Cache, plans: Mapping[Path, Plan], manner: Manner) -> None:
    """Load the features that runs share, and train those runs a stack at a time. Nothing further sees the cache."""
    device, by_examples = choose_device(manner.device), defaultdict[object, dict[Path, Plan]](dict)
    for folder, plan in plans.items():
        shared = (getattr(plan.settings, name) for name in _DECIDE_THE_EXAMPLES)
        by_examples[plan.inputs.get("partial"), plan.settings.window and plan.settings.batch_size, *shared][folder] = (
            plan
        )
    if device.type == "cuda" and manner.cuda_graph and any(Schedule.of(plan.settings, 1) for plan in plans.values()):
        log.info("A CUDA graph would fix the learning rate, so runs with a schedule or a warm-up take none.")
    with progress("Training", sum(epochs_at(manner.share, plan.settings) for plan in plans.values()), "epoch") as bar:
        for sharing in by_examples.values():
            examples = load_examples(cache, next(iter(sharing.values())), device)
            _train_sharing(sharing, examples, manner, bar)
            del examples  # before the next are loaded


def _train_sharing(plans: Mapping[Path, Plan], examples: Examples, manner: Manner, bar: tqdm) -> None:
    def job(folders: list[Path]) -> Job:
        with ExitStack() as locks:
            for folder in folders if manner.lock else ():
                locks.enter_context(sole_writer(folder))
            yield from _train([Trainee(plans[each], each, examples.device) for each in folders], examples, manner, bar)

    groups = list(stacks(plans, examples.device, manner.stack))
    lanes = min(manner.abreast, torch.get_num_threads()) if examples.device.type == "cpu" and manner.stack else 1
    is_one_stack = len(groups) == 1 < len(plans)  # which fills the cores
    abreast = [each for each in groups if lanes > 1 and not is_one_stack and is_self_contained(plans[each[0]])]
    side_by_side(map(job, abreast), lanes)
    one_by_one(job(each) for each in groups if each not in abreast)


def _train(trainees: list[Trainee], examples: Examples, manner: Manner, bar: tqdm) -> Job:
    """Begin or resume; then for each epoch step, validate and keep."""
    for trainee in trainees:
        if examples.standardise:
            trainee.head.standardise.load_state_dict(examples.standardise.state_dict())
        trainee.begin(manner.watch)
        _shorten(bar, trainee.epoch)
    stack, saved = None, time.monotonic()
    while trainees:
        if (first := trainees[0]).head.learns:
            stack = stack or Stack(trainees, examples, manner.cuda_graph)
            stack.close_epoch((yield stack.train_epoch))
        else:
            with seeded(first.settings.seed, first.device):
                first.head.memorise(examples.train)
            first.close_epoch({"loss": 0.0}, examples.val_features)
        best = max((score for trainee in trainees for score in trainee.scores), default=0)
        bar.set_postfix_str(f"best val {first.selected_by} {100 * best:.1f}", refresh=False)
        bar.update(len(trainees))
        for trainee in [each for each in trainees if each.done or each.epoch >= epochs_at(manner.share, each.settings)]:
            trainee.finish(examples.reference) if trainee.done else trainee.pause()
            trainees.remove(trainee)
            _shorten(bar, epochs_at(manner.share, trainee.settings) - trainee.epoch - bool(trainee.failure))
            stack = None  # the others go on in a smaller one
        if time.monotonic() - saved >= CHECKPOINT_SECONDS:
            for trainee in trainees:
                trainee.save_checkpoint()
            saved = time.monotonic()


def _shorten(bar: tqdm, epochs: int) -> None:
    """Epochs that need no training leave the total, so that the rate and the time left stay true."""
    bar.total = (bar.total or 0) - epochs
