"""Streaming word vectors from word2vec, GloVe and fastText files, keeping only the words asked for."""

import codecs
import logging
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.storage.limits import require_within
from pairspace.storage.unpacking import unpacked

log = logging.getLogger(__name__)

_NOT_VECTORS = {
    ((793712314).to_bytes(4, "little"),): "a fastText model. Give its .vec file",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "UTF-16 text. Save it as UTF-8",
}
_JOINERS = str.maketrans(".- ", "___")
Entry = tuple[int, bytes, bytes]  # line number, word, its vector unparsed


def read_vectors(path: Path, wanted: Collection[str]) -> dict[str, np.ndarray]:
    """`wanted` holds lower-case words, with _ in phrases. Another spelling serves if the file lacks that one."""
    blocks = unpacked(path)
    start = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
    if not start.strip():
        raise PairspaceError(f"{path} is empty. Get it again.")
    for marks, problem in _NOT_VECTORS.items():
        if start.startswith(marks):
            raise PairspaceError(f"{path} is {problem}.")
    if header := re.match(rb"\s*(\d{1,12})[ \t]+(\d{1,6})[ \t]*(?:\r\n?|\n)", start):
        start, width = start[header.end() :], int(header[2])
    else:
        first = b"".join(start.lstrip().splitlines()[:1]).split()[1:]
        width = len(_parse(b" ".join(first), max(len(first), 2), False, f"{path}, line 1"))
    binary = bool(header and re.search(rb"[^\s0-9eE.+-]", b"".join(start.split(None, 1)[1:])[: min(32, 2 * width)]))
    found: dict[str, tuple[str, np.ndarray]] = {}
    count = 0
    for number, spelling, values in _entries(path, chain([start], blocks), width, binary, 2 if header else 1):
        word, count = unicodedata.normalize("NFC", spelling.decode(errors="replace").removeprefix("/c/en/")), count + 1
        if (key := word.lower().translate(_JOINERS)) in wanted:
            vector = _parse(values, width, binary, f"{path}, line {number}")
            if key not in found or word == key != found[key][0]:
                found[key] = word, vector
            elif word == found[key][0] and (vector != found[key][1]).any():
                log.warning(f"{path}, line {number} gives {word!r} a second vector. The first is used.")
    if header and count != (stated := int(header[1])):
        raise PairspaceError(f"{path} has {count:,} vectors, and its first line says {stated:,}. Get it again.")
    return {key: vector for key, (_, vector) in found.items()}


def _entries(path: Path, blocks: Iterable[bytes], width: int, binary: bool, number: int) -> Iterator[Entry]:
    rest, entry = b"", re.compile(rb"\n?([^ ]*) (.{%d})|(.+)" % (4 * width), re.DOTALL)
    for block in chain(blocks, [] if binary else [b"\n", b"\n"]):
        if binary:  # the third group takes what is left at the end of a block
            parts = entry.findall(rest + block)
            rest = parts.pop()[2] if parts and parts[-1][2] else b""
        else:
            *parts, rest = (rest + block).splitlines(keepends=True) or [b""]
        require_within("bytes in one entry", len(rest), path)
        require_within("rows", number + len(parts), path)
        for line, part in enumerate(parts, number):
            if binary:
                yield line, part[0], part[1]
            elif (part := part.strip()).count(b" ") == width and b"\t" not in part:  # far quicker than splitting
                word, _, values = part.partition(b" ")
                yield line, word, values
            elif part:
                if len(words := part.split()) <= width:  # there may be more: some words of GloVe have spaces in them
                    raise PairspaceError(
                        f"{path}, line {line} has too few numbers for a vector of {width}. Get it again."
                    )
                yield line, b" ".join(words[:-width]), b" ".join(words[-width:])
        number += len(parts)


def _parse(values: bytes, width: int, binary: bool, where: str) -> np.ndarray:
    with suppress(ValueError):
        vector = np.array(np.frombuffer(values, "<f4") if binary else [*map(float, values.split())], float)
        if len(vector) == width and np.isfinite(vector).all():
            return vector
    raise PairspaceError(f"{where} is not a word and {width} finite numbers. Give a word2vec, GloVe or fastText file.")
