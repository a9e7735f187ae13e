"""Several layers of features as one array, and back. It works on NumPy's arrays and on torch's tensors alike.

Layers that differ only in their channels lie side by side along the last axis. Any others are flattened first.
"""

import math
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]  # of one photo's features, with the channels last


def are_mixed(shapes: Sequence[Shape]) -> bool:
    """Whether layers of these shapes differ in more than their channels."""
    return len({shape[:-1] for shape in shapes}) > 1


def joined_widths(shapes: Sequence[Shape]) -> list[int]:
    """How much of the joined features' last axis each layer takes."""
    if are_mixed(shapes):
        return [math.prod(shape) for shape in shapes]
    return [shape[-1] for shape in shapes]


def joined_shape(shapes: Sequence[Shape]) -> Shape:
    positions = () if are_mixed(shapes) else shapes[0][:-1]
    return *positions, sum(joined_widths(shapes))


def joinable(layers: Sequence[Any]) -> list[Any]:
    """Some [photos, *shape] layers, ready to be concatenated along their last axis."""
    shapes = [tuple(layer.shape[1:]) for layer in layers]
    if not are_mixed(shapes):
        return list(layers)
    return [layer.reshape(-1, math.prod(shape)) for layer, shape in zip(layers, shapes, strict=True)]


def split_layers(features: Any, shapes: Sequence[Shape]) -> list[Any]:
    """A view of each layer in joined features, in its own shape."""
    layers = []
    start = 0
    for shape, width in zip(shapes, joined_widths(shapes), strict=True):
        layer = features[..., start : start + width]
        layers.append(layer.reshape(*features.shape[:-1], *shape) if are_mixed(shapes) else layer)
        start += width
    return layers
