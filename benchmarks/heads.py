"""Every head at C-GQA's size: its real pair lists and word vectors, with synthetic features."""

import multiprocessing
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.harness import Bench, number
from benchmarks.inputs import SHARED
from benchmarks.training import new_trainer
from pairspace.data import Dataset
from pairspace.features import Cache, FeatureSpec, SharedSpace, open_cache, write_cache
from pairspace.features.cache import read_pairs
from pairspace.heads import HEADS
from pairspace.runs.scores import score_images
from pairspace.train.batches import load_features
from pairspace.train.plan import Planner
from pairspace.words.names import plain_vocabulary
from pairspace.words.prompt_store import PromptStore
from pairspace.words.text_encoder import TextEncoder

_TRAIN, _SCORED = 512, 64
_SIGLIP = "google/siglip-base-patch16-224"


def at_full_scale(bench: Bench) -> None:
    vocabulary, pairs = read_pairs(SHARED / "czsl/cgqa-pairs")
    rng = np.random.default_rng(0)
    drawn = [rng.choice(np.flatnonzero(pairs[split]), count) for split, count in enumerate((_TRAIN, _SCORED))]
    labels, splits = (
        np.divmod(np.concatenate(drawn).astype(np.int32), pairs.shape[2]),
        np.repeat(np.int8([0, 1]), [_TRAIN, _SCORED]),
    )
    dataset = Dataset(bench.scratch, vocabulary, tuple(map(str, range(len(splits)))), *labels, splits, pairs)
    caches = [
        write_cache(bench.scratch / str(width), dataset, rng.normal(size=(len(splits), width)).clip(min=0), "synthetic")
        for width in (512, 768)  # as from ResNet18, and from SigLIP
    ]

    print(f"\n### Each head under its paper recipe, over {pairs[0].size:,} pairs\n")
    print(f"| Head | Batch | First step, s | Scoring {_SCORED} images, s | Peak memory |\n|---|--:|--:|--:|--:|")
    for name in (name for name in HEADS if name not in ("csp", "coop")):  # their text encoder is all of their cost
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(_measure, name, caches[HEADS[name].uses_text].path, bench).result(), flush=True)


@contextmanager
def _synthetic_prompts(cache: Cache) -> Iterator[None]:
    """As when SigLIP has embedded every pair's prompt before, which takes a CPU hours. Its weights stay loaded."""
    encoder, words = TextEncoder.load(_SIGLIP), plain_vocabulary(cache.dataset.vocabulary, None)
    os.environ["PAIRSPACE_HOME"], rng = str(cache.path.parent), np.random.default_rng(0)
    with PromptStore(f"{encoder.sha256[:32]}-float32") as kept:
        for state in words.states:
            kept.add(
                [f"a photo of {state} {name}" for name in words.objects], rng.normal(size=(len(words.objects), 768))
            )
    space = SharedSpace(next(iter(cache.shapes)), _SIGLIP, "", "float32", None)
    with (
        patch.object(FeatureSpec, "require_shared_space", lambda *_: space),
        patch.object(TextEncoder, "load", lambda *_: encoder),
    ):
        yield


def _measure(name: str, path: Path, bench: Bench) -> str:
    cache, vectors = (
        open_cache(path),
        {"vectors": SHARED / "knowledge/glove-cgqa.txt"} if "vectors" in HEADS[name].reads else {},
    )
    with _synthetic_prompts(cache) if HEADS[name].uses_text else nullcontext():
        plan = Planner(cache, "paper").plan({"head": name, **vectors})
    dataset = cache.dataset
    if HEADS[name].learns:
        trainer = new_trainer(cache, [plan], bench.device, cuda_graph=False)
        head, features = trainer.head, trainer.batches.features
        head.noise.seed([0], bench.device)
        head.begin_epoch(1)
        start = time.perf_counter()
        trainer._step(torch.arange(plan.settings.batch_size, device=bench.device))
        assert trainer.sums["loss"].isfinite().all()
    else:
        head, features = plan.build_head().to(bench.device), load_features(cache, plan, bench.device)
        start = time.perf_counter()
        head.memorise(features.train)
    step = time.perf_counter() - start
    scoring = bench.seconds(
        lambda: score_images(head, features.held_out.validation).rank(dataset.labels("val"), dataset.seen, [None])
    )
    memory = f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"
    memory += f", GPU {torch.cuda.max_memory_allocated() / 1e9:.2f} GB" if bench.device.type == "cuda" else ""
    return f"| {name} | {plan.settings.batch_size} | {number(step)} | {number(scoring)} | {memory} |"
