"""A table file as rows of text cells, whatever its format."""

import csv
import io
import json
import re
import warnings
from bisect import bisect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pairspace.data.readers.text import SEPARATORS, parse_json, read_text
from pairspace.errors import PairspaceError
from pairspace.runtime.extras import import_extra
from pairspace.storage.limits import LIMITS, require_plausible, require_within
from pairspace.storage.opening import ZIP, first_bytes, reading, zip_members

Grid = Iterator[tuple[int, list[str]]]  # each row's line or row number, counting from 1, and its cells

csv.field_size_limit(LIMITS["bytes of text"])  # labelling tools put whole masks in a cell


class Unusable(str):
    """A cell that is neither text nor a number, such as a date. It is an error only in a column that is read."""


def readings(path: Path, is_read: Callable[[str], bool]) -> dict[str, Grid]:
    """Each way in which the file could be a grid: a workbook's sheets, or a text under each separator."""
    with reading(path, "is not a whole .xlsx workbook", "Unpack it if it is an archive, or save it as .xlsx or CSV."):
        start = first_bytes(path)
        if start.startswith(ZIP) and len(parts := zip_members(path)) != 1:
            require_within("bytes of text", sum(parts.values()), f"Unpacked, {path}")
            return _sheets(path)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise PairspaceError(f"{path} is an old or an encrypted Excel file. Save it as a plain .xlsx, or as CSV.")
    if start.startswith((b"PAR1\x15", b"ARROW1\0")):
        return {"its columns": _columns(path, "Parquet" if start.startswith(b"P") else "Feather", is_read)}
    text = read_text(path)
    if re.match(r"(\s*(```|//).*\n)?\s*(\[\s*)?\{", text):  # after a fence or a comment, to be named as the fault
        return {"JSON": _records(path, text)}
    lines = [*io.StringIO(text, newline=None), "\n"]  # so that a quote left open in the last row spans lines too
    return {f"the separator {separator!r}": _delimited(path, lines, separator) for separator in SEPARATORS}


def _delimited(path: Path, lines: list[str], separator: str) -> Grid:
    reader, start = csv.reader(lines, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            if reader.line_num > start:  # only here can a loose quote swallow rows, so only here must quotes be exact
                own = (line.replace(" ", "") for line in lines[start - 1 : reader.line_num])
                list(csv.reader(own, delimiter=separator, strict=True))
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        raise PairspaceError(f"{path}, row {start} has a quote that is never closed. Close or remove it.") from None


def _records(path: Path, text: str) -> Grid:
    """JSON Lines, or one JSON list, under a header of all the keys."""
    if text.lstrip().startswith("["):
        records = list(enumerate(parse_json(text, str(path)), 1))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = [(number, parse_json(line, f"{path}, line {number}")) for number, line in lines if line.strip()]
    for number, record in records:
        if not isinstance(record, dict):
            raise PairspaceError(f"{path}, row {number} is not a JSON object. Give each row as {{name: value, ...}}.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    require_within("cells", len(records) * len(keys), path)
    yield 0, keys
    yield from ((number, [_text(record.get(key)) for key in keys]) for number, record in records)


def _columns(path: Path, kind: str, is_read: Callable[[str], bool]) -> Grid:
    """Columns that are not read stay on the disk, since they may hold whole photos."""
    arrow = import_extra("pyarrow.dataset", "parquet", f"Reading the {kind} file {path.name}")
    with reading(path, f"is not a whole {kind} file"):
        table, number, size = arrow.dataset(path, format=kind.lower()), 0, 0
        require_within("rows", table.count_rows(), path)
        yield 0, (names := table.schema.names)
        for batch in table.to_batches(columns=list(filter(is_read, names)), batch_size=1024, use_threads=False):
            require_plausible(path, size := size + batch.nbytes)
            for record in batch.to_pylist():
                yield (number := number + 1), [_text(record.get(name, "unread")) for name in names]


def _sheets(path: Path) -> dict[str, Grid]:
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading the workbook {path.name}")
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # about styles, of no concern here
        book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
        return {f"the sheet {sheet.title!r}": _sheet_rows(path, sheet) for sheet in book.worksheets}


def _sheet_rows(path: Path, sheet: Any) -> Grid:
    """The rows and columns that hold something. openpyxl's sheets would build every cell between them too."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    rows: dict[int, dict[int, str]] = {}

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> None:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            text, formula = _text(cell.value), element.findtext(FORMULA_TAG)
            if cell.data_type == "e" or (not text and formula is not None and cell.data_type != "str"):
                text = Unusable(text or f"={formula}")  # an error, or a formula that was never worked out
            elif cell.data_type == "n" and text.isdigit() and re.fullmatch("0+", cell.number_format):
                text = text.zfill(len(cell.number_format))
            if text.strip():
                rows.setdefault(cell.row, {})[cell.column] = text

    with sheet._get_source() as source:
        parser = Parser(source, sheet._shared_strings, data_only=True, date_formats=sheet.parent._date_formats)
        for _ in parser.parse():
            pass
    numbers, columns = sorted(rows), sorted(set().union(*rows.values()))
    require_within("cells", len(numbers) * len(columns), path, "Delete what lies outside the table.")
    for span in parser.merged_cells.mergeCell if parser.merged_cells else ():
        for number in numbers[bisect(numbers, span.min_row) : bisect(numbers, span.max_row)]:
            rows[number][span.min_col] = rows.get(span.min_row, {}).get(span.min_col, "")  # it stands for each row
    return ((number, [rows[number].get(column, "") for column in columns]) for number in numbers)


def _text(value: Any) -> str:
    if isinstance(value, str | None) or value != value:
        return value if isinstance(value, str) else ""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as the `datasets` library stores a photo
        return value["path"] or Unusable("a photo's bytes")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value).removesuffix(".0") if isinstance(value, int | float) else Unusable(value)
