"""Training a list of runs to their ends, stacked where that is quicker."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from tqdm import tqdm

from pairspace.features import Cache
from pairspace.heads import Batch, Head, find_head
from pairspace.runs.run import build_head
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import random_states, seeded
from pairspace.storage.files import sole_writer
from pairspace.train.examples import Examples, load_examples
from pairspace.train.plan import Plan
from pairspace.train.stack import Stack
from pairspace.train.trainee import Trainee

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0
# Heads that differ only in these settings have one shape and one way of computing their loss.
_FREE_IN_A_STACK = {
    *("lr", "weight_decay", "dropout", "temperature", "seed", "epochs", "patience"),
    *("feasibility", "threshold", "mask_seen"),
}
_DECIDE_THE_EXAMPLES = ("layers", "augment", "standardise", "power", "window", "fold")
# How many parameters a stack may have. On a CPU, larger heads fill the cores alone and only crowd the cache.
_STACK_PARAMETERS = {"cpu": 1_000_000, "gpu": 64_000_000}
_STACK_HEADS = 128  # each holds a lock, and so an open file


def fit(
    cache: Cache,
    plans: Mapping[Path, Plan],
    device: str = "auto",
    cuda_graph: bool = True,
    stack: bool = True,
    lock: bool = False,
) -> None:
    """Train each plan into its folder, going on from a checkpoint of the same plan if one is there.

    `lock` is for a caller that does not hold those folders itself.
    """
    place = choose_device(device)
    by_examples = defaultdict(list)
    for folder, plan in plans.items():
        shared = (getattr(plan.settings, name) for name in _DECIDE_THE_EXAMPLES)
        by_examples[plan.inputs.get("partial"), plan.settings.window and plan.settings.batch_size, *shared].append(
            folder
        )

    with progress("Training", sum(plan.settings.epochs for plan in plans.values()), "epoch") as bar:
        for folders in by_examples.values():
            examples = load_examples(cache, plans[folders[0]], place)
            for group in _stacks({folder: plans[folder] for folder in folders}, place, stack):
                with ExitStack() as locks:
                    for folder in group if lock else ():
                        locks.enter_context(sole_writer(folder))
                    trainees = [_begun(Trainee(plans[folder], folder, place), examples) for folder in group]
                    _shorten(bar, sum(trainee.epoch for trainee in trainees))
                    if trainees[0].head.learns:
                        _train_together(trainees, examples, cuda_graph, bar)
                    else:
                        _memorise(trainees[0], examples, bar)
            del examples  # before the next are loaded


def _begun(trainee: Trainee, examples: Examples) -> Trainee:
    if examples.standardise:
        trainee.head.standardise.load_state_dict(examples.standardise.state_dict())
    trainee.begin()
    return trainee


def _stacks(plans: Mapping[Path, Plan], device: torch.device, stack: bool) -> Iterator[list[Path]]:
    alike = defaultdict(list)
    for folder, plan in sorted(plans.items(), key=lambda item: item[1].settings.seed):
        shape = tuple(value for name, value in plan.settings.as_dict().items() if name not in _FREE_IN_A_STACK)
        alike[shape].append(folder)
    for folders in alike.values():
        size, plan = 1, plans[folders[0]]
        if stack and len(folders) > 1 and find_head(plan.settings.head).stackable and not plan.settings.window:
            head = build_head(plan.task, plan.settings)
            room = _STACK_PARAMETERS["cpu" if device.type == "cpu" else "gpu"]
            size = min(max(1, room // sum(weight.numel() for weight in head.parameters())), _STACK_HEADS)
            size = 1 if plan.head_code and _draws_globally(head) else size
        yield from (folders[start : start + size] for start in range(0, len(folders), size))


def _draws_globally(head: Head) -> bool:
    """Whether its loss uses stock dropout or the like. In a stack, such draws would depend on the other heads."""
    labels = torch.zeros(2, dtype=torch.long)
    with seeded(0):
        before = random_states()
        head.loss(Batch(torch.ones(2, head.task.width), labels, labels))
        return random_states() != before


def _train_together(trainees: Sequence[Trainee], examples: Examples, cuda_graph: bool, bar: tqdm) -> None:
    saved = time.monotonic()
    while trainees:
        stack = Stack(trainees, examples, cuda_graph)
        while not any(trainee.done for trainee in trainees):
            if time.monotonic() - saved >= CHECKPOINT_SECONDS:
                for trainee in trainees:
                    trainee.save_checkpoint()
                saved = time.monotonic()
            stack.close_epoch(stack.train_epoch())
            best = max((score for trainee in trainees for score in trainee.scores), default=0)
            bar.set_postfix_str(f"best val {trainees[0].plan.criterion} {100 * best:.1f}", refresh=False)
            bar.update(len(trainees))
        for trainee in trainees:
            if trainee.done:
                trainee.finish()
                _shorten(bar, trainee.settings.epochs - trainee.epoch - bool(trainee.failure))
        trainees = [trainee for trainee in trainees if not trainee.done]
        del stack  # before the next is built


def _memorise(trainee: Trainee, examples: Examples, bar: tqdm) -> None:
    with seeded(trainee.settings.seed, trainee.device):
        trainee.head.memorise(examples.train)
    trainee.close_epoch(0.0, examples.val_features)
    trainee.finish()
    bar.update()


def _shorten(bar: tqdm, epochs: int) -> None:
    """Epochs that need no training leave the total, so that the rate and the time left stay true."""
    bar.total = (bar.total or 0) - epochs
