"""Which files are ours: one that says so in its own content, and one that such a record lists.

Every writer asks here before it replaces or deletes anything. A name alone proves nothing.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from pairspace.errors import PairspaceError
from pairspace.storage.files import (
    NewerFormat,
    PathLike,
    atomic,
    discard_leftovers,
    is_scratch,
    nameless,
    read_manifest,
)

REPORT_FOLDER = "report"
REPORT_MANIFEST = "report.json"
REPORT_VERSION = 1

Ours = Callable[[str], object]  # whether a path within a folder, with forward slashes, is ours


def is_record(path: Path, kind: str) -> bool:
    """Whether the file says that it is our record of this kind, even if it is cut short."""
    content = path.read_bytes() if path.is_file() else b""
    try:
        return bool(json.loads(content)["format"] == f"pairspace-{kind}")
    except (ValueError, KeyError, TypeError):
        return bool(re.match(rf'{{\s*"format": "pairspace-{kind}"'.encode(), content))


def is_vacant(path: Path) -> bool:
    """Whether a folder can be made at `path` with nothing lost."""
    if path.is_dir():
        return all(is_scratch(child) for child in path.iterdir())
    return not path.exists()


def not_ours(folder: Path, kind: str) -> PairspaceError:
    return PairspaceError(
        f"{folder} is not a pairspace {kind} folder but holds something else, and is left alone. "
        "Choose a new or empty folder for --out."
    )


def require_ours(folder: Path, manifest: str, kind: str, version: int = 1) -> None:
    """Refuse an output folder unless it is vacant or has our record, in a format that this version knows."""
    if not is_vacant(folder) and not is_record(folder / manifest, kind):
        raise not_ours(folder, kind)
    try:
        read_manifest(folder / manifest, kind, version)
    except NewerFormat:
        raise
    except PairspaceError:
        pass  # a record of ours that is missing or damaged may be written again


def require_free(folder: Path, names: Iterable[str], ours: Ours) -> None:
    """Refuse to write these names into a folder of ours where someone else's files have them."""
    for name in names:
        path = folder / name
        if (path.exists() or path.is_symlink()) and not ours(name):
            raise PairspaceError(
                f"{path} was not written by pairspace, which needs that name, and is left alone. "
                "Move it, or choose another --out."
            )


def require_replaceable(path: Path, overwrite: bool, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse to replace a lone file unless it is of our kind. Even that takes `overwrite`, since it may be edited."""
    if path.is_dir() or (path.exists() and path.stat().st_size and not is_of_kind(path)):
        raise PairspaceError(
            f"{path} already exists, is not {kind} as pairspace writes it, and is left alone. Choose another --out."
        )
    if path.exists() and not overwrite:
        raise PairspaceError(f"{path} already exists. Choose another --out, or pass --overwrite to replace it.")


@contextmanager
def lone_file(path: Path, overwrite: bool, kind: str, is_of_kind: Callable[[Path], bool]) -> Iterator[Path]:
    """As `atomic`, for a file among the user's own. Its place is checked before the work, and again at the end."""
    check = partial(require_replaceable, path, overwrite, kind, is_of_kind)
    check()
    discard_leftovers(path)
    with atomic(path, last_check=check) as temporary, nameless(temporary) as file:
        yield file


def has_header(*headers: Iterable[str]) -> Callable[[Path], bool]:
    """A test for a CSV file with exactly the columns that we write. With any other, it holds someone's work."""

    lines = [",".join(header) for header in headers]

    def test(path: Path) -> bool:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return file.readline(1000).rstrip("\n") in lines

    return test


def require_apart(out: Path, inputs: Iterable[PathLike | None]) -> None:
    """Refuse to replace what the same command reads."""
    for source in inputs:
        if source and out.exists() and Path(source).exists() and out.samefile(source):
            raise PairspaceError(f"{source} is an input of this command, and is left alone. Choose another --out.")


def others(folder: Path, ours: Ours, within: str = "") -> Iterator[str]:
    """Yield the topmost files and folders that are not ours."""
    for path in sorted((folder / within).iterdir()):
        name = within + path.name
        if not ours(name) and not is_scratch(path):
            yield name
        elif path.is_dir() and not path.is_symlink():
            yield from others(folder, ours, f"{name}/")


def remove(folder: Path, ours: Ours, within: str = "") -> None:
    """Delete our files, and those of our folders that are then empty. No link is followed."""
    if not (folder / within).is_dir():
        return
    for path in sorted((folder / within).iterdir()):
        name = within + path.name
        if not ours(name):
            continue
        if path.is_dir() and not path.is_symlink():
            remove(folder, ours, f"{name}/")
            remove_if_vacant(path)
        else:
            path.unlink()


def remove_if_vacant(folder: Path) -> None:
    if folder.is_dir() and not folder.is_symlink() and is_vacant(folder):
        remove(folder, lambda name: is_scratch(folder / name))
        folder.rmdir()


def report_files(folder: Path) -> set[str]:
    """The names of the files and subfolders that the report in this folder consists of."""
    if not (folder / REPORT_MANIFEST).exists():
        return set()
    files = read_manifest(folder / REPORT_MANIFEST, "report", REPORT_VERSION)["files"]
    subfolders = {name.partition("/")[0] for name in files}
    return set(files) | subfolders


def discard_report(owner: Path) -> None:
    """Delete the report in a run's or a sweep's folder, which must not outlive what it shows."""
    folder = owner / REPORT_FOLDER
    with suppress(PairspaceError):  # the folder is someone else's
        files = report_files(folder)
        if files:
            remove(folder, lambda name: name in files)
            (folder / REPORT_MANIFEST).unlink()
            remove_if_vacant(folder)
