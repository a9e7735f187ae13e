"""Declaring a value that a user can set, as a field of a dataclass, and reading it from Python, TOML or a flag."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import field, fields
from functools import cache
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pairspace.errors import PairspaceError

_BOUNDS = {"least": "{} or more", "above": "above {}", "most": "{} or less", "below": "under {}"}
_NOUNS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}


def option(
    default: Any,
    help: str = "",
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
    scoring: bool = False,
) -> Any:
    """A field with its help, and with bounds if it is a number or a tuple of them.

    One that acts only in `scoring`, and never in the loss, is swept without training again.
    """
    bounds = {"least": least, "above": above, "most": most, "below": below}
    metadata = {name: bound for name, bound in bounds.items() if bound is not None}
    return field(default=default, metadata={"help": help, "scoring": scoring, **metadata})


class Option(NamedTuple):
    """A declared field, which can check a value and say what it expects."""

    name: str
    kind: Any  # bool, int, float, str or a Literal; a tuple of one of those; or any of them or None
    default: Any
    metadata: Mapping[str, Any] = {}

    @property
    def help(self) -> str:
        return str(self.metadata.get("help", ""))

    def parse(self, value: Any) -> Any:
        if isinstance(value, str) and value == self.default == "":
            return value
        try:
            return _parse(self.kind, value, self.metadata)
        except ValueError:
            message = f"The setting {self.name} is {value!r}. Give {self.expected()}."
            if isinstance(value, str) and "," in value:
                message += " To compare values, use `pairspace sweep`."
            raise PairspaceError(message) from None

    def expected(self, kind: Any = None) -> str:
        """What a value must be, in words."""
        kind = kind or self.kind
        if inner := _without_none(kind):
            return f"{self.expected(inner)}, or none"
        if get_origin(kind) is tuple:
            return f"{self.expected(get_args(kind)[0])}, or several joined by +"
        if get_origin(kind) is Literal:
            return "one of " + ", ".join(map(show_setting, get_args(kind)))
        if kind not in _NOUNS:
            raise PairspaceError(
                f"The option {self.name} has the type {kind}, which cannot be typed as a flag. "
                "Use bool, int, float, str, a Literal, tuple[X, ...] or X | None."
            )
        bounds = [text.format(self.metadata[name]) for name, text in _BOUNDS.items() if name in self.metadata]
        return ", ".join([_NOUNS[kind], *bounds])


@cache
def options_of(declared: Any) -> dict[str, Option]:
    """The fields of a dataclass, by name."""
    kinds = get_type_hints(declared)
    return {item.name: Option(item.name, kinds[item.name], item.default, item.metadata) for item in fields(declared)}


def show_setting(value: Any) -> str:
    """A value as its flag would spell it. Floats keep every digit, so that two values never look alike."""
    if isinstance(value, tuple | list):
        return "+".join(map(show_setting, value)) or "last"
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def _without_none(kind: Any) -> Any:
    """X for the type X | None, and None for any other type."""
    if get_origin(kind) not in (Union, UnionType):
        return None
    parts = set(get_args(kind))
    if len(parts) != 2 or NoneType not in parts:
        return None
    return (parts - {NoneType}).pop()


def _parse(kind: Any, value: Any, bounds: Mapping[str, Any]) -> Any:
    """The value as this type. It raises a bare ValueError, which `Option.parse` puts into words."""
    if inner := _without_none(kind):
        return None if value is None or value == "none" else _parse(inner, value, bounds)
    if get_origin(kind) is tuple:
        if isinstance(value, str):
            value = re.split(r"(?<![\d.][eE])\+", value)  # but not the + of 1e+3
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(_parse(get_args(kind)[0], item, bounds) for item in items)
    if kind is bool:
        return _parse_choice((True, False), str(value).lower())
    if get_origin(kind) is Literal:
        return _parse_choice(get_args(kind), show_setting(value))
    if kind is str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not isinstance(text, str) or not text:
            raise ValueError
        return text
    return _parse_number(kind, value, bounds)


def _parse_choice(choices: tuple[Any, ...], text: str) -> Any:
    spellings = [show_setting(choice) for choice in choices]
    return choices[spellings.index(text)]


def _parse_number(kind: Any, value: Any, bounds: Mapping[str, Any]) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | (Integral if kind is int else Real)):
        raise ValueError
    number = kind(value)
    limit = 2**63 if kind is int else math.inf
    if not bounds.get("least", -math.inf) <= number <= bounds.get("most", math.inf):
        raise ValueError
    if not bounds.get("above", -limit) < number < bounds.get("below", limit):
        raise ValueError
    return number
