"""Finding photos' files: all those under a folder, or those that a table names."""
# ruff: noqa: PTH111, PTH118, PTH208 (a Path for each of a million rows is slow)

import logging
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from PIL import Image

from pairspace.data.images import PHOTO_ENDING
from pairspace.errors import PairspaceError, some
from pairspace.storage.ownership import is_record

log = logging.getLogger(__name__)

_CLUTTER = re.compile(r"(?i)__macosx|@eadir|thumbs\.db|desktop\.ini|\.(_.*|ds_store|git.*|dvc.*|datalad)")
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "JPEG2000", "PPM")
_DEEPEST = 100  # folders in a path that is matched loosely, since each takes a recursive call
_RECORDS = {"run": "run", "sweep": "sweep", "report": "report", "claims": "cache"}  # and the kind of folder each marks


def find_photos(root: Path) -> list[str]:
    """The photos under a folder, as sorted relative paths.

    Hidden files and a system's own are no photos, and neither is anything in a run, a sweep, a cache or a report.
    """
    if kind := _kind_of_output(root):
        raise PairspaceError(f"{root} is a {kind}, and no folder of photos. Give the folder that has the photos.")
    photos: list[str] = []
    others: list[str] = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        for item in os.scandir(folder):
            if _CLUTTER.fullmatch(item.name):
                continue
            path = Path(item.path)
            hidden = item.name.startswith(".")
            if not hidden and item.is_dir():
                if kind := _kind_of_output(path):
                    log.info(f"{path} is a {kind}, so no photo is read from it.")
                elif path.resolve() not in above:  # a link may lead back up
                    visit(path, above | {path.resolve()})
            elif not hidden and (PHOTO_ENDING.search(item.name) or (item.is_file() and _holds_photo(path))):
                photos.append(path.relative_to(root).as_posix())
            else:
                others.append(path.relative_to(root).as_posix())

    visit(root, frozenset([root.resolve()]))
    if others:
        log.warning(f"Passed over in {root}, as hidden or not photos: {some(sorted(others), 3)}.")
    if not photos:
        raise PairspaceError(f"There are no photos in {root}. Check the path, or fetch them, as `dvc pull` does.")
    return sorted(photos)


def _holds_photo(path: Path) -> bool:
    """Whether a file is a photo, whatever its name."""
    with suppress(OSError, ValueError), Image.open(path, formats=_FORMATS):
        return True
    return False


def _kind_of_output(folder: Path) -> str | None:
    """What a folder is, if a command wrote it."""
    if (folder / "zarr.json").is_file():
        return "cache"
    for record, kind in _RECORDS.items():
        if is_record(folder / f"{record}.json", record):
            return kind
    return None


def photo_root(table: Path, images: list[str]) -> Path:
    """The folder that a table's paths start from.

    A table that is a link has its photos beside its target, unless that lies in some tool's store.
    """
    beside_target = table.resolve().parent
    return beside_target if any(map(_finder(beside_target), images[:100])) else table.parent


def locate_photos(root: Path, images: list[str]) -> list[str]:
    """Spell each name as its file does. A table may give URLs, ids with no extension, or another computer's paths."""
    found = list(map(_finder(root), images))
    given = [_posix_path(image) for image in images]
    if not any(found) and all(re.match("/|.:/", plain_path(image)) for image in images):
        found = _find_moved(root, [plain_path(image) for image in images])
    elif respelled := [(old, new) for old, new in zip(given, found, strict=True) if new and not new.startswith(old)]:
        old, new = respelled[0]
        log.warning(f"{len(respelled):,} paths differ from their files in case, accents or escapes: {old} is {new}.")
    return [new or old for old, new in zip(given, found, strict=True)]


def plain_path(name: str) -> str:
    """Strip a URL's host, query and %-escapes, also where Label Studio writes one for a local file."""
    name = re.sub(r"^.*/local-files/\?d=/?", "/", name.replace("\\", "/"))
    name = re.sub(r"^\w+://[^/]*([^?]*).*", r"\1", name)
    return _posix_path(unquote(name))


def loose_name(name: str) -> str:
    """What two spellings of one file's name have in common."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def _posix_path(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/"))


def _finder(root: Path) -> Callable[[str], str | None]:
    """Make a search under `root` for the file of a cell, which may differ in case or accents, or lack its extension."""

    @cache
    def listing(folder: str) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for name in sorted(os.listdir(root / folder)):
            for key in {loose_name(name), loose_name(PHOTO_ENDING.sub("", name))}:
                paths[key].append(posixpath.join(folder, name))
        return paths

    @cache
    def match(name: str, exists: Callable[[str], bool] = os.path.isfile) -> str | None:
        if exists(os.path.join(root, name)):
            return name
        parent, last = posixpath.split(name)
        if not last or name.count("/") > _DEEPEST or (folder := match(parent, os.path.isdir)) is None:
            return None
        matches = [path for path in listing(folder).get(loose_name(last), []) if exists(os.path.join(root, path))]
        if len(matches) > 1:
            raise PairspaceError(f"{name!r} could be {' or '.join(matches)}, in {root}. Give the file's exact name.")
        return matches[0] if matches else None

    return lambda image: match(_posix_path(image)) or match(os.path.expanduser(plain_path(image))) or match(image)


def _find_moved(root: Path, paths: list[str]) -> list[str | None]:
    """Find another computer's absolute paths here, by dropping ever more of the folders that they all start with."""
    find = _finder(root)
    shared = os.path.commonprefix([path.split("/")[:-1] for path in paths])  # noqa: RUF071
    # Label Studio puts eight digits before the name of each upload.
    originals = [re.sub(r"(/upload/(?:\d+/)?)[0-9a-f]{8}-", r"\1", path) for path in paths]
    for names in (paths, originals):
        for depth in range(1, len(shared) + 1):
            found = [find(name.split("/", depth)[-1]) for name in names]
            if any(found):
                log.warning(f"The table's folder {'/'.join(shared[:depth])}/ is taken to be {root}.")
                return found
    return [None] * len(paths)
