"""From JPEG files to a finished cache."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks import inputs
from benchmarks.engines import rival_extractors
from benchmarks.harness import Bench, Job, number, show
from benchmarks.inputs import phone_photos, resnet18
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Dataset
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import load_pixels
from pairspace.extract.recipes import describe_features
from pairspace.extract.update import update_cache
from pairspace.features import open_cache
from pairspace.runtime.hardware import PRECISIONS, torch_threads
from pairspace.runtime.threads import core_count, ordered_map

_RESNET18_FLOPS = 3.63e9  # for each image, by direct convolution


class Photos(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, steps: list[Callable[..., Any]]) -> None:
        self.paths = [dataset.root / name for name in dataset.images]
        paper = Preprocessing()
        self.transform = transforms.Compose(
            [*steps, transforms.ToTensor(), transforms.Normalize(paper.mean, paper.std)]
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@torch.no_grad()
def plain_loop(
    model: torch.nn.Module, dataset: Dataset, device: torch.device, batch: int, workers: int
) -> torch.Tensor:
    loader = DataLoader(
        Photos(dataset, [transforms.Resize(256), transforms.CenterCrop(224)]),
        batch,
        num_workers=workers,
        pin_memory=device.type == "cuda",
    )
    return torch.cat([model(images.to(device)).cpu() for images in loader])


def into_cache(extractor: Extractor, dataset: Dataset, out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    update_cache(dataset, out, extractor)


def small_photos(bench: Bench) -> None:
    on_cpu = bench.device.type == "cpu"
    dataset = inputs.small_photos(bench, 256 * core_count() if on_cpu else 8_192)
    ours = _ours(bench, Preprocessing())
    best = next(iter(ours.values()))
    rivals = rival_extractors(best, bench.scratch) if on_cpu else {}
    limit = {"the network alone": partial(_network_alone, best, len(dataset))}
    _compare(
        bench,
        f"Extract {len(dataset):,} {'synthetic' if bench.synthetic else 'UT-Zappos'} photos",
        dataset,
        ours | rivals,
        limit,
    )
    peak = bench.peak_flops(PRECISIONS[best.precision])
    print(
        f"Matrix peak in {best.precision}: {peak / 1e9:,.0f} GFLOP/s, "
        f"or {number(peak / _RESNET18_FLOPS)} img/s by direct convolution."
    )


def large_photos(bench: Bench) -> None:
    dataset = phone_photos(bench.scratch / "photos", min(32 * core_count(), 256))
    draft = Preprocessing(draft=True)
    paths = [dataset.root / name for name in dataset.images]
    limit = {"decoding alone": lambda: list(ordered_map(lambda path: load_pixels(path, draft), paths, core_count()))}
    title = f"Extract {len(dataset):,} synthetic 12-megapixel photos of {paths[0].stat().st_size / 1e6:.1f} MB"
    _compare(bench, title, dataset, _ours(bench, draft), limit)


def _ours(bench: Bench, preprocessing: Preprocessing) -> dict[str, Extractor]:
    backbone = resnet18(bench)
    spec = describe_features(backbone, "paper", preprocessing=preprocessing)
    both = [Extractor(spec, str(bench.device), precision, backbone=backbone) for precision in ("auto", "float32")]
    return {f"pairspace, {extractor.precision}": extractor for extractor in both}


def _compare(
    bench: Bench, title: str, dataset: Dataset, extractors: dict[str, Extractor], limit: dict[str, Job]
) -> None:
    model = resnet18(bench).model.to(bench.device)
    sample = dataset.subset(np.arange(len(dataset) // 4))
    if bench.device.type == "cpu":
        options = [(batch, workers) for batch in (4, 16, 64) for workers in (0, core_count())]
    else:
        options = [(batch, core_count()) for batch in (32, 128)]
    plain_loop(model, sample.subset(np.arange(4)), bench.device, 4, 0)
    batch, workers = min(
        options, key=lambda option: bench.seconds(partial(plain_loop, model, sample, bench.device, *option))
    )
    plain = partial(plain_loop, model, dataset, bench.device, batch, workers)

    outs = {name: bench.scratch / f"cache{index}" for index, name in enumerate(extractors)}
    jobs: dict[str, Job] = {f"plain torchvision loop, at its best: batch {batch}, {workers} workers": plain}
    jobs |= {name: partial(into_cache, extractor, dataset, outs[name]) for name, extractor in extractors.items()}
    show(title, bench.race(jobs | limit, min(bench.repeats, 3)), "img/s", lambda seconds: len(dataset) / seconds)
    reference = plain()
    for name, out in outs.items():
        cosine = torch.cosine_similarity(reference.double(), torch.from_numpy(open_cache(out).features()).double())
        print(f"- {name}: least cosine with the plain loop's features {cosine.min():.6f}")


def _network_alone(extractor: Extractor, images: int) -> None:
    size = extractor.batch_size
    pixels = torch.randint(256, (size, 224, 224, 3), dtype=torch.uint8, device=extractor.device)
    network = extractor._network()

    @torch.no_grad()
    def run(_: int) -> None:
        network(pixels)

    with torch_threads(1):
        list(ordered_map(run, range(images // size), core_count() if extractor.device.type == "cpu" else 1))
