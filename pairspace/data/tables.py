"""Tables as people save them. Every cell stays text, so that `NA` and `007` survive."""

import csv
import io
import logging
import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from pairspace.data.text import SEPARATORS, Grid, Unusable, candidate_grids, name_key, parse_json
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import write_text

log = logging.getLogger(__name__)

Columns = Mapping[str, Sequence[str]]  # our name for a column -> the headers that may stand for it
STATE_HEADERS = ("state", "attr", "attribute", "states", "attributes", "adjective")
OBJECT_HEADERS = ("object", "obj", "objects", "noun")
_LABELS = ("state", "object", "label", "split")  # the columns that labelling tools fill with lists
_FORMULA = re.compile(r"['\s]*[=+@-]")
_LIST = re.compile(r"""[\[{]|(c|list|array)?\(["'\[]""")
_HEADER_WITHIN = 30  # rows


class Row(NamedTuple):
    number: int  # the line, or the spreadsheet's row, counting from 1
    cells: dict[str, str]


class _Header(NamedTuple):
    grid_name: str  # such as "the separator ','"
    titles: list[str]
    meanings: list[str | None]  # our name for each column that is read


class _PassedRow(NamedTuple):
    """A row that was tried as the header, and is not."""

    grid_name: str
    number: int
    filled: list[str]  # its cells that hold something


def read_table(
    path: Path,
    columns: Columns,
    required: Sequence[str],
    remedy: str = "Mend the header.",
    long: Container[str] = (),
    either: Container[str] = (),
) -> list[Row]:
    """Read the rows under the first one that names the required columns.

    Of the rows left out, only titles and empty ones get no warning. Only the cells of `long` columns may have
    several lines. One of the columns `either` may be absent.
    """
    name_of = {_header_key(title): name for name, titles in columns.items() for title in titles}
    grids = candidate_grids(path, lambda title: _header_key(title) in name_of)
    headers, passed = _find_headers(grids, name_of, required, either)
    if len(headers) > 1:
        rivals = " and under ".join(header.grid_name for header in headers)
        raise PairspaceError(f"{path} has a table under {rivals}. Save the right one alone.")
    if not headers:
        wanted = ", ".join(columns[name][0] for name in required)
        widest = max((row.filled for row in passed), key=len, default=[])
        shown = some((repr(cell[:40]) for cell in widest), 8)
        has = f"Its widest row reads: {shown}" if widest else "It is empty"
        raise PairspaceError(f"{path} has no header with the columns {wanted}. {has}. {remedy}")
    header = headers[0]
    for name in columns:
        titles = [repr(title) for title, meaning in zip(header.titles, header.meanings, strict=True) if meaning == name]
        if len(titles) > 1:
            raise PairspaceError(f"{path}: {' and '.join(titles)} could each be the {name}. {remedy}")

    notes: dict[str, list[int]] = defaultdict(list)  # each warning, and its rows
    for row in passed:
        if len(row.filled) < len(required):  # a title
            continue
        if row.grid_name == header.grid_name:
            notes["Rows above the header are not read"].append(row.number)
        elif "sheet" in row.grid_name:
            notes[f"Rows of {row.grid_name}, which lacks the header, are not read"].append(row.number)
    places = {name: place for place, name in enumerate(header.meanings) if name}
    rows = list(_rows(path, list(grids[header.grid_name]), header.titles, places, long, notes))
    for note, numbers in notes.items():
        log.warning(f"{path}, {'row' if len(numbers) == 1 else 'rows'} {some(numbers, 10)}: {note}.")
    return rows


def _find_headers(
    grids: Mapping[str, Grid], name_of: Mapping[str, str], required: Sequence[str], either: Container[str]
) -> tuple[list[_Header], list[_PassedRow]]:
    """Advance each grid to just past its header. Return the headers that are found, and the rows passed on the way."""
    headers = []
    passed: list[_PassedRow] = []
    errors = []
    for grid_name, grid in grids.items():
        try:
            for number, cells in islice(grid, _HEADER_WITHIN):
                meanings = [name_of.get(_header_key(cell)) for cell in cells]
                absent = [name for name in required if name not in meanings]
                if not absent or (len(absent) == 1 and absent[0] in either):
                    headers.append(_Header(grid_name, cells, meanings))
                    if len(cells) == 1 and "separator" in grid_name:  # one column is the same under every separator
                        return headers, passed
                    break
                passed.append(_PassedRow(grid_name, number, [cell for cell in cells if cell.strip()]))
        except PairspaceError as error:  # under a wrong separator, quotes may only seem open
            errors.append(error)
    if errors and len(errors) == len(grids):
        raise errors[0]
    return headers, passed


def _header_key(cell: str) -> str:
    return re.sub(r"[ _-]", "", name_key(cell))


def _rows(
    path: Path,
    grid: list[tuple[int, list[str]]],
    header: list[str],
    places: dict[str, int],
    long: Container[str],
    notes: dict[str, list[int]],
) -> Iterator[Row]:
    """Check the rows under the header, and yield the cells at `places`. Warnings are added to `notes`."""
    last = max(places.values())
    titles = [title.strip().casefold() for title in header]
    forms = _column_forms(grid, len(header))
    for number, cells in grid:
        joined = "".join(cells).strip()
        if not joined:
            continue
        if len(cells) <= last or (len(cells) > len(header) and _is_shifted(cells, len(header), last, forms)):
            raise PairspaceError(
                f"{path}, row {number} has {len(cells)} cells under a header of {len(header)}: {str(cells)[:200]}. "
                "Give it one for each column, with quotes around any that holds the separator, or delete the row."
            )
        if all(cells[place].strip(' "\ufeff').casefold() == titles[place] for place in places.values()):
            notes["A row that repeats the header is passed over"].append(number)
            continue
        if "".join(cells[len(header) :]).strip():
            notes["The cells beyond the header are taken for part of a last column, which is not read"].append(number)
        if "\n" in joined and any(_holds_rows(cell.strip(), last) for cell in cells):
            notes["The lines of one cell look like rows, which are not read. Look for a stray quote"].append(number)
        row = {name: _unguarded(cells[place].strip()) for name, place in places.items()}
        for name, cell in row.items():
            if name in _LABELS and _LIST.match(cell):
                row[name] = _one_label(cell, f"{path}, row {number}: the {name}")
            elif isinstance(cells[places[name]], Unusable) or ("\n" in cell and name not in long):
                raise PairspaceError(
                    f"{path}, row {number}: the {name} is {cell[:40]!r}, which is not one line of text or a "
                    "number. Type it as text, and look for a stray quote."
                )
        yield Row(number, row)


def _holds_rows(cell: str, least: int) -> bool:
    """Whether a cell has the `least` separators of a row for each line break, or on one of its inner lines."""
    counts = [max(map(line.count, SEPARATORS)) for line in cell.split("\n")]
    needed = (len(counts) - 1) * least
    return 0 < needed <= sum(counts) or max(counts[1:-1], default=0) >= least


def _form(cell: str) -> str:
    """A cell with every number made alike."""
    return re.sub(r"\d+", "0", cell.strip())


def _column_forms(grid: list[tuple[int, list[str]]], width: int) -> list[set[str]]:
    """The forms of each column's cells in the rows of the right width. Only a table with longer rows needs them."""
    if all(len(cells) <= width for _, cells in grid):
        return []
    regular = [cells for _, cells in grid if len(cells) == width]
    return [{_form(cell) for cell in set(column)} for column in zip(*regular, strict=True)]


def _is_shifted(cells: list[str], width: int, last: int, forms: list[set[str]]) -> bool:
    """Whether a long row's extra separators may lie at or before `last`, the last column that is read.

    Each column is tried as their place. The likeliest leaves most other cells with a form that their column has.
    """
    # Whether each column has a known form, with the row aligned at its start and at its end.
    before = [_form(cell) in known for cell, known in zip(cells, forms, strict=False)]
    after = [_form(cell) in known for cell, known in zip(cells[-width:], forms, strict=False)]
    fits = [sum(before[:place]) + sum(after[place + 1 :]) for place in range(width)]
    if not "".join(cells[width:]).strip():  # separators at the end of a line are common, and get the benefit of doubt
        return max(fits[: last + 1]) > sum(before)
    return max(fits[: last + 1]) >= max(fits[last + 1 :], default=0)


def _one_label(cell: str, subject: str) -> str:
    """The label in a list or an object, as JSON, Python, R or a database writes one."""
    try:
        labels = _json_labels(parse_json(cell, subject))
    except (PairspaceError, RecursionError):
        quoted = re.findall(r"""(["'])(.*?)\1(:(?! True))?""", cell)
        labels = {label for _, label, is_key in quoted if not is_key}
        if not labels:  # {dry,wet} is a list, and [odd] is a label
            labels = set(re.split(r", *", cell[1:-1])) if "," in cell else {cell}
    if len(labels) > 1:
        raise PairspaceError(f"{subject} has several labels: {some(map(repr, sorted(labels)))}. Keep one.")
    return "".join(labels)


def _json_labels(value: Any) -> set[str]:
    """All the labels within a JSON value."""
    if isinstance(value, dict):  # {"choices": ["dry"]}, or {"dry": true}
        value = [key if item is True else item for key, item in value.items()]
    if isinstance(value, list):
        return set().union(*map(_json_labels, value))
    return {str(value)} if value else set()


def parse_number(text: str, where: str) -> float:
    """Parse a finite number, with a decimal point or a decimal comma."""
    plain = name_key(text).replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", plain):
        raise PairspaceError(f"{where}: the comma in {text!r} could mark decimals or thousands. Use a decimal point.")
    if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", plain):
        number = float(plain.replace(",", "."))
        if math.isfinite(number):
            return number
    raise PairspaceError(f"{where}: {text!r} is not a finite number. Write it as in -0.25, or leave it empty.")


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV. A cell that a spreadsheet would run gets a ' in front, which `read_table` takes off."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(map(_guarded, row))
    return text.getvalue()


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, csv_text(header, rows))


def _guarded(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
