"""Successive halving: stopping the poor settings of a sweep early."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.runs import Run
from pairspace.runs.record import CHECKPOINT, MANIFEST
from pairspace.train.loop import epochs_at
from pairspace.train.parallel import Plans
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)

ROUNDS = (1 / 6, 1 / 2)  # the share of its epochs after which a setting is judged
_GO_ON = 3  # one in this many, rounded up
_MOST_TO_GO_ON = 1.5  # times the root of their number, since the good settings of a large grid are much alike


def halve(plans: Plans, train: Callable[[Plans, float], None]) -> tuple[Plans, list[dict[str, Any]]]:
    """The runs to train in full, and a record of each other. `train` takes runs to a share of their epochs.

    All is decided by the runs' histories, so a sweep that is repeated decides the same.
    A setting that has been trained in full all the same stays among the results.
    Only settings with the same number of epochs compete, since a longer one would be ahead at every share of its own.
    """
    by_length: dict[int, dict[Path, Plan]] = defaultdict(dict)
    for path, plan in plans.items():
        by_length[plan.settings.epochs][path] = plan
    is_closed = any(plan.settings.select == "closed" for plan in plans.values())
    figure = "closed_auc" if is_closed else next(iter(plans.values())).criterion
    stopped = [entry for rivals in by_length.values() for entry in _stop_the_poor(rivals, figure, train)]
    if len(_by_setting(plans)) == len(by_length):
        log.info("No two settings have the same number of epochs, so --halving stops nothing.")
    names = {entry["run"] for entry in stopped}
    return {path: plan for path, plan in plans.items() if path.name not in names}, stopped


def _stop_the_poor(plans: Plans, figure: str, train: Callable[[Plans, float], None]) -> list[dict[str, Any]]:
    """Take these plans through the rounds, and return a record of each run that is stopped."""
    rivals = _by_setting(plans)
    stopped: list[dict[str, Any]] = []
    for share in ROUNDS:
        if len(rivals) == 1:
            break
        ends = {path: epochs_at(share, plans[path].settings) for paths in rivals for path in paths}
        train({path: plans[path] for path, end in ends.items() if _is_short(path, end)}, share)
        runs = {path: Run(path) for path in ends}
        scores = {path: _best(runs[path], end, figure) for path, end in ends.items()}
        rivals.sort(key=lambda paths: -np.mean([scores[path] for path in paths]))
        if share == ROUNDS[0]:
            rivals = _each_value_first(rivals, plans)
        count = math.ceil(min(len(rivals) / _GO_ON, _MOST_TO_GO_ON * math.sqrt(len(rivals))))
        log.info(f"After {share:.0%} of their epochs, halving keeps {count} of {len(rivals)} settings.")
        behind = [paths for paths in rivals[count:] if any(runs[path].status != "finished" for path in paths)]
        rivals = rivals[:count]
        losers = [path for paths in behind for path in paths]
        entries = [
            {"run": path.name, "epoch": ends[path], "figure": figure, "best": max(scores[path], 0)} for path in losers
        ]
        stopped = entries + stopped
        for path in losers:
            if len(runs[path].history) <= ends[path]:  # one that got further belongs to a later round of another grid
                (path / CHECKPOINT).unlink(missing_ok=True)
    return stopped


def _each_value_first(ranked: list[list[Path]], plans: Plans) -> list[list[Path]]:
    """Move the best setting with each value to the front. Early figures flatter whatever starts fast."""
    values: set[tuple[str, Any]] = set()
    first = []
    for paths in ranked:
        own = _setting(plans[paths[0]])
        if not values >= own:
            first.append(paths)
            values.update(own)
    return first + [paths for paths in ranked if paths not in first]


def _setting(plan: Plan) -> frozenset[tuple[str, Any]]:
    """All that decides a run but its seed and its fold."""
    return frozenset((plan.key | {"seed": None, "fold": None}).items())


def _by_setting(plans: Plans) -> list[list[Path]]:
    """The folders of the runs that differ only in their seed or fold."""
    folders = defaultdict(list)
    for path, plan in plans.items():
        folders[_setting(plan)].append(path)
    return list(folders.values())


def _is_short(path: Path, epochs: int) -> bool:
    """Whether the run has yet to reach this epoch."""
    if not (path / MANIFEST).exists():
        return True
    run = Run(path)
    return run.status == "training" and len(run.history) < epochs


def _best(run: Run, epochs: int, figure: str) -> float:
    """A run's best figure within these epochs. One that diverged within them comes after all others."""
    if run.status == "failed" and len(run.history) < epochs:
        return -math.inf
    return max(entry[figure] for entry in run.history[:epochs])
