"""A run's folder: its typed record, and its files of tensors. docs/formats.md describes the format."""

import hashlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor

from pairspace.errors import PairspaceError, first_line
from pairspace.features import FeatureSpec
from pairspace.heads import find_head
from pairspace.settings import FILE_SETTINGS
from pairspace.shapes import Shape
from pairspace.storage.files import DRAFT_RUN, FINE_TUNED_FILE, PathLike, is_url, read_versioned, relative_path
from pairspace.storage.tensors import load_tensors
from pairspace.upgrade import upgrade_run

FORMAT_VERSION = 3
MANIFEST = "run.json"
FINISHED = "finished.json"  # in a draft: the record that makes it the folder's run, until its files are in place
SWEEP_MANIFEST = "sweep.json"
WEIGHTS = "weights.safetensors"
CLOSED_WEIGHTS = "closed-weights.safetensors"
LAST = "last.safetensors"  # the weights and the optimiser after the last epoch, from which more epochs go on
PAIRS = "pairs.safetensors"
PHOTOS = "photos.safetensors"
CALIBRATION = "calibration.safetensors"
ANSWERS = "answers.safetensors"  # of a fitted run: what cross-validation said of each photo
PROBE = "probe.safetensors"  # by which to know an own head, or the text encoder of claims, again
CHECKPOINT = "checkpoint.safetensors"
HISTORY = "history.jsonl"  # like the checkpoint, only while it is training
OWN_CACHE = "cache"  # of a fine-tuned run, or of one that was fitted to photos
_COMMANDS = {"pairs": "evaluate and predict", "entail": "entail evaluate and entail predict"}

Figures = dict[str, float]
Trials = dict[str, float | None]  # a strength of fine-tuning -> its best validation figure, or None if it diverged


class FeatureSource(Protocol):
    """A cache, or something that stands for one."""

    @property
    def path(self) -> Path | str: ...
    @property
    def identity(self) -> str: ...
    @property
    def spec(self) -> FeatureSpec: ...


@dataclass(frozen=True)
class CacheReference:
    """What a run records of its cache."""

    identity: str
    path: str
    relative_path: str | None  # from the run's folder, in case both move
    spec: FeatureSpec

    @classmethod
    def to(cls, cache: FeatureSource, folder: Path) -> Self:
        if is_url(cache.path):
            return cls(cache.identity, str(cache.path), None, cache.spec)
        path = Path(cache.path).resolve()
        return cls(cache.identity, str(path), relative_path(path, folder), cache.spec)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The contents of run.json, whichever command wrote it."""

    task: str = "pairs"  # or entail
    status: str = "training"  # and then finished or failed
    settings: dict[str, Any]
    inputs: dict[str, Any]  # hashes of what was read, so that a moved file is the same input and an edited one is not
    cache: CacheReference
    earlier_cache: str | None = None  # the identity of a cache that a replaced run left in the folder
    shape: tuple[int, ...] = ()  # of one photo's features
    layer_shapes: dict[str, Shape] = field(default_factory=dict)  # of each layer within those
    training_photos: int = 0
    states: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()
    labels: str = "full"  # what its training photos had: full, partial, or none if there were no such photos
    criterion: str = "accuracy"  # the figure that it is chosen by
    exact: bool = False  # whether its history has the exact curve's figures, or the published protocol's
    recipe: str | None = None
    earlier_epochs: int = 0  # that its head had in a run that this one began from
    head_code: str | None = None  # the hash of a user's own head
    plugin: str | None = None  # and the file that it is in
    text: dict[str, Any] | None = None  # the text encoder and the names in plain words, for a head that uses them
    finetuned: bool = False
    fit: dict[str, Any] | None = None  # what `fit` tried and chose
    claims: dict[str, Any] | None = None  # the grid and the text model of a run on claims
    history: list[Figures] = field(default_factory=list)
    best_epoch: int | None = None
    closed_epoch: int | None = None  # the best in the closed world, if that is another and its weights are kept too
    parameters: int | None = None  # how many were learnt
    seconds: float | None = None  # that its epochs took, with their validation
    start: Figures | None = None  # the validation of fine-tuning's frozen start, which is epoch 0
    trials: Trials | None = None  # by which fine-tuning chose its strength
    kept: Figures | None = None  # that of the weights which were kept, unless it is an entry of the history
    failure: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)  # of the other files

    @property
    def has_own_cache(self) -> bool:
        return self.finetuned or bool(self.fit and self.fit["own_cache"])

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        cache = dict(stored["cache"])
        cache["spec"] = FeatureSpec.from_json(cache.pop("extraction"))
        tuples = {name: tuple(stored.get(name, ())) for name in ("shape", "states", "objects")}
        shapes = {layer: tuple(shape) for layer, shape in stored.get("layer_shapes", {}).items()}
        return cls(**{**stored, **tuples, "layer_shapes": shapes, "cache": CacheReference(**cache)})

    def as_json(self) -> dict[str, Any]:
        cache = vars(self.cache).copy()
        cache["extraction"] = cache.pop("spec").as_json()
        return {item.name: getattr(self, item.name) for item in fields(self)} | {"cache": cache}


class RunFolder:
    """Any run, as it stood when it was opened."""

    def __init__(self, path: PathLike, task: str | None = None) -> None:
        manifest = Path(path) if Path(path).is_file() else Path(path, MANIFEST)
        self.path = manifest.parent
        if not manifest.exists() and (self.path / SWEEP_MANIFEST).exists():
            raise PairspaceError(
                f"{path} is a sweep, and not one run. Give one of the folders in {self.path / 'runs'}, "
                f"or score its best setting with `pairspace report {path}`."
            )
        self._is_moving_in = manifest.name == MANIFEST and (self.path / DRAFT_RUN / FINISHED).exists()
        if self._is_moving_in:
            manifest = self.path / DRAFT_RUN / FINISHED
        stored, version = read_versioned(manifest, "run", FORMAT_VERSION)
        try:
            self.record = RunRecord.from_json(upgrade_run(stored, version, _option_names))
        except (KeyError, TypeError) as error:
            raise damaged_record(self.path, error) from error
        self.status = self.record.status
        self.spec = self.record.cache.spec
        self.key = run_key(self.record.settings, self.record.inputs)
        if task not in (None, self.record.task):
            commands = _COMMANDS.get(self.record.task, self.record.task)
            raise PairspaceError(f"{path} is a run of another kind, for the commands {commands}.")

    def require_finished(self) -> None:
        if self.status == "failed":
            raise PairspaceError(
                f"The run {self.path} failed: {self.record.failure}. Train it again with a lower --lr."
            )
        if self.status != "finished":
            message = f"The run {self.path} is unfinished. Repeat the command that began it, to resume."
            if (self.path / "../.." / SWEEP_MANIFEST).exists():
                message += " If --halving stopped it, leave that out."
            raise PairspaceError(message)

    def file(self, name: str) -> Path:
        """Where one of its files, or its own cache, lies. A run that has just replaced another may be half moved in."""
        waiting = self.path / DRAFT_RUN / name
        return waiting if self._is_moving_in and waiting.exists() else self.path / name

    @property
    def spec_at_hand(self) -> FeatureSpec:
        """Its spec, with the place of each fine-tuned backbone that the run holds. It is for new photos."""
        sources = []
        for source in self.spec.sources:
            name = FINE_TUNED_FILE if self.record.finetuned else kept_backbone_name(source)
            is_held = name in self.record.checksums
            sources.append(replace(source, weights_file=str(self.file(name))) if is_held else source)
        return replace(self.spec, parts=tuple(sources)) if self.spec.parts else sources[0]

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The contents of one of the files in the record's checksums."""
        remedy = "Restore it, or repeat the command that made the run, with --overwrite."
        try:
            return load_tensors(self.file(name), remedy, self.record.checksums[name])[0]
        except PairspaceError as error:
            if (self.path / MANIFEST).exists() and RunFolder(self.path).record.checksums != self.record.checksums:
                raise PairspaceError(f"The run {self.path} was replaced while it was in use. Open it again.") from error
            raise

    def find_cache(self) -> PathLike:
        """Where its cache is: beside the run as it was, in case both have moved, or else at its old path."""
        cache = self.record.cache
        if cache.relative_path is None:
            return cache.path
        beside = self.file(OWN_CACHE) if self.record.has_own_cache else self.path / cache.relative_path
        for place in (beside, Path(cache.path)):
            if place.resolve().is_dir():
                return place.resolve()
        raise PairspaceError(f"The cache of {self.path} is no longer at {cache.path}. Say where with --cache.")


def run_key(settings: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """All that decides a run, with each file's hash in place of its name. Runs with equal keys are the same run."""
    values = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    return values | dict.fromkeys(FILE_SETTINGS) | dict(inputs)


def kept_backbone_name(source: FeatureSpec) -> str:
    """The file in which a run keeps a backbone that another run fine-tuned."""
    return f"backbone-{source.weights_sha256!s:.12}.safetensors"


def array_hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def damaged_record(folder: Path, error: Exception) -> PairspaceError:
    return PairspaceError(f"{folder / MANIFEST} is damaged, at {first_line(error)}. Restore it, or delete the run.")


def _option_names(head: str) -> tuple[str, ...] | None:
    with suppress(PairspaceError):
        return find_head(head).reads
    return None
