"""The paper's fine-tuned row of UT-Zappos, beside our default recipe. It needs a GPU: python -m benchmarks.paper_row"""

import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.inputs import kept_folder, zappos
from pairspace.runs import evaluate_run
from pairspace.train import finetune

# Each recipe's weights, and the test AUC that it aims at: the paper's own, and ours.
_ROWS = {"paper": ("resnet18.tv_in1k", 26.5), "default": ("resnet18.a1_in1k", 32.0)}


@click.command()
@click.option("--device", default="cuda", show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--photos", type=int, help="Take only so many, for one epoch, to see that the command works.")
def main(device: str, seed: int, photos: int | None) -> None:
    """Fine-tune at 224 × 224 under both recipes. Prints Markdown."""
    with tempfile.TemporaryDirectory() as scratch:
        dataset = zappos(kept_folder(Path(scratch)))
        settings = {"device": device, "seed": seed}
        if photos:
            dataset = dataset.subset(np.linspace(0, len(dataset) - 1, photos).astype(int))
            settings |= {"epochs": 1, "batch_size": 8}
        print("| Recipe | Weights | Epoch kept | Test AUC | Target | Seconds |\n|---|---|--:|--:|--:|--:|")
        for recipe, (backbone, target) in _ROWS.items():
            start = time.perf_counter()
            run = finetune(dataset, Path(scratch, recipe), recipe=recipe, backbone=backbone, **settings)
            auc = 100 * evaluate_run(run, device=device).score
            seconds = time.perf_counter() - start
            print(f"| {recipe} | {backbone} | {run.best_epoch} | {auc:.1f} | {target} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
