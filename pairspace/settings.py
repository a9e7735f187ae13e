"""What decides a run. A flag beats a TOML file, which beats a recipe."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

from pairspace.compat.settings import RELEASED_OPTIONS, RELEASED_SETTINGS, option_type
from pairspace.errors import PairspaceError, look_up
from pairspace.options import Option, option, options_of, show_setting  # noqa: F401

Strategy = Literal["auto", "none", "confident", "gumbel", "knowledge"]
EMBEDDING = "embedding"  # the layer in the space that CLIP or SigLIP shares with text
COLOURS = "colours"  # the layer that is taken from the pixels themselves


@dataclass(frozen=True, init=False, eq=False)
class Settings:
    """What any head is trained with. Each field is also a flag, a key in a TOML file, and an axis of sweeps.

    Any other argument is one of the head's own options. The defaults are the paper's. They also complete the
    settings of runs stored before a field existed, so they never change: a recipe overrides them.
    """

    head: str = option("kgsp", "The method, built in or your own. `pairspace heads` lists them.")
    layers: tuple[str, ...] = option((), "Cached layers to read, or all.")
    augment: bool = option(False, "Each epoch, draw one of each photo's views, if the cache has several.")
    standardise: bool = option(False, "Give each feature mean 0 and sd 1 over the training photos.")
    power: float = option(1.0, "Before standardising, raise each feature's size to this.", above=0)
    average: bool = option(False, "Validate and keep each epoch's mean weights, not its last.")
    optimizer: Literal["adam", "adamw", "sgd"] = option("adam", "adamw decays the weights apart from the gradient.")
    lr: float = option(5e-5, "The learning rate.", above=0)
    weight_decay: float = option(5e-5, "The strength of L2 decay.", least=0)
    momentum: float = option(0.9, "SGD's momentum, or Adam's first beta.", least=0, below=1)
    schedule: Literal["constant", "cosine", "step"] = option("constant", "How the rate falls after any warm-up.")
    warmup: float = option(0.0, "Epochs over which the rate first rises from 0.", least=0)
    step_epochs: int | None = option(None, "Epochs between falls of the step schedule; else a third of all.", least=1)
    step_factor: float = option(0.1, "What each of those falls multiplies the rate by.", above=0)
    clip: float | None = option(None, "Shorten any gradient whose norm is over this.", above=0)
    batch_size: int = option(256, "Photos in a step.", least=1)
    window: int | None = option(
        None, "Hold this many training rows at a time. Set for you if all would not fit.", least=1
    )
    epochs: int = option(50, "Passes over the training photos.", least=1)
    patience: int | None = option(None, "Stop after this many epochs with no gain on validation.", least=1)
    select: Literal["open", "closed"] = option("open", "The world whose validation AUC chooses the epoch to keep.")
    seed: int = option(0, "Decides initial weights, batches and every random draw.", least=0)
    precision: Literal["auto", "float32", "bfloat16"] = option("auto", "What the matrix products are computed in.")
    feasibility: str | None = option(None, "Scores that mask pairs: a state,object,score table or a .npy.")
    threshold: float = option(0.0, "Mask pairs that score this or less.")
    mask_seen: bool = option(False, "Let the mask remove seen pairs too.")
    partial: str | None = option(None, "Keep one label of each training photo: a partial_*_split.pkl, or half.")
    partial_seed: int = option(0, "Decides which label each photo keeps under --partial half.", least=0)
    pseudo_labels: Strategy = option(
        "auto", "How missing labels are guessed. auto is knowledge if there is --feasibility."
    )
    confidence: float = option(0.95, "The probability that a confident pseudo-label must exceed.", least=0, below=1)
    folds: int | None = option(
        None, "Cross-validate over held-out pairs, within training and validation photos.", least=2
    )
    fold: int = option(0, "Which of the folds a run is, from 0.", least=0)
    allow_leaks: bool = option(False, "Train although a training photo is in another split too.")
    backbone_lr: float = option(5e-6, "The backbone's learning rate.", above=0)
    relative_lr: float | None = option(
        None, "In place of one backbone rate, each tensor's rate as a share of the size of its weights.", above=0
    )
    fixed_norms: bool = option(False, "Run the backbone as in evaluation, so that batch norms keep their statistics.")
    crops: Literal["imagenet", "mild", "none"] = option("imagenet", "How training photos are cropped and flipped.")
    unfreeze: int | None = option(None, "Train only the backbone's last N stages.", least=1)
    views: int | None = option(
        None, "With --unfreeze, go round N crops of each photo, for which the frozen stages run only once.", least=1
    )
    start: str | None = option(None, "Start from this run's heads and backbone.")
    warm_start: bool = option(False, "Begin from a head trained on frozen features, and keep it if no epoch beats it.")
    options: Mapping[str, Any] = field(default_factory=dict)  # the head's own, which it checks

    def __init__(self, *values: Any, options: Mapping[str, Any] | None = None, **named: Any) -> None:
        if len(values) > len(RELEASED_SETTINGS):
            raise TypeError(f"Give the settings after the first {len(RELEASED_SETTINGS)} by name.")
        named = dict(zip(RELEASED_SETTINGS, values, strict=False), **named)
        parsed = {name: parse_setting(name, value) if name in KNOWN else value for name, value in named.items()}
        general = {name: parsed.pop(name, own.default) for name, own in FIELDS.items()}
        vars(self).update(general, options={**(options or {}), **parsed})
        if self.fold >= (self.folds or 1):
            raise PairspaceError(f"There is no fold {self.fold}. Give folds, and number them from 0.")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """Of `as_dict`, which may have been through JSON."""
        own = {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
        general = {name: own.pop(name) for name in FIELDS if name in own}
        return cls(**general, options=own)

    def as_dict(self) -> dict[str, Any]:
        """With the head's options beside the rest."""
        values = {name: getattr(self, name) for name in FIELDS}
        return {**dict.fromkeys(RELEASED_SETTINGS), **BUILT_IN_OPTIONS, **values, **self.options}

    def __getattr__(self, name: str) -> Any:
        for values in (vars(self).get("options", {}), BUILT_IN_OPTIONS):
            if name in values:
                return values[name]
        raise AttributeError(f"There is no setting {name!r}.")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and self.as_dict() == other.as_dict()

    def __hash__(self) -> int:
        return hash(frozenset(self.as_dict().items()))


FIELDS = {name: own for name, own in options_of(Settings).items() if name != "options"}
# As a run has them if its record does not.
BUILT_IN_OPTIONS = RELEASED_OPTIONS | {"regularise_last": False, "tune_cutoff": False, "balance": 0.0}
KNOWN = FIELDS | {name: Option(name, option_type(name, value), value) for name, value in BUILT_IN_OPTIONS.items()}
STRATEGIES = get_args(Strategy)[1:]
FILE_SETTINGS = ("feasibility", "partial", "start", "vectors", "aliases")  # each counts by what is in its file
CACHE_SETTINGS = ("augment", "window", "folds")  # fine-tuning has no use for these
FINETUNE_SETTINGS = ("backbone_lr", "relative_lr", "fixed_norms", "crops", "unfreeze", "views", "start", "warm_start")
HALF = "half"  # for `partial`, in place of a file


def parse_setting(name: str, value: Any) -> Any:
    """Of one that has a flag."""
    return look_up(KNOWN, name, "setting").parse(value)


def names_a_file(name: str, value: Any) -> bool:
    return name in FILE_SETTINGS and isinstance(value, str) and value != "none" and (name, value) != ("partial", HALF)


def read_config(path: str | os.PathLike[str] | None) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """A TOML file's settings, and its [grid] of values to sweep. File names are relative to the file."""
    if path is None:
        return {}, {}
    path = Path(path)
    try:
        table = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
        grid = table.pop("grid", {})
        if not isinstance(grid, dict) or not all(isinstance(values, list) and values for values in grid.values()):
            raise PairspaceError("Give each key under [grid] a list of values, as in depth = [1, 2, 3].")
        settings = {name: _from_file(name, value, path) for name, value in _by_name(table).items()}
        return settings, {
            name: [_from_file(name, value, path) for value in values] for name, values in _by_name(grid).items()
        }
    except UnicodeDecodeError:
        raise PairspaceError(f"{path} is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise PairspaceError(f"{path} is not valid TOML: {error}. Mend that line.") from None
    except PairspaceError as error:
        raise PairspaceError(f"{path}: {error}") from None


def _by_name(table: Mapping[str, Any]) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    named = {key.replace("-", "_"): value for key, value in table.items()}
    if len(named) < len(table):
        raise PairspaceError("A setting is given twice, with - and with _. Keep one.")
    return named


def _from_file(name: str, value: Any, path: Path) -> Any:
    value = FIELDS[name].parse(value) if name in FIELDS else value  # a head reads its own options
    return str(path.parent / value) if names_a_file(name, value) else value
