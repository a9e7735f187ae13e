"""How a layer lies on disk: the shape of a row, its type, and how many rows share a file."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from pairspace.errors import PairspaceError, look_up

CHUNK_ROWS = 256  # of float32 vectors. Every other layer's chunks divide it
CHUNK_BYTES = 4 << 20  # the most in any other chunk of several rows, and so the most that reading one row costs
DTYPES: dict[str, np.dtype] = {"float32": np.dtype("<f4"), "float16": np.dtype("<f2")}

Shape = tuple[int, ...]


class Layout(NamedTuple):
    shape: Shape  # of one row
    dtype: str = "float32"
    chunk_rows: int = CHUNK_ROWS

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    @property
    def is_plain(self) -> bool:
        """Whether format 1 can hold it."""
        return len(self.shape) == 1 and self.dtype == "float32"

    @property
    def chunk_shape(self) -> Shape:
        return self.chunk_rows, *self.shape

    def chunks(self, rows: np.ndarray) -> list[np.ndarray]:
        """Consecutive rows from the start of a chunk, divided by chunk."""
        return [rows[start : start + self.chunk_rows] for start in range(0, len(rows), self.chunk_rows)]


def choose_layout(shape: Shape, dtype: str) -> Layout:
    layout, size = Layout(tuple(shape), dtype), look_up(DTYPES, dtype, "dtype").itemsize
    while not layout.is_plain and layout.chunk_rows > 1 and layout.chunk_rows * layout.width * size > CHUNK_BYTES:
        layout = layout._replace(chunk_rows=layout.chunk_rows // 2)
    return layout


def chunk_separator(axes: int) -> Literal["/", "."]:
    """For rows of this many axes. With slashes, each chunk of a map would lie in three folders of its own."""
    return "/" if axes == 1 else "."


def chunk_file(layer: str, chunk: int, axes: int = 1) -> str:
    return f"{layer}/" + chunk_separator(axes).join(["c", str(chunk), *"0" * axes])


def finite_rows(values: np.ndarray) -> np.ndarray:
    """[rows, ...] -> [rows] bool."""
    return np.asarray(np.isfinite(values).all(axis=tuple(range(1, values.ndim))))


def require_float16_range(values: np.ndarray, names: Sequence[str]) -> None:
    """`names` say what each row is."""
    peaks, limit = np.abs(values).max(axis=tuple(range(1, values.ndim))), float(np.finfo(np.float16).max)
    for row in np.flatnonzero(peaks > limit).tolist():
        raise PairspaceError(
            f"{names[row]} reaches {peaks[row]:,.7g}, and float16 holds at most {limit:,.0f}. Use --dtype float32."
        )
