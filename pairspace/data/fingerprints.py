"""Telling image files apart by their bytes."""

import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.photo_files import UnreadablePhoto, black_and_white, opened, photo_format, unreadable
from pairspace.errors import some
from pairspace.runtime.cores import core_count, ordered_map
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

_FILES_PER_TASK = 64


def fingerprint(path: Path, dark: list[str] | None = None) -> str:
    """The SHA-256 of an image file. Sizes and dates can stay the same when a photo changes.

    A 16-bit photo whose values would fit in 14 bits is added to `dark`.
    """
    try:
        with path.open("rb", buffering=0) as file:
            digest = hashlib.sha256(start := file.read(1 << 16))
            kind = photo_format(path, start)
            while block := file.read(1 << 16):
                digest.update(block)
    except OSError as error:
        raise unreadable(path, error) from error
    if kind == "TIFF" or (kind == "PNG" and start[24:25] == b"\x10"):  # the byte that gives a PNG's depth
        with opened(path) as image:
            grey = image.mode.startswith(("I", "F"))
            black, white = black_and_white(image) if grey else (0, 65535)
            if white not in (65535, 1):
                digest.update(b"rescaled")  # release 0.1 misread these, and its rows must not pass for theirs
            if dark is not None and not black and (image.mode[0] == "I" or ";16" in str(getattr(image, "tile", ""))):
                values = np.asarray(image) if grey else np.asarray(image.convert("RGB")) * np.uint16(257)
                dark += [f"{path} ({values.min()} to {values.max()})"] * int(values.max() < white / 4)
    return digest.hexdigest()


def fingerprint_all(
    dataset: Dataset, decode: Callable[[Path], object] | None = None, warn: Callable[[str], None] = log.warning
) -> tuple[list[str], dict[int, str]]:
    """Each file's hash, or "", and the rows that cannot be read with the reason. `decode` is a further test."""
    fingerprints, problems = [""] * len(dataset), {}
    dark: list[str] = []

    def work(start: int) -> int:
        images = dataset.images[start : start + _FILES_PER_TASK]
        for row, image in enumerate(images, start):
            try:
                fingerprints[row] = fingerprint(dataset.root / image, dark)
                if decode:
                    decode(dataset.root / image)
            except UnreadablePhoto as error:
                problems[row] = str(error)
        return len(images)

    threads = core_count() if decode else min(core_count(), 2)  # for hashing alone, more only fight for the GIL
    with progress("Checking files", len(dataset), "img") as bar:
        for count in ordered_map(work, range(0, len(dataset), _FILES_PER_TASK), threads):
            bar.update(count)
    if dark:
        warn(
            f"16-bit photos that are read as nearly black, since 65535 is white: {len(dark):,}: {some(sorted(dark))}. "
            "If their values have 14 bits or fewer, scale them to the full range."
        )
    return fingerprints, problems
