"""A head's own options, which its class declares in a dataclass named `Options`."""

from collections.abc import Mapping
from dataclasses import make_dataclass
from functools import cache
from typing import Any

from pairspace.errors import PairspaceError, first_line, look_up
from pairspace.options import Option, options_of
from pairspace.settings import FIELDS


def head_options(head: Any) -> dict[str, Option]:
    """The options of a head's class that a user can set."""
    return {name: option for name, option in options_of(_options_class(head)).items() if name in head.reads}


def scoring_options(head: Any) -> list[str]:
    """The options of a head's class that have no effect on its training."""
    return [name for name, option in head_options(head).items() if option.metadata.get("scoring")]


def settings_of(head: Any) -> dict[str, Option]:
    """All that decides a run of this head. Its own options come first, for a message that lists them."""
    return head_options(head) | FIELDS


def parse_for(head: Any, name: str, value: Any) -> Any:
    """The value of a general setting or of one of the head's options, checked and in its own type."""
    return look_up(settings_of(head), name, "setting").parse(value)


def build_options(head: Any, given: Mapping[str, Any]) -> Any:
    """The head's `Options`, with the given values in place of its defaults."""
    declared = _options_class(head)
    values = {name: option.parse(given[name]) for name, option in options_of(declared).items() if name in given}
    try:
        return declared(**values)
    except (ValueError, AssertionError) as error:  # from its own `__post_init__`
        raise PairspaceError(f"{head.__name__} refuses its options: {first_line(error)}") from error


@cache
def _options_class(head: Any) -> Any:
    """One dataclass with the options of the head and of its bases."""
    classes = list(dict.fromkeys(vars(base)["Options"] for base in head.__mro__ if "Options" in vars(base)))
    for declared in classes:
        _require_dataclass(declared)
    inherited = {base for declared in classes for base in declared.__mro__[1:]}
    classes = [declared for declared in classes if declared not in inherited]
    if len(classes) == 1:
        return classes[0]
    return make_dataclass("Options", [], bases=tuple(classes), frozen=True)


def _require_dataclass(declared: Any) -> None:
    if "__dataclass_fields__" not in vars(declared) or not declared.__dataclass_params__.frozen:
        raise PairspaceError("its class `Options` is no frozen dataclass. Put @dataclass(frozen=True) above it.")
    for name, value in vars(declared).items():
        looks_like_option = isinstance(value, int | float | str | tuple) and not name.startswith("_")
        if looks_like_option and name not in declared.__dataclass_fields__:
            raise PairspaceError(f"its option {name} has no type. Give it one, as in `{name}: float = 1.0`.")
