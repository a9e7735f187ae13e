"""Whole fine-tuning commands beside the plain script and the frozen start, in accuracy and in time."""

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench
from benchmarks.inputs import SHARED, kept_folder
from benchmarks.jobs import run_python
from benchmarks.photo_sets import SIZES, seen_only, with_unseen
from pairspace.data import Dataset, write_photo_table
from pairspace.eval.evaluate import rank
from pairspace.extract import extract
from pairspace.report.document import Percent
from pairspace.runs import Run, evaluate_run, open_run
from pairspace.runs.criteria import figures
from pairspace.train import train

_SCRIPT = Path(__file__).with_name("plain_finetuning.py")


def against_the_script(bench: Bench) -> None:
    """Each repeat is a seed. Only the size is given to `finetune`."""
    print(f"\n### Test figures in percent, as mean ± sd over {bench.repeats} seeds\n")
    print("| Photos | Figure | Frozen start | Plain script | `finetune` | Strengths | Script, s | Time ratio |")
    print("|---|---|--:|--:|--:|---|--:|--:|")
    for name, size in SIZES.items():
        dataset = seen_only(name, SHARED, kept_folder(bench.scratch))
        for figure, split in (("AUC", with_unseen(dataset)), ("accuracy", dataset)):
            seeds = [_contest(bench, split, size, f"{name}-{figure}", seed) for seed in range(bench.repeats)]
            scores, strengths, seconds = zip(*seeds, strict=True)
            cells = [str(Percent(column)) for column in zip(*scores, strict=True)]
            script_seconds, our_seconds = np.mean(seconds, axis=0)
            cells += [", ".join(strengths), f"{script_seconds:.0f}", f"{our_seconds / script_seconds:.2f}"]
            print(f"| {name}, {size[0]} × {size[1]} | {figure} | {' | '.join(cells)} |", flush=True)


def _contest(
    bench: Bench, dataset: Dataset, size: tuple[int, int], name: str, seed: int
) -> tuple[list[float], str, list[float]]:
    """The three test figures, the strength that was chosen, and the seconds of the script and of `finetune`."""
    table = dataset.root / f"{name}.csv"
    write_photo_table(dataset, table, overwrite=True)
    folder = bench.scratch / f"{name}-{seed}"
    folder.mkdir()
    script = partial(run_python, _SCRIPT, table, *size, seed, bench.device, folder / "plain.npz")
    options = ["--size", f"{size[0]}x{size[1]}", "--seed", seed, "--device", bench.device]
    ours = partial(run_python, "-m", "pairspace", "finetune", table, "--out", folder / "tuned", *options)
    seconds = [bench.seconds(script), bench.seconds(ours)]

    tuned = open_run(folder / "tuned")
    plain = np.load(folder / "plain.npz")
    ranking = rank(plain["states"], plain["objects"], *dataset.labels("test"), dataset.seen)
    scores = [
        evaluate_run(_frozen_start(tuned, options[1], folder, str(bench.device))).score,
        figures(ranking.outcomes, tuned.criterion, exact=True)[tuned.criterion],
        evaluate_run(tuned).score,
    ]
    return scores, "gentle" if tuned.settings.fixed_norms else "bold", seconds


def _frozen_start(tuned: Run, size: object, folder: Path, device: str) -> Run:
    cache = extract(tuned.cache().dataset, folder / "cache", size=str(size), device=device)
    return train(cache, folder / "frozen", select=tuned.settings.select, seed=tuned.settings.seed, device=device)
