"""Tables as people save them. Every cell stays text, so that `NA` and `007` survive."""

import csv
import io
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from pairspace.data.text import name_key, read_text, tidy
from pairspace.errors import PairspaceError, some

Columns = Mapping[str, Sequence[str]]  # our name for a column -> the headers that may stand for it
STATE_HEADERS = ("state", "attr", "attribute", "states", "attributes", "adjective")
OBJECT_HEADERS = ("object", "obj", "objects", "noun")
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30  # rows


class Row(NamedTuple):
    number: int  # the line, or the spreadsheet's row, counting from 1
    cells: dict[str, str]


def read_table(path: Path, columns: Columns, required: Sequence[str]) -> list[Row]:
    """The rows under the first one that names the required columns. Empty rows are passed over."""
    first_cells: list[str] = []
    for grid in _readings(path):
        for _, header in islice(grid, _HEADER_WITHIN):
            places = _find_columns(header, columns)
            if all(name in places for name in required):
                return list(_rows(path, grid, header, places))
            first_cells = max(first_cells, [cell for cell in header if cell.strip()], key=len)
    found = f"Its widest row reads: {some(map(repr, first_cells), 8)}" if first_cells else "It is empty"
    raise PairspaceError(f"{path} has no header with the columns {', '.join(required)}. {found}. Add that header.")


def parse_number(text: str, where: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    plain = text.strip().replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", plain):
        raise PairspaceError(f"{where}: the comma in {text!r} could mark decimals or thousands. Use a decimal point.")
    if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", plain):
        number = float(plain.replace(",", "."))
        if math.isfinite(number):
            return number
    raise PairspaceError(f"{where}: {text!r} is not a finite number. Write it as in -0.25.")


def _readings(path: Path) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """Each way in which the file could be a grid of cells."""
    text = read_text(path)
    for separator in _SEPARATORS:
        yield _delimited(path, text, separator)


def _delimited(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise PairspaceError(f"{path}, row {start}: {error}. Look for a quote that is never closed.") from None


def _find_columns(header: list[str], columns: Columns) -> dict[str, list[int]]:
    keys = [_header_key(cell) for cell in header]
    places = {
        name: [place for place, key in enumerate(keys) if key in map(_header_key, headers)]
        for name, headers in columns.items()
    }
    return {name: found for name, found in places.items() if found}


def _header_key(cell: str) -> str:
    return re.sub(r"[ _-]", "", name_key(cell))


def _rows(
    path: Path, grid: Iterator[tuple[int, list[str]]], header: list[str], places: dict[str, list[int]]
) -> Iterator[Row]:
    for name, found in places.items():
        if len(found) > 1:
            rivals = " and ".join(repr(header[place]) for place in found)
            raise PairspaceError(f"{path}: the columns {rivals} could each be the {name}. Rename all but one.")
    for number, cells in grid:
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise PairspaceError(
                f"{path}, row {number} has {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around a cell that holds the separator."
            )
        if any("\n" in cell.strip() and len(cells) < len(header) for cell in cells):
            raise PairspaceError(f"{path}, row {number} has a quote that is never closed. Close or remove it.")
        cells = cells + [""] * (len(header) - len(cells))
        yield Row(number, {name: cells[place].strip() for name, (place,) in places.items()})


def inert(cell: str) -> str:
    """A cell that a spreadsheet will show as text, and never run as a formula."""
    return f"'{cell}" if tidy(cell).startswith(("=", "+", "-", "@")) else cell
