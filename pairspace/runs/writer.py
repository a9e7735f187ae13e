"""The one writer of runs, for `train`, `finetune`, `fit` and `entail train`."""

import functools
import json
import logging
import platform
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Self

from torch import Tensor

from pairspace import __version__
from pairspace.errors import PairspaceError
from pairspace.features.folder import discard_cache, drafts, is_cache_folder
from pairspace.options import show_setting
from pairspace.runs.record import (
    ANSWERS,
    CALIBRATION,
    CHECKPOINT,
    FORMAT_VERSION,
    HISTORY,
    MANIFEST,
    OWN_CACHE,
    PAIRS,
    PHOTOS,
    PROBE,
    SWEEP_MANIFEST,
    WEIGHTS,
    Figures,
    RunFolder,
    RunRecord,
)
from pairspace.runs.run import Run
from pairspace.runtime.extras import import_extra
from pairspace.settings import FILE_SETTINGS
from pairspace.storage.files import FINE_TUNED_FILE, PathLike, local_path, write_lock, write_manifest, write_text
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
from pairspace.storage.tensors import has_our_checksum, load_tensors, save_tensors

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0
_FILES = (CHECKPOINT, HISTORY, WEIGHTS, PAIRS, PHOTOS, CALIBRATION, ANSWERS, PROBE)
_TENSORBOARD = "tensorboard"
_EVENTS_SUFFIX = ".pairspace"


class Checkpoint(NamedTuple):
    """All that an unfinished run needs to go on."""

    tensors: Mapping[str, Tensor]
    notes: dict[str, Any]  # as JSON holds them


class RunWriter:
    """A run's folder, which is locked within `with`. A run is begun or resumed, logged, and then finished.

    Nothing in the folder is replaced but the run that was there, and what came of it. `inputs` are what the command
    reads, which must not be part of that run.
    """

    record: RunRecord  # once the run is begun or resumed

    def __init__(
        self, out: PathLike, overwrite: bool = False, inputs: Iterable[PathLike | None] = (), tensorboard: bool = False
    ) -> None:
        self.path = local_path(out)
        self.overwrite = overwrite
        self.tensorboard = tensorboard
        self._board: Any = None
        self._held = ExitStack()
        self._saved_at = time.monotonic()
        if tensorboard:
            require_tensorboard()
        if not (overwrite and self._lost_its_record()):
            require_ours(self.path, MANIFEST, "run", FORMAT_VERSION)
        inputs = list(inputs)
        require_apart(self.path, inputs)
        if self._is_fine_tuned():
            require_apart(self.path / FINE_TUNED_FILE, inputs)
        if self._has_own_cache():
            require_apart(self.path / OWN_CACHE, inputs)

    def __enter__(self) -> Self:
        self._held.enter_context(write_lock(self.path))
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def source_among(self, identities: Iterable[str]) -> str:
        """Of several identities of the same photos and weights, that of the run in the folder, or else the first."""
        identities = iter(identities)
        first = next(identities)
        with suppress(PairspaceError):
            stored = RunFolder(self.path).key["source"]
            if stored != first and stored in identities:
                return stored
        return first

    def holds(self, key: Mapping[str, Any], task: str = "pairs") -> bool:
        """Whether the folder holds the finished run with this key. Other work that is stored there is an error."""
        if self.overwrite or not (self.path / MANIFEST).exists():
            with suppress(PairspaceError):
                run = Run(self.path)
                if not _changes(run, key) and run.code_has_changed:
                    (self.path / CHECKPOINT).unlink(missing_ok=True)  # any other checkpoint of this key is resumed
            return False
        stored = self._open(task)
        changes = _changes(stored, key)
        is_finished = stored.status == "finished"
        if is_finished and not changes and isinstance(stored, Run):
            if stored.code_has_changed:
                changes = ["the code of its head has changed since"]
            else:
                stored.warn_of_changed_code()
        if changes and (is_finished or (self.path / CHECKPOINT).exists()):
            listing = "".join(f"\n  {change}" for change in changes)
            raise PairspaceError(
                f"{self.path} holds another run:{listing}\nChoose another --out, or pass --overwrite to replace it."
            )
        if is_finished:
            for name in stored.record.checksums:
                stored.tensors(name)  # fails if it is damaged
            log.info(f"{self.path} already holds this run: nothing to train.")
        return is_finished

    def resume(self, key: Mapping[str, Any], task: str = "pairs") -> Checkpoint | None:
        """The checkpoint of an unfinished run with this key, if there is a sound one."""
        if not (self.path / MANIFEST).exists() or not (self.path / CHECKPOINT).exists():
            return None
        try:
            stored = self._open(task)
            if stored.status != "training" or _changes(stored, key):
                return None
            if isinstance(stored, Run):
                stored.warn_of_changed_code()
            self.record = stored.record
            return read_checkpoint(self.path)
        except PairspaceError as error:
            log.warning(error)
            return None

    def begin(self, record: RunRecord, needed: Sequence[str] = (), keep_cache: bool = False) -> None:
        """Mark the folder as this unfinished run, in place of any other. `needed` are the files that it will write."""
        self._discard_run([CHECKPOINT, HISTORY, *needed], keep_cache)
        self._write(record)

    def restart_history(self, history: Sequence[Figures]) -> None:
        """Epochs after the last checkpoint will be trained again, and so are forgotten."""
        (self.path / HISTORY).unlink(missing_ok=True)
        if history:
            write_text(self.path / HISTORY, "".join(f"{json.dumps(entry)}\n" for entry in history))
        self._discard_events()
        if self.tensorboard:
            board = require_tensorboard().SummaryWriter(self.path / _TENSORBOARD, filename_suffix=_EVENTS_SUFFIX)
            self._board = self._held.enter_context(board)
            for entry in history:
                self._draw(entry)

    def log(self, entry: Figures) -> None:
        """Add an epoch to the history that can be watched while the run trains."""
        with (self.path / HISTORY).open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(entry)}\n")
        if self._board:
            self._draw(entry)

    def checkpoint_is_due(self, intervals: int = 1) -> bool:
        return time.monotonic() - self._saved_at >= intervals * CHECKPOINT_SECONDS

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        save_tensors(self.path / CHECKPOINT, checkpoint.tensors, notes=json.dumps(checkpoint.notes))
        self._saved_at = time.monotonic()

    def finish(self, files: Mapping[str, Mapping[str, Tensor]], **outcome: Any) -> None:
        """Store the files, and then the record with the fields in `outcome`, which marks the run as finished."""
        record = replace(replace(self.record, status="finished"), **outcome)
        checksums = {name: save_tensors(self.path / name, tensors) for name, tensors in files.items()}
        self._write(replace(record, checksums=checksums | record.checksums))
        for name in (CHECKPOINT, HISTORY):
            (self.path / name).unlink(missing_ok=True)

    def _open(self, task: str) -> RunFolder:
        return Run(self.path) if task == "pairs" else RunFolder(self.path, task)

    def _write(self, record: RunRecord) -> None:
        self.record = replace(record, versions=_versions())
        write_manifest(self.path / MANIFEST, "run", FORMAT_VERSION, self.record.as_json())

    def _draw(self, entry: Figures) -> None:
        for name, value in epoch_figures(entry).items():
            self._board.add_scalar(name if name.startswith("loss") else f"val/{name}", value, entry["epoch"])
        self._board.flush()

    def _discard_run(self, needed: Sequence[str], keep_cache: bool) -> None:
        """Delete all of the stored run but its manifest, with its report and its own cache."""
        folder = self.path
        files = {name for name in _FILES if self._is_of_run(name)}
        if self._is_fine_tuned():
            files.add(FINE_TUNED_FILE)
        caches = []
        if self._has_own_cache():
            caches = [cache for cache in (*drafts(folder / OWN_CACHE), folder / OWN_CACHE) if is_cache_folder(cache)]
        require_free(folder, needed, lambda name: name in files or folder / name in caches or is_vacant(folder / name))
        discard_report(folder)
        sweep = folder.resolve().parent.parent
        if is_record(sweep / SWEEP_MANIFEST, "sweep"):
            discard_report(sweep)
        self._discard_events()
        if not keep_cache:
            for cache in caches:
                discard_cache(cache)
        for name in files:
            (folder / name).unlink(missing_ok=True)

    def _discard_events(self) -> None:
        """Delete TensorBoard's files, where they are ours."""
        folder = self.path / _TENSORBOARD
        remove(folder, lambda name: name.startswith("events.out.tfevents.") and name.endswith(_EVENTS_SUFFIX))
        remove_if_vacant(folder)

    def _has_own_cache(self) -> bool:
        """Whether a cache in the folder is part of its run."""
        with suppress(PairspaceError):
            if RunFolder(self.path).has_own_cache:
                return True
        return self._is_fine_tuned()

    def _is_fine_tuned(self) -> bool:
        """Whether a backbone in the folder is its run's. One beside a frozen run was put there by someone else."""
        with suppress(PairspaceError):
            stored = RunFolder(self.path)
            if stored.status == "finished":
                return stored.record.finetuned
        return self._is_of_run(FINE_TUNED_FILE)

    def _is_of_run(self, name: str) -> bool:
        """Whether the manifest lists the file, or else the file says that it is ours."""
        path = self.path / name
        if not path.is_file():
            return False
        with suppress(PairspaceError):
            stored = RunFolder(self.path)
            if name in stored.record.checksums or (name in (CHECKPOINT, HISTORY) and stored.status == "training"):
                return True
        if name == HISTORY:
            return path.read_bytes().startswith(b'{"epoch": 1, "loss"')
        return has_our_checksum(path)

    def _lost_its_record(self) -> bool:
        """Whether the manifest is gone or no longer says what it is, beside weights that are ours."""
        with suppress(OSError, ValueError, TypeError):
            stored = json.loads((self.path / MANIFEST).read_bytes())
            if stored and (is_record(self.path / MANIFEST, "run") or "checksums" not in stored):
                return False
        return self._is_of_run(WEIGHTS) or self._is_of_run(CHECKPOINT)


def read_checkpoint(folder: Path) -> Checkpoint:
    tensors, texts = load_tensors(folder / CHECKPOINT, "The run starts again from its beginning.")
    return Checkpoint(tensors, json.loads(texts.get("notes", "{}")))


def epoch_figures(entry: Figures) -> Figures:
    """The losses and the validation figures in an entry of a history."""
    return {name: value for name, value in entry.items() if name not in ("epoch", "bias")}


def require_tensorboard() -> Any:
    return import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")


def _changes(stored: RunFolder, key: Mapping[str, Any]) -> list[str]:
    """How a stored run differs from the one with this key, in words."""
    changes = []
    for name, value in key.items():
        before = stored.key.get(name)
        if before == value:
            continue
        if name == "source":
            changes.append("its photos, labels or backbone differ")
        elif name in FILE_SETTINGS:
            changes.append(f"{name} differs")
        else:
            changes.append(f"{name}: {show_setting(before)} there, {show_setting(value)} now")
    return changes


@functools.cache  # reading them takes 5 ms, which a sweep of small heads would notice
def _versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "numpy", "numba", "zarr")}
    return {"pairspace": __version__, "python": platform.python_version(), **libraries}
