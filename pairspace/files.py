"""Files that are whole or absent, and output folders that have one owner."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pairspace.errors import PairspaceError, first_line

PathLike = str | os.PathLike[str]
LOCK_NAME = ".lock"
FINE_TUNED_FILE = "backbone.safetensors"  # in a run's folder
_TEMPORARY = ".pairspace-tmp-"


@contextmanager
def atomic(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is written in full.

    A `durable` file is on the disk by then, and so survives a power cut as well as a kill.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_TEMPORARY}{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_manifest(path: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Write the JSON file that says what a folder holds."""
    manifest = {"format": f"pairspace-{kind}", "format_version": version, **fields}
    write_text(path, json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The fields that `write_manifest` was given."""
    if not path.is_file():
        problem = f"it has no {path.name}" if path.parent.exists() else "there is no such folder"
        raise PairspaceError(f"{path.parent} is not a pairspace {kind}: {problem}. Check the path.")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise PairspaceError(
            f"{path} is damaged ({first_line(error)}). Restore it, or delete the {kind} and make it again."
        ) from error
    check_format(manifest, kind, version, path.parent)
    return {key: value for key, value in manifest.items() if key not in ("format", "format_version")}


def check_format(manifest: object, kind: str, version: int, folder: Path) -> None:
    if not isinstance(manifest, dict) or manifest.get("format") != f"pairspace-{kind}":
        raise PairspaceError(f"{folder} is not a pairspace {kind}. Check the path.")
    if manifest.get("format_version") not in range(1, version + 1):
        raise PairspaceError(
            f"{folder} has {kind} format {manifest.get('format_version')}, and this pairspace reads "
            f"formats up to {version}. Upgrade pairspace to open it."
        )


def is_vacant(path: Path) -> bool:
    """Whether a folder can be made at `path` with nothing lost."""
    if not path.is_dir():
        return not path.exists()
    return all(item.name == LOCK_NAME or item.name.startswith(_TEMPORARY) for item in path.iterdir())


def require_ours(folder: Path, marker: str, kind: str) -> None:
    """Refuse an output folder unless it is vacant or has the file that marks it as our own."""
    if not is_vacant(folder) and not (folder / marker).is_file():
        raise PairspaceError(
            f"{folder} holds something other than a pairspace {kind}, and is left alone. "
            "Choose a new or empty folder for --out."
        )


@contextmanager
def sole_writer(folder: Path, lock: Path | None = None) -> Iterator[None]:
    """Keep other commands from writing `folder`. The system frees the lock of a killed process."""
    lock = lock or folder / LOCK_NAME
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise PairspaceError(
            f"Another pairspace command is writing {folder}. Wait for it, or choose another --out."
        ) from None
    with held:
        yield


def require_new(path: Path, overwrite: bool) -> None:
    """Refuse to replace a file that someone may have edited."""
    if path.is_dir() or (path.exists() and not overwrite):
        raise PairspaceError(f"{path} already exists. Choose another --out, or pass --overwrite to replace a file.")


def relative_path(path: Path, start: Path) -> str:
    """With forward slashes; absolute if the two are on different drives."""
    try:
        return Path(os.path.relpath(path, start.resolve())).as_posix()
    except ValueError:
        return path.as_posix()
