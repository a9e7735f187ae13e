"""An epoch of fine-tuning, on real photos with random labels."""

import tempfile
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.extraction import Photos
from benchmarks.harness import Bench, show
from benchmarks.inputs import feature_cache, resnet18, small_photos
from benchmarks.training import plain_mlp
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.features import FeatureSpec
from pairspace.runs.writer import RunWriter
from pairspace.runtime.hardware import has_bfloat16
from pairspace.runtime.ranks import Ranks
from pairspace.runtime.threads import core_count
from pairspace.train.learner import Learner
from pairspace.train.photo_batches import PhotoBatches
from pairspace.train.plan import PhotoSource, Planner
from pairspace.train.tuning import tune

_VAL = 16


def epoch(bench: Bench) -> None:
    """Both sides start their decoding workers. Ours also validates on a few photos, and writes a checkpoint."""
    images, batch = (256, 64) if bench.device.type == "cpu" else (8_192, 256)
    photos = small_photos(bench, images + _VAL)
    labels = feature_cache(bench.scratch / "labels", (16, 12), images, _VAL).dataset
    dataset, model = replace(labels, root=photos.root, images=photos.images), resnet18(bench).model.to(bench.device)
    heads = nn.ModuleList(map(plain_mlp, (16, 12))).to(bench.device)
    optimiser = torch.optim.Adam([{"params": model.parameters(), "lr": 5e-6}, {"params": heads.parameters()}], 5e-5)
    augmented = Photos(
        dataset.subset(np.arange(images)), [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    )

    def plain() -> None:
        model.train()
        on_cuda = bench.device.type == "cuda"
        for pixels in DataLoader(augmented, batch, True, num_workers=core_count() * on_cuda, pin_memory=on_cuda):
            features, target = model(pixels.to(bench.device)), torch.randint(12, (len(pixels),), device=bench.device)
            optimiser.zero_grad()
            sum(F.cross_entropy(head(features), target) for head in heads).backward()
            optimiser.step()

    spec = FeatureSpec(backbone="resnet18")
    source = PhotoSource(bench.scratch, "", spec, dataset, list(dataset.images), {"stage4": (512,)})

    def ours(network: nn.Module, recipe: str, **settings: object) -> None:
        given = {"epochs": 1, "batch_size": batch, "warm_start": False, **settings}
        plan = Planner(source, recipe).plan(given)
        network.to(bench.device, memory_format=torch.channels_last)
        with RunWriter(tempfile.mkdtemp(dir=bench.scratch)) as run:
            learner = Learner(plan, run, bench.device, backbone=network)
            learner.begin()
            batches = PhotoBatches(dataset, network, learner.head, Preprocessing(), Ranks(bench.device))
            tune(learner, batches)
            learner.pause()

    epochs = 8
    top = f"pairspace, --unfreeze 1, over {epochs} epochs"
    jobs = {
        "plain torchvision loop, float32": plain,
        "pairspace, float32": partial(ours, resnet18(bench).model, "default", precision="float32"),
        "pairspace, float32, --recipe paper": partial(ours, resnet18(bench).model, "paper", precision="float32"),
        top: partial(ours, resnet18(bench).model, "default", precision="float32", unfreeze=1, epochs=epochs),
    }
    if has_bfloat16(bench.device):
        jobs["pairspace, bfloat16"] = partial(ours, resnet18(bench).model, "default")
    timings = bench.race(jobs, min(bench.repeats, 3))
    timings[top] = replace(timings[top], seconds=[seconds / epochs for seconds in timings[top].seconds])
    title = f"Fine-tune ResNet18 on {images:,} {'synthetic' if bench.synthetic else 'UT-Zappos'} photos, batch {batch}"
    show(title, timings, "img/s", lambda seconds: images / seconds)
