"""Taking a folder for a new run, with nothing lost but the run that was there and what came of it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.features.contents import discard_cache, drafts, is_cache_folder
from pairspace.runs.folder import (
    ANSWERS,
    CALIBRATION,
    CHECKPOINT,
    EVENTS_SUFFIX,
    FORMAT_VERSION,
    HISTORY,
    MANIFEST,
    OWN_CACHE,
    PAIRS,
    PHOTOS,
    PROBE,
    TENSORBOARD,
    WEIGHTS,
    RunFolder,
)
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.ownership import (
    discard_report,
    is_record,
    is_vacant,
    remove,
    remove_if_vacant,
    require_apart,
    require_free,
    require_ours,
)
from pairspace.storage.tensors import has_our_checksum


def require_run_folder(folder: Path, overwrite: bool = False, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse a folder that is no run's, and one whose run the new one would read while replacing it."""
    if not (overwrite and _lost_its_record(folder)):
        require_ours(folder, MANIFEST, "run", FORMAT_VERSION)
    inputs = list(inputs)
    own = [FINE_TUNED_FILE] * _is_fine_tuned(folder) + [OWN_CACHE] * has_own_cache(folder)
    for place in (folder, *(folder / name for name in own)):
        require_apart(place, inputs)


def discard_run(folder: Path, needed: Iterable[str], keep_cache: bool = False) -> None:
    """Delete all of a run but its manifest, with its report and its own cache. The next run will write `needed`."""
    usual = (CHECKPOINT, HISTORY, WEIGHTS, PAIRS, PHOTOS, PROBE, CALIBRATION, ANSWERS)
    names = {name for name in usual if _is_of_run(folder, name)}
    caches = []
    if _is_fine_tuned(folder):
        names.add(FINE_TUNED_FILE)
    if has_own_cache(folder):
        caches = [cache for cache in (*drafts(folder / OWN_CACHE), folder / OWN_CACHE) if is_cache_folder(cache)]
    require_free(folder, needed, lambda name: name in names or folder / name in caches or is_vacant(folder / name))
    discard_report(folder)
    if is_record((sweep := folder.resolve().parent.parent) / "sweep.json", "sweep"):
        discard_report(sweep)
    discard_events(folder)
    for cache in [] if keep_cache else caches:
        discard_cache(cache)
    for name in names:
        (folder / name).unlink(missing_ok=True)


def discard_events(folder: Path) -> None:
    """TensorBoard's files, where they are ours."""
    remove(folder / TENSORBOARD, lambda name: name.startswith("events.out.tfevents.") and name.endswith(EVENTS_SUFFIX))
    remove_if_vacant(folder / TENSORBOARD)


def has_own_cache(folder: Path) -> bool:
    """Whether a cache in the folder is part of its run."""
    with suppress(PairspaceError):
        if RunFolder(folder).has_own_cache:
            return True
    return _is_fine_tuned(folder)


def _is_fine_tuned(folder: Path) -> bool:
    """A backbone that lies in a frozen run's folder was put there by someone else."""
    with suppress(PairspaceError):
        record = RunFolder(folder).record
        if record["status"] == "finished":
            return bool(record.get("finetuned"))
    return _is_of_run(folder, FINE_TUNED_FILE)


def _is_of_run(folder: Path, name: str) -> bool:
    """Whether the manifest lists the file, or else the file has our checksum."""
    if not (folder / name).is_file():
        return False
    with suppress(PairspaceError):
        run = RunFolder(folder)
        if name in run.record["checksums"] or (name in (CHECKPOINT, HISTORY) and run.status == "training"):
            return True
    return (
        (folder / name).read_bytes().startswith(b'{"epoch": 1, "loss"')
        if name == HISTORY
        else has_our_checksum(folder / name)
    )


def _lost_its_record(folder: Path) -> bool:
    """Whether the manifest is gone or no longer says what it is, beside weights that are ours."""
    with suppress(OSError, ValueError, TypeError):
        record = json.loads((folder / MANIFEST).read_bytes())
        if record and (is_record(folder / MANIFEST, "run") or "checksums" not in record):
            return False
    return any(_is_of_run(folder, name) for name in (WEIGHTS, CHECKPOINT))
