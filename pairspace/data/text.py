"""Text files as editors and spreadsheets save them."""

import codecs
import logging
import unicodedata
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.limits import require_within

log = logging.getLogger(__name__)

_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type ASCII
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path) -> str:
    """UTF-8, or what a byte-order mark says, or else Windows-1252 with a warning."""
    require_within("bytes of text", path.stat().st_size, path, "Check that it is the right file.")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    for attempt in (encoding, "cp1252"):
        try:
            text = raw.decode(attempt)
        except UnicodeDecodeError:
            continue
        if "\0" in text:
            break
        if attempt != encoding:
            log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If accents look wrong, save it as UTF-8.")
        return text.removesuffix("\x1a")
    raise PairspaceError(f"{path} is not text in a known encoding. Save it as UTF-8.")


def tidy(name: str) -> str:
    """A name with single spaces, no invisible marks, and one spelling of each accent."""
    return unicodedata.normalize("NFC", " ".join(name.replace("\u200b", "").replace("\ufeff", "").split()))


def name_key(name: str) -> str:
    """What two spellings of one label have in common."""
    return tidy(name).translate(_FULL_WIDTH).casefold()
