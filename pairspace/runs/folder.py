"""A run's folder: which of its files are the run's own, and how a finished draft takes their place."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.features.folder import clear_cache_place, hold_cache_folder
from pairspace.features.record import claimed_identities
from pairspace.runs.record import (
    ANSWERS,
    CALIBRATION,
    CHECKPOINT,
    CLOSED_WEIGHTS,
    FINISHED,
    FORMAT_VERSION,
    HISTORY,
    LAST,
    MANIFEST,
    OWN_CACHE,
    PAIRS,
    PHOTOS,
    PROBE,
    SWEEP_MANIFEST,
    WEIGHTS,
    RunFolder,
    kept_backbone_name,
)
from pairspace.storage.files import DRAFT_RUN, FINE_TUNED_FILE, read_manifest
from pairspace.storage.ownership import discard_report, is_record, is_vacant, remove, remove_if_vacant, require_free
from pairspace.storage.tensors import has_our_checksum

TENSORBOARD = "tensorboard"
EVENTS_SUFFIX = ".pairspace"
_WORK = (CHECKPOINT, WEIGHTS)  # of a trial that is under way, or finished
_FILES = (CHECKPOINT, HISTORY, WEIGHTS, CLOSED_WEIGHTS, LAST, PAIRS, PHOTOS, CALIBRATION, ANSWERS, PROBE)


def stored_run(folder: Path) -> RunFolder | None:
    """The run in a folder, if its record can be read."""
    with suppress(PairspaceError):
        return RunFolder(folder)
    return None


def is_fine_tuned(folder: Path) -> bool:
    """Whether a backbone in the folder is its run's. One beside a frozen run was put there by someone else."""
    stored = stored_run(folder)
    if stored and stored.status == "finished":
        return stored.record.finetuned
    return _is_of_run(folder, FINE_TUNED_FILE)


def has_own_cache(folder: Path) -> bool:
    """Whether a cache in the folder is part of its run."""
    stored = stored_run(folder)
    return bool(stored and stored.record.has_own_cache) or is_fine_tuned(folder)


def cache_of_a_run(folder: Path) -> str | None:
    """The identity of the cache in the folder, if that came with its run or with one that the run replaced."""
    identities = claimed_identities(folder / OWN_CACHE)
    if has_own_cache(folder):
        return min(identities, default=None)
    stored = stored_run(folder)
    return stored.record.earlier_cache if stored and stored.record.earlier_cache in identities else None


def lost_its_record(folder: Path) -> bool:
    """Whether the manifest is gone or no longer says what it is, beside weights that are ours."""
    with suppress(OSError, ValueError, TypeError):
        stored = json.loads((folder / MANIFEST).read_bytes())
        if stored and (is_record(folder / MANIFEST, "run") or "checksums" not in stored):
            return False
    return _is_of_run(folder, WEIGHTS) or _is_of_run(folder, CHECKPOINT)


def require_names(folder: Path, names: Iterable[str]) -> None:
    """Refuse to write these names into a run's folder, where they are someone else's."""

    def ours(name: str) -> bool:
        if name == OWN_CACHE:
            return is_vacant(folder / name) or cache_of_a_run(folder) is not None
        if name == MANIFEST:
            return is_record(folder / name, "run") or lost_its_record(folder)
        return is_fine_tuned(folder) if name == FINE_TUNED_FILE else _is_of_run(folder, name)

    require_free(folder, names, ours)


def discard_files(folder: Path) -> None:
    """Delete a run but for its manifest, and for its cache, on which other runs may have been trained."""
    stored = stored_run(folder)
    kept = map(kept_backbone_name, stored.spec.sources) if stored else ()
    names = [name for name in (*_FILES, *kept) if _is_of_run(folder, name)]
    if is_fine_tuned(folder):
        names.append(FINE_TUNED_FILE)
    discard_views(folder)
    for name in names:
        (folder / name).unlink(missing_ok=True)


def discard_views(folder: Path) -> None:
    """Delete what shows a run and must not outlive it: its report, its sweep's, and TensorBoard's files."""
    discard_report(folder)
    runs = folder.resolve().parent
    if runs.name == "runs" and is_record(runs.parent / SWEEP_MANIFEST, "sweep"):
        discard_report(runs.parent)
    discard_events(folder)


def discard_events(folder: Path) -> None:
    remove(folder / TENSORBOARD, _is_event_file)
    remove_if_vacant(folder / TENSORBOARD)


def trial_folder(folder: Path, strength: str) -> Path:
    """Where an unfinished run keeps a trial of fine-tuning, such as of a strength, which is a run itself."""
    return folder / f"pairspace-trial-{strength}"


def has_checkpoint(folder: Path) -> bool:
    """Whether an unfinished run has work to lose, in its own checkpoint or in a trial's."""
    trials = _trials(folder)
    return (folder / CHECKPOINT).exists() or any((trial / name).exists() for trial in trials for name in _WORK)


def discard_trials(folder: Path) -> None:
    for trial in _trials(folder):
        if is_record(trial / MANIFEST, "run"):
            discard_trials(trial)
            discard_files(trial)
            clear_cache_place(trial / OWN_CACHE)
            (trial / MANIFEST).unlink()
        remove_if_vacant(trial)


def discard_draft(folder: Path) -> None:
    """Delete an unfinished draft, with its cache."""
    draft = folder / DRAFT_RUN
    if is_record(draft / MANIFEST, "run"):
        discard_trials(draft)
        discard_files(draft)
        clear_cache_place(draft / OWN_CACHE)
        (draft / MANIFEST).unlink()  # last, so that what a kill leaves is still known as ours
    remove_if_vacant(draft)


def install_draft(folder: Path) -> None:
    """Move a finished draft's files into place. Readers find each in either place, so this may be cut short."""
    draft = folder / DRAFT_RUN
    if not (draft / FINISHED).exists():
        return
    new = RunFolder(folder)
    with suppress(PairspaceError):
        for name in read_manifest(folder / MANIFEST, "run", FORMAT_VERSION)["checksums"]:
            if name not in new.record.checksums:
                (folder / name).unlink(missing_ok=True)
    events = [f"{TENSORBOARD}/{path.name}" for path in draft.glob(f"{TENSORBOARD}/*") if _is_event_file(path.name)]
    for name in (*new.record.checksums, *events):
        if (draft / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            (draft / name).replace(folder / name)
    if new.record.has_own_cache:
        with hold_cache_folder(folder / OWN_CACHE, overwrite=True) as place:
            place.take(draft / OWN_CACHE)
    discard_draft(folder)
    (draft / FINISHED).replace(folder / MANIFEST)
    remove_if_vacant(draft)


def _trials(folder: Path) -> list[Path]:
    return list(folder.glob(trial_folder(folder, "*").name))


def _is_event_file(name: str) -> bool:
    return name.startswith("events.out.tfevents.") and name.endswith(EVENTS_SUFFIX)


def _is_of_run(folder: Path, name: str) -> bool:
    """Whether the manifest lists the file, or else the file says that it is ours."""
    path = folder / name
    if not path.is_file():
        return False
    stored = stored_run(folder)
    if stored and (name in stored.record.checksums or (name in (CHECKPOINT, HISTORY) and stored.status == "training")):
        return True
    if name == HISTORY:
        return path.read_bytes().startswith(b'{"epoch": 1, "loss"')
    return has_our_checksum(path)
