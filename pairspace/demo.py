"""The whole pipeline on a small synthetic data set, with the real ResNet18."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from pairspace.data.benchmarks import METADATA
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract
from pairspace.report import Report, write_report
from pairspace.runs import Evaluation, evaluate_run
from pairspace.storage.files import PathLike, write_manifest
from pairspace.storage.ownership import require_ours
from pairspace.train import ablate_depth, ablate_masking, train

log = logging.getLogger(__name__)

_MARKER = "demo.json"
_SETTINGS: dict[str, Any] = {"epochs": 6, "batch_size": 128}
_SEEDS = (0, 1)


class Demo(NamedTuple):
    """What the demo shows: one run's test figures, and the report on two ablations."""

    evaluation: Evaluation
    report: Report


def run_demo(out: PathLike = "pairspace-demo", device: str = "auto") -> Demo:
    """Draw shapes, extract their features, train KG-SP and run two ablations, all within `out`."""
    folder = Path(out)
    require_ours(folder, _MARKER, "demo")
    write_manifest(folder / _MARKER, "demo", 1, {})
    shapes = folder / "shapes"
    if not (shapes / METADATA).exists():
        log.info(f"Drawing synthetic shapes in {shapes}.")
        draw_shapes(shapes)
    cache = extract(shapes, folder / "shapes.zarr", device=device)
    log.info(f"Training KG-SP on {cache.dataset.summary()}.")
    run = train(cache, folder / "run", device=device, **_SETTINGS)
    log.info("Ablating depth, then masking.")
    depth = ablate_depth(cache, folder / "depth", seeds=_SEEDS, device=device, **_SETTINGS)
    masking = ablate_masking(cache, folder / "masking", shapes / "feasibility.csv", _SEEDS, device=device, **_SETTINGS)
    evaluation = evaluate_run(run, device=device)
    return Demo(evaluation, write_report([depth, masking], folder / "report", device=device))
