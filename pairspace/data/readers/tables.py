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

from pairspace.data.readers.grids import Unusable, readings
from pairspace.data.readers.text import SEPARATORS, name_key, parse_json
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


def read_table(
    path: Path,
    columns: Columns,
    required: Sequence[str],
    remedy: str = "Mend the header.",
    long: Container[str] = (),
    either: Container[str] = (),
) -> list[Row]:
    """The rows under the first one that names the required columns. Of those left out, only titles and empty ones
    get no warning. Only the cells of `long` columns may have several lines. One of the columns `either` may be absent.
    """
    names = {_header_key(title): name for name, titles in columns.items() for title in titles}
    grids, found, errors, passed = readings(path, lambda title: _header_key(title) in names), {}, [], []
    for reading, grid in grids.items():
        try:
            for number, header in islice(grid, _HEADER_WITHIN):
                meanings = [names.get(_header_key(title)) for title in header]
                absent = [name for name in required if name not in meanings]
                if not absent or (len(absent) == 1 and absent[0] in either):
                    found[reading] = grid, header, meanings
                    break
                passed.append((reading, number, [cell for cell in header if cell.strip()]))
        except PairspaceError as error:  # under a wrong separator, quotes may only seem open
            errors.append(error)
    if len(errors) == len(grids) > 0:
        raise errors[0]
    if len(found) > 1:
        raise PairspaceError(f"{path} has a table under {' and under '.join(found)}. Save the right one alone.")
    if not found:
        wanted, widest = [columns[name][0] for name in required], max((it[2] for it in passed), key=len, default=[])
        has = f"Its widest row reads: {some((repr(cell[:40]) for cell in widest), 8)}" if widest else "It is empty"
        raise PairspaceError(f"{path} has no header with the columns {', '.join(wanted)}. {has}. {remedy}")
    ((grid, header, meanings),) = found.values()
    for name in columns:
        if len(rivals := [repr(title) for title, it in zip(header, meanings, strict=True) if it == name]) > 1:
            raise PairspaceError(f"{path}: {' and '.join(rivals)} could each be the {name}. {remedy}")
    notes: dict[str, list[int]] = defaultdict(list)  # each warning, and its rows
    for reading, number, filled in passed:
        if len(filled) >= len(required) and (reading in found or "sheet" in reading):
            place = "above the header" if reading in found else f"of {reading}, which lacks the header,"
            notes[f"Rows {place} are not read"].append(number)
    places = {name: place for place, name in enumerate(meanings) if name}
    rows = list(_rows(path, list(grid), header, places, long, notes))
    for note, numbers in notes.items():
        log.warning(f"{path}, {'row' if len(numbers) == 1 else 'rows'} {some(numbers, 10)}: {note}.")
    return rows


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
    last, titles = max(places.values()), [title.strip().casefold() for title in header]
    regular = (cells for _, cells in grid if len(cells) == len(header))
    ragged = any(len(cells) > len(header) for _, cells in grid)
    forms = [set(map(_form, set(column))) for column in zip(*regular, strict=True)] if ragged else []
    for number, cells in grid:
        if not (joined := "".join(cells).strip()):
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
    """Whether it has the `least` separators of a row for each line break, or on one of its inner lines."""
    counts = [max(map(line.count, SEPARATORS)) for line in cell.split("\n")]
    return 0 < (len(counts) - 1) * least <= sum(counts) or max(counts[1:-1], default=0) >= least


def _form(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())


def _is_shifted(cells: list[str], width: int, last: int, forms: list[set[str]]) -> bool:
    """Whether a long row's extra separators may lie at or before `last`, the last column that is read.

    Each column is tried as their place. The likeliest leaves most other cells with a form that their column has.
    """
    before, after = (
        [_form(it) in known for it, known in zip(part, forms, strict=False)] for part in (cells, cells[-width:])
    )
    fits = [sum(before[:place]) + sum(after[place + 1 :]) for place in range(width)]
    if not "".join(cells[width:]).strip():  # separators at the end of a line are common, and get the benefit of doubt
        return max(fits[: last + 1]) > sum(before)
    return max(fits[: last + 1]) >= max(fits[last + 1 :], default=0)


def _one_label(cell: str, subject: str) -> str:
    """The label in a list or an object, as JSON, Python, R or a database writes one."""

    def leaves(value: Any) -> set[str]:
        if isinstance(value, dict):  # {"choices": ["dry"]}, or {"dry": true}
            value = [key if each is True else each for key, each in value.items()]
        return set().union(*map(leaves, value)) if isinstance(value, list) else {str(value)} if value else set()

    try:
        labels = leaves(parse_json(cell, subject))
    except (PairspaceError, RecursionError):
        quoted = re.findall(r"""(["'])(.*?)\1(:(?! True))?""", cell)
        labels = {label for _, label, is_key in quoted if not is_key}
        labels = labels or {*re.split(r", *", cell[1:-1] if "," in cell else cell)}
    if len(labels) > 1:
        raise PairspaceError(f"{subject} has several labels: {some(map(repr, sorted(labels)))}. Keep one.")
    return "".join(labels)


def parse_number(text: str, where: str) -> float:
    """A finite number, with a decimal point or a decimal comma."""
    plain = name_key(text).replace("−", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", plain):
        raise PairspaceError(f"{where}: the comma in {text!r} could mark decimals or thousands. Use a decimal point.")
    if re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", plain):
        number = float(plain.replace(",", "."))
        if math.isfinite(number):
            return number
    raise PairspaceError(f"{where}: {text!r} is not a finite number. Write it as in -0.25, or leave it empty.")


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
