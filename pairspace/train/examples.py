"""A cache's training and validation images on the device: all at once, or a window of them at a time."""

import logging
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.features.cache import CHUNK_ROWS
from pairspace.features.layers import count_views
from pairspace.heads import Batch, find_head
from pairspace.heads.standardise import Standardise, layer_gains
from pairspace.runs.held_out import held_out_features
from pairspace.runtime.cores import core_count, read_ahead
from pairspace.runtime.hardware import keep_freed_memory
from pairspace.storage.files import is_url
from pairspace.train.calibrating import Reference
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)


class Examples:
    """`train` holds every image's plain view, then every image's first augmented view, and so on.

    Its features are already standardised, if the settings ask for that. `val_features` are as the cache has them.
    """

    def __init__(self, cache: Cache, plan: Plan, device: torch.device) -> None:
        keep_freed_memory()
        self.cache, self.dataset, self.settings, self.device = cache, plan.dataset, plan.settings, device
        wanted = None if find_head(plan.settings.head).needs_training_photos else 0
        self.rows, layers = plan.dataset.rows("train")[:wanted], plan.settings.layers
        self.views = 1 + (count_views(cache.widths, layers) if plan.settings.augment else 0)
        self.val_features = held_out_features(cache, layers, plan.dataset.rows("val"), device)
        self.shape = plan.task.shape
        first, widths = self._first_load(), [cache.shapes[layer][-1] for layer in layers]
        self.reference = Reference.of(plan, first.features[: len(self)], self.val_features)
        self.train, self.standardise = Batch(*(column.to(device) for column in first)), None
        if plan.settings.standardise:
            self.standardise = Standardise(plan.task.width, plan.settings.power).fit(
                self.train.features[: len(self)], widths
            )
            self.standardise.in_place(self.train.features)
        elif find_head(plan.settings.head).learns and (layer_gains(first.features, widths) != 1).any():
            log.warning(
                f"The features of {cache.path} are too small or too large to learn well from. Add --standardise."
            )

    def __len__(self) -> int:
        return len(self.rows)

    def epoch(self, seeds: Sequence[int], batch_size: int) -> Iterator[Tensor]:
        """Each step's [seeds, images] rows of `train`. Every image comes once, in one of its views."""
        orders = {}
        for seed in set(seeds):
            rng = np.random.default_rng(seed)
            orders[seed] = rng.permutation(len(self)) + len(self) * rng.integers(self.views, size=len(self))
        yield from self._on_device(np.stack([orders[seed] for seed in seeds])).split(batch_size, dim=1)

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is [..., images]."""
        return Batch(*(column.index_select(0, rows.flatten()).unflatten(0, rows.shape) for column in self.train))

    def _first_load(self) -> Batch:
        return self._read(np.tile(self.rows, self.views), np.arange(self.views).repeat(len(self)))

    def _read(self, rows: np.ndarray, views: np.ndarray, out: np.ndarray | None = None) -> Batch:
        """`views` must be sorted."""
        features = np.empty((len(rows), *self.shape), np.float32) if out is None else out[: len(rows)]
        for view, start, count in zip(*np.unique(views, return_index=True, return_counts=True), strict=True):
            self.cache.features(self.settings.layers, rows[start:][:count], view, out=features[start:][:count])
        states, objects = (torch.from_numpy(each[rows]).long() for each in (self.dataset.states, self.dataset.objects))
        return Batch(torch.from_numpy(features), states, objects)

    def _on_device(self, rows: np.ndarray) -> Tensor:
        if self.device.type == "cuda":
            return torch.from_numpy(rows).pin_memory().to(self.device, non_blocking=True)
        return torch.from_numpy(rows).to(self.device)


class WindowedExamples(Examples):
    """For a cache larger than memory. Chunks come in a random order, and the rows of each window are shuffled.

    `train` holds the window in hand. Standardising goes by one fixed window.
    """

    def epoch(self, seeds: Sequence[int], batch_size: int) -> Iterator[Tensor]:
        (seed,) = seeds  # heads with different orders could not share a window
        rng = np.random.default_rng(seed)
        with closing(self._read_windows(self._windows(rng))) as windows:
            for window in windows:
                count = len(window.features)
                for held, column in zip(self.train, window, strict=True):
                    held[:count] = column  # in place, since a CUDA graph reads from a fixed address
                del window, column
                if self.standardise:
                    self.standardise.in_place(self.train.features[:count])
                yield from self._on_device(rng.permutation(count)[None]).split(batch_size, dim=1)

    def _read_windows(self, windows: Sequence[tuple[np.ndarray, np.ndarray]]) -> Generator[Batch, None, None]:
        """A thread reads ahead, unless training takes every core: its threads would wait for the one displaced."""
        if self.device.type != "cpu" or is_url(self.cache.path) or core_count() > torch.get_num_threads():
            return read_ahead(lambda window: self._read(*window), windows)
        return self._read_in_place(windows)

    def _read_in_place(self, windows: Sequence[tuple[np.ndarray, np.ndarray]]) -> Generator[Batch, None, None]:
        """The disk fetches the next window while the head trains on this one."""
        for number, window in enumerate(windows):
            batch = self._read(*window, out=self.train.features.numpy())
            for rows, views in windows[number + 1 :][:1]:
                for view in np.unique(views):
                    self.cache.prefetch(self.settings.layers, rows[views == view], view)
            yield batch

    def _first_load(self) -> Batch:
        rows, views = self._windows(np.random.default_rng(0))[0]
        return self._read(rows, np.zeros_like(views))

    def _windows(self, rng: np.random.Generator) -> list[tuple[np.ndarray, np.ndarray]]:
        """Rows and their views. All but the last hold whole batches."""
        chunks, count = self.rows // CHUNK_ROWS, self.rows[-1] // CHUNK_ROWS + 1
        order = np.argsort(rng.permutation(count)[chunks], kind="stable")
        rows, views = self.rows[order], rng.integers(self.views, size=count, dtype=np.int8)[chunks[order]]
        size = max(1, (self.settings.window or 0) // self.settings.batch_size) * self.settings.batch_size
        by_view = (start + np.argsort(views[start:][:size], kind="stable") for start in range(0, len(rows), size))
        return [(rows[places], views[places]) for places in by_view]


def load_examples(cache: Cache, plan: Plan, device: torch.device) -> Examples:
    return (WindowedExamples if plan.settings.window else Examples)(cache, plan, device)
