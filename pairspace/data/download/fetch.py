"""Downloading one file, with progress, retries and resumption."""

import logging
import re
import time
from contextlib import suppress
from pathlib import Path

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.progress import progress
from pairspace.storage.opening import first_bytes

log = logging.getLogger(__name__)

PAUSES = (1, 3, 9)  # seconds before each retry
_LONGEST_PAUSE = 600  # seconds, of those that a server asks for
_OVERLAP = 1 << 20  # bytes
_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}


def fetch(url: str, target: Path, remedy: str) -> Path:
    """Download `url` unless `target` exists. `remedy` tells the user how to do without the link."""
    import requests
    import urllib3

    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    part, tag = (target.with_name(target.name + ending) for ending in (".part", ".part.tag"))
    failures = 0  # since the download last got further
    furthest = _size(part)
    while True:
        asked = 0.0
        try:
            _continue_download(url, part, tag)
            tag.unlink(missing_ok=True)
            if not re.match(rb"(?i)\s*<(!doctype|html|\?xml)", first_bytes(part)):
                return part.replace(target)
            part.unlink()
            problem, lasting = "the server answered with a web page", True
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            problem, lasting = first_line(Exception(*error.args[:1])), False  # the rest repeat the first
            if isinstance(error, requests.HTTPError) and (reply := error.response) is not None:
                problem, lasting = f"HTTP {reply.status_code} {reply.reason}", reply.status_code not in _WORTH_RETRYING
                with suppress(urllib3.exceptions.InvalidHeader):
                    asked = urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
        if asked > _LONGEST_PAUSE:
            raise PairspaceError(f"{url} is busy ({problem}). Try again in {asked / 60:.0f} minutes. {remedy}")
        if _size(part) > furthest:
            failures, furthest = 0, _size(part)
        if lasting or failures == len(PAUSES):
            raise PairspaceError(
                f"{url} could not be downloaded: {problem}. You may be offline, or the link dead. {remedy}"
            )
        pause = max(PAUSES[failures], asked)
        failures += 1
        log.warning(f"Downloading {url} failed ({problem}). Trying again in {pause:.0f} s.")
        time.sleep(pause)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _continue_download(url: str, part: Path, tag: Path) -> None:
    """`tag` holds the server's name for the version in `part`. Without one, the part's end is fetched and compared."""
    import requests

    held = _size(part)
    version = tag.read_text("latin-1") if tag.exists() else ""
    start = held if version else max(held // 2, held - _OVERLAP)
    resuming = {"Range": f"bytes={start}-"} | ({"If-Range": version} if version else {}) if start else {}
    with requests.get(url, headers={"Accept-Encoding": "identity", **resuming}, stream=True, timeout=30) as reply:
        span = re.fullmatch(rf"bytes {start}-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        served = re.sub("^W/.*", "", reply.headers.get("ETag", "")) or reply.headers.get("Last-Modified", "")
        if reply.status_code in (206, 416):
            with part.open("a+b") as file:
                file.seek(start)
                same = served in ("", version) if version else file.read() == reply.raw.read(held - start)
                if not span or not same:
                    file.truncate(0)
                    raise requests.ConnectionError("what the server sent does not continue the part at hand")
        else:
            reply.raise_for_status()
            held = part.write_bytes(b"")
            tag.write_text(served, "latin-1")
        total = int(span[1]) if span else reply.raw.length_remaining
        with part.open("ab") as file, progress(part.stem, total, "B", held) as bar:
            while block := reply.raw.read1(1 << 20):
                bar.update(file.write(block))
    if total not in (None, part.stat().st_size):
        raise requests.ConnectionError(f"the reply ended after {part.stat().st_size:,} of {total:,} bytes")
