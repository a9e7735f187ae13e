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


def option(
    default: Any,
    help: str = "",
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> Any:
    """A field with its help, and with bounds if it is a number or a tuple of them."""
    bounds = {"least": least, "above": above, "most": most, "below": below}
    return field(default=default, metadata={"help": help} | {key: at for key, at in bounds.items() if at is not None})


class Option(NamedTuple):
    name: str
    kind: Any  # bool, int, float, str or a Literal; a tuple of one of those; or any of them or None
    default: Any
    metadata: Mapping[str, Any] = {}

    @property
    def help(self) -> str:
        return str(self.metadata.get("help", ""))

    def parse(self, value: Any) -> Any:
        try:
            return _parse(self.kind, value, self.metadata)
        except ValueError:
            several = " To compare values, use `pairspace sweep`." * (isinstance(value, str) and "," in value)
            raise PairspaceError(f"The setting {self.name} is {value!r}. Give {self.expected()}.{several}") from None

    def expected(self, kind: Any = None) -> str:
        """What a value must be, in words."""
        kind, bounds = (
            kind or self.kind,
            (text.format(self.metadata[key]) for key, text in _BOUNDS.items() if key in self.metadata),
        )
        if inner := _optional(kind):
            return f"{self.expected(inner)}, or none"
        if get_origin(kind) is tuple:
            return f"{self.expected(get_args(kind)[0])}, or several joined by +"
        if get_origin(kind) is Literal:
            return "one of " + ", ".join(map(show_setting, get_args(kind)))
        nouns = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}
        if kind not in nouns:
            raise PairspaceError(
                f"The option {self.name} has the type {kind}, which cannot be typed as a flag. "
                "Use bool, int, float, str, a Literal, tuple[X, ...] or X | None."
            )
        return ", ".join([nouns[kind], *bounds])


@cache
def options_of(declared: Any) -> dict[str, Option]:
    """Those of a dataclass."""
    kinds = get_type_hints(declared)
    return {item.name: Option(item.name, kinds[item.name], item.default, item.metadata) for item in fields(declared)}


def show_setting(value: Any) -> str:
    """A value as its flag would spell it. Floats keep every digit, so that two values never look alike."""
    if isinstance(value, tuple | list):
        return "+".join(map(show_setting, value)) or "last"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _optional(kind: Any) -> Any:
    """X, for X | None."""
    parts = set(get_args(kind)) if get_origin(kind) in (Union, UnionType) else set()
    return (parts - {NoneType}).pop() if len(parts) == 2 and NoneType in parts else None


def _parse(kind: Any, value: Any, bounds: Mapping[str, Any]) -> Any:
    if inner := _optional(kind):
        return None if value is None or value == "none" else _parse(inner, value, bounds)
    if get_origin(kind) is tuple:
        items = re.split(r"(?<![\d.][eE])\+", value) if isinstance(value, str) else value
        return tuple(
            _parse(get_args(kind)[0], item, bounds) for item in (items if isinstance(items, list | tuple) else [items])
        )
    if kind is bool or get_origin(kind) is Literal:
        choices = {show_setting(choice): choice for choice in get_args(kind) or (True, False)}
        return choices[_checked(text := str(value).lower() if kind is bool else show_setting(value), text in choices)]
    if kind is str:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        return _checked(text, isinstance(text, str) and bool(text))
    number = kind(
        _checked(value, isinstance(value, str | (Integral if kind is int else Real)) and not isinstance(value, bool))
    )
    within = bounds.get("least", -math.inf) <= number <= bounds.get("most", math.inf)
    limit = 2**63 if kind is int else math.inf
    return _checked(number, within and bounds.get("above", -limit) < number < bounds.get("below", limit))


def _checked(value: Any, valid: bool) -> Any:
    if not valid:
        raise ValueError
    return value
