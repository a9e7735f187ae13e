"""A cache's layers: what they are called, and how each lies on disk.

Names are such as `stage4`, `stage4.max` and `stage4_view1`, and in a joined cache `2_stage4`.
"""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pairspace.errors import PairspaceError, look_up
from pairspace.settings import COLOURS, EMBEDDING
from pairspace.shapes import Shape

ALL = "all"  # in place of a list of layers
ALL_LAYERS = "all layers"  # the first of `layer_sets`
CHUNK_ROWS = 256  # of float32 vectors. Every other layer's chunks divide it
CHUNK_BYTES = 4 << 20  # the most in any other chunk of several rows, and so the most that reading one row costs
DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2")}
# Beside its layers, an extracted cache keeps a tiny picture of each photo, by which near-copies are found.
THUMBNAIL = "thumbnail"
THUMBNAIL_SIDE = 16


def view_name(layer: str, view: int) -> str:
    """Name a layer of an augmented view. View 0 is the plain photo."""
    return f"{layer}_view{view}" if view else layer


def part_name(layer: str, part: int) -> str:
    """Name a layer of a joined cache, whose parts are numbered from 1."""
    return f"{part}_{layer}"


def part_of(layer: str) -> int:
    """The part of a joined cache that a layer is of, or 0 in any other cache."""
    return int(re.sub(r"\D.*", "", layer) or 0)


def plain_layers(names: Iterable[str]) -> list[str]:
    """Keep the layers of the plain photo, and drop those of its augmented views."""
    return [name for name in names if not re.search(r"_view\d+$", name)]


def count_views(names: Iterable[str], layers: Sequence[str]) -> int:
    """Count the augmented views that all of `layers` have among `names`."""
    stored = set(names)
    count = 0
    while all(view_name(layer, count + 1) in stored for layer in layers):
        count += 1
    return count


def choose_layers(shapes: Mapping[str, Shape], wanted: Sequence[str], where: object) -> list[str]:
    """Return the wanted layers, or all, or if none is named the last: in a joined cache, the last of each part.

    Where there are other vectors, a layer that keeps its shape is chosen only by name, and so is the embedding,
    which repeats what the last stage holds. One string is read as --layers is, such as "stage3+stage4".
    """
    if isinstance(wanted, str):
        wanted = wanted.split("+") if wanted else ()
    plain = plain_layers(shapes)
    vectors = [name for name in plain if len(shapes[name]) == 1]
    parts_with_stages = {part_of(name) for name in vectors if "stage" in name}
    usual = [name for name in vectors if EMBEDDING not in name or part_of(name) not in parts_with_stages]
    if not usual:
        usual = plain
    if list(wanted) == [ALL]:
        return usual
    if not wanted:
        last_of_part = {part_of(name): name for name in usual}
        return list(last_of_part.values())
    for layer in wanted:
        look_up(dict.fromkeys(plain), layer, f"layer in {where} named")
    return list(wanted)


def layer_sets(shapes: Mapping[str, Shape]) -> dict[str, list[str]]:
    """The sets of layers that are worth comparing, by name. Any that would repeat an earlier one is left out.

    Early stages and covariances tell textures, which some labels need and others are only blurred by.
    """
    usual = choose_layers(shapes, [ALL], "")
    stages = {layer: int(found[1]) for layer in usual if (found := re.search(r"stage(\d+)", layer))}
    later = []
    for layer in usual:
        last = max((stage for other, stage in stages.items() if part_of(other) == part_of(layer)), default=0)
        is_late = stages[layer] > last / 2 if layer in stages else not layer.endswith(COLOURS)
        if is_late and not layer.endswith(".cov"):
            later.append(layer)
    ends = choose_layers(shapes, (), "")
    last_and_colours = [layer for layer in usual if layer in ends or layer.endswith(COLOURS)]
    sets: dict[str, list[str]] = {}
    for name, layers in ((ALL_LAYERS, usual), ("later layers", later), ("last layer", last_and_colours)):
        if layers and layers not in sets.values():
            sets[name] = layers
    return sets


class Layout(NamedTuple):
    """The shape of a layer's row, its type, and how many rows share a file."""

    shape: Shape
    dtype: str
    chunk_rows: int

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float32_vector(self) -> bool:
        return len(self.shape) == 1 and self.dtype == "float32"

    @property
    def chunk_shape(self) -> Shape:
        return self.chunk_rows, *self.shape

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_rows * self.width * DTYPES[self.dtype].itemsize

    def chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Divide consecutive rows, which begin at the start of a chunk, by chunk."""
        return split_rows(rows, self.chunk_rows)


THUMBNAIL_LAYOUT = Layout((THUMBNAIL_SIDE**2 * 3,), "float16", CHUNK_ROWS)  # floats, so that NaN marks a lost row


def choose_layout(shape: Shape, dtype: str) -> Layout:
    """Choose how many rows share a file. Large rows get small chunks, so that reading one stays cheap."""
    look_up(DTYPES, dtype, "dtype")
    layout = Layout(tuple(shape), dtype, CHUNK_ROWS)
    if layout.is_float32_vector:
        return layout
    while layout.chunk_rows > 1 and layout.chunk_bytes > CHUNK_BYTES:
        layout = layout._replace(chunk_rows=layout.chunk_rows // 2)
    return layout


def split_rows(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def chunk_rows(count: int) -> list[np.ndarray]:
    """List the row numbers of each chunk of vectors. No layer's chunk lies across two of these."""
    return split_rows(np.arange(count), CHUNK_ROWS)


def chunk_separator(axes: int) -> Literal["/", "."]:
    """Choose what divides the numbers in a chunk's name. Slashes would put each chunk of a map in three folders."""
    return "/" if axes == 1 else "."


def chunk_file(layer: str, chunk: int, axes: int = 1) -> str:
    """Return a chunk's path within its cache, for rows of this many axes."""
    key = ["c", str(chunk)] + ["0"] * axes
    return f"{layer}/{chunk_separator(axes).join(key)}"


def finite_rows(values: np.ndarray) -> np.ndarray:
    """Mark the rows that have neither NaN nor infinity: [rows, ...] -> [rows] bool."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def require_float16_range(values: np.ndarray, names: Sequence[str]) -> None:
    """Refuse rows that would overflow in float16. `names` say what each row is."""
    peaks = np.abs(values).max(axis=tuple(range(1, values.ndim)))
    limit = float(np.finfo(np.float16).max)
    too_large = np.flatnonzero(peaks > limit)
    if len(too_large):
        row = too_large[0]
        raise PairspaceError(
            f"{names[row]} reaches {peaks[row]:,.7g}, and float16 holds at most {limit:,.0f}. Use --dtype float32."
        )
