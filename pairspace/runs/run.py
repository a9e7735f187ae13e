"""A run that names states and objects: its settings, its head and its cache."""

import json
import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np
from torch import Tensor

from pairspace.data.dataset import Vocabulary
from pairspace.errors import PairspaceError
from pairspace.extract.differences import feature_differences
from pairspace.feasibility import Feasibility, Mask
from pairspace.features import Cache, open_cache
from pairspace.features.layers import part_name, part_of
from pairspace.heads import Head, Task, find_head
from pairspace.heads.base import Text, on_cached_features
from pairspace.heads.code_hash import has_changed
from pairspace.heads.registry import build_head, head_names
from pairspace.runs.criteria import selected_by
from pairspace.runs.probe import gives_same_loss, gives_same_scores
from pairspace.runs.record import (
    CLOSED_WEIGHTS,
    HISTORY,
    PAIRS,
    PROBE,
    WEIGHTS,
    Figures,
    RunFolder,
    damaged_record,
    run_key,
)
from pairspace.settings import Settings
from pairspace.shapes import joined_shape
from pairspace.storage.files import PathLike
from pairspace.words.text_encoder import TextEncoder

log = logging.getLogger(__name__)


class Run(RunFolder):
    """A head that names states and objects, whether it was trained, fine-tuned or fitted."""

    def __init__(self, path: PathLike) -> None:
        super().__init__(path, "pairs")
        record = self.record
        try:
            self.settings = Settings.from_dict(record.settings)
        except PairspaceError as error:
            raise damaged_record(self.path, error) from error
        self.key = run_key(self.settings.as_dict(), record.inputs)
        self.vocabulary = Vocabulary(record.states, record.objects)
        self.criterion = record.criterion
        self.labels = record.labels
        self.history = _history_so_far(self.path) if self.status == "training" else record.history
        self.best_epoch = record.best_epoch
        self.failure = record.failure

    @property
    def validation(self) -> Figures:
        """The figures of the weights that were kept."""
        if self.record.kept:
            return self.record.kept
        return self.history[self.best_epoch - 1] if self.best_epoch else {}

    @property
    def validations(self) -> list[Figures]:
        """Its history, after epoch 0 if it was fine-tuned from a frozen start that could be kept."""
        return [self.record.start, *self.history] if self.record.start else self.history

    @property
    def selected_by(self) -> str:
        """The figure of its history that chose the epoch."""
        return selected_by(self.settings, self.criterion)

    @property
    def bias(self) -> float:
        """Validation's bias: that of its best harmonic mean, or zero if it had no such curve."""
        return self.validation.get("bias", 0.0)

    @property
    def is_fitted(self) -> bool:
        """Whether `fit` made it. It then has no epochs, and was judged by cross-validation."""
        return self.record.fit is not None

    @property
    def is_partial(self) -> bool:
        """Whether its labels did not tell it the seen pairs."""
        return self.labels != "full"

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

    @property
    def own_backbone(self) -> Path | None:
        """The weights file that it holds, if it has a fine-tuned backbone."""
        for recorded, held in zip(self.spec.sources, self.spec_at_hand.sources, strict=True):
            if held.weights_file and (self.record.finetuned or held.weights_file != recorded.weights_file):
                return Path(held.weights_file)
        return None

    @property
    def backbone(self) -> str:
        """The name of each backbone whose features its head reads."""
        return " + ".join(source.backbone for source in self.spec.sources_of(self.settings.layers).values())

    def require_trained(self, remedy: str) -> None:
        """Refuse a fitted run, for what needs epochs or a validation split."""
        if self.is_fitted:
            raise PairspaceError(f"{self.path} was made by `fit`, and not by `train`. {remedy}")

    def epoch_for(self, world: str) -> int | None:
        """The epoch whose weights are scored in the open or the closed world."""
        return self.record.closed_epoch if world == "closed" and self.record.closed_epoch else self.best_epoch

    def head(self, world: str = "open") -> Head:
        """The trained head. Calling it, its `probabilities` or its `scorer()` takes features as the cache has them."""
        return on_cached_features(self.load_head(world))

    def load_head(self, world: str = "open") -> Head:
        """The trained head as it was written, whose methods take standardised features."""
        head = self._with_weights()
        if self._probe and not gives_same_scores(head, self._probe):
            raise PairspaceError(
                f"The head {self.settings.head} no longer gives the scores that it gave in {self.path}, so its code "
                "has changed since. Restore that code, or train again."
            )
        if not self._probe and self.code_has_changed:
            raise PairspaceError(
                f"The code of the head {self.settings.head} has changed since {self.path} was trained, so its scores "
                "may have too. Restore that code, or train again."
            )
        if self.epoch_for(world) != self.best_epoch:
            head.load_state_dict(self.tensors(CLOSED_WEIGHTS))
            head.epochs_done = self.epoch_for(world) or 0
        return head

    def cache(self, given: PathLike | Cache | None = None, any_labels: bool = False) -> Cache:
        """The cache that the run was trained on, or another that was made in the same way."""
        cache = open_cache(self.find_cache() if given is None else given)
        if cache.identity == self.record.cache.identity:
            return cache
        if given is None:
            raise PairspaceError(
                f"The cache {cache.path} has changed since {self.path} was trained on it. "
                f"Train again, or pass --cache {cache.path} to use it as it now is."
            )
        differences = feature_differences(self.spec, cache.spec)
        if not any_labels and cache.dataset.vocabulary != self.vocabulary:
            differences.append("vocabulary")
        layers = self.settings.layers
        if not cache.shapes.keys() >= set(layers) or joined_shape(cache.shapes_of(layers)) != self.record.shape:
            differences.append("width")
        if differences:
            raise PairspaceError(
                f"{cache.path} differs in {' and '.join(differences)} from the cache that {self.path} was "
                "trained on. Use that cache, or train on this one."
            )
        return cache

    def layers_in(self, cache: Cache) -> list[str]:
        """What another cache calls the layers that the head reads. It may join their backbones with any others."""
        names = []
        for layer in self.settings.layers:
            wanted = self.spec.sources[max(0, part_of(layer) - 1)]
            plain = layer.partition("_")[2] if self.spec.parts else layer
            for number, source in enumerate(cache.spec.sources, 1):
                if wanted.weights_sha256 and plain in source.layers and not feature_differences(wanted, source):
                    names.append(part_name(plain, number) if cache.spec.parts else plain)
                    break
            else:
                self.cache(cache, any_labels=True)  # which says how they differ, unless they are imported alike
                return list(self.settings.layers)
        return names

    @cached_property
    def code_has_changed(self) -> bool | None:
        """Whether its head is no longer the code that trained it, or None if that cannot be told."""
        by_hash = has_changed(self.record.head_code, self._head_class())
        if by_hash or not self._probe:
            return by_hash
        try:
            return not gives_same_loss(self.load_head(), self._probe)
        except PairspaceError:
            return True

    def warnings(self) -> list[str]:
        """Its own reasons for doubt, on whatever photos it is scored."""
        found = self.code_warnings()
        if self.best_epoch == 0:
            found.append("Fine-tuning gave nothing: no epoch beat the frozen start on validation, so that was kept.")
        elif self.best_epoch == self.settings.last_epoch and self._head_class().learns and not self.settings.folds:
            remedy = "a higher --most-epochs" if self.best_epoch > self.settings.epochs else "more --epochs"
            found.append(f"Its best epoch was its last ({self.best_epoch}), so it may gain from {remedy}.")
        return found

    def code_warnings(self) -> list[str]:
        """Doubts of its head's code, where it has no probe to settle them."""
        if self._probe or self.code_has_changed is not None:
            return []
        return [
            f"The code of the head {self.settings.head} cannot be checked against the run's, which an older pairspace "
            "or another Python made."
        ]

    def warn_of_changed_code(self) -> None:
        for warning in self.code_warnings():
            log.warning(f"{self.path}: {warning}")

    def _with_weights(self) -> Head:
        self._head_class()
        head = build_head(self._task(), self.settings)
        try:
            head.load_state_dict(self.tensors(WEIGHTS))
        except RuntimeError as error:
            raise PairspaceError(
                f"The weights of {self.path} do not fit the head {self.settings.head}, whose code has changed since "
                f"({' '.join(str(error).split())[:200]}). Restore that code, or train again."
            ) from error
        head.epochs_done = self.record.earlier_epochs + (self.best_epoch or 0)
        return head.eval()

    @cached_property
    def _probe(self) -> dict[str, Tensor]:
        return self.tensors(PROBE) if PROBE in self.record.checksums else {}

    def _task(self) -> Task:
        pairs = {name: tensor.numpy() for name, tensor in self._pairs.items()}
        return Task.of(
            self.vocabulary.states,
            self.vocabulary.objects,
            self.record.shape,
            feasibility=self.mask.feasibility.scores if self.mask else None,
            seen=None if self.is_partial else self.seen,
            vectors=pairs.get("vectors"),
            counts=pairs.get("counts"),
            text=self._text,
            layers={
                layer: self.record.layer_shapes[layer] for layer in self.settings.layers if self.record.layer_shapes
            },
            photos=self.record.training_photos,
        )

    def _head_class(self) -> type[Head]:
        """The class of its head. A plugin is imported only when the user names it."""
        if self.record.plugin and self.settings.head not in head_names():
            raise PairspaceError(
                f"The head of {self.path} is in a plugin. Put --plugin {self.record.plugin} before the command."
            )
        return find_head(self.settings.head)

    @cached_property
    def _text(self) -> Text | None:
        text = self.record.text
        if text is None:
            return None
        return Text(TextEncoder(**text["encoder"]), tuple(text["states"]), tuple(text["objects"]))

    @cached_property
    def _pairs(self) -> dict[str, Tensor]:
        return self.tensors(PAIRS)


def open_run(run: PathLike | Run) -> Run:
    """Open a finished run."""
    run = run if isinstance(run, Run) else Run(run)
    run.require_finished()
    return run


def _history_so_far(folder: Path) -> list[Figures]:
    with suppress(OSError, ValueError):
        *whole_lines, _ = (folder / HISTORY).read_text("utf-8").split("\n")
        return [json.loads(line) for line in whole_lines]
    return []
