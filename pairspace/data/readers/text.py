"""Text files as editors and spreadsheets save them."""

import json
import logging
import unicodedata
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.storage.limits import require_within
from pairspace.storage.opening import reading
from pairspace.storage.unpacking import unpacked

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type ASCII
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def read_text(path: Path) -> str:
    """Unicode in any of its encodings, or else Windows-1252 with a warning. The file may be compressed."""
    import chardet

    size = lines = cells = 0
    for block in unpacked(path):  # measured first, so that a refusal takes no memory
        size, lines, cells = size + len(block), lines + _most(block, "\r\n"), cells + _most(block, SEPARATORS)
        for limit, count in (("bytes of text", max(size, path.stat().st_size)), ("rows", lines), ("cells", cells)):
            require_within(limit, count, path)
    raw = b"".join(unpacked(path))
    with reading(path, "is not text in a known encoding", "Save it as plain UTF-8 text."):
        guess = chardet.detect(raw.removesuffix(b"\x1a"), max_bytes=size + 1, include_encodings=_ENCODINGS)
        if not (encoding := guess["encoding"]) or "\0" in (text := raw.decode(encoding)):
            raise ValueError("it holds NUL or other control characters")
    if "1252" in encoding and not raw.isascii():
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If accents look wrong, save it as UTF-8.")
    return text.removesuffix("\x1a")


def _most(block: bytes, marks: str) -> int:
    """The count of the commonest mark. NumPy counts several times faster than `bytes.count`."""
    return max(int(np.count_nonzero(np.frombuffer(block, np.uint8) == mark)) for mark in marks.encode())


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return entries


_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
)


def parse_json(text: str, subject: str) -> Any:
    """Numbers keep their spelling, and no repeated key hides another."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        reason = error if "\n" in text.strip() else f"{getattr(error, 'msg', error)}, in {text.strip()[:40]!r}"
        raise PairspaceError(f"{subject} is not valid JSON: {reason}. Mend that.") from None


def tidy(name: str) -> str:
    """A name with single spaces, no invisible marks, and one spelling of each accent."""
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """What two spellings of one label have in common."""
    return tidy(name).translate(_FULL_WIDTH).casefold()
