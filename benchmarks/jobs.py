"""Whole commands on UT-Zappos, each in a process of its own, from the command to the answer.

Extracting the photos takes some minutes. PAIRSPACE_BENCH_DATA names a folder that keeps them and their cache.
"""

import shutil
import subprocess
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.harness import Bench, Job, Timing, show
from benchmarks.inputs import SHARED, cgqa_cache, kept_folder, zappos
from pairspace.export import export_model
from pairspace.extract import extract
from pairspace.feasibility import Feasibility
from pairspace.features import Cache
from pairspace.report.document import Percent
from pairspace.runs import Predictor, open_run, open_sweep
from pairspace.train import sweep

_PLAIN = Path(__file__).with_name("plain_script.py")
_GRID = ("--lr", "3e-4,1e-3,2e-3,4e-3,8e-3", "--dropout", "0.1,0.2,0.35,0.5,0.65", "--weight-decay", "0,5e-5,3e-4,1e-3")
_WIDE = ("--config", str(Path(__file__).parents[1] / "examples/wide.toml"))  # the head that the plain script trains
_FLOAT32 = ("--precision", "float32")
_QUICK = ("--recipe", "quick", *_FLOAT32)
_CALLS = 50


def training(bench: Bench) -> None:
    cache = zappos_cache(bench)
    jobs = {
        "train --recipe quick": _quick_run(bench, cache),
        "train --recipe best": partial(_pairspace, bench, "best", "train", zappos_cache(bench, "best").path, *_FLOAT32),
        "train, the wide head": partial(_pairspace, bench, "wide", "train", cache.path, *_WIDE, *_FLOAT32),
        "a plain script for the wide head": partial(_plain, bench, "train", cache.path),
    }
    _race(bench, "Train KG-SP on UT-Zappos", jobs, min(bench.repeats, 3), slower=True)
    for name in ("quick", "best", "wide"):
        print(f"- {name}: validation AUC {100 * open_run(bench.scratch / name).validation['auc']:.1f}")


def halving(bench: Bench) -> None:
    """Each sweep takes minutes, and is timed once. Its winner is trained with more seeds, which did not choose it."""
    cache = zappos_cache(bench)
    sweeps = {"sweep --halving": ("--halving",), "sweep": ()}
    jobs = {}
    for place, (name, flags) in enumerate(sweeps.items()):
        jobs[name] = partial(_pairspace, bench, str(place), "sweep", cache.path, *_GRID, *_QUICK, *flags)
    _against_quick_runs(bench, "Sweep 100 KG-SP settings on UT-Zappos", jobs, cache)
    for place, name in enumerate(sweeps):
        winner = max(open_sweep(bench.scratch / str(place)).runs, key=lambda run: run.validation["auc"])
        given = {axis: getattr(winner.settings, axis) for axis in ("lr", "dropout", "weight_decay")}
        again = sweep(cache, bench.scratch / f"again{place}", {"seed": [1, 2, 3, 4]}, recipe="quick", **given)
        others = Percent([run.validation["auc"] for run in again.runs])
        print(f"- {name}: {given} wins with {Percent([winner.validation['auc']])}. Seeds 1 to 4 give it {others}.")


def ablations(bench: Bench) -> None:
    cache = zappos_cache(bench)
    kinds = {"depth": (), "masking": ("--feasibility", SHARED / "knowledge/zappos_conceptnet.npy")}
    jobs = {}
    for kind, flags in kinds.items():
        jobs[f"ablate {kind}"] = partial(_pairspace, bench, kind, "ablate", kind, cache.path, *flags, *_QUICK)
    _against_quick_runs(bench, "Ablate on UT-Zappos, three seeds", jobs, cache)
    for kind in kinds:
        table = pd.read_csv(bench.scratch / f"{kind}/report/tables/{kind}-val.csv", encoding="utf-8-sig")
        names = table.iloc[:, : 1 + (kind == "masking")].astype(str).agg(" ".join, axis=1)
        scores = "; ".join(f"{name}: {auc:.1f}" for name, auc in zip(names, table["AUC"], strict=True))
        print(f"- {kind}, validation AUC. {scores}")


def one_photo(bench: Bench) -> None:
    """Both sides compute in float32, and read the photo from its file."""
    import onnxruntime

    cache = zappos_cache(bench)
    photo = cache.dataset.root / cache.dataset.images[-1]
    _quick_run(bench, cache)()
    export_model(bench.scratch / "quick", bench.scratch / "model.onnx")
    session = onnxruntime.InferenceSession(bench.scratch / "model.onnx")
    predictor = Predictor(bench.scratch / "quick", device="cpu")
    predictor.encoder.extractors[1].precision = "float32"
    calls = {
        "the exported file, on ONNX Runtime": lambda: session.run(None, {"photos": np.array(Image.open(photo))[None]}),
        "a kept Predictor": partial(predictor, photo),
    }
    jobs = {name: partial(_repeat, call) for name, call in calls.items()}
    show("Name one photo", bench.race(jobs), "ms", lambda seconds: 1000 * seconds / _CALLS, slower=True)


def _repeat(call: Job) -> None:
    for _ in range(_CALLS):
        call()


def _quick_run(bench: Bench, cache: Cache) -> partial[None]:
    return partial(_pairspace, bench, "quick", "train", cache.path, *_QUICK)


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
    cache, run = zappos_cache(bench), bench.scratch / "run"
    photo = cache.dataset.root / cache.dataset.images[-1]
    _pairspace(bench, run.name, "train", cache.path, *_WIDE)
    _plain(bench, "train", cache.path)
    jobs = {
        'python -c "import torch"': partial(run_python, "-c", "import torch"),
        "evaluate RUN": partial(run_python, "-m", "pairspace", "evaluate", run),
        "predict RUN PHOTO": partial(run_python, "-m", "pairspace", "predict", run, photo),
        "the plain script, evaluating": partial(_plain, bench, "evaluate", cache.path),
        "the plain script, predicting": partial(_plain, bench, "predict", cache.path, photo),
    }
    for job in jobs.values():
        job()
    _race(bench, "From a cold start", jobs, 3 * bench.repeats, slower=True)


def zappos_cache(bench: Bench, recipe: str = "default") -> Cache:
    folder = kept_folder(bench.scratch)
    name = "ut-zappos.zarr" if recipe == "default" else f"ut-zappos-{recipe}.zarr"
    return extract(zappos(folder), folder / name, recipe=recipe, device="cpu")


def _race(bench: Bench, title: str, jobs: Mapping[str, partial[None]], repeats: int, slower: bool = False) -> None:
    rounds = [{name: bench.seconds(job) for name, job in jobs.items()} for _ in range(repeats)]
    show(title, {name: Timing([each[name] for each in rounds], "") for name in jobs}, "s", float, slower)


def _against_quick_runs(bench: Bench, title: str, jobs: Mapping[str, Job], cache: Cache) -> None:
    """Time each long job once. One quick run is too short to be a steady unit, so two go before and after each."""
    quick_run = _quick_run(bench, cache)
    units = [bench.seconds(quick_run) for _ in range(2)]
    timings = {}
    for name, job in jobs.items():
        timings[name] = Timing([bench.seconds(job)], "")
        units += [bench.seconds(quick_run) for _ in range(2)]
    show(title, {"one quick run": Timing(units, ""), **timings}, "s", float, slower=True)


def _pairspace(bench: Bench, out: str, *arguments: object) -> None:
    shutil.rmtree(bench.scratch / out, ignore_errors=True)
    run_python("-m", "pairspace", *arguments, "--out", bench.scratch / out, "--device", bench.device)


def _plain(bench: Bench, command: str, cache: object, *more: object) -> None:
    run_python(_PLAIN, command, cache, bench.scratch / "plain.pt", *more)


def run_python(*arguments: object) -> None:
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise SystemExit(result.stderr)
