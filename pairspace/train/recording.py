"""What a run in training leaves to be seen: its folder, its history so far, and each epoch for those who watch."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairspace.compat.settings import RELEASED_SETTINGS
from pairspace.heads import find_head
from pairspace.heads.declaration import settings_of
from pairspace.runs import Run
from pairspace.runs import folder as files
from pairspace.runs.replacing import discard_events, discard_run
from pairspace.runs.run import text_record
from pairspace.runtime.extras import import_extra
from pairspace.runtime.plugins import PLUGINS
from pairspace.settings import KNOWN, Settings
from pairspace.storage.files import write_text
from pairspace.train.plan import Plan

_FILES = (files.CHECKPOINT, files.HISTORY, files.WEIGHTS, files.PAIRS, files.PHOTOS, files.CALIBRATION)


class Epoch(NamedTuple):
    """What a callback is given when an epoch has been validated."""

    run: Path
    settings: Settings
    number: int  # from 1
    figures: dict[str, float]  # the training loss and its terms, and the validation figures as fractions


class Watch(NamedTuple):
    tensorboard: bool = False
    callback: Callable[[Epoch], object] | None = None

    def checked(self) -> "Watch":
        if self.tensorboard:
            import_extra("torch.utils.tensorboard", "tensorboard", "--tensorboard")
        return self


class Recorder:
    def __init__(self, folder: Path, plan: Plan, watch: Watch) -> None:
        self.folder, self.plan, self.watch = folder, plan, watch
        self.board: Any = None

    def begin(self, needed: Sequence[str] = (), **more: Any) -> None:
        """Mark the folder as an unfinished run of the plan, in place of any run that was there."""
        plan, head = self.plan, find_head(self.plan.settings.head)
        plugin, values = PLUGINS.get(head.__module__), plan.settings.as_dict()
        discard_run(self.folder, [*_FILES, *needed])
        # A later setting is left out at its default, so that a run which uses none stays in format 1.
        later, declared = KNOWN.keys() - {*RELEASED_SETTINGS}, settings_of(head)
        unused = {name for name in later if values[name] == KNOWN[name].default == declared[name].default}
        record = {
            "task": "pairs",
            "status": "training",
            "settings": {name: value for name, value in values.items() if name not in unused},
            "inputs": plan.inputs,
            "head_code": plan.head_code,
            "plugin": plugin and str(plugin),
            "cache": files.cache_record(plan.origin, self.folder),
            "finetuned": False,
            "feature_width": plan.task.width,
            **({"positions": plan.task.positions} if plan.task.positions else {}),
            **({"text": text_record(plan.task.text)} if plan.task.text else {}),
            **({} if plan.dataset.is_partial or plan.dataset.seen.any() else {"labels": "none"}),
            "criterion": plan.criterion,
            "best_epoch": None,
            "failure": None,
            "history": [],
            **asdict(plan.dataset.vocabulary),
        }
        files.write_run(self.folder, record | more)

    def go_on_from(self, history: Sequence[dict[str, float]]) -> None:
        """Epochs after the last checkpoint will be trained again, and so are forgotten."""
        (self.folder / files.HISTORY).unlink(missing_ok=True)
        if history:
            write_text(self.folder / files.HISTORY, "".join(f"{json.dumps(entry)}\n" for entry in history))
        discard_events(self.folder)
        if self.watch.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(self.folder / files.TENSORBOARD, filename_suffix=files.EVENTS_SUFFIX)
            for entry in history:
                self._draw(self._epoch(entry))

    def add(self, entry: dict[str, float]) -> None:
        with (self.folder / files.HISTORY).open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(entry)}\n")
        for watcher in filter(None, (self.board and self._draw, self.watch.callback)):
            watcher(self._epoch(entry))

    def end(self, weights: Mapping[str, Tensor] | None, calibration: Mapping[str, Tensor], **outcome: Any) -> None:
        """Store the kept weights, or None for a failed run."""
        record = Run(self.folder).record | outcome | {"status": "failed" if weights is None else "finished"}
        task = self.plan.task
        known = {"seen": self.plan.dataset.seen, "feasibility": task.feasibility, "vectors": task.vectors}
        known["counts"] = task.counts
        pairs = {name: torch.tensor(values) for name, values in known.items() if values is not None}
        kept = {files.WEIGHTS: weights or {}, files.PAIRS: pairs, files.PHOTOS: self.plan.photos.tensors()}
        kept |= {files.CALIBRATION: calibration} if calibration else {}
        files.write_run(self.folder, record, {} if weights is None else kept)
        for name in (files.CHECKPOINT, files.HISTORY):
            (self.folder / name).unlink(missing_ok=True)
        self.close()

    def close(self) -> None:
        if self.board:
            self.board.close()

    def _epoch(self, entry: dict[str, float]) -> Epoch:
        figures = {name: value for name, value in entry.items() if name not in ("epoch", "bias")}
        return Epoch(self.folder, self.plan.settings, int(entry["epoch"]), figures)

    def _draw(self, epoch: Epoch) -> None:
        for name, value in epoch.figures.items():
            self.board.add_scalar(name if name.startswith("loss") else f"val/{name}", value, epoch.number)
        self.board.flush()
