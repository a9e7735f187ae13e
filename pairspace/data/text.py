"""Decoding a user's file as text: whole, as JSON, or as rows of cells in any format of table."""

import csv
import io
import json
import logging
import re
import unicodedata
import warnings
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.runtime.extras import import_extra
from pairspace.storage.compression import unpacked
from pairspace.storage.inputs import LIMITS, ZIP, first_bytes, reading, require_plausible, require_within, zip_members

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type ASCII
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_END_OF_FILE = "\x1a"  # as DOS programs mark it

Grid = Iterator[tuple[int, list[str]]]  # each row's line or row number, counting from 1, and its cells

csv.field_size_limit(LIMITS["bytes of text"])  # labelling tools put whole masks in a cell


class Unusable(str):
    """A cell that is neither text nor a number, such as a date. It is an error only in a column that is read."""


def read_text(path: Path) -> str:
    """Read Unicode in any of its encodings, or else Windows-1252 with a warning. The file may be compressed."""
    import chardet

    size = _measure(path)
    raw = b"".join(unpacked(path))
    with reading(path, "is not text in a known encoding", "Save it as plain UTF-8 text."):
        sample = raw.removesuffix(_END_OF_FILE.encode())
        encoding = chardet.detect(sample, max_bytes=size + 1, include_encodings=_ENCODINGS)["encoding"]
        text = raw.decode(encoding) if encoding else ""
        if not encoding or "\0" in text:
            raise ValueError("it holds NUL or other control characters")
    if "1252" in encoding and not raw.isascii():
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If accents look wrong, save it as UTF-8.")
    return text.removesuffix(_END_OF_FILE)


def _measure(path: Path) -> int:
    """Return a text's unpacked size, and refuse one beyond the limits before it takes any memory."""
    size = lines = cells = 0
    for block in unpacked(path):
        size += len(block)
        lines += _most(block, "\r\n")
        cells += _most(block, SEPARATORS)
        require_within("bytes of text", max(size, path.stat().st_size), path)
        require_within("rows", lines, path)
        require_within("cells", cells, path)
    return size


def _most(block: bytes, marks: str) -> int:
    """The count of the commonest mark. NumPy counts several times faster than `bytes.count`."""
    codes = np.frombuffer(block, np.uint8)
    return max(int(np.count_nonzero(codes == mark)) for mark in marks.encode())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) < len(pairs):
        repeated, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {repeated!r} is given twice")
    return entries


_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
)


def parse_json(text: str, subject: str) -> Any:
    """Parse JSON so that numbers keep their spelling, and no repeated key hides another."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if "\n" not in text.strip():  # a line number would say nothing, so the text is quoted
            reason = f"{getattr(error, 'msg', error)}, in {text.strip()[:40]!r}"
        raise PairspaceError(f"{subject} is not valid JSON: {reason}. Mend that.") from None


def tidy(name: str) -> str:
    """Give a name single spaces, no invisible marks, and one spelling of each accent."""
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """What two spellings of one label have in common."""
    return tidy(name).translate(_FULL_WIDTH).casefold()


def candidate_grids(path: Path, is_read: Callable[[str], bool]) -> dict[str, Grid]:
    """Each way in which the file could be a grid: a workbook's sheets, or a text under each separator."""
    with reading(path, "is not a whole .xlsx workbook", "Unpack it if it is an archive, or save it as .xlsx or CSV."):
        start = first_bytes(path)
        if start.startswith(ZIP):
            parts = zip_members(path)
            if len(parts) != 1:  # else it is one zipped text
                require_within("bytes of text", sum(parts.values()), f"Unpacked, {path}")
                return _sheets(path)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise PairspaceError(f"{path} is an old or an encrypted Excel file. Save it as a plain .xlsx, or as CSV.")
    if start.startswith(b"PAR1\x15"):
        return {"its columns": _columns(path, "Parquet", is_read)}
    if start.startswith(b"ARROW1\0"):
        return {"its columns": _columns(path, "Feather", is_read)}
    text = read_text(path)
    if re.match(r"(\s*(```|//).*\n)?\s*(\[\s*)?\{", text):  # after a fence or a comment, to be named as the fault
        return {"JSON": _records(path, text)}
    lines = [*io.StringIO(text, newline=None), "\n"]  # so that a quote left open in the last row spans lines too
    return {f"the separator {separator!r}": _delimited(path, lines, separator) for separator in SEPARATORS}


def _delimited(path: Path, lines: list[str], separator: str) -> Grid:
    """Yield the rows of CSV under one separator."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for cells in reader:
            if reader.line_num > start:  # only here can a loose quote swallow rows, so only here must quotes be exact
                row_lines = (line.replace(" ", "") for line in lines[start - 1 : reader.line_num])
                list(csv.reader(row_lines, delimiter=separator, strict=True))
            yield start, cells
            start = reader.line_num + 1
    except csv.Error:
        raise PairspaceError(f"{path}, row {start} has a quote that is never closed. Close or remove it.") from None


def _records(path: Path, text: str) -> Grid:
    """Yield the rows of JSON Lines, or of one JSON list, under a header of all the keys."""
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
    for number, record in records:
        yield number, [_text(record.get(key)) for key in keys]


def _columns(path: Path, kind: str, is_read: Callable[[str], bool]) -> Grid:
    """Yield the rows of an Arrow file. Columns that are not read stay on the disk, since they may hold whole photos."""
    arrow = import_extra("pyarrow.dataset", "parquet", f"Reading the {kind} file {path.name}")
    with reading(path, f"is not a whole {kind} file"):
        table = arrow.dataset(path, format=kind.lower())
        require_within("rows", table.count_rows(), path)
        names = table.schema.names
        yield 0, names
        wanted = [name for name in names if is_read(name)]
        number = size = 0
        for batch in table.to_batches(columns=wanted, batch_size=1024, use_threads=False):
            size += batch.nbytes
            require_plausible(path, size)
            for record in batch.to_pylist():
                number += 1
                yield number, [_text(record.get(name, "unread")) for name in names]


def _sheets(path: Path) -> dict[str, Grid]:
    openpyxl = import_extra("openpyxl", "xlsx", f"Reading the workbook {path.name}")
    with warnings.catch_warnings(action="ignore"), path.open("rb") as file:  # about styles, of no concern here
        book = openpyxl.load_workbook(file, read_only=True, keep_links=False)
        return {f"the sheet {sheet.title!r}": _sheet_rows(path, sheet) for sheet in book.worksheets}


def _sheet_rows(path: Path, sheet: Any) -> Grid:
    """Read the rows and columns that hold something. openpyxl's sheets would build every cell between them too."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    rows: dict[int, dict[int, str]] = {}

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> None:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            text = _text(cell.value)
            formula = element.findtext(FORMULA_TAG)
            is_error = cell.data_type == "e"
            never_computed = not text and formula is not None and cell.data_type != "str"
            if is_error or never_computed:
                text = Unusable(text or f"={formula}")
            elif cell.data_type == "n" and text.isdigit() and re.fullmatch("0+", cell.number_format):
                text = text.zfill(len(cell.number_format))  # 7 is shown as 007
            if text.strip():
                rows.setdefault(cell.row, {})[cell.column] = text

    with sheet._get_source() as source:
        parser = Parser(source, sheet._shared_strings, data_only=True, date_formats=sheet.parent._date_formats)
        for _ in parser.parse():
            pass
    numbers = sorted(rows)
    columns = sorted(set().union(*rows.values()))
    require_within("cells", len(numbers) * len(columns), path, "Delete what lies outside the table.")
    if parser.merged_cells:
        for span in parser.merged_cells.mergeCell:  # a merged cell stands for each of its rows
            merged_text = rows.get(span.min_row, {}).get(span.min_col, "")
            for number in numbers[bisect(numbers, span.min_row) : bisect(numbers, span.max_row)]:
                rows[number][span.min_col] = merged_text
    return ((number, [rows[number].get(column, "") for column in columns]) for number in numbers)


def _text(value: Any) -> str:
    """The text of a typed cell."""
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN differs from itself
        return ""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:  # as the `datasets` library stores a photo
        return value["path"] or Unusable("a photo's bytes")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, int | float):
        return str(value).removesuffix(".0")
    return Unusable(value)
