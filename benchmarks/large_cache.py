"""Training from a cache larger than the memory that a process may have."""

import multiprocessing
import resource
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from pairspace.data import Dataset, Vocabulary
from pairspace.features import write_cache
from pairspace.train import train
from pairspace.train.trainer import Trainer

_ROWS = 3_000_000
_VAL = 4_096
_CAP = 4 * 10**9  # bytes
_HEAD = {"recipe": "paper", "depth": 2, "widths": 256, "epochs": 1, "device": "cpu"}


def under_a_cap(bench: Bench) -> None:
    """The head is a ninth of KG-SP's size, so reading weighs far more than it would there."""
    _write(bench.scratch / "cache")
    print(f"\n### An epoch over {_ROWS:,} synthetic rows of 512 features, sorted by label, with a 512 → 256 head\n")
    print("| | Rows/s | Ratio | Whole command, s | Peak memory | Validation AUC |\n|---|--:|--:|--:|--:|--:|")
    rates = []
    for name, cap in (("in memory", None), ("under a 4 GB cap", _CAP)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            rate, seconds, peak, auc = process.submit(_train, bench.scratch, cap).result()
        rates.append(rate)
        print(
            f"| {name} | {rate:,.0f} | {rate / rates[0]:.2f}× |",
            f"{seconds:.0f} | {peak:.2f} GB | {auc:.1%} |",
            flush=True,
        )


def _write(path: Path) -> None:
    rng = np.random.default_rng(0)
    count = _ROWS + _VAL
    seen = rng.random((16, 12)) < 0.5
    pairs = np.concatenate([np.sort(rng.choice(np.flatnonzero(seen), _ROWS)), rng.choice(seen.size, _VAL)])
    states, objects = np.divmod(pairs.astype(np.int32), 12)
    vocabulary = Vocabulary(tuple(f"s{index:02}" for index in range(16)), tuple(f"o{index:02}" for index in range(12)))
    splits = (np.arange(count) >= _ROWS).astype(np.int8)
    listed = np.stack([seen, np.ones_like(seen), np.ones_like(seen)])
    dataset = Dataset(path, vocabulary, tuple(map(str, range(count))), states, objects, splits, listed)
    features = rng.random((count, 512), np.float32)
    features[np.arange(count), states] += 0.8
    features[np.arange(count), 16 + objects] += 0.8
    write_cache(path, dataset, features, "synthetic")


def _train(folder: Path, cap: int | None) -> tuple[float, float, float, float]:
    if cap:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    epoch = Trainer.train_epoch
    seconds = []
    start = time.perf_counter()

    def timed(trainer: Trainer, _: object) -> object:
        began = time.perf_counter()
        losses = epoch(trainer)
        seconds.append(time.perf_counter() - began)
        return losses

    Trainer.train_epoch = timed
    shutil.rmtree(folder / "run", ignore_errors=True)
    run = train(folder / "cache", folder / "run", **_HEAD)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return _ROWS / seconds[0], time.perf_counter() - start, peak, run.validation["auc"]
