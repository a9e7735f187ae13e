"""`fit` on many rows and on many labels. All features here are synthetic."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Timing, show
from pairspace.data import Dataset, Vocabulary
from pairspace.features import Cache, write_cache
from pairspace.fit import fit
from pairspace.train import train

_WIDTH = 1920  # as the default cache has
_BLOCK = 10_000


def many_rows(bench: Bench) -> None:
    timings = {}
    for rows in (30_000, 300_000):
        cache = synthetic_cache(bench.scratch / f"{rows}.zarr", rows, (16, 12), 120)
        timings[f"{rows:,} rows"] = _once(bench, partial(fit, cache.path, bench.scratch / str(rows), all_photos=True))
    show("`fit` on 16 states × 12 objects", timings, "s", float, slower=True)


def many_labels(bench: Bench) -> None:
    cache = synthetic_cache(bench.scratch / "cache.zarr", 12_000, (400, 600), 3000)
    train(cache, bench.scratch / "warm", epochs=1)
    jobs = {
        "train": partial(train, cache.path, bench.scratch / "trained", precision="float32"),
        "fit": partial(fit, cache.path, bench.scratch / "fitted"),
    }
    timings = {name: _once(bench, job) for name, job in jobs.items()}
    show("12,000 rows of 400 states × 600 objects", timings, "s", float, slower=True)


def synthetic_cache(path: Path, rows: int, shape: tuple[int, int], pair_count: int) -> Cache:
    """Noise with a trace of both labels. A fifth of the photos are held out, and so is a tenth of the pairs."""
    rng = np.random.default_rng(0)
    places = rng.integers(pair_count, size=rows)
    pairs = rng.choice(shape[0] * shape[1], pair_count, replace=False)[places]
    states, objects = np.divmod(pairs.astype(np.int32), shape[1])
    is_held_out = (places < pair_count / 10) | (rng.random(rows) < 1 / 9)
    splits = (is_held_out * rng.integers(1, 3, size=rows)).astype(np.int8)
    traces = [0.1 * rng.standard_normal((count, _WIDTH), np.float32) for count in shape]
    features = rng.standard_normal((rows, _WIDTH), np.float32)
    for start in range(0, rows, _BLOCK):
        block = slice(start, start + _BLOCK)
        features[block] += traces[0][states[block]] + traces[1][objects[block]]
    names = [tuple(f"{kind}{index:03}" for index in range(count)) for kind, count in zip("so", shape, strict=True)]
    dataset = Dataset(path, Vocabulary(*names), tuple(map(str, range(rows))), states, objects, splits, np.empty(0))
    return write_cache(path, dataset.with_splits(splits), features.clip(min=0, out=features), "synthetic")


def _once(bench: Bench, job: partial) -> Timing:
    seconds: list[float] = []
    memory = bench.peak_memory(lambda: seconds.append(bench.seconds(job)))
    return Timing(seconds, memory)
