"""Writing a run's scores of one split as a file of scores."""

import zipfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval.score_files import FOR_CLOSED_WORLD
from pairspace.runs.evaluation import Evaluation
from pairspace.runs.scores import ProductScores
from pairspace.storage.files import PathLike, local_path
from pairspace.storage.ownership import lone_file

_MARK = "pairspace_run"  # an array that only our files have


def save_scores(evaluation: Evaluation, out: PathLike, overwrite: bool) -> None:
    """An open world's file serves the closed world too, with further scores if that has its own epoch."""
    path = local_path(out)
    if path.suffix.lower() != ".npz":
        raise PairspaceError(f"Scores are saved as a .npz, and {path} has another ending. End the name with .npz.")
    predictions = evaluation.predictions
    split = evaluation.split
    states, objects = predictions.labels(split)
    arrays: dict[str, Any] = {
        "images": predictions.images(split),
        "states": states,
        "objects": objects,
        "state_names": predictions.names[0],
        "object_names": predictions.names[1],
        "seen": predictions.seen,
        "closed": predictions.world_pairs(split, "closed"),
        _MARK: predictions.title(evaluation.world),
    }
    if not evaluation.candidates.all():
        arrays["candidates"] = evaluation.candidates
    with lone_file(path, overwrite, "a file of a run's scores", _is_ours) as temporary:
        with temporary.open("wb") as file:
            np.savez(file, **arrays)
        with zipfile.ZipFile(temporary, "a") as archive:
            _write_scores(archive, evaluation, "")
            if evaluation.world == "open" and evaluation.run and evaluation.run.record.closed_epoch:
                _write_scores(archive, replace(evaluation, world="closed"), FOR_CLOSED_WORLD)


def _write_scores(archive: zipfile.ZipFile, evaluation: Evaluation, prefix: str) -> None:
    def member(name: str) -> Any:
        return archive.open(f"{prefix}{name}.npy", "w", force_zip64=True)

    scores = evaluation.predictions.scores(evaluation.split, evaluation.world)
    if isinstance(scores, ProductScores):
        for name, array in zip(("state_probs", "object_probs", "logarithms"), scores, strict=True):
            with member(name) as file:
                np.save(file, np.asarray(array))
        return
    wanted = evaluation.predictions.world_pairs(evaluation.split, evaluation.world)
    if not wanted.all():
        with member("pairs") as file:
            np.save(file, np.argwhere(wanted))
    with member("scores") as file:  # a block at a time, as they may not fit in memory
        shape = len(scores.features), int(wanted.sum())
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
        for _, block in scores.blocks(wanted):
            file.write(block.float().cpu().numpy().tobytes())


def _is_ours(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return f"{_MARK}.npy" in archive.namelist()
    return False
