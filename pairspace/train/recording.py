"""Writing a run's folder, at its beginning and at its end."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.runs.folder import (
    CHECKPOINT,
    OWN_CACHE,
    PAIRS,
    PHOTOS,
    WEIGHTS,
    cache_record,
    write_run,
)
from pairspace.runs.replacing import discard_run
from pairspace.runs.run import Run
from pairspace.storage.files import FINE_TUNED_FILE
from pairspace.train.plan import Plan


def begin_run(folder: Path, plan: Plan, environment: Mapping[str, Any]) -> None:
    """Mark the folder as an unfinished run of this plan, in place of any run that was there."""
    tuned = () if isinstance(plan.source, Cache) else (FINE_TUNED_FILE, OWN_CACHE)
    discard_run(folder, [CHECKPOINT, WEIGHTS, PAIRS, PHOTOS, *tuned])
    record = {
        "task": "pairs",
        "status": "training",
        "settings": plan.settings.as_dict(),
        "inputs": plan.inputs,
        "head_code": plan.head_code,
        "cache": cache_record(plan.source, folder),
        "finetuned": False,
        "environment": dict(environment),
        "feature_width": plan.task.width,
        "criterion": plan.criterion,
        "best_epoch": None,
        "failure": None,
        "history": [],
        **asdict(plan.dataset.vocabulary),
    }
    write_run(folder, record)


def end_run(folder: Path, plan: Plan, weights: Mapping[str, Tensor] | None, **outcome: Any) -> None:
    """Store the kept weights, or None for a failed run."""
    record = Run(folder).record | outcome | {"status": "failed" if weights is None else "finished"}
    pairs = {"seen": torch.tensor(plan.dataset.seen)}
    if plan.feasibility:
        pairs["feasibility"] = torch.tensor(plan.feasibility.scores)
    if plan.vectors is not None:
        pairs["vectors"] = torch.tensor(plan.vectors)
    write_run(
        folder, record, {} if weights is None else {WEIGHTS: weights, PAIRS: pairs, PHOTOS: plan.photos.tensors()}
    )
    (folder / CHECKPOINT).unlink(missing_ok=True)
