"""How a cache's layers are named: `stage4`, `stage4.max`, `stage4_view1`, and in a joined cache `2_stage4`."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pairspace.errors import PairspaceError, look_up
from pairspace.features.layout import Shape
from pairspace.settings import EMBEDDING

ALL = "all"  # in place of a list of layers


def view_name(layer: str, view: int) -> str:
    """View 0 is the plain photo."""
    return f"{layer}_view{view}" if view else layer


def part_name(layer: str, part: int) -> str:
    return f"{part}_{layer}"


def plain_layers(names: Iterable[str]) -> list[str]:
    return [name for name in names if not re.search(r"_view\d+$", name)]


def count_views(names: Iterable[str], layers: Sequence[str]) -> int:
    """How many augmented views all of these layers have."""
    held, count = set(names), 0
    while all(view_name(layer, count + 1) in held for layer in layers):
        count += 1
    return count


def choose_layers(shapes: Mapping[str, Shape], wanted: Sequence[str], where: object) -> list[str]:
    """The wanted layers, or all, or if none is named the last: in a joined cache, the last of each part.

    Where there are other vectors, a layer that keeps its shape is chosen only by name, and so is the embedding,
    which repeats what the last stage holds.
    """
    plain = plain_layers(shapes)
    vectors = [name for name in plain if len(shapes[name]) == 1]
    staged = {_part(name) for name in vectors if "stage" in name}
    usual = [name for name in vectors if _part(name) not in staged or EMBEDDING not in name] or plain
    if list(wanted) == [ALL]:
        return usual
    for layer in wanted:
        look_up(dict.fromkeys(plain), layer, f"layer in {where} named")
    return list(wanted) or list({_part(name): name for name in usual}.values())


def _part(layer: str) -> str:
    return re.sub(r"\D.*", "", layer)


def joined_shape(shapes: Mapping[str, Shape], layers: Sequence[str]) -> Shape:
    """Of a row of these layers, side by side along the last axis."""
    if len({shapes[layer][:-1] for layer in layers}) > 1:
        listing = ", ".join(f"{layer} is {' × '.join(map(str, shapes[layer]))}" for layer in layers)
        raise PairspaceError(
            f"These layers cannot lie side by side: {listing}. Give --layers that differ only in their last dimension."
        )
    return *shapes[layers[0]][:-1], sum(shapes[layer][-1] for layer in layers)
