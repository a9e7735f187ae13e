"""What a head's class declares: its options and its defaults. A mistake there is named before any work."""

import inspect
from collections.abc import Mapping
from dataclasses import MISSING, field, make_dataclass
from functools import cache
from typing import Any

from pairspace.errors import PairspaceError, first_line, look_up
from pairspace.options import Option, options_of
from pairspace.settings import BUILT_IN_OPTIONS, FIELDS, KNOWN

_ARGUMENTS = {"__init__": 2, "loss": 1, "memorise": 1, "probabilities": 1, "scorer": 0, "begin_epoch": 1}
_TAKEN = {*FIELDS, "options", "cache", "out", "recipe", "config", "device", "cuda_graph", "overwrite", "grid", "stack"}
_TAKEN |= {"cluster", "tensorboard", "callback", "dataset", "backbone", "weights", "source", "code", "groups"}
_TAKEN |= {"view", "size", "halving", "text_encoder"}


def head_options(head: Any) -> dict[str, Option]:
    """Those that a user can set."""
    return {name: own for name, own in options_of(_options_class(head)).items() if name in head.reads}


def settings_of(head: Any) -> dict[str, Option]:
    """All that can be given for a run of this head. Its own options come first, for a message that lists them."""
    own = head_options(head)
    return own | {name: setting for name, setting in KNOWN.items() if name not in own}


def build_options(head: Any, given: Mapping[str, Any]) -> Any:
    declared = _options_class(head)
    values = {name: own.parse(given[name]) for name, own in options_of(declared).items() if name in given}
    try:
        return declared(**values)
    except (ValueError, AssertionError) as error:  # of its own `__post_init__`
        raise PairspaceError(f"{head.__name__} refuses its options: {first_line(error)}") from error


def check_class(head: Any) -> None:
    for method, count in _ARGUMENTS.items():
        signature = inspect.signature(getattr(head, method))
        try:
            signature.bind(*range(count + inspect.isfunction(inspect.getattr_static(head, method))))
        except TypeError:
            wanted = inspect.signature(next(vars(base)[method] for base in head.__mro__ if base.__name__ == "Head"))
            raise PairspaceError(
                f"its `{method}` has other arguments than it is called with. Give it {wanted}."
            ) from None
    for name, own in head_options(head).items():
        if name in _TAKEN:
            raise PairspaceError(f"its option {name} has the name of one of pairspace's own settings. Rename it.")
        if own.default is MISSING:
            raise PairspaceError(f"its option {name} has no default. Give it one, as in `{name}: float = 1.0`.")
        own.expected()
        own.parse(own.default)


def parse_for(head: Any, name: str, value: Any) -> Any:
    return look_up(settings_of(head), name, "setting").parse(value)


@cache
def _options_class(head: Any) -> Any:
    """One dataclass with the options of the head and of its bases, and any built-in head's that it names in `reads`."""
    classes = [vars(base)["Options"] for base in head.__mro__ if "Options" in vars(base)]
    for own in classes:
        if "__dataclass_fields__" not in vars(own) or not own.__dataclass_params__.frozen:
            raise PairspaceError("its class `Options` is no frozen dataclass. Put @dataclass(frozen=True) above it.")
        for name, value in vars(own).items():
            if isinstance(value, int | float | str | tuple) and name[0] != "_" and name not in own.__dataclass_fields__:
                raise PairspaceError(f"its option {name} has no type. Give it one, as in `{name}: float = 1.0`.")
    classes = [own for own in dict.fromkeys(classes) if not any(own in other.__mro__[1:] for other in classes)]
    declared = {name for own in classes for name in own.__dataclass_fields__}
    borrowed = [_built_in(name) for name in head.reads if name in BUILT_IN_OPTIONS and name not in declared]
    if len(classes) == 1 and not borrowed:
        return classes[0]
    more = [(own.name, own.kind, field(default=own.default, metadata=own.metadata)) for own in borrowed]
    return make_dataclass("Options", more, bases=tuple(classes), frozen=True)


def _built_in(name: str) -> Option:
    from pairspace.heads.registry import BUILT_IN

    return next(head_options(head)[name] for head in BUILT_IN if name in head.reads)
