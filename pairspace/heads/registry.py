"""Heads by name. A new one is a file here and a line in HEADS, or an entry point of another package."""

from functools import cache
from importlib.metadata import entry_points
from typing import Any

from pairspace.errors import PairspaceError, first_line, located, look_up
from pairspace.heads.aop import AttributesAsOperators
from pairspace.heads.base import ByBenchmark, Head
from pairspace.heads.cge import CGE
from pairspace.heads.compcos import CompCos
from pairspace.heads.csp import CSP
from pairspace.heads.declaration import check_class, parse_for
from pairspace.heads.kgsp import KGSP
from pairspace.heads.knn import NearestNeighbours
from pairspace.heads.label_embed import LabelEmbed
from pairspace.heads.symnet import SymNet
from pairspace.heads.tmn import TMN
from pairspace.heads.visprod import VisProd
from pairspace.heads.zero_shot import ZeroShot
from pairspace.settings import BUILT_IN_OPTIONS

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
}
BUILT_IN = tuple(HEADS.values())


def find_head(name: str) -> type[Head]:
    """The class of a built-in, registered or installed head."""
    head = _look_up(name)
    if not (isinstance(head, type) and issubclass(head, Head)):
        raise PairspaceError(f"The head {name} is registered as {head!r}. Register a subclass of `Head` itself.")
    with located(f"The head {name}"):
        _check(head)  # type: ignore[arg-type]
    return head


def head_names() -> list[str]:
    return list(dict.fromkeys([*HEADS, *(point.name for point in entry_points(group=ENTRY_POINTS))]))


@cache
def _check(head: Any) -> None:
    check_class(head)
    for attribute in ("paper", "tuned", "quickened", "perfected", "paper_end_to_end", "fixed"):
        with located(f"in its `{attribute}`"):
            for setting, value in getattr(head, attribute).items():
                for each in value if isinstance(value, ByBenchmark) else [value]:
                    parse_for(head, setting, each)


def _look_up(name: str) -> type[Head]:
    if name in HEADS:
        return HEADS[name]
    installed = {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    if name not in installed:
        try:
            look_up(HEADS | installed, name, "head")
        except PairspaceError as error:
            remedy = (
                "If it is in a file of yours, pass --plugin FILE. If it is another package's, install that package."
            )
            raise PairspaceError(f"{error} {remedy}") from None
    try:
        head = installed[name].load()
    except Exception as error:  # importing someone's package can raise anything
        raise PairspaceError(
            f"The head {name} could not be imported from {installed[name].value}: {first_line(error)}. "
            "Mend or reinstall its package."
        ) from error
    return HEADS.setdefault(name, head)


def unread_settings(head: type[Head]) -> set[str]:
    return set(BUILT_IN_OPTIONS) - set(head.reads) | (set() if head.learns else {"epochs", "patience"})
