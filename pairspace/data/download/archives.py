"""Reading chosen members of zip and tar files. A member's name is never used as a destination."""

import logging
import shutil
import stat
import tarfile
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from pairspace.data.readers.standard import leaves_folder
from pairspace.errors import PairspaceError, some
from pairspace.runtime.progress import progress
from pairspace.storage.limits import require_plausible
from pairspace.storage.opening import reading

log = logging.getLogger(__name__)

_DAMAGED = "is not a whole zip or tar archive", "Delete it and get it again."


def member_names(archive: Path) -> list[str]:
    names, total = [], 0
    with reading(archive, *_DAMAGED):
        for name, size, is_link, _ in _members(archive):
            if is_link or leaves_folder(name):
                problem = "is a link" if is_link else "points outside the archive's folder"
                raise PairspaceError(f"{archive} is refused: its member {name!r} {problem}. Use the original archive.")
            require_plausible(archive, total := total + size + tarfile.BLOCKSIZE)
            names.append(name)
    return names


def unpack(archive: Path, destinations: Mapping[str, Path]) -> None:
    """Copy each named member to its destination."""
    copies: Counter[Path] = Counter()
    with reading(archive, *_DAMAGED), progress(f"Unpacking {archive.name}", len(destinations), "file") as bar:
        for name, _, _, open_member in _members(archive):
            if path := destinations.get(name):
                path.parent.mkdir(parents=True, exist_ok=True)
                with open_member() as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                copies[path] += 1
                bar.update()
    if repeated := [path.name for path, count in copies.items() if count > 1]:
        log.warning(f"{archive} has several members for {some(repeated)}. The last of each is used.")


def _members(archive: Path) -> Iterator[tuple[str, int, bool, Callable[[], Any]]]:
    """All but the folders, in order: the name, the size, whether it is no regular file, and how to open it."""
    if tarfile.is_tarfile(archive):  # asked first, since a tar file that holds a zip passes for one
        with tarfile.open(archive) as tar:
            yield from (
                (it.name, it.size, not it.isfile(), partial(tar.extractfile, it)) for it in tar if not it.isdir()
            )
        return
    with zipfile.ZipFile(archive) as zipped:
        for entry in (it for it in zipped.infolist() if not it.is_dir()):
            name = entry.filename
            with suppress(UnicodeError):  # many zip programs write UTF-8 names without the flag that says so
                name = name if entry.flag_bits & 0x800 else name.encode("cp437").decode("utf-8")
            yield name, entry.file_size, stat.S_ISLNK(entry.external_attr >> 16), partial(zipped.open, entry)
