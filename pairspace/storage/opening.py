"""Opening a user's file, which may be damaged, or not yet fetched by the tool that versions it."""

import errno
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pairspace.errors import PairspaceError, first_line
from pairspace.storage.limits import require_plausible

ZIP = b"PK\x03\x04"
_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOENT)
_POINTERS = {rb"version https://git-lfs": "git lfs pull", rb"[./]*(git)?/annex/objects/": "git annex get"}


def first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def as_given(path: str | os.PathLike[str]) -> Path:
    """An absolute path that keeps its last name, which says more than a link's target in some tool's store."""
    return Path(path).resolve() if Path(path).is_dir() else Path(path).parent.resolve() / Path(path).name


def why_absent(path: Path) -> str | None:
    """What stands at `path` in place of its content, if that is not there."""
    if path.exists():
        start = first_bytes(path) if path.is_file() else b""
        return next((f"only a pointer; run `{it}`" for mark, it in _POINTERS.items() if re.match(mark, start)), None)
    if path.is_symlink():
        return f"a link to {path.readlink()}, which is missing; fetch that, as `git annex get` or `dvc pull` does"
    return "missing; run `dvc pull`" if any(Path(f"{it}.dvc").exists() for it in (path, *path.parents)) else "missing"


@contextmanager
def reading(path: Path, fault: str = "cannot be read", remedy: str = "Get it again.") -> Iterator[None]:
    """Whatever a library raises inside, as a damaged file can make it, becomes a message about the file."""
    if reason := why_absent(path):
        raise PairspaceError(f"{path} is {'not there. Check the path' if reason == 'missing' else reason}.")
    try:
        yield
    except Exception as error:
        if isinstance(error, PairspaceError) or getattr(error, "errno", None) in _OF_THE_MACHINE:
            raise
        raise PairspaceError(f"{path} {fault}: {first_line(error).rstrip('.')}. {remedy}") from error


def zip_members(path: Path) -> dict[str, int]:
    """Each file's unpacked size, or nothing if this is no whole zip archive."""
    sizes = {}
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        sizes = {it.filename: it.file_size for it in archive.infolist() if not it.is_dir()}
    require_plausible(path, sum(sizes.values()))
    return {name: size for name, size in sizes.items() if not name.startswith("__MACOSX/")}
