"""Training many plans at once: those with the same features share them, in stacks or on cores of their own."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from pairspace.errors import PairspaceError
from pairspace.features import Cache
from pairspace.heads import Batch, Head, find_head
from pairspace.runs.probe import same_losses
from pairspace.runs.writer import RunWriter, checkpoint_epoch
from pairspace.runtime.hardware import choose_device, torch_threads
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import random_states, seeded
from pairspace.settings import Trait, settings_with
from pairspace.train.batches import TrainingFeatures, is_self_contained, load_features
from pairspace.train.learner import Epoch, Learner
from pairspace.train.loop import Training, epochs_at
from pairspace.train.plan import Plan

# How many parameters a stack may have. On a CPU, larger heads fill the cores alone and only crowd the cache.
_MOST_PARAMETERS_ON_CPU = 1_000_000
_MOST_PARAMETERS_ON_GPU = 64_000_000
_MOST_HEADS = 128  # each holds a lock, and so an open file
_MOST_FOLLOWERS = 64  # with their leader, likewise

Plans = Mapping[Path, Plan]  # by the folder of each one's run


class TrainingOptions(NamedTuple):
    """How a sweep's runs are trained. None of it changes their results by more than rounding."""

    device: str = "auto"
    cuda_graph: bool = True
    stack: bool = True
    tensorboard: bool = False
    callback: Callable[[Epoch], object] | None = None
    share: float = 1.0  # of their epochs, after which they are left with a checkpoint
    most_workers: int = 1  # the runs that may share a CPU's cores. Finished ones count, so that resuming rounds alike.


def train_plans(cache: Cache, plans: Plans, options: TrainingOptions) -> None:
    """Load each set of features once, and train all the plans that read it."""
    device = choose_device(options.device)
    by_features: dict[object, dict[Path, Plan]] = defaultdict(dict)
    for folder, plan in plans.items():
        by_features[_features_key(plan)][folder] = plan
    epochs = sum(epochs_at(options.share, plan.settings) for plan in plans.values())
    with progress("Training", epochs, "epoch") as bar:
        for sharing in by_features.values():
            features = load_features(cache, next(iter(sharing.values())), device)
            _train_on(features, sharing, options, bar)
            del features  # before the next are loaded


def _features_key(plan: Plan) -> tuple[Any, ...]:
    settings = plan.settings
    deciding = [getattr(settings, name) for name in settings_with(Trait.FEATURES)]
    needs_training_photos = find_head(settings.head).needs_training_photos
    window_unit = settings.batch_size if settings.window else None
    return *deciding, plan.inputs.get("partial"), needs_training_photos, window_unit


def _train_on(features: TrainingFeatures, plans: Plans, options: TrainingOptions, bar: tqdm) -> None:
    def begin(folders: Sequence[Path], locks: ExitStack) -> Training:
        learners = []
        for folder in folders:
            run = locks.enter_context(RunWriter(folder, tensorboard=options.tensorboard))
            learners.append(Learner(plans[folder], run, features.device, options.callback))
        return Training(learners, features, bar, options.cuda_graph, options.share)

    families = _families(plans, features)
    leaders = {folder: plans[folder] for folder in families}
    most = max(1, _MOST_HEADS // max(map(len, families.values()))) if options.stack else 1
    stacked = stacks(leaders, features.device, most)
    groups = [[folder for leader in stack for folder in families[leader]] for stack in stacked]
    workers = min(options.most_workers, torch.get_num_threads())
    is_one_stack = len(groups) == 1 < len(leaders)  # which fills the cores
    if features.device.type == "cpu" and options.stack and workers > 1 and not is_one_stack:
        parallel = [folders for folders in groups if is_self_contained(plans[folders[0]].settings)]
        groups = [folders for folders in groups if folders not in parallel]
        _side_by_side(parallel, begin, workers)
    for folders in groups:
        with ExitStack() as locks:
            begin(folders, locks).run()


def _families(plans: Plans, features: TrainingFeatures) -> dict[Path, list[Path]]:
    """The runs that can share one training, since they differ only in how they score, by the first of each."""
    sharers = Counter(plan.training_key for plan in plans.values())
    by_training = defaultdict(list)
    for folder, plan in plans.items():
        may_share = find_head(plan.settings.head).learns and sharers[plan.training_key] > 1
        # Runs that were stopped at different epochs go on apart.
        by_training[(plan.training_key, checkpoint_epoch(folder)) if may_share else folder].append(folder)
    families = {}
    for folders in by_training.values():
        for start in range(0, len(folders), _MOST_FOLLOWERS):
            families[folders[start]] = folders[start : start + _MOST_FOLLOWERS]
        for folder in folders[1:]:
            _require_same_loss(plans[folders[0]], plans[folder], features.held_out.probe)
    return families


def _require_same_loss(first: Plan, second: Plan, probe: Batch) -> None:
    if first.head_code and not same_losses(first.build_head(), second.build_head(), probe):
        names = [name for name, value in first.settings.options.items() if second.settings.options[name] != value]
        raise PairspaceError(
            f"The head {first.settings.head} says that {' and '.join(names)} acts only in scoring, but its loss "
            "depends on that. Take `scoring=True` from the option."
        )


def _side_by_side(
    groups: Sequence[list[Path]], begin: Callable[[list[Path], ExitStack], Training], workers: int
) -> None:
    """Train each group on cores of its own, since a step is too short to divide well among them.

    Only the steps run on other threads, so files, callbacks and random generators are touched by this one alone.
    """
    waiting = deque(groups)
    running: deque[tuple[Training, ExitStack, Future[Any]]] = deque()
    stop = Event()

    def check_stop() -> None:
        if stop.is_set():
            raise CancelledError

    threads = torch.get_num_threads() // workers
    with ExitStack() as all_locks, torch_threads(threads), ThreadPoolExecutor(workers) as pool:
        try:
            while waiting or running:
                if waiting and len(running) < 2 * workers - 1:  # so that no worker waits for a validation
                    locks = all_locks.enter_context(ExitStack())
                    training = begin(waiting.popleft(), locks)
                else:
                    training, locks, epoch = running.popleft()
                    training.end_epoch(epoch.result())
                if training.done:
                    locks.close()
                else:
                    running.append((training, locks, pool.submit(training.train_epoch, check_stop)))
        finally:
            stop.set()


def stacks(plans: Plans, device: torch.device, most: int = _MOST_HEADS) -> Iterator[list[Path]]:
    """The runs, in groups of at `most` so many that are quicker together."""
    alike = defaultdict(list)
    for folder, plan in sorted(plans.items(), key=lambda item: item[1].settings.seed):
        free = settings_with(Trait.PER_HEAD)
        if not plan.head_code:
            free += find_head(plan.settings.head).stack_options
        alike[tuple(value for name, value in plan.settings.as_dict().items() if name not in free)].append(folder)
    for folders in alike.values():
        size = min(most, _stack_size(plans[folders[0]], device)) if min(most, len(folders)) > 1 else 1
        for start in range(0, len(folders), size):
            yield folders[start : start + size]


def _stack_size(plan: Plan, device: torch.device) -> int:
    head_class = find_head(plan.settings.head)
    if not head_class.stackable or head_class.needs_partners or plan.settings.window:
        return 1
    head = plan.build_head()
    if plan.head_code and _draws_globally(head):
        return 1
    room = _MOST_PARAMETERS_ON_CPU if device.type == "cpu" else _MOST_PARAMETERS_ON_GPU
    return max(1, room // sum(weight.numel() for weight in head.parameters()))


def _draws_globally(head: Head) -> bool:
    """Whether its loss uses stock dropout or the like. In a stack, such draws would depend on the other heads."""
    labels = torch.zeros(2, dtype=torch.long)
    with seeded(0):
        before = random_states()
        head.loss(Batch(torch.ones(2, *head.task.shape), labels, labels, labels, head.task.layers))
        return random_states() != before
