"""A fitted run's folder. docs/formats.md describes it."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.fit.examples import POWER
from pairspace.fit.source import Source
from pairspace.heads.blend import BLEND
from pairspace.runs import Run
from pairspace.runs import folder as files
from pairspace.runs.replacing import discard_run
from pairspace.settings import Settings

log = logging.getLogger(__name__)

_FILES = (files.CHECKPOINT, files.WEIGHTS, files.PAIRS, files.PHOTOS, files.CALIBRATION, files.ANSWERS)
_CHANGES = {
    "source": "its photos, labels or backbone differ",
    "seed": "its seed differs",
    "all_photos": "it differs in --all-photos",
}


def settings_of(seed: int, layers: tuple[str, ...] = ()) -> Settings:
    return Settings(head=BLEND, layers=layers, standardise=True, power=POWER, seed=seed)


def needs_fitting(folder: Path, request: Mapping[str, Any], overwrite: bool) -> bool:
    """Whether the folder lacks the finished run that is asked for. Other work that is stored there is an error."""
    if overwrite or not (folder / files.MANIFEST).exists():
        return True
    run = Run(folder)
    stored = run.record.get("fit", {}).get("request")
    if stored != request and (run.status == "finished" or (folder / files.CHECKPOINT).exists()):
        why = [text for name, text in _CHANGES.items() if stored[name] != request[name]] if stored else []
        raise PairspaceError(
            f"{folder} holds another run: {'; '.join(why) or '`fit` did not make it'}. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    if run.status == "finished":
        for name in run.record["checksums"]:
            run.tensors(name)  # fails if it is damaged
        log.info(f"{folder} already holds this run: nothing to fit.")
    return run.status != "finished"


def begin(folder: Path, source: Source, request: Mapping[str, Any]) -> None:
    """Mark the folder as this unfinished run, in place of any other. Its own cache stays, to lend its rows."""
    with suppress(PairspaceError):
        if (run := Run(folder)).status == "training" and run.record.get("fit", {}).get("request") == request:
            return
    own_cache = source.cache is None
    discard_run(folder, [*_FILES, *[files.OWN_CACHE] * own_cache], keep_cache=own_cache)
    record = {
        "task": "pairs",
        "status": "training",
        "settings": settings_of(request["seed"]).as_dict(),
        "inputs": {"source": source.identity},
        "fit": {"request": request, "own_cache": own_cache, "partial": source.dataset.is_partial},
        "cache": files.cache_record(source.cache or files.Origin(folder / files.OWN_CACHE, "", {}), folder),
        "finetuned": False,
        "feature_width": 0,
        "criterion": "accuracy",
        "best_epoch": None,
        "failure": None,
        "history": [],
        **asdict(source.dataset.vocabulary),
    }
    files.write_run(folder, record)


def finish(folder: Path, found: Mapping[str, Any], kept: Mapping[str, Mapping[str, Tensor]], **record: Any) -> None:
    """`found` joins the record's `fit`."""
    begun = files.RunFolder(folder).record
    files.write_run(folder, begun | record | {"status": "finished", "fit": begun["fit"] | dict(found)}, kept)
    (folder / files.CHECKPOINT).unlink(missing_ok=True)
