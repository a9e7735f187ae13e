"""Heads by name. A mistake in a head's class is named when it is first looked up, before any work."""

import inspect
from dataclasses import MISSING
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from torch.nn.parameter import is_lazy

from pairspace.errors import PairspaceError, first_line, located, look_up
from pairspace.heads.aop import AttributesAsOperators
from pairspace.heads.base import PARTNER_KINDS, ByBenchmark, Head, Task
from pairspace.heads.blend import BLEND, Blend
from pairspace.heads.cge import CGE
from pairspace.heads.compcos import CompCos
from pairspace.heads.kgsp import KGSP, VisProd
from pairspace.heads.knn import NearestNeighbours
from pairspace.heads.label_embed import LabelEmbed
from pairspace.heads.options import head_options, parse_for
from pairspace.heads.soft_prompts import CSP, CoOp
from pairspace.heads.symnet import SymNet
from pairspace.heads.tmn import TMN
from pairspace.heads.zero_shot import ZeroShot
from pairspace.options import Option
from pairspace.runtime.seeding import seeded
from pairspace.settings import FIELDS, Settings, Trait, settings_with

ENTRY_POINTS = "pairspace.heads"
HEADS: dict[str, type[Head]] = {
    "kgsp": KGSP,
    "visprod": VisProd,
    "knn": NearestNeighbours,
    "le+": LabelEmbed,
    "aop": AttributesAsOperators,
    "tmn": TMN,
    "symnet": SymNet,
    "compcos": CompCos,
    "cge": CGE,
    "zero-shot": ZeroShot,
    "csp": CSP,
    "coop": CoOp,
}
BUILT_IN = tuple(HEADS.values())
RECIPE_TABLES = ("paper", "tuned", "quickened", "perfected")  # a head's defaults. Each changes those before it.

_ARGUMENT_COUNTS = {"__init__": 2, "loss": 1, "memorise": 1, "probabilities": 1, "scorer": 0, "begin_epoch": 1}
_RESERVED = {  # the arguments of the functions that take a head's options by name, and the keys of a run
    *FIELDS,
    *("options", "cache", "out", "recipe", "config", "device", "cuda_graph", "overwrite", "grid", "stack", "cluster"),
    *("tensorboard", "callback", "dataset", "backbone", "weights", "view", "size", "halving", "extend"),
    *("source", "code", "groups", "text_encoder"),
}


def find_head(name: str) -> type[Head]:
    """The class of a built-in, registered or installed head."""
    head: Any = _look_up(name)
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise PairspaceError(f"The head {name} is registered as {head!r}. Register a subclass of `Head` itself.")
    with located(f"The head {name}"):
        _check_class(head)  # type: ignore[arg-type]
    return head


def head_names() -> list[str]:
    installed = [point.name for point in entry_points(group=ENTRY_POINTS)]
    return list(dict.fromkeys([*HEADS, *installed]))


def build_head(task: Task, settings: Settings) -> Head:
    """A head with the initial weights of its seed, which are the same on every device."""
    with seeded(settings.seed):
        head = find_head(settings.head)(task, settings)
    if not hasattr(head, "noise"):
        raise PairspaceError(f"The head {settings.head} must first call super().__init__(task, settings).")
    if any(map(is_lazy, head.parameters())):
        raise PairspaceError(f"The head {settings.head} has a lazy layer. Give it its size, from task.shape.")
    if head.learns and not list(head.parameters()):
        raise PairspaceError(f"The head {settings.head} has no parameters to learn. Assign its layers to self.")
    return head


def unused_settings(head: type[Head]) -> dict[str, Option]:
    """What a user may give that this head has no use for, such as the options of the other built-in heads."""
    unused: dict[str, Option] = {}
    for other in reversed(BUILT_IN):
        unused |= {name: option for name, option in head_options(other).items() if name not in head.reads}
    if not head.learns:
        unused |= {name: FIELDS[name] for name in settings_with(Trait.OPTIMISER)}
    return unused


def _look_up(name: str) -> type[Head]:
    if name in HEADS:
        return HEADS[name]
    if name == BLEND:  # only `fit` makes one, so it is not listed
        return Blend
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    try:
        look_up(HEADS | installed, name, "head")
    except PairspaceError as error:
        remedy = "If it is in a file of yours, pass --plugin FILE. If it is another package's, install that package."
        raise PairspaceError(f"{error} {remedy}") from None
    try:
        head = installed[name].load()
    except Exception as error:  # importing someone's package can raise anything
        raise PairspaceError(
            f"The head {name} could not be imported from {installed[name].value}: {first_line(error)}. "
            "Mend or reinstall its package."
        ) from error
    return HEADS.setdefault(name, head)


@cache
def _check_class(head: Any) -> None:
    _check_methods(head)
    _check_options(head)
    if isinstance(head.needs_partners, str) or not set(head.needs_partners) <= set(PARTNER_KINDS):
        raise PairspaceError(
            f"its `needs_partners` is {head.needs_partners!r}. Give a tuple of some of {PARTNER_KINDS}."
        )
    for table in (*RECIPE_TABLES, "paper_end_to_end", "fixed"):
        with located(f"in its `{table}`"):
            for name, given in getattr(head, table).items():
                for value in given if isinstance(given, ByBenchmark) else [given]:
                    parse_for(head, name, value)


def _check_methods(head: Any) -> None:
    for method, count in _ARGUMENT_COUNTS.items():
        takes_self = inspect.isfunction(inspect.getattr_static(head, method))
        signature = inspect.signature(getattr(head, method))
        named = {"pairs": None} if method == "scorer" and "pairs" in signature.parameters else {}
        try:
            signature.bind(*range(count + takes_self), **named)
        except TypeError:
            wanted = inspect.signature(getattr(Head, method))
            raise PairspaceError(
                f"its `{method}` has other arguments than it is called with. Give it {wanted}."
            ) from None


def _check_options(head: Any) -> None:
    options = head_options(head)
    for name in head.reads:
        if name not in options:
            raise PairspaceError(f"it reads {name}, which it does not declare. Add that to its class `Options`.")
    for name, option in options.items():
        if name in _RESERVED:
            raise PairspaceError(f"its option {name} has the name of one of pairspace's own settings. Rename it.")
        if option.default is MISSING:
            raise PairspaceError(f"its option {name} has no default. Give it one, as in `{name}: float = 1.0`.")
        option.expected()  # fails on a type that no flag can give
        option.parse(option.default)
