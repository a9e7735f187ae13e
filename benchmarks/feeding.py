"""How fast photos can reach a GPU: the loaders alone, with a backbone that does nothing. All photos are synthetic."""

import shutil
from collections.abc import Iterator
from functools import partial
from operator import truediv
from pathlib import Path

from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.extraction import Photos
from benchmarks.harness import Bench, Timing, show
from benchmarks.inputs import phone_photos, photo_set
from pairspace.backbones.load import Backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Dataset
from pairspace.extract.extractor import GPU_BATCH, Extractor
from pairspace.extract.images import load_pixels
from pairspace.extract.recipes import describe_features, recipe_preprocessing
from pairspace.extract.update import update_cache
from pairspace.runtime.hardware import torch_threads
from pairspace.runtime.threads import core_count, ordered_map
from pairspace.settings import Settings
from pairspace.train.photo_batches import PhotoStream

_SIZES = {"small": ((136, 102), 8192), "middle": ((800, 600), 1536), "phone": ((4000, 3000), 512)}  # and the count
_CONFIG = {"input_size": (3, 224, 224), "mean": Preprocessing.mean, "std": Preprocessing.std}
_SHOWN = recipe_preprocessing("default", _CONFIG | {"interpolation": "bicubic"})
_BICUBIC = transforms.InterpolationMode.BICUBIC


def loaders(bench: Bench) -> None:
    for name, (size, count) in _SIZES.items():
        dataset = _photos(bench.scratch / name, size, count)
        resize = transforms.Resize(_SHOWN.size, _BICUBIC)
        crop = transforms.RandomResizedCrop(_SHOWN.size, (0.6, 1), interpolation=_BICUBIC)
        jobs = {
            "decoding and resizing alone": partial(_decode, dataset),
            f"a plain DataLoader with {core_count()} workers": partial(_plain, dataset, resize),
            "extraction, to a finished cache": partial(_extract, dataset, bench),
            "the same DataLoader with random crops": partial(_plain, dataset, crop),
            "fine-tuning's loader": partial(_stream, dataset, bench),
        }
        rounds = [{job: bench.seconds(jobs[job]) for job in jobs} for _ in range(min(bench.repeats, 3))]
        timings = {job: Timing([seconds[job] for seconds in rounds], "") for job in jobs}
        show(f"Feed {count:,} photos of {size[0]} × {size[1]}", timings, "img/s", partial(truediv, count))


class _Idle(nn.Module):
    """Takes the place of a backbone. Its feature is one pixel."""

    def forward_intermediates(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        return images[..., :1, :1], [images[..., :1, :1]]

    def forward_head(self, final: Tensor, pre_logits: bool) -> Tensor:
        return final.flatten(1)


class _IdleExtractor(Extractor):
    """It leaves out the normalising too, which a GPU would do, and takes a GPU's path on any device."""

    _on_cores = Extractor._on_accelerator

    def _network(self):
        return lambda pixels: [pixels[:, 0, 0].float()]

    def _check_against_plain(self, photos, outputs) -> None:
        return


def _extract(dataset: Dataset, bench: Bench) -> None:
    backbone = Backbone("idle", "idle", None, _Idle())
    spec = describe_features(backbone, preprocessing=_SHOWN, layers=["stage1"])
    shutil.rmtree(bench.scratch / "cache", ignore_errors=True)
    extractor = _IdleExtractor(spec, str(bench.device), backbone=backbone)
    extractor.batch_size = GPU_BATCH
    with torch_threads(1):  # a GPU would make the thumbnails
        update_cache(dataset, bench.scratch / "cache", extractor)


def _stream(dataset: Dataset, bench: Bench) -> None:
    stream = PhotoStream(dataset, Settings(crops="mild", flips=False, batch_size=GPU_BATCH, epochs=1), _SHOWN)
    _drain(stream.load(range(len(stream)), bench.device, core_count()))


def _plain(dataset: Dataset, transform: object) -> None:
    _drain(iter(DataLoader(Photos(dataset, [transform]), GPU_BATCH, num_workers=core_count())))


def _decode(dataset: Dataset) -> None:
    def decode(start: int) -> None:
        for image in dataset.images[start : start + GPU_BATCH]:
            load_pixels(dataset.root / image, _SHOWN)

    _drain(ordered_map(decode, range(0, len(dataset), GPU_BATCH), core_count()))


def _drain(batches: Iterator[object]) -> None:
    for _ in batches:
        pass


def _photos(root: Path, size: tuple[int, int], count: int) -> Dataset:
    """Links to one JPEG of this size, with the detail of a photo."""
    phone = phone_photos(root, 1).root / "0.jpg"
    if size != Image.open(phone).size:
        Image.open(phone).resize(size, Image.Resampling.NEAREST).save(phone, quality=90)
    for number in range(1, count):
        (root / f"{number}.jpg").hardlink_to(phone)
    return photo_set(root, [f"{number}.jpg" for number in range(count)])
