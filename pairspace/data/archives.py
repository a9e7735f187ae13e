"""Reading chosen members of zip and tar files. A member's name is never used as a destination."""

import errno
import shutil
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, cast

from pairspace.data.standard import leaves_folder
from pairspace.errors import PairspaceError, first_line
from pairspace.progress import progress

_OF_THE_MACHINE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOENT)
Opener = Callable[[], IO[bytes]]


def member_names(archive: Path) -> list[str]:
    with _reading(archive):
        return [name for name, _ in _members(archive)]


def unpack(archive: Path, destinations: Mapping[str, Path]) -> None:
    """Copy each named member to its destination."""
    for folder in {path.parent for path in destinations.values()}:
        folder.mkdir(parents=True, exist_ok=True)
    with _reading(archive), progress(f"Unpacking {archive.name}", len(destinations), "file") as bar:
        for name, open_member in _members(archive):
            if name in destinations:
                with open_member() as source, destinations[name].open("wb") as target:
                    shutil.copyfileobj(source, target)
                bar.update()


def _members(archive: Path) -> Iterator[tuple[str, Opener]]:
    """The regular files, in order."""
    if not tarfile.is_tarfile(archive):  # asked first, since a tar file that holds a zip passes for one
        with zipfile.ZipFile(archive) as zipped:
            for entry in zipped.infolist():
                _refuse_escape(archive, entry.filename, stat.S_ISLNK(entry.external_attr >> 16))
                if not entry.is_dir():
                    yield _zip_name(entry), partial(zipped.open, entry)
        return
    with tarfile.open(archive) as tarred:
        for member in tarred:
            _refuse_escape(archive, member.name, member.issym() or member.islnk())
            if member.isfile():
                yield member.name, cast(Opener, partial(tarred.extractfile, member))


def _zip_name(entry: zipfile.ZipInfo) -> str:
    """Many zip programs write UTF-8 names without the flag that says so."""
    if not entry.flag_bits & 0x800:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode("utf-8")
    return entry.filename


def _refuse_escape(archive: Path, name: str, is_link: bool) -> None:
    if is_link or leaves_folder(name):
        problem = "is a link" if is_link else "points outside the archive's folder"
        raise PairspaceError(f"{archive} is refused: its member {name!r} {problem}. Use the original archive.")


@contextmanager
def _reading(archive: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a damaged archive can raise nearly anything
        if isinstance(error, PairspaceError) or getattr(error, "errno", None) in _OF_THE_MACHINE:
            raise
        raise PairspaceError(
            f"{archive} is not a whole zip or tar archive ({first_line(error)}). Delete it and get it again."
        ) from error
