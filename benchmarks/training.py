"""Training steps and sweeps, on synthetic features."""

import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import Apart, Bench, Job, number, show
from benchmarks.inputs import feature_cache
from pairspace.eval import evaluate
from pairspace.features import Cache, open_cache
from pairspace.runtime.hardware import PRECISIONS, has_bfloat16, training_precision
from pairspace.train import sweep
from pairspace.train.batches import FeatureBatches, TrainingFeatures, load_features
from pairspace.train.plan import Plan, Planner
from pairspace.train.state import TrainingState, head_rates
from pairspace.train.trainer import Trainer

_CGQA, _ZAPPOS = (413, 674), (16, 12)


def plain_mlp(classes: int) -> nn.Module:
    first = [nn.Linear(512, 768), nn.LayerNorm(768), nn.ReLU(), nn.Dropout(0.5)]
    return nn.Sequential(*first, nn.Linear(768, 1024), nn.ReLU(), nn.Linear(1024, classes))


def plain_epoch(
    pair: nn.ModuleList, examples: TrainingFeatures, lr: float = 5e-5, tuned: bool = False
) -> Callable[[], None]:
    """Stock PyTorch on features that are already on the device. `tuned` adds autocast and fused Adam."""
    features, states, objects = examples.train
    device = examples.device
    optimiser = torch.optim.Adam(pair.to(device).parameters(), lr, weight_decay=5e-5, fused=tuned or None)
    half = tuned and has_bfloat16(device)

    def epoch() -> None:
        for rows in torch.randperm(len(features), device=device).split(256):
            with torch.autocast(device.type, torch.bfloat16, half):
                batch = features[rows]
                loss = F.cross_entropy(pair[0](batch), states[rows]) + F.cross_entropy(pair[1](batch), objects[rows])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

    return epoch


def _plain_kgsp(path: Path, device: torch.device, tuned: bool) -> Job:
    cache = open_cache(path)
    examples = load_features(cache, Planner(cache, "paper").plan({}), device)
    return plain_epoch(nn.ModuleList(map(plain_mlp, _CGQA)), examples, tuned=tuned)


def our_epoch(bench: Bench, cache: Cache, heads: list[dict[str, Any]], cuda_graph: bool = True) -> Job:
    plans = [Planner(cache, "paper").plan(settings) for settings in heads]
    return new_trainer(cache, plans, bench.device, cuda_graph).train_epoch


def new_trainer(cache: Cache, plans: list[Plan], device: torch.device, cuda_graph: bool) -> Trainer:
    heads = [plan.build_head().to(device) for plan in plans]
    states = [TrainingState(head, head.settings, head_rates(head), "auc") for head in heads]
    batches = FeatureBatches(load_features(cache, plans[0], device), plans[0].settings, len(plans))
    return Trainer(states, batches, cuda_graph)


def step(bench: Bench) -> None:
    steps, on_cuda = (40, False) if bench.device.type == "cpu" else (200, bench.device.type == "cuda")
    cache, auto = (
        feature_cache(bench.scratch / "cache", _CGQA, 256 * steps, 256),
        training_precision("auto", bench.device),
    )
    usual = "plain, with fused Adam" + " and autocast" * has_bfloat16(bench.device)
    jobs: dict[str, Job] = {
        name: Apart(bench, partial(_plain_kgsp, cache.path, bench.device, tuned))
        for name, tuned in (("plain float32 loop", False), (usual, True))
    }
    for precision in (auto, "float32"):
        jobs[f"pairspace, {precision}"] = our_epoch(bench, cache, [{"precision": precision}])
    if on_cuda:
        jobs[f"pairspace, {auto}, --no-cuda-graph"] = our_epoch(bench, cache, [{}], cuda_graph=False)
    show(
        "Train step: KG-SP, batch 256, 413 + 674 classes",
        bench.race(jobs, 2 * bench.repeats),
        "ms",
        lambda seconds: 1000 * seconds / steps,
    )
    flops = 2 * 256 * (2 * 2 * 512 * 768 + 3 * (2 * 768 * 1024 + 1024 * sum(_CGQA)))
    for precision in dict.fromkeys((auto, "float32")):
        print(
            f"- Its products at the matrix peak of {precision}: "
            f"{number(1000 * flops / bench.peak_flops(PRECISIONS[precision]))} ms"
        )


def linear_sweep(bench: Bench) -> None:
    """Both sides validate every epoch with our evaluator. Ours also reads the cache and writes 24 run folders."""
    cache, epochs = feature_cache(bench.scratch / "cache", _ZAPPOS, 22_998, 3_214), 10
    examples, dataset = load_features(cache, Planner(cache, "paper").plan({}), bench.device), cache.dataset
    rates, val = np.geomspace(1e-4, 1e-2, 8).tolist(), dataset.rows("val")

    def one_by_one() -> None:
        for lr in rates * 3:
            pair = nn.ModuleList(nn.Linear(512, classes) for classes in _ZAPPOS)
            epoch = plain_epoch(pair, examples, lr)
            for _ in range(epochs):
                epoch()
                with torch.no_grad():
                    probabilities = [classifier(examples.held_out.validation).softmax(-1) for classifier in pair]
                evaluate(*probabilities, dataset.states[val], dataset.objects[val], dataset.seen)

    def ours(grid: dict[str, Any], stack: bool = True) -> None:
        shutil.rmtree(bench.scratch / "sweep", ignore_errors=True)
        sweep(
            cache.path,
            bench.scratch / "sweep",
            grid,
            recipe="paper",
            head="visprod",
            epochs=epochs,
            batch_size=256,
            device=str(bench.device),
            stack=stack,
        )

    jobs: dict[str, Job] = {
        "plain loop, one by one": one_by_one,
        "pairspace, 8 rates × 3 seeds": partial(ours, {"lr": rates, "seed": range(3)}),
        "pairspace, 24 seeds, which share no batches": partial(ours, {"seed": range(24)}),
    }
    show(
        f"Sweep of 24 linear heads: {epochs} epochs at UT-Zappos's size",
        bench.race(jobs, min(bench.repeats, 3)),
        "s",
        float,
    )
    flops = 24 * epochs * 2 * 512 * sum(_ZAPPOS) * (2 * 22_998 + 3_214)
    peak = bench.peak_flops(PRECISIONS[training_precision("auto", bench.device)])
    print(f"- Its products at the matrix peak: {number(flops / peak)} s")


def stacking(bench: Bench) -> None:
    """Where stacking pays, which decides the limits in pairspace/train/parallel.py."""
    steps, count = (10, 4) if bench.device.type == "cpu" else (50, 24)
    cache = feature_cache(bench.scratch / "cache", _ZAPPOS, 256 * steps, 256)
    for name, settings in (("linear", {"depth": 1}), ("narrow (128 + 128)", {"widths": (128, 128)}), ("KG-SP", {})):
        heads = [settings | {"seed": seed} for seed in range(count)]
        alone = [our_epoch(bench, cache, [head]) for head in heads]
        jobs = {
            "one by one": lambda alone=alone: [epoch() for epoch in alone],
            "stacked": our_epoch(bench, cache, heads),
        }
        show(f"A step of {count} {name} heads", bench.race(jobs), "ms", lambda seconds: 1000 * seconds / steps)
