"""Streaming word vectors from word2vec, GloVe and fastText files, keeping only the words asked for."""

import codecs
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, first_line
from pairspace.progress import progress

_NOT_VECTORS = {
    b"PK\x03\x04": "a zip archive. Unpack it, and give the file inside",
    (793712314).to_bytes(4, "little"): "a fastText model. Give its .vec file",
    codecs.BOM_UTF16_LE: "UTF-16 text. Save it as UTF-8",
    codecs.BOM_UTF16_BE: "UTF-16 text. Save it as UTF-8",
}
_JOINERS = bytes.maketrans(b".- ", b"___")
Entry = tuple[int, bytes, bytes]  # line or entry number, word, its vector unparsed


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """`wanted` holds lower-case words, with _ in phrases. Another spelling serves if the file lacks that one."""
    if not path.is_file():
        raise PairspaceError(f"There is no file of word vectors at {path}. Check the path.")
    keys = {key.encode(): key for key in wanted}
    found: dict[str, np.ndarray] = {}
    exact: set[str] = set()
    with path.open("rb") as raw, progress(f"Reading {path.name}", path.stat().st_size, "B") as bar:
        try:
            file: Any = io.BufferedReader(gzip.GzipFile(fileobj=raw)) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            entries, width, binary = _entries(path, file)
            for number, word, values in entries:
                word = word.removeprefix(b"/c/en/")
                lower = word.lower() if word.isascii() else word.decode(errors="replace").lower().encode()
                key = keys.get(lower.translate(_JOINERS))
                if key and key not in exact and (key not in found or word in keys):
                    found[key] = _parse(values, width, binary, f"{path}, {'entry' if binary else 'line'} {number}")
                    exact |= {key} if word in keys else set()
                if not number % 4096:
                    bar.update(raw.tell() - bar.n)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise PairspaceError(
                f"{path} is cut short or damaged ({first_line(error)}). Delete it and get it again."
            ) from error
    return found


def _entries(path: Path, file: io.BufferedReader) -> tuple[Iterator[Entry], int, bool]:
    """The entries, the width of a vector, and whether vectors are binary."""
    for start, problem in _NOT_VECTORS.items():
        if file.peek(4).startswith(start):
            raise PairspaceError(f"{path} is {problem}.")
    first = file.readline(1 << 20).removeprefix(codecs.BOM_UTF8)
    header = re.fullmatch(rb"\s*(\d+)\s+(\d+)\s*", first)
    if header:
        count, width = int(header[1]), int(header[2])
        if re.search(rb"[^\s0-9eE.+-]", b"".join(file.peek(64).split(None, 1)[1:])[: min(32, 2 * width)]):
            return _counted(path, _binary_entries(file, width), count), width, True
        return _counted(path, _text_entries(path, file, width, 2), count), width, False
    width = len(first.split()) - 1
    if width < 2:
        raise PairspaceError(f"{path}, line 1 is not a word and its numbers. Give a word2vec, GloVe or fastText file.")
    _parse(first.split(None, 1)[1], width, False, f"{path}, line 1")
    return _text_entries(path, itertools.chain([first], file), width, 1), width, False


def _text_entries(path: Path, lines: Iterator[bytes], width: int, start: int) -> Iterator[Entry]:
    for number, line in enumerate(lines, start):
        line = line.strip()
        if line.count(b" ") == width and b"\t" not in line:  # nearly every line, and far quicker than splitting
            word, _, values = line.partition(b" ")
            yield number, word, values
        elif line:
            parts = line.split()  # some words of GloVe have spaces in them
            if len(parts) <= width:
                raise PairspaceError(
                    f"{path}, line {number} has too few numbers for a vector of {width}. Get the file again."
                )
            yield number, b" ".join(parts[:-width]), b" ".join(parts[-width:])


def _binary_entries(file: io.BufferedReader, width: int) -> Iterator[Entry]:
    buffer, place = b"", 0
    for number in itertools.count(1):
        while (space := buffer.find(b" ", place)) < 0 or len(buffer) <= space + 4 * width:
            block = file.read(1 << 20)
            if not block:
                return
            buffer, place = buffer[place:] + block, 0
        word, place = buffer[place:space].lstrip(b"\n"), space + 1 + 4 * width
        yield number, word, buffer[space + 1 : place]


def _counted(path: Path, entries: Iterator[Entry], stated: int) -> Iterator[Entry]:
    count = 0
    for entry in entries:
        count += 1
        yield entry
    if count != stated:
        raise PairspaceError(
            f"{path} has {count:,} vectors, and its first line says {stated:,}. Get it again, or mend that line."
        )


def _parse(values: bytes, width: int, binary: bool, where: str) -> np.ndarray:
    try:
        vector = (
            np.frombuffer(values, "<f4").astype(float) if binary else np.array([float(part) for part in values.split()])
        )
    except ValueError:
        vector = np.empty(0)
    if len(vector) != width or not np.isfinite(vector).all():
        raise PairspaceError(f"{where} is not a word and {width} finite numbers. Mend it, or get the file again.")
    return vector
