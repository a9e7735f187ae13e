"""What decides a run. A flag beats a TOML file, which beats a recipe."""

import math
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import Field, asdict, dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, look_up

Parser = Callable[[Any], Any]  # takes a Python value or a flag's text; a ValueError says what was expected


def _whole(least: int) -> Parser:
    def parse(value: Any) -> int:
        if isinstance(value, str) and value.strip().isdecimal():
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**63:
            raise ValueError(f"a whole number, {least} or more")
        return int(value)

    return parse


def _number(expected: str, allowed: Callable[[float], bool]) -> Parser:
    def parse(value: Any) -> float:
        try:
            number = float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
        except ValueError:
            number = math.nan
        if not math.isfinite(number) or not allowed(number):
            raise ValueError(expected)
        return number

    return parse


def _text(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(value, str) or not value or (choices and value not in choices):
            raise ValueError("one of " + ", ".join(choices) if choices else "a name")
        return value

    return parse


def _switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError("true or false")
    return str(value).lower() == "true"


def _optional(parse: Parser) -> Parser:
    return lambda value: None if value is None or value == "none" else parse(value)


def _several(parse: Parser) -> Parser:
    def parse_each(value: Any) -> tuple[Any, ...]:
        items = value.split("+") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
        try:
            return tuple(parse(item) for item in items)
        except ValueError as error:
            raise ValueError(f"{error}, or several joined by +") from None

    return parse_each


def _setting(default: Any, parse: Parser, metavar: str, help_: str) -> Any:
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": help_})


STRATEGIES = ("none", "confident", "gumbel", "knowledge")
_POSITIVE = _number("a number above 0", lambda number: number > 0)
_NUMBER = _number("a number", math.isfinite)
_WEIGHT = _number("a number, 0 or more", lambda number: number >= 0)
_FRACTION = _number("a number from 0 up to, but not, 1", lambda number: 0 <= number < 1)


@dataclass(frozen=True)
class Settings:
    """Each field is also a flag, a key in a TOML file, and a possible axis of a sweep.

    The defaults are the paper's. They also complete the settings of runs stored before a field existed,
    so they never change: a recipe overrides them.
    """

    head: str = _setting(
        "kgsp", _text(), "NAME", "kgsp, visprod, knn, le+, aop, tmn, symnet, compcos, cge, or your own."
    )
    depth: int = _setting(3, _whole(1), "N", "Linear layers in each classifier. Depth 1 is VisProd.")
    widths: tuple[int, ...] = _setting(
        (768, 1024), _several(_whole(1)), "N+N", "Hidden widths. A deeper head repeats the first."
    )
    dropout: float = _setting(0.5, _FRACTION, "P", "Share of hidden units dropped.")
    layers: tuple[str, ...] = _setting((), _several(_text()), "NAME+NAME", "Cached layers to read, or all.")
    augment: bool = _setting(
        False, _switch, "BOOL", "Each epoch, draw one of each photo's views, if the cache has several."
    )
    standardise: bool = _setting(False, _switch, "BOOL", "Give each feature mean 0 and sd 1 over the training images.")
    power: float = _setting(1.0, _POSITIVE, "X", "Before standardising, raise each feature's size to this.")
    average: bool = _setting(False, _switch, "BOOL", "Validate and keep each epoch's mean weights, not its last.")
    temperature: float = _setting(1.0, _POSITIVE, "X", "kgsp, visprod: what logits are divided by when scoring.")
    lr: float = _setting(5e-5, _POSITIVE, "X", "Adam's learning rate.")
    weight_decay: float = _setting(5e-5, _WEIGHT, "X", "L2 decay.")
    batch_size: int = _setting(256, _whole(1), "N", "Images in a step.")
    window: int | None = _setting(
        None, _optional(_whole(1)), "N", "Hold this many training rows at a time. Set for you if all would not fit."
    )
    epochs: int = _setting(50, _whole(1), "N", "Passes over the training images.")
    patience: int | None = _setting(
        None, _optional(_whole(1)), "N", "Stop after this many epochs with no gain on validation."
    )
    seed: int = _setting(0, _whole(0), "N", "Decides initial weights, batches and dropout.")
    precision: str = _setting(
        "auto", _text("auto", "float32", "bfloat16"), "NAME", "Of the products: auto, float32 or bfloat16."
    )
    feasibility: str | None = _setting(
        None, _optional(_text()), "FILE", "Scores that mask pairs: a state,object,score table or a .npy."
    )
    threshold: float = _setting(0.0, _NUMBER, "X", "Mask pairs that score this or less.")
    mask_seen: bool = _setting(False, _switch, "BOOL", "Let the mask remove seen pairs too.")
    partial: str | None = _setting(
        None, _optional(_text()), "FILE", "Keep one label of each training image: a partial_*_split.pkl, or half."
    )
    partial_seed: int = _setting(0, _whole(0), "N", "Decides which label each image keeps under --partial half.")
    pseudo_labels: str = _setting(
        "auto",
        _text("auto", *STRATEGIES),
        "NAME",
        "For missing labels: none, confident, gumbel or knowledge. auto is knowledge if there is --feasibility.",
    )
    confidence: float = _setting(0.95, _FRACTION, "P", "The probability that a confident pseudo-label must exceed.")
    entropy: float = _setting(0.0, _WEIGHT, "X", "compcos, cge: the weight of entropy minimisation on partial labels.")
    vectors: str | None = _setting(
        None, _optional(_text()), "FILE", "word2vec, GloVe or fastText vectors, in place of Numberbatch."
    )
    text_model: str | None = _setting(None, _optional(_text()), "NAME", "A text encoder, in place of word vectors.")
    aliases: str | None = _setting(None, _optional(_text()), "FILE", "A name,alias table of other words for labels.")
    freeze_vectors: bool = _setting(False, _switch, "BOOL", "le+, tmn, compcos: leave the word vectors untrained.")
    embedding: int = _setting(300, _whole(1), "N", "The width of the space that images and pairs share.")
    marginalise: bool = _setting(False, _switch, "BOOL", "Score a pair by its two marginals (table 2).")
    margin: float = _setting(0.5, _WEIGHT, "X", "Of a triplet loss, or of compcos on unseen pairs.")
    aux_weight: float = _setting(1.0, _WEIGHT, "X", "The weight of aop's classifiers, or of symnet's object losses.")
    train_world: str = _setting(
        "open", _text("open", "closed"), "NAME", "compcos: open, or closed for seen pairs only."
    )
    scale: float = _setting(50.0, _POSITIVE, "X", "compcos: what cosines are multiplied by.")
    margin_epochs: int = _setting(100, _whole(1), "N", "compcos: the epochs over which its margin grows.")
    cutoff: float | None = _setting(
        0.0, _optional(_NUMBER), "X", "compcos: score −1 where its own feasibility is under this; or none."
    )
    graph_width: int = _setting(600, _whole(1), "N", "cge: the hidden width of its graph network.")
    gate_lr: float = _setting(1e-6, _POSITIVE, "X", "tmn: the learning rate of its gate.")
    neighbors: int = _setting(20, _whole(1), "N", "knn: how many training photos vote.")
    folds: int | None = _setting(
        None, _optional(_whole(2)), "N", "Cross-validate over held-out pairs, within training and validation images."
    )
    fold: int = _setting(0, _whole(0), "N", "Which of the folds a run is, from 0.")
    allow_leaks: bool = _setting(False, _switch, "BOOL", "Train although a training photo is in another split too.")
    backbone_lr: float = _setting(5e-6, _POSITIVE, "X", "The backbone's learning rate.")
    unfreeze: int | None = _setting(None, _optional(_whole(1)), "N", "Train only the backbone's last N stages.")
    start: str | None = _setting(None, _optional(_text()), "RUN", "Start from this run's heads and backbone.")

    def __post_init__(self) -> None:
        for item in fields(self):
            object.__setattr__(self, item.name, parse_setting(item.name, getattr(self, item.name)))
        if self.fold >= (self.folds or 1):
            raise PairspaceError(f"There is no fold {self.fold}. Give folds, and number them from 0.")
        if not self.widths:
            raise PairspaceError("The setting widths is empty. Give at least one width.")

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)


FIELDS: dict[str, Field[Any]] = {item.name: item for item in fields(Settings)}
FILE_SETTINGS = ("feasibility", "partial", "start", "vectors", "aliases")  # each counts by what is in its file
CACHE_SETTINGS = ("augment", "average", "window", "folds")  # fine-tuning has no use for these
FINETUNE_SETTINGS = ("backbone_lr", "unfreeze", "start")
HEAD_SETTINGS = (  # only some heads read these
    *("depth", "widths", "dropout", "entropy", "vectors", "text_model", "aliases", "freeze_vectors", "embedding"),
    *("marginalise", "margin", "aux_weight", "train_world", "scale", "margin_epochs", "cutoff", "graph_width"),
    *("gate_lr", "neighbors", "temperature"),
)
HALF = "half"  # for `partial`, in place of a file


def parse_setting(name: str, value: Any) -> Any:
    parse = look_up(FIELDS, name, "setting").metadata["parse"]
    try:
        return parse(value)
    except ValueError as error:
        raise PairspaceError(f"The setting {name} is {value!r}. Give {error}.") from None


def names_a_file(name: str, value: Any) -> bool:
    return name in FILE_SETTINGS and value is not None and (name, value) != ("partial", HALF)


def show_setting(value: Any) -> str:
    """A value as its flag would spell it. Floats keep every digit, so that two values never look alike."""
    if isinstance(value, tuple | list):
        return "+".join(map(str, value)) or "last"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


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
    value = parse_setting(name, value)
    return str(path.parent / value) if names_a_file(name, value) else value
