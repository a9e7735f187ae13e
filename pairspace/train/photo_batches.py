"""Photos as the batches of a trainer, through a backbone that learns. Each depends only on its place in the run."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pairspace.backbones.network import Normalise
from pairspace.backbones.pooling import pool, run_stages
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.dataset import Dataset
from pairspace.data.images import UnreadablePhoto
from pairspace.errors import PairspaceError
from pairspace.extract.images import load_pixels, open_rgb, resized
from pairspace.heads import Batch, Head, find_head
from pairspace.heads.base import loss_terms, with_partners
from pairspace.runtime.hardware import PRECISIONS, training_precision
from pairspace.runtime.loader import decoding_workers, load_batches
from pairspace.runtime.ranks import Ranks
from pairspace.runtime.seeding import seeded
from pairspace.runtime.threads import core_count
from pairspace.settings import Settings
from pairspace.shapes import joinable
from pairspace.train.batches import begin_epoch, without_lone_photo
from pairspace.train.frozen_stages import KeptMaps, freeze, last_frozen
from pairspace.train.partners import draw_partners
from pairspace.train.state import TrainingState, derive_seeds
from pairspace.train.trainer import Loss

_CROPS = {"imagenet": (0.08, 4 / 3), "mild": (0.6, 1.15)}  # the least area, and the most stretch


class PhotoBatch(NamedTuple):
    """One rank's part of a batch. Any partners follow the photos, one kind after another."""

    pixels: Tensor  # [photos, height, width, 3] uint8, or no rows if their maps are kept
    states: Tensor
    objects: Tensor
    rows: Tensor  # their places among the training photos
    pictures: np.ndarray | None  # where views recur, a number for each that is the same whenever its pixels are
    total: int  # the photos in the whole batch
    share: float  # of those


class PhotoStream:
    """Each epoch's training batches and then its validation batches, in one sequence, so that decoding never pauses."""

    def __init__(
        self, dataset: Dataset, settings: Settings, preprocessing: Preprocessing, rank: int = 0, ranks: int = 1
    ) -> None:
        self.dataset = dataset
        self.settings = settings
        self.preprocessing = preprocessing
        self.rank = rank
        self.ranks = ranks
        self.partners = find_head(settings.head).needs_partners
        self.train_rows = dataset.rows("train")
        self.val_rows = dataset.rows("val")
        self.train_steps = -(-len(self.train_rows) // settings.batch_size)
        self.val_steps = -(-len(self.val_rows) // settings.batch_size)
        self.per_epoch = self.train_steps + self.val_steps
        self.views = 1 if settings.crops == "none" else settings.views or 0  # of each photo; 0 if they never recur
        self.training_known_from = settings.epochs  # the epoch from which a batch needs no pixels
        self.validation_known_from = settings.epochs

    def __len__(self) -> int:
        return self.settings.epochs * self.per_epoch

    def load(self, indices: range, device: torch.device, workers: int | None = None) -> Iterator[PhotoBatch]:
        if workers is None:
            workers = core_count() // 8 if device.type == "cpu" else decoding_workers()  # a CPU's are the network's
        decoded = load_batches(self.decode, indices, min(workers, len(indices) // 4), device)
        for index, (pixels, problem) in zip(indices, decoded, strict=True):
            if problem:
                raise PairspaceError(f"{problem}. Mend it, or pass --skip-unreadable.")
            rows, total, share = self._rows(index)
            states = torch.from_numpy(self.dataset.states[rows]).long()
            objects = torch.from_numpy(self.dataset.objects[rows]).long()
            places = torch.from_numpy(np.searchsorted(self.train_rows, rows))
            pictures = self._pictures(index, rows) if self.views else None
            yield PhotoBatch(pixels, states, objects, places, pictures, total, share)

    def decode(self, index: int) -> tuple[np.ndarray, str]:
        """A batch's pixels, and any problem: an exception from a worker process would come wrapped in its traceback."""
        epoch, step = divmod(index, self.per_epoch)
        is_training = step < self.train_steps
        rows, _, _ = self._rows(index)
        if epoch >= (self.training_known_from if is_training else self.validation_known_from):
            rows = rows[:0]
        width, height = self.preprocessing.size
        pixels = np.zeros((len(rows), height, width, 3), np.uint8)
        problem = ""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(derive_seeds(self.settings.seed, epoch, step + 1)[0] ^ self.rank)
            for place, row in enumerate(rows):
                if self.views:
                    torch.default_generator.manual_seed(derive_seeds(self.settings.seed, epoch % self.views, row)[0])
                path = self.dataset.root / self.dataset.images[row]
                try:
                    pixels[place] = self._augmented(path) if is_training else load_pixels(path, self.preprocessing)
                except UnreadablePhoto as error:
                    problem = f"{path} cannot be read: {error}"
        return pixels, problem

    def _rows(self, index: int) -> tuple[np.ndarray, int, float]:
        """This rank's rows of a batch, the size of the whole batch, and this rank's share of it."""
        epoch, step = divmod(index, self.per_epoch)
        size = self.settings.batch_size
        if step < self.train_steps:
            order = np.random.default_rng(derive_seeds(self.settings.seed, epoch)[0]).permutation(self.train_rows)
            order = without_lone_photo(order, size)
            start, stop = (len(order) * edge // self.train_steps for edge in (step, step + 1))
            whole = order[start:stop]  # all of about one size, since a small batch would upset the batch norms
        else:
            whole = self.val_rows[(step - self.train_steps) * size :][:size]
        rows = whole[self.rank :: self.ranks]
        share = len(rows) / len(whole)
        if not len(rows):  # every rank must take the step, if with no weight
            rows = whole[:1]
        if self.partners and step < self.train_steps:
            labels = self.dataset.labels("train")
            partners = draw_partners(*labels, self.partners, derive_seeds(self.settings.seed, epoch)[0])
            rows = np.append(rows, self.train_rows[partners[:, np.searchsorted(self.train_rows, rows)]])
        return rows, len(whole), share

    def _pictures(self, index: int, rows: np.ndarray) -> np.ndarray:
        epoch, step = divmod(index, self.per_epoch)
        if step >= self.train_steps:
            return np.searchsorted(self.val_rows, rows)
        first_of_view = len(self.val_rows) + epoch % self.views * len(self.train_rows)
        return first_of_view + np.searchsorted(self.train_rows, rows)

    def _augmented(self, path: Path) -> np.ndarray:
        from torchvision.transforms import RandomResizedCrop  # it takes a second to import

        preprocessing = self.preprocessing
        if self.settings.crops == "none":
            return load_pixels(path, preprocessing)
        image = open_rgb(path, preprocessing.draft_side and 2 * preprocessing.draft_side, preprocessing.faithful)
        areas, aspects = crop_ranges(image.size, preprocessing, self.settings.crops)
        top, left, height, width = RandomResizedCrop.get_params(image, areas, aspects)
        pixels = resized(image, preprocessing.size, preprocessing, (left, top, left + width, top + height))
        return pixels[:, ::-1] if self.settings.flips and torch.rand(()) < 0.5 else pixels


def crop_ranges(photo: tuple[int, int], preprocessing: Preprocessing, crops: str) -> tuple[list[float], list[float]]:
    """The ranges of a crop's area, as a share of the photo's, and of its aspect. Both lie about the plain view's."""
    least, stretch = _CROPS[crops]
    width, height = photo
    aspect = width / height if preprocessing.whole else 1.0
    most = 1.0 if preprocessing.whole or crops == "imagenet" else min(photo) / max(photo)
    return [least * most, most], [aspect / stretch, aspect * stretch]


class _Network(nn.Module):
    """Backbone and head as one module, which DistributedDataParallel can wrap."""

    def __init__(self, backbone: Any, head: Head, preprocessing: Preprocessing, dtype: torch.dtype) -> None:
        super().__init__()
        self.backbone = backbone
        self.head = head
        self.normalise = Normalise(preprocessing)
        self.dtype = dtype
        self.maps: KeptMaps | None = None

    def forward(
        self, pixels: Tensor, states: Tensor, objects: Tensor, rows: Tensor, pictures: Any
    ) -> dict[str, Tensor]:
        features = self.head.standardise(self.features(pixels, pictures))
        batch = with_partners(Batch(features, states, objects, rows, self.head.task.layers), self.head.needs_partners)
        with self._autocast(pixels.device):
            return loss_terms(self.head, batch)

    def features(self, pixels: Tensor, pictures: Any) -> Tensor:
        return torch.cat(joinable(self.maps(pixels, pictures) if self.maps else self.layers(pixels)), dim=-1)

    def layers(self, pixels: Tensor) -> list[Tensor]:
        images = self.normalise(pixels)
        with self._autocast(pixels.device):
            return pool(run_stages(self.backbone, images), self.head.settings.layers, pixels)

    def _autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, self.dtype != torch.float32)


class PhotoBatches:
    """The batches of fine-tuning. Ranks divide each one, so a step is the same size however many there are."""

    def __init__(self, dataset: Dataset, backbone: Any, head: Head, preprocessing: Preprocessing, ranks: Ranks) -> None:
        self.settings = head.settings
        self.ranks = ranks
        self.device = ranks.device
        self.backbone = backbone
        self.frozen = freeze(backbone, self.settings.unfreeze)
        self.stream = PhotoStream(dataset, self.settings, preprocessing, ranks.rank, ranks.count)
        self.steps = self.stream.train_steps
        self.examples = len(self.stream.train_rows)
        self.loaded: Iterator[PhotoBatch] = iter(())
        dtype = PRECISIONS[training_precision(self.settings.precision, self.device)]
        self.network = _Network(backbone, head, preprocessing, dtype).to(self.device)
        self.shared_network: nn.Module = self.network
        if ranks.count > 1:
            self.group = ranks.gradient_group()
            with warnings.catch_warnings(action="ignore", category=FutureWarning):  # older torch has no other flag
                self.shared_network = DistributedDataParallel(
                    self.network,
                    process_group=self.group,
                    init_sync=False,  # all start alike
                    broadcast_buffers=False,  # only rank 0's statistics are kept
                    find_unused_parameters=True,
                )

    def open(self, state: TrainingState, folder: Path) -> None:
        """Begin to decode from where this state stands. Any maps are kept in `folder`."""
        self._keep_maps(state, folder)
        first = state.epoch * self.stream.per_epoch + state.step
        self.loaded = self.stream.load(range(first, len(self.stream)), self.device)

    def close(self) -> None:
        self.loaded = iter(())
        if self.network.maps:
            self.network.maps.file.close()

    def epoch(self, head: Head, states: Sequence[TrainingState]) -> Generator[PhotoBatch, None, None]:
        (state,) = states
        if not state.step:
            begin_epoch(state, self.device)
        for module in self.backbone.modules() if self.settings.fixed_norms else self.frozen:
            module.training = False  # so that frozen batch norms keep their statistics
        for step in range(state.step, self.steps):
            seed = derive_seeds(self.settings.seed, state.epoch, step + 1)[1] ^ self.ranks.rank
            head.noise.seed([seed], self.device)
            with seeded(seed, self.device):
                yield next(self.loaded)

    def loss(self, head: Head, batch: PhotoBatch) -> Loss:
        columns = (batch.pixels, batch.states, batch.objects, batch.rows)
        tensors = [column.to(self.device, non_blocking=True) for column in columns]
        terms = self.shared_network(*tensors, batch.pictures)
        objective = batch.share * terms["loss"] * self.ranks.count  # the wrapper takes the mean over ranks
        means = batch.share * torch.stack([term.detach().float().reshape(()) for term in terms.values()])
        if self.ranks.count > 1:
            dist.all_reduce(means, group=self.group)
        return Loss(objective, dict(zip(terms, means, strict=True)), batch.total)

    def first_validation_features(self) -> Tensor:
        """The validation features before any step, when the stream is not yet open."""
        self.loaded = self.stream.load(range(self.steps, self.stream.per_epoch), self.device)
        return self.validation_features()

    @torch.no_grad()
    def validation_features(self) -> Tensor:
        """[validation photos, *shape], under rank 0's statistics. All ranks call it together, after each epoch."""
        self.network.eval()
        if self.ranks.count > 1:
            for statistic in self.backbone.buffers():
                dist.broadcast(statistic, 0, self.group)
        parts = []
        for batch in islice(self.loaded, self.stream.val_steps):
            features = self.network.features(batch.pixels.to(self.device, non_blocking=True), batch.pictures)
            if self.ranks.count > 1:
                features = _interleaved(self.ranks.gather(features if batch.share else features[:0]))
            parts.append(features)
        return torch.cat(parts).to(self.device)

    def _keep_maps(self, state: TrainingState, folder: Path) -> None:
        """Keep the frozen stages' maps if views will recur. Several ranks would seldom meet one again."""
        stream = self.stream
        unfreeze = self.settings.unfreeze
        first_whole_epoch = state.epoch + bool(state.step)
        if not unfreeze or self.ranks.count > 1 or not 0 < stream.views < self.settings.epochs - first_whole_epoch:
            return
        boundary = self.backbone.get_submodule(last_frozen(self.backbone.eval(), unfreeze))
        pixels, _ = stream.decode(stream.train_steps)
        sample = torch.from_numpy(pixels[[0, -1]]).to(self.device)
        pictures = len(stream.val_rows) + stream.views * len(stream.train_rows)
        self.network.maps = KeptMaps.open(self.network.layers, boundary, sample, pictures, folder)
        if self.network.maps:
            stream.training_known_from = first_whole_epoch + stream.views
            stream.validation_known_from = state.epoch + 1


def _interleaved(shares: list[Tensor]) -> Tensor:
    """Undo the dealing of rows to ranks."""
    whole = torch.cat(shares)
    for rank, share in enumerate(shares):
        whole[rank :: len(shares)] = share
    return whole
