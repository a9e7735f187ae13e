"""A table of image, state, object and optionally split and group."""

import logging
import os
import posixpath
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from pairspace.data.dataset import SPLITS, UNKNOWN, Dataset
from pairspace.data.listing import Entry, assemble
from pairspace.data.tables import OBJECT_HEADERS, STATE_HEADERS, read_table, write_csv
from pairspace.errors import PairspaceError, look_up
from pairspace.files import PathLike, relative_path
from pairspace.ownership import has_header, require_replaceable

log = logging.getLogger(__name__)

PHOTO_COLUMNS: dict[str, Sequence[str]] = {
    "image": (
        "image",
        "path",
        "file",
        "filename",
        "filepath",
        "image_path",
        "image_file",
        "image_name",
        "img",
        "photo",
    ),
    "state": STATE_HEADERS,
    "object": OBJECT_HEADERS,
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "group_id", "specimen"),
}


def read_photo_table(path: Path, named: Mapping[str, str], root: Path | None) -> Dataset:
    """`named` maps our name for a column to the table's. Paths are relative to `root`, or else to the table."""
    for name in named:
        look_up(PHOTO_COLUMNS, name, "column")
    taken = {header.casefold() for header in named.values()}
    columns = {
        name: [named[name]] if name in named else [h for h in headers if h not in taken]
        for name, headers in PHOTO_COLUMNS.items()
    }
    required = dict.fromkeys(("image", "state", "object", *named))
    rows = read_table(path, columns, list(required), "Name the right ones, as in --column state=HEADER.")
    if not rows:
        raise PairspaceError(f"{path} has no rows under its header. Add a row for each photo.")
    entries = [Entry(f"{path}, row {number}", **cells) for number, cells in rows]
    for entry in entries:
        if not entry.image:
            raise PairspaceError(f"{entry.where} names no image. Fill it in, or delete the row.")
    root = root or path.parent
    images = locate_photos(root, [entry.image for entry in entries])
    return assemble(root, [entry._replace(image=image) for entry, image in zip(entries, images, strict=True)])


def write_photo_table(dataset: Dataset, out: PathLike, overwrite: bool = False) -> None:
    """A CSV that `read_photo_table` reads back as the same data set, wherever it is written."""
    path = Path(out)
    require_replaceable(path, overwrite, "a split", has_header(PHOTO_COLUMNS, list(PHOTO_COLUMNS)[:-1]))
    vocabulary, root = dataset.vocabulary, relative_path(dataset.root.resolve(), path.parent)
    columns = {
        "image": [posixpath.normpath(posixpath.join(root, image)) for image in dataset.images],
        "state": ["" if index == UNKNOWN else vocabulary.states[index] for index in dataset.states],
        "object": ["" if index == UNKNOWN else vocabulary.objects[index] for index in dataset.objects],
        "split": [SPLITS[index] for index in dataset.splits],
    } | ({"group": list(dataset.groups)} if dataset.groups else {})
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def locate_photos(root: Path, images: list[str]) -> list[str]:
    """The names as the files have them. A table from another computer may differ in case, accents or drive."""
    images = [posixpath.normpath(image.replace("\\", "/")) for image in images]

    @cache
    def names_in(folder: Path) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in os.listdir(folder) if folder.is_dir() else ():  # noqa: PTH208
            by_key.setdefault(_loose(name), []).append(name)
        return by_key

    def find(image: str) -> str | None:
        if (root / image).is_file():
            return image
        parts: list[str] = []
        for part in image.split("/"):
            matches = names_in(root.joinpath(*parts)).get(_loose(part), [])
            if part not in matches and part != ".." and len(matches) != 1:
                return None
            parts.append(part if part in matches or part == ".." else matches[0])
        return "/".join(parts)

    found = [find(image) for image in images]
    if not any(found) and all(image.startswith("/") or image[1:3] == ":/" for image in images):
        levels = zip(*(image.split("/")[:-1] for image in images), strict=False)
        shared = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
        for depth in range(1, len(shared) + 1):
            found = [find(image.split("/", depth)[-1]) for image in images]
            if any(found):
                log.warning(f"The table's folder {'/'.join(shared[:depth])} is not here, and is taken to be {root}.")
                break
    elif respelled := [(old, new) for old, new in zip(images, found, strict=True) if new and new != old]:
        log.warning(
            f"{len(respelled):,} paths differ from their files in case or accents, as {respelled[0][0]} does from "
            f"{respelled[0][1]}."
        )
    return [new or old for old, new in zip(images, found, strict=True)]


def _loose(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
