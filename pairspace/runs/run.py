"""The run folder. docs/formats.md describes the format."""

import hashlib
import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.parameter import is_lazy

from pairspace.data.dataset import Vocabulary
from pairspace.errors import PairspaceError, first_line
from pairspace.feasibility import Feasibility, Mask
from pairspace.features import Cache, open_cache
from pairspace.features.layers import joined_shape
from pairspace.heads import Head, Task, find_head
from pairspace.heads.base import Text
from pairspace.heads.blend import Blend
from pairspace.heads.code_hash import code_hash, has_changed
from pairspace.heads.registry import head_names
from pairspace.runs.folder import (
    HISTORY,
    MANIFEST,
    PAIRS,
    WEIGHTS,
    RunFolder,
    find_cache,
)
from pairspace.runtime.seeding import seeded
from pairspace.settings import FILE_SETTINGS, Settings
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.words.text_encoder import TextEncoder

log = logging.getLogger(__name__)

_DECISIVE = ("weights_sha256", "revision", "preprocessing")  # for the features of a backbone of ours


class Run(RunFolder):
    """A head that names states and objects."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "pairs")
        record = self.record
        try:
            self.settings = Settings.from_dict(record["settings"])
            self.key = run_key(self.settings, record["inputs"])
            self.criterion: str = record["criterion"]
            self.width: int = record["feature_width"]
            self.vocabulary = Vocabulary(tuple(record["states"]), tuple(record["objects"]))
            self.extraction: dict[str, Any] = record["cache"]["extraction"]
            self.history: list[dict[str, float]] = (
                _history_so_far(self.path) if self.status == "training" else record["history"]
            )
            self.best_epoch: int | None = record["best_epoch"]
            self.failure: str | None = record["failure"]
        except (KeyError, TypeError, PairspaceError) as error:
            raise PairspaceError(
                f"{self.path / MANIFEST} is damaged, at {first_line(error)}. Restore it, or delete the run."
            ) from error

    @property
    def validation(self) -> dict[str, float]:
        """The figures of the weights that were kept."""
        return self.record.get("kept") or (self.history[self.best_epoch - 1] if self.best_epoch else {})

    @property
    def validations(self) -> list[dict[str, float]]:
        """Its history, after epoch 0 if it was fine-tuned from a frozen start that could be kept."""
        return [self.record["start"], *self.history] if "start" in self.record else self.history

    @property
    def selected_by(self) -> str:
        """The figure of its history that chose the epoch."""
        return selected_by(self.settings, self.criterion)

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` made it. It then has no epochs, and was judged by cross-validation."""
        return "fit" in self.record

    def require_trained(self, remedy: str) -> None:
        """For what needs epochs, a validation split or a head that `train` knows."""
        if self.is_fitted:
            raise PairspaceError(f"{self.path} was made by `fit`, and not by `train`. {remedy}")

    @property
    def is_partial(self) -> bool:
        return self.record["fit"]["partial"] if self.is_fitted else self.criterion != "auc"

    @property
    def labels(self) -> str:
        """What its training photos had: "full", "partial", or "none" if there were no such photos."""
        return self.record.get("labels") or ("partial" if self.is_partial else "full")

    @property
    def seen(self) -> np.ndarray:
        return self._pairs["seen"].numpy()

    @cached_property
    def mask(self) -> Mask | None:
        """The mask that the run was validated under."""
        if self.settings.feasibility is None:
            return None
        scores = Feasibility(Path(self.settings.feasibility).name, self.vocabulary, self._pairs["feasibility"].numpy())
        return Mask(scores, self.settings.threshold, self.settings.mask_seen)

    def head(self) -> Head:
        """`head(features)` gives the probabilities of states and of objects."""
        self._head_class()
        head = (Blend if self.is_fitted else build_head)(self._task(), self.settings)
        try:
            head.load_state_dict(self.tensors(WEIGHTS))
        except RuntimeError as error:
            raise PairspaceError(
                f"The weights of {self.path} do not fit the head {self.settings.head}, whose code has changed since "
                f"({' '.join(str(error).split())[:200]}). Restore that code, or train again."
            ) from error
        return head.eval()

    @cached_property
    def code_has_changed(self) -> bool | None:
        """Whether its head is no longer the code that trained it, or None if that cannot be told."""
        head = self._head_class()
        if "head_code" in self.record:
            return has_changed(self.record["head_code"], head)
        return None if code_hash(head) else False

    def warnings(self) -> list[str]:
        """Its own reasons for doubt, on whatever photos it is scored."""
        found = self.code_warnings()
        if self.best_epoch == 0:
            found.append("Fine-tuning gave nothing: no epoch beat the frozen start on validation, so that was kept.")
        elif self.best_epoch == self.settings.epochs and self._head_class().learns and not self.settings.folds:
            found.append(f"Its best epoch was its last ({self.best_epoch}), so it may gain from more --epochs.")
        return found

    def code_warnings(self) -> list[str]:
        code = f"The code of the head {self.settings.head}"
        return {
            True: [f"{code} has changed since the run was trained, so its results may be wrong. Train it again."],
            None: [f"{code} cannot be checked against the run's, which an older pairspace or another Python made."],
            False: [],
        }[self.code_has_changed]

    def warn_of_changed_code(self) -> None:
        for warning in self.code_warnings():
            log.warning(f"{self.path}: {warning}")

    @property
    def own_backbone(self) -> Path | None:
        """The weights file of a fine-tuned run."""
        return self.path / FINE_TUNED_FILE if self.record["finetuned"] else None

    @property
    def bias(self) -> float:
        """The bias to deploy: that of the best harmonic mean on validation; zero if fitted or on partial labels."""
        return 0.0 if self.is_fitted else self.validation["bias"]

    def cache(self, given: PathLike | Cache | None = None, any_labels: bool = False) -> Cache:
        """The cache that the run was trained on, or another that was made in the same way."""
        cache = open_cache(find_cache(self) if given is None else given)
        if cache.identity == self.record["cache"]["identity"]:
            return cache
        if given is None:
            raise PairspaceError(
                f"The cache {cache.path} has changed since {self.path} was trained on it. "
                f"Train again, or pass --cache {cache.path} to use it as it now is."
            )
        compared = _DECISIVE if "weights_sha256" in self.extraction else ("backbone", "parts")
        differences = [key for key in compared if cache.extraction.get(key) != self.extraction.get(key)]
        if differences == ["weights_sha256"]:
            from pairspace.extract.new_photos import same_weights

            differences = [] if same_weights(self.extraction, cache.extraction) else differences
        differences += ["vocabulary"] * (not any_labels and cache.dataset.vocabulary != self.vocabulary)
        held = cache.shapes.keys() >= set(self.settings.layers) and joined_shape(cache.shapes, self.settings.layers)
        differences += ["width"] * (held != (*self.record.get("positions", ()), self.width))
        if differences:
            raise PairspaceError(
                f"{cache.path} differs in {' and '.join(differences)} from the cache that {self.path} was "
                "trained on. Use that cache, or train on this one."
            )
        return cache

    def _task(self) -> Task:
        scores = self.mask.feasibility.scores if self.mask else None
        vectors, counts = (self._pairs[name].numpy() if name in self._pairs else None for name in ("vectors", "counts"))
        shape, seen = (*self.record.get("positions", ()), self.width), None if self.is_partial else self.seen
        names = self.vocabulary.states, self.vocabulary.objects
        return Task.of(*names, shape, scores, seen, vectors, text=self._text, counts=counts)

    @cached_property
    def _text(self) -> Text | None:
        if not (text := self.record.get("text")):
            return None
        return Text(TextEncoder(**text["encoder"]), tuple(text["states"]), tuple(text["objects"]))

    def _head_class(self) -> type[Head]:
        """A plugin is imported only when the user names it."""
        if self.is_fitted:
            return Blend
        if (plugin := self.record.get("plugin")) and self.settings.head not in head_names():
            raise PairspaceError(f"The head of {self.path} is in a plugin. Put --plugin {plugin} before the command.")
        return find_head(self.settings.head)

    @cached_property
    def _pairs(self) -> dict[str, Tensor]:
        return self.tensors(PAIRS)


def open_run(run: PathLike | Run) -> Run:
    """Open a finished run."""
    run = run if isinstance(run, Run) else Run(run)
    run.require_finished()
    return run


def build_head(task: Task, settings: Settings) -> Head:
    """A head with the initial weights of its seed, which are the same on every device."""
    with seeded(settings.seed):
        head = find_head(settings.head)(task, settings)
    if not hasattr(head, "noise"):
        raise PairspaceError(f"The head {settings.head} must first call super().__init__(task, settings).")
    if any(map(is_lazy, head.parameters())):
        raise PairspaceError(f"The head {settings.head} has a lazy layer. Give it its size, from task.shape.")
    if head.learns and not [*head.parameters()]:
        raise PairspaceError(f"The head {settings.head} has no parameters to learn. Assign its layers to self.")
    return head


def text_record(text: Text) -> dict[str, Any]:
    assert isinstance(text.encoder, TextEncoder)
    return text._asdict() | {"encoder": text.encoder.record()}


def selected_by(settings: Settings, criterion: str) -> str:
    return "closed_auc" if settings.select == "closed" else criterion


def _history_so_far(folder: Path) -> list[dict[str, float]]:
    with suppress(OSError, ValueError):
        return [json.loads(line) for line in (folder / HISTORY).read_text("utf-8").split("\n")[:-1]]
    return []


def run_key(settings: Settings, inputs: Mapping[str, str]) -> dict[str, Any]:
    """Two runs with equal keys are the same run."""
    return settings.as_dict() | dict.fromkeys(FILE_SETTINGS) | dict(inputs)


def array_hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()
