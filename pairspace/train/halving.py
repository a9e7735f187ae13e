"""Successive halving: stopping the poor settings of a sweep early."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.runs.folder import CHECKPOINT, MANIFEST
from pairspace.runs.run import Run
from pairspace.train.loop import epochs_at
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)

ROUNDS = (1 / 6, 1 / 3)  # the share of its epochs after which a setting is judged
_GO_ON = 3  # one in this many, rounded up

Plans = Mapping[Path, Plan]


def halve(plans: Plans, train: Callable[[Plans, float], None]) -> tuple[Plans, list[dict[str, Any]]]:
    """The runs to train in full, and a record of each other. `train` takes runs to a share of their epochs.

    All is decided by the runs' histories, so a sweep that is repeated decides the same.
    A setting that has been trained in full all the same stays among the results.
    """
    settings: dict[object, list[Path]] = defaultdict(list)
    for path, plan in plans.items():
        settings[tuple(sorted((plan.key | {"seed": None, "fold": None}).items()))].append(path)
    closed = all(plan.settings.select == "closed" for plan in plans.values())
    figure, rivals = "closed_auc" if closed else next(iter(plans.values())).criterion, [*settings.values()]
    stopped: list[dict[str, Any]] = []
    if len(rivals) == 1:
        log.warning("The grid has only one setting, so --halving stops nothing.")
    if len({plan.settings.epochs for plan in plans.values()}) > 1:
        log.warning("Halving judges each setting at a share of its own epochs, which favours those with more epochs.")
    complete: list[Path] = []
    for share in ROUNDS:
        if len(rivals) == 1:
            break
        ends = {path: epochs_at(share, plans[path].settings) for paths in rivals for path in paths}
        train({path: plans[path] for path, end in ends.items() if _is_short(path, end)}, share)
        scores = {path: _best(Run(path), end, figure) for path, end in ends.items()}
        rivals.sort(key=lambda paths: -np.mean([scores[path] for path in paths]))
        count = math.ceil(len(rivals) / _GO_ON)
        log.info(f"After {share:.0%} of their epochs, the best {count} of {len(rivals)} settings go on.")
        rivals, behind = rivals[:count], rivals[count:]
        complete += [
            path for paths in behind if all(Run(each).status == "finished" for each in paths) for path in paths
        ]
        losers = [path for paths in behind for path in paths if path not in complete]
        stopped[:0] = [
            {"run": path.name, "epoch": ends[path], "figure": figure, "best": max(scores[path], 0)} for path in losers
        ]
        for path in losers:
            if len(Run(path).history) <= ends[path]:  # one that got further belongs to a later round of another grid
                (path / CHECKPOINT).unlink(missing_ok=True)
    kept = {path for paths in (*rivals, complete) for path in paths}
    return {path: plan for path, plan in plans.items() if path in kept}, stopped


def _is_short(path: Path, epochs: int) -> bool:
    return not (path / MANIFEST).exists() or ((run := Run(path)).status == "training" and len(run.history) < epochs)


def _best(run: Run, epochs: int, figure: str) -> float:
    """A run that diverged within these epochs comes after all others."""
    diverged = run.status == "failed" and len(run.history) < epochs
    return -math.inf if diverged else max(entry[figure] for entry in run.history[:epochs])
