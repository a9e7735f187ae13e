"""A user's file as text or as JSON, and names in a tidy form."""

import json
import logging
import re
import unicodedata
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError
from pairspace.storage.compression import unpacked
from pairspace.storage.inputs import reading, require_within

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}  # as East Asian keyboards type ASCII
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# What Windows-1252 makes of a character of UTF-8, such as Ã©, or of a word in another script.
_SIGNS = bytes(range(0x80, 0xC0)).decode("cp1252", "ignore")
GARBLED = re.compile(f"[Â-ÅÎ-ÑØÙ][{_SIGNS}]|[à-ð](?!\xa0)[{_SIGNS}]{{2}}|[À-ÿ][À-ÿ{_SIGNS}]{{3}}")
WHY_GARBLED = "Its file has a stray byte that is not UTF-8, or is in another encoding. Save it again, all in UTF-8"


def read_text(path: Path) -> str:
    """Read Unicode in any of its encodings, or Windows-1252. The file may be compressed."""
    import chardet

    _require_limits(path)
    raw = b"".join(unpacked(path))
    with reading(path, "is not text in UTF-8, UTF-16 or Windows-1252", "Save it as plain UTF-8 text."):
        encoding = chardet.detect(raw, max_bytes=len(raw) + 1, include_encodings=_ENCODINGS)["encoding"]
        if not encoding or "\0" in (text := raw.decode(encoding)):
            raise ValueError("it holds NUL or other control characters")
    if "1252" in encoding and not raw.isascii():
        log.warning(f"{path} is not UTF-8, and is read as Windows-1252. If accents look wrong, save it as UTF-8.")
    return text


def _require_limits(path: Path) -> None:
    """Refuse a text that is beyond the limits before it takes any memory."""
    size = lines = cells = 0
    for block in unpacked(path):
        size += len(block)
        lines += max(map(block.count, b"\r\n"))
        cells += max(map(block.count, SEPARATORS.encode()))
        require_within("bytes of text", max(size, path.stat().st_size), path)
        require_within("rows", lines, path)
        require_within("cells", cells, path)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return entries


_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_without_repeats
)


def parse_json(text: str, subject: str) -> Any:
    """Parse JSON so that numbers keep their spelling, and no repeated key hides another."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError) as error:
        raise PairspaceError(f"{subject} is not valid JSON: {error}. It starts {text[:40]!r}. Mend that.") from None


def tidy(name: str) -> str:
    """Give a name single spaces, no invisible marks, and one spelling of each accent."""
    visible = name.replace("\u200b", "").replace("\ufeff", "")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


@lru_cache(maxsize=1 << 16)
def name_key(name: str) -> str:
    """A tidy name without its letter case."""
    return tidy(name).translate(FULL_WIDTH).casefold()


def shot_order(image: str) -> str:
    """A key that sorts photos' names as a camera numbers them, so that 9 comes before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), image)
