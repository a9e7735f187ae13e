"""Tables as people save them. Every cell stays text, so that `007` survives."""

import ast
import csv
import io
import math
import re
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any
from warnings import catch_warnings

import numpy as np

from pairspace.data.sheets import HEADER_WITHIN, INSIDE, UNUSABLE, Rows, read_sheets
from pairspace.data.text import FULL_WIDTH, GARBLED, WHY_GARBLED, name_key, parse_json
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import write_text

if TYPE_CHECKING:
    from pandas import DataFrame, Series

Columns = Mapping[str, Sequence[str]]  # our name for a column -> the headers that may stand for it
STATE_HEADERS = ("state", "attr", "attribute", "states", "attributes", "adjective")
OBJECT_HEADERS = ("object", "obj", "objects", "noun")
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n", "?", "-"}
_LABELS = ("state", "object", "label", "split", "group")
_FORMULA = re.compile(r"['\s]*[=+@-]")
_NOT_PLAIN = re.compile("[^ -&(-9;-~]")  # a cell that is guarded, unusable, garbled or a photo has such a character


def read_table(
    path: Path,
    columns: Columns,
    required: Sequence[str],
    remedy: str = "Mend the header.",
    long: Container[str] = (),
    either: Container[str] = (),
    missing: Collection[str] | None = ("",),
) -> "DataFrame":
    """Read the rows under the first one that names the required columns. The frame's index has their numbers.

    Only the cells of `long` columns may have several lines. One of the columns `either` may be absent, unless the
    table has an unknown one. `missing` spells an empty cell, and "" among them makes a label of every other word.
    It is None for a table that --missing does not apply to.
    """
    from pandas import DataFrame  # slow to import

    name_of = {_header_key(title): name for name, titles in columns.items() for title in titles}
    sheets = read_sheets(path, lambda title: _header_key(title) in name_of)
    tops = {sheet: top for sheet, rows in sheets.items() for top in _headers(rows, name_of, required, either)[:1]}
    if not tops:
        raise _no_header(path, max(sheets.values(), key=len), [columns[name][0] for name in required], remedy)
    if len(tops) > 1:
        raise PairspaceError(f"{path} has a table in the sheets {some(map(repr, tops))}. Save the right one alone.")
    ((sheet, top),) = tops.items()
    rows = sheets[sheet]
    header = rows.pop(top)
    places: dict[str, int] = {}
    for place, title in enumerate(header):
        name = name_of.get(_header_key(title))
        if name and places.setdefault(name, place) != place:
            raise PairspaceError(f"{path}: {header[places[name]]!r} and {title!r} could each be the {name}. {remedy}")

    sheets[sheet] = {number: rows.pop(number) for number in range(top) if number in rows}
    for title, outside in sheets.items():
        for number in _like_data(outside, rows, header, places.values()):
            where = "above the header" if title == sheet else f"in the sheet {title!r}, which has no header"
            raise PairspaceError(f"{path}, row {number} looks like data, but is {where}. Move it, or delete it.")
    _require_widths(path, rows, len(header), max(places.values()))
    _drop_headers(path, rows, places, name_of)

    blank = None if missing is None else set(map(name_key, missing))
    table = {}
    for name, place in places.items():
        texts = list(map(str.strip, map(itemgetter(place), rows.values())))
        if name in _LABELS or any(blank or ()) or _NOT_PLAIN.search("".join(texts)):
            meanings = {}
            for text in dict.fromkeys(texts):
                try:
                    meanings[text] = _meaning(text, name, name in long, blank)
                except PairspaceError as error:
                    raise PairspaceError(f"{path}, row {list(rows)[texts.index(text)]}: the {name} {error}") from None
            texts = [meanings[text] for text in texts]
        table[name] = texts
    return DataFrame(table, np.fromiter(rows, int), dtype=object)


def read_numbers(path: Path, cells: "Series") -> np.ndarray:
    """The numbers in a column of `read_table`, with NaN where a cell is empty."""
    numbers = np.fromiter(map(_number, cells.tolist()), float)
    unparsed = cells[~np.isfinite(numbers)]
    for row, text in unparsed[unparsed != ""].items():
        fault = "has a comma that could mark decimals or thousands" if "," in text else "is not a finite number"
        raise PairspaceError(f"{path}, row {row}: {text!r} {fault}. Write it as in -0.25, or leave it empty.")
    return numbers


def _number(text: str) -> float:
    """Parse a number with a decimal point or a decimal comma. Anything else, such as 1,234, is NaN."""
    if "," in text or not text.isascii():
        text = text.translate(FULL_WIDTH).replace("−", "-")
        if not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            text = text.replace(",", ".")
    try:
        return math.nan if "_" in text else float(text)
    except ValueError:
        return math.nan


@lru_cache(maxsize=1 << 16)
def _header_key(cell: str) -> str:
    return re.sub('[ _"-]', "", name_key(cell))


def _headers(rows: Rows, name_of: Mapping[str, str], required: Sequence[str], either: Container[str]) -> list[int]:
    """The numbers of the first rows that name the required columns."""
    found = []
    for number, titles in islice(rows.items(), HEADER_WITHIN):
        names = {name_of.get(_header_key(title)) for title in titles if title.strip()}
        absent = [name for name in required if name not in names]
        if not absent or (len(absent) == 1 and absent[0] in either and None not in names):
            found.append(number)
    return found


def _no_header(path: Path, rows: Rows, wanted: Sequence[str], remedy: str) -> PairspaceError:
    """The error for a table that lacks some of the wanted columns."""
    start = f"{path} has no header with the columns {', '.join(wanted)}."
    if not rows:
        return PairspaceError(f"{start} It is empty. {remedy}")
    top = max(islice(rows, HEADER_WITHIN), key=lambda number: sum(map(bool, rows[number])))
    titles = rows[top]
    columns = zip(*(cells for number, cells in rows.items() if number > top), strict=False)
    values = [set(map(name_key, set(column))) - {"", "0", "0.0", "false"} for column in columns]
    flags = [title.strip() for title, on in zip(titles, values, strict=False) if on and on <= {"1", "1.0", "true", "x"}]
    if len(flags) > 1:
        return PairspaceError(
            f"{start} It is one-hot, with a column for each label: {some(map(repr, flags))}. Make one column of the "
            "states' names and one of the objects', as pandas does with table[those_columns].idxmax(axis=1)."
        )
    shown = some((repr(title[:40]) for title in titles if title.strip()), 12)
    return PairspaceError(f"{start} Its widest row reads: {shown}. {remedy}")


def _like_data(outside: Rows, table: Rows, header: Sequence[str], places: Collection[int]) -> Iterator[int]:
    """Yield the rows outside a table that have the like of its cells in two columns, or in one if they are as wide."""

    def forms(cells: Sequence[str]) -> set[tuple[int, str]]:
        """Each filled cell's place and its form, in which all numbers are alike, and all files of one type."""
        return {(place, re.sub(r"^.*(?=\.\w+$)|\d+", "0", cell[-200:])) for place, cell in enumerate(cells) if cell}

    known = {form for cells in islice(table.values(), 1000) for form in forms(cells) if form[0] in places}
    anywhere = {form for _, form in known}
    width = max(len(forms(header)), 2)
    for number, cells in islice(outside.items(), 1000):
        own = forms(cells)
        is_full = len(own) == width and (width == 2 or any(form in anywhere for _, form in own))
        if is_full or len(own & known) >= min(len(places), 2):
            yield number


def _require_widths(path: Path, rows: Rows, width: int, last: int) -> None:
    """Refuse a row that ends before `last`, the last column that is read, or that goes on beyond the header."""
    widest = max(width, min(map(len, rows.values()), default=0))  # a separator may end every row
    for number, cells in rows.items():
        if len(cells) != width and (not last < len(cells) <= widest or any(cells[width:])):
            raise PairspaceError(
                f"{path}, row {number} has {len(cells)} cells under a header of {width}: {str(cells)[:200]}. "
                "Give it one for each column, in quotes if it holds the separator."
            )


def _drop_headers(path: Path, rows: Rows, places: Mapping[str, int], name_of: Mapping[str, str]) -> None:
    """Drop the headers that joined files leave among the rows. One with its columns in another order is refused."""
    place = places.get("object", min(places.values()))  # a column with few values is the quickest to search
    titles = {cell for cell in {cells[place] for cells in rows.values()} if _header_key(cell) in name_of}
    for number in [number for number, cells in rows.items() if cells[place] in titles]:
        names = [name_of.get(_header_key(rows[number][place])) for place in places.values()]
        if names == list(places):
            del rows[number]
        elif set(names) == set(places):
            raise PairspaceError(f"{path}, row {number} is a header in another order. Give all rows one order.")


def _meaning(text: str, name: str, is_long: bool, blank: set[str] | None) -> str:
    """What a cell in the named column stands for."""
    if text.startswith((UNUSABLE, "data:image/")):
        raise PairspaceError(f"is {text[1:] if text[0] == UNUSABLE else INSIDE}.")
    if text.startswith("'") and _needs_guard(text):
        return text[1:]
    if GARBLED.search(text) and not is_long:
        raise PairspaceError(f"is garbled: {text[:40]!r}. {WHY_GARBLED}. If it is meant so, put a ' in front of it.")
    if name in _LABELS and (labels := _listed_labels(text)) is not None:
        if len(labels) > 1:
            raise PairspaceError(f"has several labels: {some(map(repr, sorted(labels)))}. Keep one.")
        text = "".join(labels)
    if "\n" in text and not is_long:
        raise PairspaceError(f"is {text[:40]!r}, which is not one line. Look for a stray quote.")
    key = name_key(text)
    if key in (blank or ()) or (key in MISSING and name == "group"):
        return ""
    if key in MISSING and name in ("state", "object") and "" not in (blank or ()):
        flags = f"pass --missing {text!r}", "pass --missing ''"
        if_empty, if_label = ("empty it", "put a ' in front of it") if blank is None else flags
        raise PairspaceError(f"is {text!r}. If that means missing, {if_empty}. If it is a label, {if_label}.")
    return text


def _listed_labels(cell: str) -> set[str] | None:
    """The labels in a cell that is from end to end a list or an object of JSON, Python or R, and otherwise None."""
    if not re.match(r"[\[{]|(c|array)?\(", cell):
        return None
    with suppress(PairspaceError, RecursionError):
        return _labels_within(parse_json(cell, "A cell"))
    literal = re.sub(r"^c|^array|, dtype=\S+(?=\)$)", "", re.sub(r"(?<=\w')\s+(?=')", ",", cell))  # NumPy has no commas
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        value = ast.literal_eval(literal)
        return _labels_within(value) if isinstance(value, list | tuple | set | dict) else None
    return None


def _labels_within(value: Any) -> set[str]:
    if isinstance(value, dict):  # {"choices": ["dry"]}, or {"dry": true}
        value = [key if item is True else item for key, item in value.items() if item is not False]
    if isinstance(value, list | tuple | set):
        return set().union(*map(_labels_within, value))
    return set() if value in (None, "") else {str(value)}


@lru_cache(maxsize=1 << 16)
def _needs_guard(text: str) -> bool:
    """Whether a spreadsheet would run this text, or `read_table` take it for a list, an empty cell or garbled."""
    bare = text.lstrip("'")
    return (
        bool(_FORMULA.match(text) or GARBLED.search(text))
        or name_key(bare) in MISSING
        or _listed_labels(bare) is not None
    )


def csv_text(
    header: Sequence[str], rows: Iterable[Sequence[object]], needs_guard: Callable[[str], object] = _FORMULA.match
) -> str:
    """Format rows as CSV. A cell that a spreadsheet would run gets a ' in front, which `read_table` takes off."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(f"'{cell}" if isinstance(cell, str) and needs_guard(cell) else cell for cell in row)
    return text.getvalue()


def table_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV that `read_table` reads back the same."""
    return csv_text(header, rows, _needs_guard)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    write_text(path, table_text(header, rows))
