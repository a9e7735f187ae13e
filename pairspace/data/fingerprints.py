"""Telling image files apart by their bytes."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from pairspace.cores import core_count, ordered_map
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, first_line
from pairspace.progress import progress

NOT_AN_IMAGE = "not a JPEG, PNG, WebP, TIFF, BMP or GIF image"
_SIGNATURES = (b"\xff\xd8", b"\x89PNG", b"RIFF", b"II", b"MM", b"BM", b"GIF8")
_FILES_PER_TASK = 64


class UnreadablePhoto(PairspaceError):
    """Its message is the reason alone, since callers list many photos together."""


def fingerprint(path: Path) -> str:
    """The SHA-256 of an image file. Sizes and dates can stay the same when a photo changes."""
    try:
        with path.open("rb", buffering=0) as file:
            block = file.read(1 << 16)
            if not block.startswith(_SIGNATURES):
                raise UnreadablePhoto(NOT_AN_IMAGE if block else "an empty file")
            digest = hashlib.sha256(block)
            while block := file.read(1 << 16):
                digest.update(block)
    except FileNotFoundError:
        raise UnreadablePhoto("missing") from None
    except OSError as error:
        raise UnreadablePhoto(error.strerror or first_line(error)) from error
    return digest.hexdigest()


def fingerprint_all(
    dataset: Dataset, decode: Callable[[Path], object] | None = None
) -> tuple[list[str], dict[int, str]]:
    """Each file's hash, or "", and the rows that cannot be read with the reason. `decode` is a further test."""
    fingerprints, problems = [""] * len(dataset), {}

    def work(start: int) -> int:
        images = dataset.images[start : start + _FILES_PER_TASK]
        for row, image in enumerate(images, start):
            try:
                fingerprints[row] = fingerprint(dataset.root / image)
                if decode:
                    decode(dataset.root / image)
            except UnreadablePhoto as error:
                problems[row] = str(error)
        return len(images)

    threads = core_count() if decode else min(core_count(), 2)  # for hashing alone, more only fight for the GIL
    with progress("Checking files", len(dataset), "img") as bar:
        for count in ordered_map(work, range(0, len(dataset), _FILES_PER_TASK), threads):
            bar.update(count)
    return fingerprints, problems
