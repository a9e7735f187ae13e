"""Each stage beside a fair peer and beside its limit: python -m benchmarks [STAGE]..."""

import os

os.environ["TQDM_DISABLE"] = "1"

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import torch

from benchmarks import (
    evaluation,
    extraction,
    feeding,
    finetuning,
    finetuning_sets,
    fit_features,
    fit_scale,
    fitting,
    heads,
    jobs,
    large_cache,
    readers,
    scaling,
    suggesting,
    training,
)
from benchmarks.harness import Bench
from pairspace.runtime.hardware import choose_device, cpu_name, has_bfloat16
from pairspace.runtime.threads import core_count

ON_ANY_DEVICE = {
    "extract": extraction.small_photos,
    "phone": extraction.large_photos,
    "step": training.step,
    "sweep": training.linear_sweep,
    "stack": training.stacking,
    "finetune": finetuning.epoch,
}
ON_THE_CPU = {
    "train": jobs.training,
    "halving": jobs.halving,
    "ablations": jobs.ablations,
    "ablations-cgqa": jobs.ablations_at_scale,
    "photo": jobs.one_photo,
    "cold": jobs.cold_start,
    "evaluate": evaluation.against_one_read,
    "stream": evaluation.streaming,
    "heads": heads.at_full_scale,
    "dense": evaluation.against_dense_sweep,
    "feed": feeding.loaders,
    "startup": evaluation.start_up,
    "scaling": scaling.tenfold,
    "readers": readers.tenfold,
    "refusals": readers.refusals,
    "large": large_cache.under_a_cap,
    "finetune-sets": finetuning_sets.against_the_script,
    "fit-sets": fitting.default_and_quick,
    "fit-best": fitting.best,
    "fit-fifths": fitting.every_fifth,
    "suggest": suggesting.against_random,
    "fit-features": fit_features.against_regressions,
    "fit-rows": fit_scale.many_rows,
    "fit-labels": fit_scale.many_labels,
}


@click.command()
@click.argument("stages", nargs=-1, type=click.Choice([*ON_ANY_DEVICE, *ON_THE_CPU]))
@click.option("--device", "devices", multiple=True, help="The CPU, and CUDA when present, unless given.")
@click.option("--repeats", default=5, type=click.IntRange(1), show_default=True)
@click.option("--synthetic", is_flag=True, help="Extract and fine-tune on drawn photos, with random weights.")
def main(stages: tuple[str, ...], devices: tuple[str, ...], repeats: int, synthetic: bool) -> None:
    """Run with nothing else on the machine. Prints Markdown."""
    logging.getLogger("pairspace").setLevel(logging.ERROR)
    for device in map(choose_device, devices or ["cpu"] + ["cuda"] * torch.cuda.is_available()):
        gpu = f"{torch.cuda.get_device_name(device)} and " if device.type == "cuda" else ""
        half = "with" if has_bfloat16(device) else "without"
        print(f"\n## {gpu}{core_count()} cores of {cpu_name()}, {half} bfloat16; torch {torch.__version__}", flush=True)
        for name, stage in (ON_ANY_DEVICE | (ON_THE_CPU if device.type == "cpu" else {})).items():
            if stages and name not in stages:
                continue
            if name == "extract" and device.type == "cpu" and len(stages) != 1:  # rival engines leave threads behind
                subprocess.run(
                    [
                        sys.executable,
                        "-m",
                        "benchmarks",
                        name,
                        "--device=cpu",
                        f"--repeats={repeats}",
                        *["--synthetic"] * synthetic,
                    ],
                    check=True,
                )
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    stage(Bench(device, repeats, Path(scratch), synthetic))


if __name__ == "__main__":
    main()
