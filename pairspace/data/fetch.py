"""Downloading one file, with progress, retries and resumption."""

import http.client
import logging
import time
import urllib.error
import urllib.request
from pathlib import Path

from pairspace import __version__
from pairspace.errors import PairspaceError, first_line
from pairspace.progress import progress

log = logging.getLogger(__name__)

PAUSES = (1, 3, 9)  # seconds before each retry
_WORTH_RETRYING = {408, 416, 425, 429, 500, 502, 503, 504}


def fetch(url: str, target: Path, remedy: str) -> Path:
    """Download `url` unless `target` exists. `remedy` tells the user how to do without the link."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(target.name + ".part")
    for pause in (*PAUSES, None):
        try:
            _continue_download(url, part, target.name)
            return part.replace(target)
        except urllib.error.HTTPError as error:
            error.close()
            problem, lasting = f"HTTP {error.code} {error.reason}", error.code not in _WORTH_RETRYING
            if error.code == 416:  # what we hold does not fit the file now served
                part.unlink(missing_ok=True)
        except (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError) as error:
            problem, lasting = first_line(error), False
        except PairspaceError as error:
            problem, lasting = str(error), True
        if lasting or pause is None:
            break
        log.warning(f"Downloading {url} failed ({problem}). Trying again in {pause} s.")
        time.sleep(pause)
    raise PairspaceError(f"{url} could not be downloaded: {problem}. The link may be dead. {remedy}")


def _continue_download(url: str, part: Path, label: str) -> None:
    held = part.stat().st_size if part.exists() else 0
    headers = {"User-Agent": f"pairspace/{__version__}"} | ({"Range": f"bytes={held}-"} if held else {})
    with urllib.request.urlopen(urllib.request.Request(url, headers=headers), timeout=30) as response:
        held = held if response.status == 206 else 0
        if not held and response.peek(64).lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
            raise PairspaceError("the server answered with a web page")
        length = response.headers.get("Content-Length", "")
        total = held + int(length) if length.isdigit() else None
        with part.open("ab" if held else "wb") as file, progress(label, total, "B", held) as bar:
            while block := response.read1(1 << 20):
                bar.update(file.write(block))
    if total is not None and part.stat().st_size != total:
        raise ConnectionError(f"the connection closed after {part.stat().st_size:,} of {total:,} bytes")
