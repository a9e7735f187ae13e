"""Downloading one file, with progress, retries and resumption."""

import logging
import re
import time
from pathlib import Path
from typing import NamedTuple

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.progress import progress
from pairspace.storage.inputs import first_bytes

log = logging.getLogger(__name__)

PAUSES = (1, 3, 9)  # seconds before each retry
_LONGEST_PAUSE = 600  # seconds, of those that a server asks for
_OVERLAP = 1 << 20  # bytes that are fetched again, to compare them, where the server names no version
_WORTH_RETRYING = {408, 425, 429, 500, 502, 503, 504}


class _Failure(NamedTuple):
    problem: str
    lasting: bool = False  # whether a retry would fail alike
    retry_after: float = 0  # seconds that the server asks us to wait


def fetch(url: str, target: Path, remedy: str) -> Path:
    """Download `url` unless `target` exists. `remedy` tells the user how to do without the link."""
    if target.exists():
        return target
    target.parent.mkdir(parents=True, exist_ok=True)
    part = target.with_name(f"{target.name}.part")
    failures = 0  # since the download last got further
    furthest = _size(part)
    while failure := _attempt(url, part):
        if failure.retry_after > _LONGEST_PAUSE:
            minutes = failure.retry_after / 60
            raise PairspaceError(f"{url} is busy ({failure.problem}). Try again in {minutes:.0f} minutes. {remedy}")
        if _size(part) > furthest:
            furthest = _size(part)
            failures = 0
        if failure.lasting or failures == len(PAUSES):
            raise PairspaceError(
                f"{url} could not be downloaded: {failure.problem}. You may be offline, or the link dead. {remedy}"
            )
        pause = max(PAUSES[failures], failure.retry_after)
        failures += 1
        log.warning(f"Downloading {url} failed ({failure.problem}). Trying again in {pause:.0f} s.")
        time.sleep(pause)
    return part.replace(target)


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _attempt(url: str, part: Path) -> _Failure | None:
    """Try once to complete `part`, and return what went wrong."""
    import requests
    import urllib3

    tag = part.with_name(f"{part.name}.tag")
    try:
        _continue_download(url, part, tag)
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        if not isinstance(error, requests.HTTPError) or error.response is None:
            return _Failure(first_line(Exception(*error.args[:1])))  # the other arguments repeat the first
        reply = error.response
        try:
            retry_after = urllib3.Retry().parse_retry_after(reply.headers.get("Retry-After", "0"))
        except urllib3.exceptions.InvalidHeader:
            retry_after = 0
        lasting = reply.status_code not in _WORTH_RETRYING
        return _Failure(f"HTTP {reply.status_code} {reply.reason}", lasting, retry_after)
    tag.unlink(missing_ok=True)
    if re.match(rb"(?i)\s*<(!doctype|html|\?xml)", first_bytes(part)):
        part.unlink()
        return _Failure("the server answered with a web page", lasting=True)
    return None


def _continue_download(url: str, part: Path, tag: Path) -> None:
    """Append the rest of the file to `part`.

    `tag` holds the server's name for the version in `part`. Without one, the part's end is fetched and compared.
    """
    import requests

    held = _size(part)
    version = tag.read_text("latin-1") if tag.exists() else ""
    start = held if version else max(held // 2, held - _OVERLAP)
    headers = {"Accept-Encoding": "identity"}
    if start:
        headers["Range"] = f"bytes={start}-"
        if version:
            headers["If-Range"] = version

    with requests.get(url, headers=headers, stream=True, timeout=30) as reply:
        span = re.fullmatch(rf"bytes {start}-\d+/(\d+)", reply.headers.get("Content-Range", ""))
        served_version = reply.headers.get("ETag", "")
        if not served_version or served_version.startswith("W/"):  # a weak tag does not vouch for the bytes
            served_version = reply.headers.get("Last-Modified", "")
        if reply.status_code in (206, 416):  # a range, or a refusal of the range
            with part.open("a+b") as file:
                file.seek(start)
                same = served_version in ("", version) if version else file.read() == reply.raw.read(held - start)
                if not span or not same:
                    file.truncate(0)
                    raise requests.ConnectionError("what the server sent does not continue the part at hand")
        else:
            reply.raise_for_status()
            part.write_bytes(b"")
            held = 0
            tag.write_text(served_version, "latin-1")
        total = int(span[1]) if span else reply.raw.length_remaining
        with part.open("ab") as file, progress(part.stem, total, "B", held) as bar:
            while block := reply.raw.read1(1 << 20):
                file.write(block)
                bar.update(len(block))
    if total not in (None, part.stat().st_size):
        raise requests.ConnectionError(f"the reply ended after {part.stat().st_size:,} of {total:,} bytes")
