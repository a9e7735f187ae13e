"""Giving a finished run more epochs."""

import logging
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.runs import open_run
from pairspace.runs.record import CLOSED_WEIGHTS, LAST, WEIGHTS
from pairspace.runs.writer import Checkpoint, key_changes
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)

_LENGTH = ("epochs", "most_epochs", "patience")  # the settings that say only when training stops


def last_checkpoint(folder: Path, plan: Plan) -> Checkpoint | None:
    """The state after the last epoch of a finished run, or None if the longer plan must begin again.

    A run that differs from the plan in more than its length is an error.
    """
    run = open_run(folder)
    changes = key_changes(run, {name: value for name, value in plan.key.items() if name not in _LENGTH})
    if run.code_has_changed:
        changes.append("the code of its head has changed since")
    if changes:
        raise PairspaceError(
            f"--extend adds only epochs, and {folder} differs in more: {'; '.join(changes)}. "
            "Repeat the settings that it was trained with."
        )
    epochs_done = len(run.history)
    if plan.settings.last_epoch <= epochs_done:
        raise PairspaceError(f"{folder} has had {epochs_done:,} epochs. Give --epochs more than that.")
    if plan.settings.schedule != "constant":
        log.info("The schedule spans all the epochs, so the longer run starts from the first.")
        return None
    if LAST not in run.record.checksums:
        log.info("Only a run from `train` keeps its optimiser, so the longer run starts from the first epoch.")
        return None

    log.info(f"Going on from epoch {epochs_done:,}. The best epoch of all is kept.")
    tensors = run.tensors(LAST)
    counts = tensors.pop("counts").tolist()
    for prefix, file in (("best", WEIGHTS), ("closed", CLOSED_WEIGHTS)):
        if file in run.record.checksums:
            tensors |= {f"{prefix}/head.{name}": tensor for name, tensor in run.tensors(file).items()}
    return Checkpoint(tensors, {"history": run.history, "counts": counts, "seconds": run.record.seconds})
