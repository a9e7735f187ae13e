"""Files that are whole or absent, and output folders that have one writer."""

import hashlib
import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pairspace.errors import PairspaceError, first_line

PathLike = str | os.PathLike[str]
LOCK_NAME = ".lock"
FINE_TUNED_FILE = "backbone.safetensors"  # in a run's folder
DRAFT_RUN = "pairspace-draft"  # in a run's folder: the run that is to replace it
_SEAL = "checksum"
_TEMPORARY = ".pairspace-tmp-"
_DESCRIPTORS = Path("/proc/self/fd")


class NewerFormat(PairspaceError):
    """A file has a format that this version cannot read, and so must not replace either."""


def home_folder() -> Path:
    """The folder for what is downloaded or computed once, and serves every project of this user."""
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("PAIRSPACE_HOME") or Path(caches, "pairspace"))


@contextmanager
def atomic(path: Path, durable: bool = True, last_check: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` once it is written in full, unless `last_check` raises.

    A `durable` file is on the disk by then, and so survives a power cut as well as a kill.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f"{_temporary_prefix(path)}{uuid.uuid4().hex[:8]}{path.suffix}")
    try:
        yield temporary
        if durable:
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())
        if last_check:
            last_check()
        temporary.replace(path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def nameless(path: Path) -> Iterator[Path]:
    """Yield a file that gets the name `path` only once it is on the disk, so that a kill leaves nothing behind.

    That takes Linux, and a file system that can do it. Elsewhere the file is `path` itself.
    """
    descriptor = None
    with suppress(AttributeError, OSError):
        if _DESCRIPTORS.is_dir():
            descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    if descriptor is None:
        yield path
        return
    try:
        yield _DESCRIPTORS / str(descriptor)
        os.fsync(descriptor)
        os.link(_DESCRIPTORS / str(descriptor), path, src_dir_fd=descriptor)  # only so does it follow the link
    finally:
        os.close(descriptor)


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file a second name, which takes no room, or copy it where the disk cannot."""
    try:
        with atomic(target, durable=False) as temporary:
            temporary.hardlink_to(source.resolve())
    except OSError:
        with atomic(target) as temporary:
            shutil.copyfile(source, temporary)


def discard_leftovers(path: Path) -> None:
    """Delete the temporary files that killed writes of this one file left."""
    for leftover in path.parent.glob(f"{_temporary_prefix(path)}*"):
        if is_scratch(leftover):
            leftover.unlink(missing_ok=True)


def _temporary_prefix(path: Path) -> str:
    return f"{_TEMPORARY}{zlib.crc32(os.fsencode(path.name)):08x}"


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_manifest(path: Path, kind: str, version: int, fields: dict[str, Any]) -> None:
    """Write the JSON file that says what a folder holds."""
    manifest = sealed({"format": f"pairspace-{kind}", "format_version": version, **fields})
    write_text(path, json.dumps(manifest, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def read_manifest(path: Path, kind: str, version: int) -> dict[str, Any]:
    """Read the fields that `write_manifest` was given."""
    return read_versioned(path, kind, version)[0]


def read_versioned(path: Path, kind: str, version: int) -> tuple[dict[str, Any], int]:
    """Read a manifest's fields, and the version of its format, which is `version` at most."""
    if not path.is_file():
        problem = f"it has no {path.name}" if path.parent.exists() else "there is no such folder"
        raise PairspaceError(f"{path.parent} is not a pairspace {kind}: {problem}. Check the path.")
    remedy = f"Restore it, or delete the {kind} and make it again."
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise PairspaceError(f"{path} is damaged ({first_line(error)}). {remedy}") from error
    check_format(manifest, kind, version, path)
    if not is_sealed(manifest):
        raise PairspaceError(f"{path} is not as it was written: its checksum is wrong. {remedy}")
    fields = {key: value for key, value in manifest.items() if key not in ("format", "format_version", _SEAL)}
    return fields, manifest["format_version"]


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record with a checksum of its values, since a flipped bit in a number is still valid JSON."""
    values = {key: value for key, value in record.items() if key != _SEAL}
    checksum = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    return values | {_SEAL: checksum}


def is_sealed(record: Mapping[str, Any]) -> bool:
    return record.get(_SEAL) == sealed(record)[_SEAL]


def check_format(manifest: object, kind: str, version: int, file: PathLike) -> None:
    """Refuse a manifest of another kind, or of a format above `version`."""
    if not isinstance(manifest, dict) or manifest.get("format") != f"pairspace-{kind}":
        raise PairspaceError(f"By its {file}, this is not a pairspace {kind}. Check the path.")
    if manifest.get("format_version") not in range(1, version + 1):
        raise NewerFormat(
            f"{file} has {kind} format {manifest.get('format_version')}, and this pairspace reads "
            f"formats up to {version}. Upgrade pairspace to open it."
        )


def is_url(place: object) -> bool:
    return isinstance(place, str) and bool(re.match(r"\w[\w+.-]+(://|::)", place))


def local_path(out: PathLike) -> Path:
    """The path of an output, which cannot be a URL."""
    if is_url(out):
        raise PairspaceError(f"{out} is a URL, which can only be read. Write to a folder, and upload that.")
    return Path(out)


def is_scratch(path: Path) -> bool:
    """Whether the file is a lock, or the temporary file of a write that was killed."""
    if path.name == LOCK_NAME:
        return _is_lock(path)
    return bool(re.fullmatch(rf"{re.escape(_TEMPORARY)}[0-9a-f]{{8,16}}(\.[^.]*)?", path.name))


def _is_lock(path: Path) -> bool:
    """Whether the file is our lock, which is empty. On a disk without flock, it names a process and a host."""
    if not path.is_file() or path.stat().st_size >= 1000:
        return False
    return bool(re.fullmatch(rb"(\d+\n\S+\n(\d+\n)?)?", path.read_bytes()))


@contextmanager
def write_lock(folder: Path, lock: Path | None = None, wait: bool = False) -> Iterator[None]:
    """Keep other commands from writing `folder`, or `wait` for them. The lock of a killed process is freed."""
    lock = lock or folder / LOCK_NAME
    if lock.is_file() and not _is_lock(lock):
        raise PairspaceError(f"{lock} is not pairspace's lock, and is left alone. Move it, or choose another --out.")
    lock.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(lock).acquire(blocking=wait)
    except Timeout:
        remedy = "Wait for it, or choose another --out."
        if lock.is_file() and lock.stat().st_size:  # filelock cannot tell whether another machine's process lives
            remedy += f" If it was killed on another machine, delete {lock}."
        raise PairspaceError(f"Another pairspace command is writing {folder}. {remedy}") from None
    with held:
        for leftover in folder.glob(f"{_TEMPORARY}*"):
            if is_scratch(leftover):
                leftover.unlink(missing_ok=True)
        yield


def relative_path(path: Path, start: Path) -> str:
    """The way from `start` to `path`, with forward slashes. It is absolute if they are on different drives."""
    try:
        return Path(os.path.relpath(path, start.resolve())).as_posix()
    except ValueError:
        return path.as_posix()
