"""Tables as people save them. Every cell stays text, so that `NA` and `007` survive."""

import csv
import io
import math
import re
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from pairspace.data.grids import Grid, Unusable, readings
from pairspace.data.text import name_key
from pairspace.errors import PairspaceError, some
from pairspace.files import write_text

Columns = Mapping[str, Sequence[str]]  # our name for a column -> the headers that may stand for it
STATE_HEADERS = ("state", "attr", "attribute", "states", "attributes", "adjective")
OBJECT_HEADERS = ("object", "obj", "objects", "noun")
_FORMULA = re.compile(r"['\s]*[=+@-]")
_HEADER_WITHIN = 30  # rows


class Row(NamedTuple):
    number: int  # the line, or the spreadsheet's row, counting from 1
    cells: dict[str, str]


def read_table(
    path: Path, columns: Columns, required: Sequence[str], remedy: str = "Mend the header.", long: Container[str] = ()
) -> list[Row]:
    """The rows under the first one that names the required columns. Empty rows are passed over.

    Only the cells of `long` columns may have several lines.
    """
    widest: list[str] = []
    found = {}
    for reading, grid in readings(path).items():
        for _, header in islice(grid, _HEADER_WITHIN):
            places = _find_columns(header, columns)
            if all(name in places for name in required):
                found[reading] = grid, header, places
                break
            widest = max(widest, [cell for cell in header if cell.strip()], key=len)
    if len(found) > 1:
        raise PairspaceError(f"{path} has a table under {' and under '.join(found)}. Save the right one alone.")
    if not found:
        wanted = ", ".join(columns[name][0] for name in required)
        has = f"Its widest row reads: {some(map(repr, widest), 8)}" if widest else "It is empty"
        raise PairspaceError(f"{path} has no header with the columns {wanted}. {has}. {remedy}")
    ((grid, header, places),) = found.values()
    for name, rivals in places.items():
        if len(rivals) > 1:
            titles = " and ".join(repr(header[place]) for place in rivals)
            raise PairspaceError(f"{path}: {titles} could each be the {name}. {remedy}")
    return list(_rows(path, grid, header, {name: place for name, (place,) in places.items()}, long))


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


def _find_columns(header: list[str], columns: Columns) -> dict[str, list[int]]:
    keys = [_header_key(cell) for cell in header]
    places = {
        name: [place for place, key in enumerate(keys) if key in map(_header_key, headers)]
        for name, headers in columns.items()
    }
    return {name: found for name, found in places.items() if found}


def _header_key(cell: str) -> str:
    return re.sub(r"[ _-]", "", name_key(cell))


def _rows(path: Path, grid: Grid, header: list[str], places: dict[str, int], long: Container[str]) -> Iterator[Row]:
    for number, cells in grid:
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if any("\n" in cell.strip() and len(cells) < len(header) for cell in cells):
            raise PairspaceError(f"{path}, row {number} has a quote that is never closed. Close or remove it.")
        if any(cell.strip() for cell in cells[len(header) :]) or len(cells) <= max(places.values()):
            raise PairspaceError(
                f"{path}, row {number} has {len(cells)} cells under a header of {len(header)}. Give it one for "
                "each column, with quotes around any that holds the separator, or delete the row."
            )
        for name, place in places.items():
            if isinstance(cells[place], Unusable) or ("\n" in cells[place].strip() and name not in long):
                raise PairspaceError(
                    f"{path}, row {number}: the {name} is {cells[place][:40]!r}, which is not one line of text or a "
                    "number. Type it as text, and look for a stray quote."
                )
        yield Row(number, {name: _unguarded(cells[place].strip()) for name, place in places.items()})


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would run as a formula gets a ' in front, which `read_table` takes off again."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row)
    return text.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
