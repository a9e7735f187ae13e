"""A cache's features on the device, as the batches of a trainer: all at once, or a window of them at a time."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.features.layers import CHUNK_ROWS, count_views
from pairspace.heads import Batch, Head, find_head
from pairspace.heads.base import loss_terms, with_partners
from pairspace.heads.registry import BUILT_IN
from pairspace.heads.standardise import Standardise, layer_gains
from pairspace.runs.scores import held_out_features
from pairspace.runtime.hardware import PRECISIONS, keep_freed_memory, training_precision
from pairspace.runtime.progress import progress
from pairspace.runtime.seeding import seeded
from pairspace.runtime.threads import core_count, read_ahead
from pairspace.settings import Settings
from pairspace.storage.files import is_url
from pairspace.train.partners import draw_partners
from pairspace.train.plan import Plan
from pairspace.train.state import TrainingState
from pairspace.train.trainer import Loss
from pairspace.train.validation import HeldOut

log = logging.getLogger(__name__)

Window = tuple[np.ndarray, np.ndarray]  # rows of the cache, and the view of each


class TrainingFeatures:
    """The features that runs share. `train` holds every photo's plain view, then every first augmented view, and so on.

    Those are already standardised, if the settings ask for that. `held_out` has features as the cache has them.
    """

    def __init__(self, cache: Cache, plan: Plan, device: torch.device) -> None:
        keep_freed_memory()
        self.cache = cache
        self.dataset = plan.dataset
        self.settings = settings = plan.settings
        self.task = plan.task
        self.device = device
        head = find_head(settings.head)
        self.rows = plan.rows if head.needs_training_photos else np.empty(0, int)
        self.views = 1 + count_views(cache.widths, settings.layers) if settings.augment else 1
        loaded = self._first_load()
        validation = held_out_features(cache, settings.layers, plan.dataset.rows("val"), device)
        self.held_out = HeldOut.of(plan, loaded.features[: len(self.rows)], validation)
        self.train = loaded.map(lambda column: column.to(device))
        self.standardise = None
        shapes = cache.shapes_of(settings.layers)
        if settings.standardise:
            self.standardise = Standardise(plan.task.width, settings.power)
            self.standardise.fit_in_place(self.train.features[: len(self.rows)], shapes)
            self.standardise.in_place(self.train.features[len(self.rows) :])
        elif head.learns and (layer_gains(loaded.features, shapes) != 1).any():
            log.warning(
                f"The features of {cache.path} are too small or too large to learn well from. Add --standardise."
            )

    @cached_property
    def validation_inputs(self) -> Tensor:
        """The validation features, standardised once for all epochs and heads."""
        features = self.held_out.validation[:]
        if self.standardise:
            features = features.clone()
            self.standardise.in_place(features)
        return features

    def shuffled(self, seeds: Sequence[int], batch_size: int, partners: Sequence[str] = ()) -> Iterator[Tensor]:
        """Each step's [seeds, photos] rows of `train`. Every photo comes once, in one of its views.

        With `partners` there is one seed, and each kind of partner has a further line under that of the photos.
        """
        count = len(self.rows)
        orders = {}
        for seed in set(seeds):
            rng = np.random.default_rng(seed)
            order = rng.permutation(count) + count * rng.integers(self.views, size=count)
            orders[seed] = without_lone_photo(order, batch_size)
        order = np.stack([orders[seed] for seed in seeds])
        if partners:
            order = self._add_partners(order[0], self.rows, partners, seeds[0])
        yield from self._on_device(order).split(batch_size, dim=1)

    def batch(self, rows: Tensor) -> Batch:
        """The batch of [..., photos] rows of `train`."""
        return self.train.map(lambda column: column.index_select(0, rows.flatten()).unflatten(0, rows.shape))

    def _add_partners(self, order: np.ndarray, held: np.ndarray, kinds: Sequence[str], seed: int) -> np.ndarray:
        """[1 + kinds, photos]: an order of the `held` rows of the cache, over their partners in the same views."""
        partners = draw_partners(self.dataset.states[held], self.dataset.objects[held], kinds, seed)
        views, places = np.divmod(order, len(held))
        return np.vstack([order, partners[:, places] + views * len(held)])

    def _first_load(self) -> Batch:
        return self._read(np.tile(self.rows, self.views), np.arange(self.views).repeat(len(self.rows)))

    def _read(self, rows: np.ndarray, views: np.ndarray, out: np.ndarray | None = None) -> Batch:
        """These rows of the cache, each in its view. `views` must be sorted."""
        features = np.empty((len(rows), *self.task.shape), np.float32) if out is None else out[: len(rows)]
        for view, start, count in zip(*np.unique(views, return_index=True, return_counts=True), strict=True):
            part = slice(start, start + count)
            self.cache.features(self.settings.layers, rows[part], view, out=features[part])
        states = torch.from_numpy(self.dataset.states[rows]).long()
        objects = torch.from_numpy(self.dataset.objects[rows]).long()
        places = torch.from_numpy(np.searchsorted(self.rows, rows))
        return Batch(torch.from_numpy(features), states, objects, places, self.task.layers)

    def _on_device(self, rows: np.ndarray) -> Tensor:
        if self.device.type == "cuda":
            return torch.from_numpy(rows).pin_memory().to(self.device, non_blocking=True)
        return torch.from_numpy(rows).to(self.device)


class WindowedFeatures(TrainingFeatures):
    """For a cache larger than memory. Chunks come in a random order, and the rows of each window are shuffled.

    `train` holds the window in hand, from which any partners come. Standardising goes by one fixed window.
    """

    def shuffled(self, seeds: Sequence[int], batch_size: int, partners: Sequence[str] = ()) -> Iterator[Tensor]:
        (seed,) = seeds  # heads with different orders could not share a window
        rng = np.random.default_rng(seed)
        with closing(self._read_windows(self._windows(rng))) as windows:
            for window in windows:
                count = len(window.features)
                rows = self.rows[np.asarray(window.rows)]
                for name in ("features", "states", "objects", "rows"):
                    getattr(self.train, name)[:count] = getattr(window, name)  # a CUDA graph reads a fixed address
                del window
                if self.standardise:
                    self.standardise.in_place(self.train.features[:count])
                order = without_lone_photo(rng.permutation(count), batch_size)
                order = self._add_partners(order, rows, partners, seed) if partners else order[None]
                yield from self._on_device(order).split(batch_size, dim=1)

    def _read_windows(self, windows: Sequence[Window]) -> Generator[Batch, None, None]:
        """A thread reads ahead, unless training takes every core: its threads would wait for the one displaced."""
        if self.device.type != "cpu" or is_url(self.cache.path) or core_count() > torch.get_num_threads():
            return read_ahead(lambda window: self._read(*window), windows)
        return self._read_in_place(windows)

    def _read_in_place(self, windows: Sequence[Window]) -> Generator[Batch, None, None]:
        """The disk fetches the next window while the head trains on this one."""
        for number, window in enumerate(windows):
            batch = self._read(*window, out=self.train.features.numpy())
            if number + 1 < len(windows):
                rows, views = windows[number + 1]
                for view in np.unique(views):
                    self.cache.prefetch(self.settings.layers, rows[views == view], view)
            yield batch

    def _first_load(self) -> Batch:
        rows, views = self._windows(np.random.default_rng(0))[0]
        return self._read(rows, np.zeros_like(views))

    def _windows(self, rng: np.random.Generator) -> list[Window]:
        """An epoch's windows. All but the last hold whole batches."""
        chunks = self.rows // CHUNK_ROWS
        chunk_count = chunks[-1] + 1
        order = np.argsort(rng.permutation(chunk_count)[chunks], kind="stable")
        rows = self.rows[order]
        views = rng.integers(self.views, size=chunk_count, dtype=np.int8)[chunks[order]]
        batch_size = self.settings.batch_size
        size = max(1, (self.settings.window or 0) // batch_size) * batch_size
        windows = []
        for start in range(0, len(rows), size):
            by_view = start + np.argsort(views[start : start + size], kind="stable")
            windows.append((rows[by_view], views[by_view]))
        return windows


def load_features(cache: Cache, plan: Plan, device: torch.device) -> TrainingFeatures:
    return (WindowedFeatures if plan.settings.window else TrainingFeatures)(cache, plan, device)


class FeatureBatches:
    """The batches of one head, or of a stack of this many `heads`. A step's inputs are rows of the features."""

    def __init__(self, features: TrainingFeatures, settings: Settings, heads: int = 1) -> None:
        self.features = features
        self.settings = settings
        self.heads = heads
        self.device = features.device
        self.dtype = PRECISIONS[training_precision(settings.precision, self.device)]
        self.examples = len(features.rows)
        self.steps = -(-self.examples // settings.batch_size)

    def epoch(self, head: Head, states: Sequence[TrainingState]) -> Generator[Tensor, None, None]:
        order_seeds, noise_seeds = zip(*(state.epoch_seeds() for state in states), strict=True)
        head.noise.seed(noise_seeds, self.device)
        head.epochs_done = states[0].epoch
        with ExitStack() as during:
            if not is_self_contained(self.settings):
                for state in states:
                    begin_epoch(state, self.device)
                during.enter_context(seeded(noise_seeds[0], self.device))
            bar = during.enter_context(progress("This epoch", self.steps, "step", inner=True))
            for rows in self.features.shuffled(_shared(order_seeds), self.settings.batch_size, head.needs_partners):
                yield rows.flatten() if self.heads == 1 else rows
                bar.update()

    def loss(self, head: Head, rows: Tensor) -> Loss:
        batch = with_partners(self.features.batch(rows), head.needs_partners)
        if rows.ndim == 2:  # a shared batch's features stay shared, and its labels are repeated for each head
            labels = batch._replace(features=batch.states)
            repeated = labels.map(lambda column: column.repeat_interleave(self.heads // len(rows), dim=0))
            batch = repeated._replace(features=batch.features)
        with torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False):
            terms = loss_terms(head, batch)
        return Loss(terms["loss"].sum(), terms, batch.states.shape[-1])


def begin_epoch(state: TrainingState, device: torch.device) -> None:
    """Tell a head that an epoch begins."""
    assert isinstance(state.head, Head)
    state.head.epochs_done = state.earlier_epochs + state.epoch
    with seeded(state.epoch_seeds()[0], device):
        state.head.begin_epoch(state.head.epochs_done)


def without_lone_photo(order: np.ndarray, batch_size: int) -> np.ndarray:
    """An epoch's order, in which a last batch of one photo gets the first again, since a batch norm needs two."""
    if len(order) % batch_size == 1:
        return np.append(order, order[0])
    return order


def is_self_contained(settings: Settings) -> bool:
    """Whether a run's epochs touch no global state, such as a random generator, so that any thread may run them."""
    head = find_head(settings.head)
    return head in BUILT_IN and head.stackable and not settings.window


def _shared(seeds: Sequence[int]) -> Sequence[int]:
    """Each seed once if all are shared by as many heads, which then share their batches; else one for each head."""
    distinct = list(dict.fromkeys(seeds))
    repeats = len(seeds) // len(distinct)
    if list(seeds) == [seed for seed in distinct for _ in range(repeats)]:
        return distinct
    return seeds
