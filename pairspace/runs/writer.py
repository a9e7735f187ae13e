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
from pairspace.options import show_setting
from pairspace.runs.backbones import keep_backbones
from pairspace.runs.folder import (
    EVENTS_SUFFIX,
    TENSORBOARD,
    cache_of_a_run,
    discard_draft,
    discard_events,
    discard_files,
    discard_trials,
    discard_views,
    has_checkpoint,
    has_own_cache,
    install_draft,
    is_fine_tuned,
    lost_its_record,
    require_names,
    stored_run,
)
from pairspace.runs.record import (
    CHECKPOINT,
    FINISHED,
    FORMAT_VERSION,
    HISTORY,
    LAST,
    MANIFEST,
    OWN_CACHE,
    Figures,
    RunFolder,
    RunRecord,
    kept_backbone_name,
)
from pairspace.runs.run import Run
from pairspace.runtime.extras import import_extra
from pairspace.settings import FILE_SETTINGS
from pairspace.storage.files import (
    DRAFT_RUN,
    FINE_TUNED_FILE,
    PathLike,
    local_path,
    write_lock,
    write_manifest,
    write_text,
)
from pairspace.storage.ownership import require_apart, require_free, require_ours
from pairspace.storage.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0


class Checkpoint(NamedTuple):
    """All that an unfinished run needs to go on."""

    tensors: Mapping[str, Tensor]
    notes: dict[str, Any]  # as JSON holds them


class RunWriter:
    """A run's folder, which is locked within `with`. A run is begun or resumed, logged, and then finished.

    Nothing in the folder is replaced but the run that was there, and what came of it. `inputs` are what the command
    reads, which must not be part of that run. A finished run stays whole until the new one is finished too: that is
    written as a draft. So all is written to `workplace`, and is found at `path` in the end.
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
        if not (overwrite and lost_its_record(self.path)):
            require_ours(self.path, MANIFEST, "run", FORMAT_VERSION)
        inputs = list(inputs)
        require_apart(self.path, inputs)
        if is_fine_tuned(self.path):
            require_apart(self.path / FINE_TUNED_FILE, inputs)
        if has_own_cache(self.path):
            require_apart(self.path / OWN_CACHE, inputs)
        self.workplace = self._choose_workplace()  # for ranks that take no lock

    def __enter__(self) -> Self:
        with ExitStack() as held:
            held.enter_context(write_lock(self.path))
            install_draft(self.path)  # one that a kill left half moved in
            self.workplace = self._choose_workplace()
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    @property
    def is_replacing(self) -> bool:
        """Whether a finished run is in the folder, to be replaced."""
        return self.workplace != self.path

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
            self.discard_if_code_changed(key)
            return False
        stored = self._open(task)
        changes = key_changes(stored, key)
        is_finished = stored.status == "finished"
        if is_finished and not changes and isinstance(stored, Run):
            if stored.code_has_changed:
                changes = ["the code of its head has changed since"]
            else:
                stored.warn_of_changed_code()
        if changes and (is_finished or has_checkpoint(self.path)):
            listing = "".join(f"\n  {change}" for change in changes)
            remedy = "Choose another --out, or pass --overwrite to replace it."
            if is_finished and LAST in stored.record.checksums and key.get("epochs", 0) > stored.key["epochs"]:
                remedy += " To give it more epochs, pass --extend."
            raise PairspaceError(f"{self.path} holds another run:{listing}\n{remedy}")
        if is_finished:
            for name in stored.record.checksums:
                stored.tensors(name)  # fails if it is damaged
            log.info(f"{self.path} already holds this run: nothing to train.")
        return is_finished

    def discard_if_code_changed(self, key: Mapping[str, Any]) -> None:
        """Delete a checkpoint of this key if its head's code has changed since. Any other is resumed."""
        with suppress(PairspaceError):
            run = Run(self.workplace)
            if not key_changes(run, key) and run.code_has_changed:
                (self.workplace / CHECKPOINT).unlink(missing_ok=True)

    def resume(self, key: Mapping[str, Any]) -> Checkpoint | None:
        """The checkpoint of an unfinished run with this key, if there is a sound one."""
        if not (self.workplace / MANIFEST).exists() or not (self.workplace / CHECKPOINT).exists():
            return None
        try:
            stored = self._open("pairs")
            if stored.status != "training" or key_changes(stored, key):
                return None
            if isinstance(stored, Run):
                stored.warn_of_changed_code()
            self.record = stored.record
            return read_checkpoint(self.workplace)
        except PairspaceError as error:
            log.warning(error)
            return None

    def begin(self, record: RunRecord, needed: Sequence[str] = ()) -> None:
        """Mark the workplace as this unfinished run, in place of any other. `needed` are the files it will write."""
        require_names(self.path, needed)
        if self.is_replacing:
            require_free(self.path, [DRAFT_RUN], lambda _: self.workplace.is_dir())
            require_names(self.workplace, [MANIFEST, *(name for name in needed if name != OWN_CACHE)])
        require_names(self.workplace, [CHECKPOINT, HISTORY])
        record = replace(record, earlier_cache=cache_of_a_run(self.path))
        discard_files(self.workplace)
        self._write(record, MANIFEST)

    def restart_history(self, history: Sequence[Figures]) -> None:
        """Epochs after the last checkpoint will be trained again, and so are forgotten."""
        (self.workplace / HISTORY).unlink(missing_ok=True)
        if history:
            write_text(self.workplace / HISTORY, "".join(f"{json.dumps(entry)}\n" for entry in history))
        discard_events(self.workplace)
        if self.tensorboard:
            board = require_tensorboard().SummaryWriter(self.workplace / TENSORBOARD, filename_suffix=EVENTS_SUFFIX)
            self._board = self._held.enter_context(board)
            for entry in history:
                self._draw(entry)

    def log(self, entry: Figures) -> None:
        """Add an epoch to the history that can be watched while the run trains."""
        with (self.workplace / HISTORY).open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(entry)}\n")
        if self._board:
            self._draw(entry)

    def checkpoint_is_due(self, intervals: int = 1) -> bool:
        return time.monotonic() - self._saved_at >= intervals * CHECKPOINT_SECONDS

    def checkpoint(self, checkpoint: Checkpoint) -> None:
        save_tensors(self.workplace / CHECKPOINT, checkpoint.tensors, notes=json.dumps(checkpoint.notes))
        self._saved_at = time.monotonic()

    def finish(self, files: Mapping[str, Mapping[str, Tensor]], **outcome: Any) -> None:
        """Store the files, and then the record with the fields in `outcome`, which marks the run as finished.

        A run that diverged replaces no finished one. That is an error.
        """
        record = replace(replace(self.record, status="finished"), **outcome)
        if self._board:
            self._board.close()
        if record.failure and self.is_replacing:
            discard_draft(self.path)
            raise PairspaceError(
                f"The new run failed: {record.failure}. The run in {self.path} is kept. Train again with a lower --lr."
            )
        if record.has_own_cache:
            cache = replace(record.cache, path=str(self.path.resolve() / OWN_CACHE), relative_path=OWN_CACHE)
            record = replace(record, cache=cache, earlier_cache=None)
        require_names(self.path, files)  # someone may have taken one meanwhile
        checksums = {name: save_tensors(self.workplace / name, tensors) for name, tensors in files.items()}
        if record.status == "finished" and not record.finetuned:
            require_names(self.path, map(kept_backbone_name, record.cache.spec.sources))
            checksums |= keep_backbones(record.cache, self.path, self.workplace)
        record = replace(record, checksums=checksums | record.checksums)
        if self.is_replacing:
            require_names(self.path, [*record.checksums, OWN_CACHE] if record.has_own_cache else record.checksums)
            discard_views(self.path)
            self._write(record, FINISHED)
            install_draft(self.path)
        else:
            self._write(record, MANIFEST)
            for name in (CHECKPOINT, HISTORY):
                (self.path / name).unlink(missing_ok=True)
            discard_trials(self.path)
            discard_draft(self.path)

    def _choose_workplace(self) -> Path:
        stored = stored_run(self.path) if self.overwrite else None
        return self.path / DRAFT_RUN if stored and stored.status == "finished" else self.path

    def _open(self, task: str) -> RunFolder:
        return Run(self.workplace) if task == "pairs" else RunFolder(self.workplace, task)

    def _write(self, record: RunRecord, name: str) -> None:
        self.record = replace(record, versions=_versions())
        write_manifest(self.workplace / name, "run", FORMAT_VERSION, self.record.as_json())

    def _draw(self, entry: Figures) -> None:
        for name, value in epoch_figures(entry).items():
            self._board.add_scalar(
                name if name.startswith(("loss", "train/")) else f"val/{name}", value, entry["epoch"]
            )
        self._board.flush()


def read_checkpoint(folder: Path) -> Checkpoint:
    tensors, texts = load_tensors(folder / CHECKPOINT, "The run starts again from its beginning.")
    return Checkpoint(tensors, json.loads(texts.get("notes", "{}")))


def checkpoint_epoch(folder: Path) -> int:
    """How many epochs a run would resume after."""
    with suppress(PairspaceError, KeyError):
        return len(read_checkpoint(folder).notes["history"])
    return 0


def epoch_figures(entry: Figures) -> Figures:
    """The losses and the validation figures in an entry of a history."""
    return {name: value for name, value in entry.items() if name not in ("epoch", "bias")}


def require_tensorboard() -> Any:
    return import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")


def key_changes(stored: RunFolder, key: Mapping[str, Any]) -> list[str]:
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
