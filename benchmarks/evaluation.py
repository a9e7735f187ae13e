"""The evaluator, on C-GQA's real pair lists with 5,098 synthetic predictions."""

import os
import subprocess
import sys
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Bench, number, show
from benchmarks.inputs import cgqa_pairs, predictions
from pairspace.eval import Stream, evaluate

IMAGES = 5_098
_EVALUATE = "import numpy as n, pairspace.eval as e; p = n.eye(2); e.evaluate(p, p, [0, 1], [0, 1], [[1, 0], [0, 0]])"


def against_one_read(bench: Bench) -> None:
    seen, _, test = cgqa_pairs()
    typical = predictions(test, seen, IMAGES)
    half = seen | (np.random.default_rng(0).random(seen.shape) < 0.5)
    jobs = {
        "one NumPy max over both inputs": lambda: (typical[0].max(), typical[1].max()),
        "open world": partial(evaluate, *typical, seen),
        "open world, a far more accurate model": partial(
            evaluate, *predictions(test, seen, IMAGES, leads=(3.5, 3.5)), seen
        ),
        "nearly uniform probabilities": partial(evaluate, *predictions(test, seen, IMAGES, spread=0.01), seen),
        "half of the pairs masked": partial(evaluate, *typical, seen, half),
        "closed world": partial(evaluate, *typical, seen, seen | test),
        "top-3": partial(evaluate, *typical, seen, topk=3),
    }
    for job in jobs.values():
        job()  # loading the compiled kernels is no part of a call's memory
    title = f"Evaluate {IMAGES:,} × {seen.size:,}: both curves, input checks included"
    show(title, bench.race(jobs, 40 * bench.repeats), "ms", lambda seconds: 1000 * seconds, slower=True)
    for name in ("open world", "open world, a far more accurate model"):
        result = jobs[name]()
        print(f"- {name}: best seen {result.best_seen:.1%}, best unseen {result.best_unseen:.1%}")


def streaming(bench: Bench) -> None:
    """Each batch is 256 images. The same scores stand for every batch, and at 285 MB they fit in no CPU's cache."""
    seen, _, test = cgqa_pairs()
    state_probs, object_probs, states, objects = predictions(test, seen, IMAGES)
    products = (state_probs[:256, :, None] * object_probs[:256, None, :]).reshape(256, -1)
    normal = np.random.default_rng(0).standard_normal(products.shape, np.float32)
    batches = [slice(start, start + 256) for start in range(0, IMAGES, 256)]

    def stream(scores: np.ndarray, **options: Any) -> None:
        evaluator = Stream(seen, **options)
        for rows in batches:
            evaluator.update(scores[: len(states[rows])], states[rows], objects[rows])
        evaluator.result()

    half = seen | (np.random.default_rng(0).random(seen.shape) < 0.5)
    jobs = {
        "a NumPy max over each batch": lambda: [normal[: len(states[rows])].max() for rows in batches],
        "normal scores": partial(stream, normal),
        "products of probabilities": partial(stream, products),
        "normal scores, half of the pairs masked": partial(stream, normal, candidates=half),
        "normal scores, top-3": partial(stream, normal, topk=3),
    }
    stream(normal)  # loading the compiled kernels is no part of a call's memory
    title = f"Stream {IMAGES:,} × {seen.size:,} scores"
    show(title, bench.race(jobs, 3 * bench.repeats), "ms", lambda seconds: 1000 * seconds, slower=True)


def dense_hits(arrays: tuple[np.ndarray, ...], seen: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """[biases, images] bool, from every pair's score at every bias. Blocks of 8 images stay in the CPU's cache."""
    state_probs, object_probs, states, objects = map(torch.from_numpy, arrays)
    unseen, truth = torch.from_numpy(~seen).flatten().float(), states * seen.shape[1] + objects
    hits = torch.empty(len(biases), len(truth), dtype=torch.bool)
    biased = torch.empty(8, seen.size)
    for rows in torch.arange(len(truth)).split(len(biased)):
        scores, out = (state_probs[rows, :, None] * object_probs[rows, None, :]).flatten(1), biased[: len(rows)]
        for index, bias in enumerate(biases):
            # An unbounded bias leaves the unseen pairs alone in the race.
            torch.add(scores, unseen, alpha=bias, out=out) if bias < np.inf else torch.mul(scores, unseen, out=out)
            hits[index, rows] = out.amax(1) == out[torch.arange(len(rows)), truth[rows]]
    return hits.numpy()


def against_dense_sweep(bench: Bench) -> None:
    seen, _, test = cgqa_pairs()
    arrays = predictions(test, seen, IMAGES)
    result, hits = evaluate(*arrays, seen), []
    jobs = {
        "dense torch sweep": lambda: hits.append(dense_hits(arrays, seen, result.published.biases)),
        "pairspace": partial(evaluate, *arrays, seen),
    }
    title = (
        f"Evaluate {IMAGES:,} × {seen.size:,} against a dense sweep of the same {len(result.published.biases)} biases"
    )
    show(title, bench.race(jobs, min(bench.repeats, 3)), "ms", lambda seconds: 1000 * seconds)
    is_seen = result.outcomes.is_seen
    area = np.trapezoid(hits[0][:, is_seen].mean(axis=1), hits[0][:, ~is_seen].mean(axis=1))
    print(f"- AUC: dense {area:.6f}, pairspace {result.auc:.6f}")


def start_up(bench: Bench) -> None:
    def python(*arguments: str) -> None:
        environment = os.environ | {"NUMBA_CACHE_DIR": str(bench.scratch)}
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True, env=environment)

    first = bench.seconds(partial(python, "-c", _EVALUATE))
    jobs = {
        "an empty Python process": partial(python, "-c", "pass"),
        "pairspace --help": partial(python, "-m", "pairspace", "--help"),
        "a later process that evaluates": partial(python, "-c", _EVALUATE),
    }
    show("Start-up", bench.race(jobs), "s", float, slower=True)
    print(f"- The first process that evaluates, and so compiles: {number(first)} s")
