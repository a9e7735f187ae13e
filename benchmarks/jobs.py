"""Whole commands on UT-Zappos, each in a process of its own, from the command to the answer.

Extracting the photos takes some minutes. PAIRSPACE_BENCH_DATA names a folder that keeps them and their cache.
"""

import csv
import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Timing, show
from benchmarks.inputs import SHARED, cgqa_cache, kept_folder
from pairspace.data import download, read_dataset
from pairspace.extract import extract
from pairspace.feasibility import Feasibility
from pairspace.features import Cache
from pairspace.runs import open_run, open_sweep

_PLAIN = Path(__file__).with_name("plain_script.py")
_GRID = ("--lr", "2e-4,5e-4,1e-3,3e-3", "--dropout", "0.1,0.3,0.5", "--weight-decay", "5e-5,1e-3")
_WIDE = ("--config", str(Path(__file__).parents[1] / "examples/wide.toml"))  # the head that the plain script trains
_WIDE_FLAGS = ("--widths", "768+1024", "--balance", "0", "--lr", "1e-3", "--epochs", "12")  # the same, at any depth


def training(bench: Bench) -> None:
    cache = _zappos(bench)
    jobs = {
        "train, the wide head": partial(_pairspace, bench, "wide", "train", cache.path, *_WIDE),
        "train --recipe quick": partial(_pairspace, bench, "quick", "train", cache.path, "--recipe", "quick"),
        "a plain script for the wide head": partial(_plain, bench, "train", cache.path),
    }
    _race(bench, "Train KG-SP on UT-Zappos", jobs, min(bench.repeats, 3))
    for name in ("wide", "quick"):
        print(f"- {name}: validation AUC {100 * open_run(bench.scratch / name).validation['auc']:.1f}")


def halving(bench: Bench) -> None:
    """Each takes minutes, and is timed once."""
    cache = _zappos(bench)
    sweeps = {
        "sweep, the wide head": _WIDE,
        "sweep --halving, the wide head": ("--halving", *_WIDE),
        "sweep --halving --recipe quick": ("--halving", "--recipe", "quick"),
    }
    jobs = {
        name: partial(_pairspace, bench, str(place), "sweep", cache.path, *_GRID, *flags)
        for place, (name, flags) in enumerate(sweeps.items())
    }
    jobs["one train"] = partial(_pairspace, bench, "one", "train", cache.path)
    jobs["one run of the plain script, which needs 24"] = partial(_plain, bench, "train", cache.path)
    _race(bench, "Sweep 24 KG-SP settings on UT-Zappos", jobs, 1)
    for place, name in enumerate(sweeps):
        best = open_sweep(bench.scratch / str(place)).table().iloc[0]
        print(f"- {name}: {best['run']} wins, with validation AUC {100 * best['val_auc']:.2f}")


def ablations(bench: Bench) -> None:
    """Against the wide head, with one rate and 12 epochs for every depth."""
    cache, scores = _zappos(bench), ("--feasibility", SHARED / "knowledge/zappos_conceptnet.npy")
    for kind, slow, both in (("depth", _WIDE_FLAGS, ()), ("masking", (), scores)):
        ways = {f"ablate {kind} {' '.join(slow)}": slow, f"ablate {kind} --recipe quick": ("--recipe", "quick")}
        jobs = {
            name: partial(_pairspace, bench, f"{kind}{place}", "ablate", kind, cache.path, *both, *flags)
            for place, (name, flags) in enumerate(ways.items())
        }
        _race(bench, f"Ablate {kind} on UT-Zappos, three seeds", jobs, 1)
        for place, name in enumerate(ways):
            with (bench.scratch / f"{kind}{place}/report/tables/{kind}-val.csv").open(encoding="utf-8-sig") as file:
                rows = (
                    f"{' '.join([*row.values()][: 1 + (kind == 'masking')])}: {float(row['AUC']):.1f}"
                    for row in csv.DictReader(file)
                )
                print(f"- {name}, validation AUC. {'; '.join(rows)}")
    _race(
        bench,
        "The plain script would need 15 runs for depth",
        {"one run": partial(_plain, bench, "train", cache.path)},
        1,
    )


def ablations_at_scale(bench: Bench) -> None:
    cache, scores = cgqa_cache(bench.scratch / "cache"), bench.scratch / "scores.csv"
    Feasibility("", cache.dataset.vocabulary, np.random.default_rng(0).random(cache.dataset.seen.shape)).save(scores)
    jobs = {
        f"ablate {kind} --recipe quick": partial(
            _pairspace, bench, kind, "ablate", kind, cache.path, "--recipe", "quick", *flags
        )
        for kind, flags in (("depth", ()), ("masking", ("--feasibility", scores)))
    }
    _race(bench, "Ablate on synthetic features of C-GQA's size, three seeds", jobs, 1)


def cold_start(bench: Bench) -> None:
    cache, run = _zappos(bench), bench.scratch / "run"
    photo = cache.dataset.root / cache.dataset.images[-1]
    _pairspace(bench, run.name, "train", cache.path, *_WIDE)
    _plain(bench, "train", cache.path)
    jobs = {
        'python -c "import torch"': partial(_python, "-c", "import torch"),
        "evaluate RUN": partial(_python, "-m", "pairspace", "evaluate", run),
        "predict RUN PHOTO": partial(_python, "-m", "pairspace", "predict", run, photo),
        "the plain script, evaluating": partial(_plain, bench, "evaluate", cache.path),
        "the plain script, predicting": partial(_plain, bench, "predict", cache.path, photo),
    }
    for job in jobs.values():
        job()
    _race(bench, "From a cold start", jobs, 3 * bench.repeats, slower=True)


def _zappos(bench: Bench) -> Cache:
    root, archives = (
        kept_folder(bench.scratch) / "ut-zappos",
        ("ut-zap50k-images.zip", "compositional_split_natural.tar.gz"),
    )
    dataset = (
        read_dataset(root)
        if root.exists()
        else download("ut-zappos", root, [SHARED / "czsl" / name for name in archives])
    )
    return extract(dataset, root.with_suffix(".zarr"), device="cpu")


def _race(bench: Bench, title: str, jobs: Mapping[str, partial[None]], repeats: int, slower: bool = False) -> None:
    rounds = [{name: bench.seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    show(title, {name: Timing([each[name] for each in rounds], "") for name in jobs}, "s", float, slower)


def _pairspace(bench: Bench, out: str, *arguments: object) -> None:
    shutil.rmtree(bench.scratch / out, ignore_errors=True)
    _python("-m", "pairspace", *arguments, "--out", bench.scratch / out, "--device", bench.device)


def _plain(bench: Bench, command: str, cache: object, *more: object) -> None:
    _python(_PLAIN, command, cache, bench.scratch / "plain.pt", *more)


def _python(*arguments: object) -> None:
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
