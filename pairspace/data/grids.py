"""A table file as rows of text cells, whatever its format."""

import csv
import datetime
import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairspace.data.text import read_text
from pairspace.errors import PairspaceError, first_line
from pairspace.extras import import_extra
from pairspace.limits import require_within

Grid = Iterator[tuple[int, list[str]]]  # each row's line or row number, counting from 1, and its cells
_SEPARATORS = ",;\t|"


def readings(path: Path) -> dict[str, Grid]:
    """Each way in which the file could be a grid: a workbook's sheets, or a text under each separator."""
    with path.open("rb") as file:
        start = file.read(4)
    if start == b"PK\x03\x04":
        return _sheets(path)
    if start == b"\xd0\xcf\x11\xe0":
        raise PairspaceError(f"{path} is an old or an encrypted Excel file. Save it as a plain .xlsx, or as CSV.")
    text = read_text(path)
    if re.match(r"\s*(\[\s*)?\{", text):
        return {"JSON": _records(path, text)}
    return {f"the separator {separator!r}": _delimited(path, text, separator) for separator in _SEPARATORS}


def _delimited(path: Path, text: str, separator: str) -> Grid:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise PairspaceError(f"{path}, row {start}: {error}. Look for a quote that is never closed.") from None


def _records(path: Path, text: str) -> Grid:
    """JSON Lines, or one JSON list, under a header of all the keys. Numbers keep their spelling."""

    def parse(part: str, first_line_number: int) -> Any:
        try:
            return json.loads(part, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            line = first_line_number + error.lineno - 1
            raise PairspaceError(f"{path}, line {line} is not valid JSON: {error.msg}. Mend that line.") from None

    if text.lstrip().startswith("["):
        records = list(enumerate(parse(text, 1), 1))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = [(number, parse(line.strip(), number)) for number, line in lines if line.strip()]
    for number, record in records:
        if not isinstance(record, dict):
            raise PairspaceError(f"{path}, row {number} is not a JSON object. Give each row as {{name: value, ...}}.")
    keys = list(dict.fromkeys(key for _, record in records for key in record))
    yield 0, keys
    for number, record in records:
        values = (record.get(key) for key in keys)
        yield (
            number,
            [value if isinstance(value, str) else "" if value is None else Unusable(value) for value in values],
        )


class Unusable(str):
    """A cell that is neither text nor a number, such as a date. It is an error only in a column that is read."""


def _sheets(path: Path) -> dict[str, Grid]:
    openpyxl, size = import_extra("openpyxl", "xlsx", f"Reading {path.name}"), 0
    with suppress(zipfile.BadZipFile, NotImplementedError, ValueError), zipfile.ZipFile(path) as parts:
        size = sum(part.file_size for part in parts.infolist())
    require_within("bytes of text", size, f"Unpacked, {path}", "Check that it is the right file.")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles, which are of no concern here
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(path.read_bytes()), data_only=only) for only in (True, False)
            )
    except Exception as error:  # a damaged workbook can raise nearly anything
        raise PairspaceError(
            f"{path} is not a whole .xlsx workbook ({first_line(error)}). "
            "Unpack it if it is an archive, or save it again."
        ) from error
    return {f"the sheet {sheet.title!r}": _sheet_rows(sheet, formulas[sheet.title]) for sheet in values.worksheets}


def _sheet_rows(sheet: Any, formulas: Any) -> Grid:
    cells_in_use = sheet.max_row * sheet.max_column
    require_within("cells", cells_in_use, f"The sheet {sheet.title!r}", "Delete what lies outside the table.")
    anchors = {  # a cell that is merged downwards stands for each of its rows
        (row, span.min_col): sheet.cell(span.min_row, span.min_col)
        for span in sheet.merged_cells.ranges
        for row in range(span.min_row, span.max_row + 1)
    }
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = (anchors.get((number, column), cell) for column, cell in enumerate(row, 1))
        yield number, [_cell_text(cell, formulas.cell(cell.row, cell.column).value) for cell in cells]


def _cell_text(cell: Any, formula: Any) -> str:
    """The cell as the spreadsheet shows it."""
    value = cell.value
    if value is None:
        return "" if formula is None else Unusable(formula)  # a formula that was never worked out
    if cell.data_type == "e" or isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return Unusable(value)
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 0)
    return str(value)
