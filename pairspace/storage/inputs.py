"""Opening a user's file, which may be too large, damaged, or not yet fetched by the tool that versions it."""

import errno
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pairspace.errors import PairspaceError, first_line

# The largest inputs that are taken. Each is far above real use, and is checked before the work that it guards.
LIMITS = {
    "states": 100_000,
    "objects": 100_000,
    "pairs": 100_000_000,
    "pixels": 500_000_000,  # of a photo
    "bytes of text": 2_000_000_000,  # in a table or a list, unpacked
    "rows": 20_000_000,  # of a table, a list or a file of word vectors
    "cells": 200_000_000,  # of a table
    "bytes in one entry": 1_000_000,  # of a file of word vectors
    "times its own size when unpacked": 250,  # a compressed file of over a megabyte; a smaller one counts as that
}

# These are faults of the machine, and say nothing of a file's content.
_SYSTEM_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOENT)
# How a pointer file starts, and the command that fetches its content.
_POINTERS = {rb"version https://git-lfs": "git lfs pull", rb"[./]*(git)?/annex/objects/": "git annex get"}


def require_within(limit: str, count: int, subject: object, remedy: str = "Check that it is the right file.") -> None:
    """Refuse a count that is above the named entry of LIMITS."""
    if count > LIMITS[limit]:
        raise PairspaceError(f"{subject} has at least {count:,} {limit}, and the limit is {LIMITS[limit]:,}. {remedy}")


def require_plausible(packed: Path, unpacked_bytes: int) -> None:
    """Refuse a compressed file that unpacks to far more than real data does."""
    ratio = unpacked_bytes // max(packed.stat().st_size, 10**6)
    require_within("times its own size when unpacked", ratio, packed)


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def as_given(path: str | os.PathLike[str]) -> Path:
    """Make a path absolute, but keep a file's own name, which says more than a link's target in some tool's store."""
    path = Path(path)
    if path.is_dir():
        return path.resolve()
    return path.parent.resolve() / path.name


def why_absent(path: Path) -> str | None:
    """Say what stands at `path` in place of its content, or return None if the content is there."""
    if path.is_file():
        start = first_bytes(path)
        for mark, command in _POINTERS.items():
            if re.match(mark, start):
                return f"only a pointer; run `{command}`"
    if path.exists():
        return None
    if path.is_symlink():
        return f"a link to {path.readlink()}, which is missing; fetch that, as `git annex get` or `dvc pull` does"
    if any(Path(f"{tracked}.dvc").exists() for tracked in (path, *path.parents)):
        return "missing; run `dvc pull`"
    return "missing"


@contextmanager
def reading(path: Path, fault: str = "cannot be read", remedy: str = "Get it again.") -> Iterator[None]:
    """Turn whatever a library raises on a damaged file into a message about that file."""
    reason = why_absent(path)
    if reason == "missing":
        raise PairspaceError(f"{path} is not there. Check the path.")
    if reason:
        raise PairspaceError(f"{path} is {reason}.")
    try:
        yield
    except Exception as error:
        if isinstance(error, PairspaceError) or getattr(error, "errno", None) in _SYSTEM_ERRORS:
            raise
        raise PairspaceError(f"{path} {fault}: {first_line(error).rstrip('.')}. {remedy}") from error


def zip_members(path: Path) -> dict[str, int]:
    """The unpacked size of each file in a zip archive. Anything but a whole archive has no members."""
    sizes = {}
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        sizes = {member.filename: member.file_size for member in archive.infolist() if not member.is_dir()}
    require_plausible(path, sum(sizes.values()))
    return {name: size for name, size in sizes.items() if not name.startswith("__MACOSX/")}
