"""Every head at C-GQA's size: its real pair lists and word vectors, with synthetic features."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Bench, number
from benchmarks.inputs import SHARED
from pairspace.data import Dataset
from pairspace.features import open_cache, write_cache
from pairspace.features.inspection import read_pairs
from pairspace.heads import HEADS
from pairspace.runs.head_outputs import score_images
from pairspace.train.examples import load_examples
from pairspace.train.plan import Planner
from pairspace.train.stack import Stack
from pairspace.train.trainee import Trainee

_TRAIN, _SCORED = 512, 64


def at_full_scale(bench: Bench) -> None:
    vocabulary, pairs = read_pairs(SHARED / "czsl/cgqa-pairs")
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.flatnonzero(pairs[split]), count) for split, count in enumerate((_TRAIN, _SCORED))]
    labels, splits = (
        np.divmod(np.concatenate(drawn).astype(np.int32), pairs.shape[2]),
        np.repeat(np.int8([0, 1]), [_TRAIN, _SCORED]),
    )
    dataset = Dataset(bench.scratch, vocabulary, tuple(map(str, range(len(splits)))), *labels, splits, pairs)
    cache = write_cache(bench.scratch / "cache", dataset, rng.normal(size=(len(splits), 512)).clip(min=0), "synthetic")

    print(f"\n### Each head under its paper recipe, over {pairs[0].size:,} pairs\n")
    print(f"| Head | Batch | First step, s | Scoring {_SCORED} images, s | Peak memory |\n|---|--:|--:|--:|--:|")
    for name in HEADS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(_measure, name, cache.path, bench).result(), flush=True)


def _measure(name: str, path: Path, bench: Bench) -> str:
    cache, vectors = (
        open_cache(path),
        {"vectors": SHARED / "knowledge/glove-cgqa.txt"} if "vectors" in HEADS[name].reads else {},
    )
    plan = Planner(cache, "paper").plan({"head": name, **vectors})
    trainee, examples, dataset = (
        Trainee(plan, path, bench.device),
        load_examples(cache, plan, bench.device),
        cache.dataset,
    )
    head, start = trainee.head, time.perf_counter()
    if head.learns:
        stack = Stack([trainee], examples, cuda_graph=False)
        head.noise.seed([0], bench.device)
        head.begin_epoch(1)
        start = time.perf_counter()
        stack.step(torch.arange(plan.settings.batch_size, device=bench.device))
        assert stack.loss_sums["loss"].isfinite().all()
    else:
        head.memorise(examples.train)
    step = time.perf_counter() - start
    scoring = bench.seconds(
        lambda: score_images(head, examples.val_features).rank(dataset.labels("val"), dataset.seen, None)
    )
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    memory += f", GPU {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if bench.device.type == "cuda" else ""
    return f"| {name} | {plan.settings.batch_size} | {number(step)} | {number(scoring)} | {memory} |"
