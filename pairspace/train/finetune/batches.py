"""Fine-tuning's batches of pixels. Each is a pure function of its place in the run."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import RandomResizedCrop

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.extract.images import UnreadablePhoto, load_pixels, open_rgb
from pairspace.runtime.loader import load_batches
from pairspace.settings import Settings
from pairspace.train.trainee import derive_seeds

_CROPS = {"imagenet": (0.08, 4 / 3), "mild": (0.6, 1.15)}  # the least area, and the most stretch


class PhotoBatch(NamedTuple):
    pixels: Tensor  # [images, height, width, 3] uint8
    states: Tensor
    objects: Tensor
    share: float  # of the whole batch, which ranks divide


class PhotoBatches:
    """Each epoch's training batches and then its validation batches, so that decoding never pauses."""

    def __init__(
        self, dataset: Dataset, settings: Settings, preprocessing: Preprocessing, rank: int = 0, ranks: int = 1
    ) -> None:
        self.dataset, self.settings, self.preprocessing = dataset, settings, preprocessing
        self.rank, self.ranks = rank, ranks
        self.train_rows, self.val_rows = dataset.rows("train"), dataset.rows("val")
        self.train_steps, self.val_steps = (
            -(-len(rows) // settings.batch_size) for rows in (self.train_rows, self.val_rows)
        )
        self.per_epoch = self.train_steps + self.val_steps
        self.views = 1 if settings.crops == "none" else settings.views or 0  # of each photo; 0 if they never recur
        self.known_from = (settings.epochs, settings.epochs)  # epochs from which training and validation need no pixels

    def __len__(self) -> int:
        return self.settings.epochs * self.per_epoch

    def load(self, indices: range, workers: int, device: torch.device) -> Iterator[PhotoBatch]:
        for index, (pixels, problem) in zip(indices, load_batches(self.decode, indices, workers, device), strict=True):
            if problem:
                raise PairspaceError(f"{problem}. Mend it, or pass --skip-unreadable.")
            rows, share = self.rows(index)
            states = torch.from_numpy(self.dataset.states[rows]).long()
            objects = torch.from_numpy(self.dataset.objects[rows]).long()
            yield PhotoBatch(pixels, states, objects, share)

    def decode(self, index: int) -> tuple[np.ndarray, str]:
        """A batch's pixels, and any problem: an exception from a worker process would come wrapped in its traceback."""
        (epoch, step), (rows, _), seed = divmod(index, self.per_epoch), self.rows(index), self.settings.seed
        training, problem = step < self.train_steps, ""
        decoded = rows[:0] if epoch >= self.known_from[not training] else rows
        pixels = np.zeros((len(decoded), *self.preprocessing.size[::-1], 3), np.uint8)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seeds(seed, epoch, step + 1)[0] ^ self.rank)
            for place, row in enumerate(decoded):
                if self.views:
                    torch.default_generator.manual_seed(derive_seeds(seed, epoch % self.views, row)[0])
                path = self.dataset.root / self.dataset.images[row]
                try:
                    pixels[place] = self._augmented(path) if training else load_pixels(path, self.preprocessing)
                except UnreadablePhoto as error:
                    problem = f"{path} cannot be read: {error}"
        return pixels, problem

    def rows(self, index: int) -> tuple[np.ndarray, float]:
        """This rank's rows of a batch, and their share of it."""
        (epoch, step), size = divmod(index, self.per_epoch), self.settings.batch_size
        if step < self.train_steps:
            order = np.random.default_rng(derive_seeds(self.settings.seed, epoch)[0]).permutation(self.train_rows)
            whole = order[step * size :][:size]
        else:
            whole = self.val_rows[(step - self.train_steps) * size :][:size]
        own = whole[self.rank :: self.ranks]
        return own if len(own) else whole[:1], len(own) / len(whole)  # every rank must take the step, if with no weight

    def pictures(self, index: int) -> np.ndarray:
        """Where views recur, a number for each picture of a batch, which is the same whenever its pixels are."""
        (epoch, step), rows = divmod(index, self.per_epoch), self.rows(index)[0]
        if step >= self.train_steps:
            return np.searchsorted(self.val_rows, rows)
        return len(self.val_rows) + epoch % self.views * len(self.train_rows) + np.searchsorted(self.train_rows, rows)

    def _augmented(self, path: Path) -> np.ndarray:
        preprocessing, crops = self.preprocessing, self.settings.crops
        if crops == "none":
            return load_pixels(path, preprocessing)
        image = open_rgb(path, preprocessing.draft_side and 2 * preprocessing.draft_side)
        top, left, height, width = RandomResizedCrop.get_params(image, *crop_ranges(image.size, preprocessing, crops))
        image = image.resize(preprocessing.size, preprocessing.resampling, (left, top, left + width, top + height))
        return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if torch.rand(()) < 0.5 else image)


def crop_ranges(photo: tuple[int, int], preprocessing: Preprocessing, crops: str) -> tuple[list[float], list[float]]:
    """Of a crop's area, as a share of the photo's, and of its aspect. Both lie about those of the plain view."""
    (least, stretch), (width, height) = _CROPS[crops], photo
    aspect = width / height if preprocessing.whole else 1.0
    most = 1.0 if preprocessing.whole or crops == "imagenet" else min(photo) / max(photo)
    return [least * most, most], [aspect / stretch, aspect * stretch]
