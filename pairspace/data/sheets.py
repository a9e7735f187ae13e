"""The cells of a file as text, in any format of table."""

import csv
import io
import json
import re
import warnings
import zipfile
from bisect import bisect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pairspace.data.text import SEPARATORS, parse_json, read_text
from pairspace.errors import PairspaceError
from pairspace.runtime.extras import import_extra
from pairspace.storage.inputs import LIMITS, first_bytes, reading, require_plausible, require_within, zip_members

Rows = dict[int, Sequence[str]]  # the cells of each row that is not empty, by its number in the file
HEADER_WITHIN = 30  # rows
UNUSABLE = "\uffff"  # starts a cell that is neither text nor a number, and is followed by what is wrong with it
INSIDE = "a photo that is stored inside the table. Save the photos as files, and list their paths"
_ARROW = {b"PAR1": "Parquet", b"ARRO": "Feather"}

csv.field_size_limit(LIMITS["bytes of text"])  # labelling tools put whole masks in a cell


def read_sheets(path: Path, is_read: Callable[[str], bool]) -> dict[str, Rows]:
    """The rows of each sheet of a workbook. Any other file is one sheet. `is_read` knows the titles of columns."""
    with reading(path, "is not a whole table", "Save it again, as CSV or .xlsx."):
        start = first_bytes(path)
        members = zip_members(path)
        if "xl/workbook.xml" in members:
            require_within("bytes of text", sum(members.values()), f"Unpacked, {path}")
            return _sheets(path)
        if re.match(rb"\x80[\x02-\x05]", start) or any(name.endswith("/data.pkl") for name in members):
            raise PairspaceError(f"{path} is a torch file or a pickle. Save it as a CSV table with named columns.")
        if start.startswith(b"\xd0\xcf\x11\xe0"):
            raise PairspaceError(f"{path} is an old or an encrypted Excel file. Save it as a plain .xlsx, or as CSV.")
        if start[:4] in _ARROW:
            return {"": _columns(path, _ARROW[start[:4]], is_read)}
        text = read_text(path)
        lines = [*io.StringIO(text, newline=None), "\n"]  # so that a quote left open in the last row spans lines too
        if re.match(r"(\s*(```|//).*\n)?\s*(\[\s*)?\{", text):  # after a fence or a comment, to be named as the fault
            return {"": _records(path, text, lines)}
        return {"": _delimited(path, lines, is_read)}


def _delimited(path: Path, lines: list[str], is_read: Callable[[str], bool]) -> Rows:
    """Parse CSV under the separator that gives some line the most known titles.

    pandas would not tell a short row from empty cells, nor say which rows two stray quotes have swallowed.
    """
    titles = {
        mark: [sum(map(is_read, line.split(mark, 9999))) for line in lines[:HEADER_WITHIN]] for mark in SEPARATORS
    }
    separator = max(titles, key=lambda mark: max(titles[mark]))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows: Rows = {}
    start = 1
    for cells in reader:
        if reader.line_num > start and _hides_rows(lines[start - 1 : reader.line_num], cells, separator):
            raise PairspaceError(
                f"{path}, row {start} has a quote that is never closed, or only after lines that look like rows. "
                "Remove the stray quote, or put that cell on one line."
            )
        if "".join(cells).strip():
            rows[start] = tuple(cells)  # the garbage collector passes over tuples of text
        start = reader.line_num + 1
    return rows


def _hides_rows(source: list[str], cells: list[str], separator: str) -> bool:
    """Whether a row of several lines has loose quotes, or a cell with nearly a row's separators for each line break."""
    try:
        list(csv.reader((line.replace(" ", "") for line in source), delimiter=separator, strict=True))
    except csv.Error:
        return True
    least = max(len(cells) - 2, 2)
    return any(0 < least * len(re.findall(r"\n\s*", cell)) <= cell.count(separator) for cell in cells)


def _records(path: Path, text: str, lines: list[str]) -> Rows:
    """Parse JSON Lines, or one JSON list, under a header of all the keys."""
    if text.lstrip().startswith("["):
        records = dict(enumerate(parse_json(text, str(path)), 1))
    else:
        records = {at: parse_json(line, f"{path}, line {at}") for at, line in enumerate(lines, 1) if line.strip()}
    for number, record in records.items():
        if not isinstance(record, dict):
            raise PairspaceError(f"{path}, row {number} is not a JSON object. Give each row as {{name: value, ...}}.")
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    require_within("cells", len(records) * len(keys), path)
    rows = {number: [_text(record.get(key), path) for key in keys] for number, record in records.items() if record}
    return {0: keys, **rows}


def _columns(path: Path, kind: str, is_read: Callable[[str], bool]) -> Rows:
    """Read an Arrow file. Columns that are not read stay on the disk, since they may hold whole photos."""
    arrow = import_extra("pyarrow.dataset", "parquet", f"Reading the {kind} file {path.name}")
    table = arrow.dataset(path, format=kind.lower())
    require_within("rows", table.count_rows(), path)
    names = table.schema.names
    rows = [names]
    size = 0
    for batch in table.to_batches(columns=list(filter(is_read, names)), batch_size=1024, use_threads=False):
        for record in batch.to_pylist():
            rows.append([_text(record.get(name), path) for name in names])
            size += sum(map(len, rows[-1]))
        require_plausible(path, size)
    return dict(enumerate(rows))


def _sheets(path: Path) -> dict[str, Rows]:
    """Read the rows and the columns of each sheet that hold something."""
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading the workbook {path.name}")
    sheets: dict[str, Rows] = {}
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # about styles, of no concern here
        for sheet in openpyxl.load_workbook(file, read_only=True, keep_links=False).worksheets:
            cells = _filled_cells(sheet)
            if any(cell.data_type == "f" for cell in cells.values()):  # a formula gives way to its result, if any
                cells |= _filled_cells(openpyxl.load_workbook(file, read_only=True, data_only=True)[sheet.title])
            texts = {place: text for place, cell in cells.items() if (text := _shown(cell, path)).strip()}
            rows = sorted({row for row, _ in texts})
            columns = sorted({column for _, column in texts})
            require_within("cells", len(rows) * len(columns), path, "Delete what lies outside the table.")
            for left, top, _, bottom in map(openpyxl.utils.range_boundaries, _merged_ranges(path, sheet.title)):
                for row in rows[bisect(rows, top) : bisect(rows, bottom)]:  # a merged cell stands for each of its rows
                    texts[row, left] = texts.get((top, left), "")
            sheets[sheet.title] = {row: [texts.get((row, column), "") for column in columns] for row in rows}
    return sheets


def _filled_cells(sheet: Any) -> dict[tuple[int, int], Any]:
    sheet.reset_dimensions()  # the size that a file states may be wrong
    cells = (cell for row in sheet.iter_rows(max_row=LIMITS["rows"]) for cell in row)
    return {(cell.row, cell.column): cell for cell in cells if cell.value is not None or cell.data_type == "str"}


def _merged_ranges(path: Path, title: str) -> list[str]:
    """A sheet's merged ranges, such as B2:B9. openpyxl tells them only after it has built every cell in them."""
    with zipfile.ZipFile(path) as book:
        sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind(".//{*}sheet")
        attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == title)
        link_id = next(value for key, value in attributes.items() if key.endswith("}id"))
        links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
        part = next(link.attrib["Target"] for link in links if link.get("Id") == link_id)
        xml = book.read(f"xl/{part.removeprefix('/xl/')}")
    return [cells.decode() for cells in re.findall(rb'<(?:\w+:)?mergeCell ref="([\w:]+)"', xml)]


def _shown(cell: Any, path: Path) -> str:
    """The text that a workbook shows in a cell."""
    if cell.data_type in ("e", "f"):
        return f"{UNUSABLE}{cell.value!r}, a formula with no result. Type it as text"
    text = _text(cell.value, path)
    if cell.data_type == "n" and text.isdigit() and re.fullmatch("0+", cell.number_format):
        return text.zfill(len(cell.number_format))  # 7 is shown as 007
    return re.sub("_x00[01][A-F]_", "\n", text)  # Excel's escape for a carriage return and its like


def _text(value: Any, path: Path) -> str:
    """The text of a typed cell in the table at `path`."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN differs from itself
        return ""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as the `datasets` library stores a photo
        is_file = value["path"] and (not value["bytes"] or (path.parent / value["path"]).is_file())
        return value["path"] if is_file else UNUSABLE + INSIDE
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    return UNUSABLE + (INSIDE if isinstance(value, bytes) else f"{value}, which is not text. Type it as text")
