"""Fine-tuning's batches of pixels. Each is a pure function of its place in the run."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import RandomResizedCrop

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.dataset import Dataset
from pairspace.extract.images import UnreadablePhoto, load_pixels, open_rgb
from pairspace.settings import Settings
from pairspace.train.trainee import derive_seeds

_AREAS, _ASPECTS = [0.08, 1.0], [3 / 4, 4 / 3]  # of a random crop, as in ImageNet's training


class PhotoBatch(NamedTuple):
    pixels: Tensor  # [images, height, width, 3] uint8
    states: Tensor
    objects: Tensor
    share: float  # of the whole batch, which ranks divide
    problem: str  # an exception from a worker process would come wrapped in its traceback


class PhotoBatches(torch.utils.data.Dataset):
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

    def __len__(self) -> int:
        return self.settings.epochs * self.per_epoch

    def __getitem__(self, index: int) -> PhotoBatch:
        epoch, step = divmod(index, self.per_epoch)
        size, seed, training = self.settings.batch_size, self.settings.seed, step < self.train_steps
        if training:
            order = np.random.default_rng(derive_seeds(seed, epoch)[0]).permutation(self.train_rows)
            whole = order[step * size :][:size]
        else:
            whole = self.val_rows[(step - self.train_steps) * size :][:size]
        own = whole[self.rank :: self.ranks]
        rows = own if len(own) else whole[:1]  # every rank must take the step, if with no weight
        pixels, problem = np.zeros((len(rows), *self.preprocessing.size[::-1], 3), np.uint8), ""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seeds(seed, epoch, step + 1)[0] ^ self.rank)
            for place, row in enumerate(rows):
                path = self.dataset.root / self.dataset.images[row]
                try:
                    pixels[place] = self._augmented(path) if training else load_pixels(path, self.preprocessing)
                except UnreadablePhoto as error:
                    problem = f"{path} cannot be read: {error}"
        labels = (torch.from_numpy(column[rows]).long() for column in (self.dataset.states, self.dataset.objects))
        return PhotoBatch(torch.from_numpy(pixels), next(labels), next(labels), len(own) / len(whole), problem)

    def _augmented(self, path: Path) -> np.ndarray:
        size, draft_side = self.preprocessing.size, self.preprocessing.draft_side
        image = open_rgb(path, draft_side and 2 * draft_side)
        top, left, height, width = RandomResizedCrop.get_params(image, _AREAS, _ASPECTS)
        image = image.resize(size, self.preprocessing.resampling, (left, top, left + width, top + height))
        return np.asarray(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if torch.rand(()) < 0.5 else image)
