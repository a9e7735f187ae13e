"""Photos whose labels are the names of their folders."""

import logging
import os
import re
from pathlib import Path

from pairspace.data.dataset import Dataset
from pairspace.data.photo_files import PHOTO_ENDING
from pairspace.data.readers.listing import Entry, assemble
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

_CLUTTER = re.compile(r"(?i)__macosx|@eadir|thumbs\.db|desktop\.ini|\.(_.*|ds_store|git.*|dvc.*|datalad)")
_FIELDS = ("state", "object", "split", "group")


def find_photos(root: Path) -> list[str]:
    """The photos under a folder, as sorted relative paths. Hidden files and a system's own are no photos."""
    photos: list[str] = []
    others: list[str] = []

    def visit(folder: Path, above: frozenset[Path]) -> None:
        for item in os.scandir(folder):
            path = Path(item.path)
            if _CLUTTER.fullmatch(item.name):
                continue
            if (hidden := item.name.startswith(".")) or not item.is_dir():
                is_photo = not hidden and PHOTO_ENDING.search(item.name)
                (photos if is_photo else others).append(path.relative_to(root).as_posix())
            elif path.resolve() not in above:  # a link may lead back up
                visit(path, above | {path.resolve()})

    visit(root, frozenset([root.resolve()]))
    if others:
        log.warning(f"Passed over in {root}, as hidden or not named as photos: {some(sorted(others), 3)}.")
    if not photos:
        raise PairspaceError(f"There are no photos in {root}. Check the path, or fetch them, as `dvc pull` does.")
    return sorted(photos)


def read_folders(root: Path, pattern: str | None, one_kind: bool = False) -> Dataset:
    """`pattern` describes the first folders of each photo's path, or with an ending such as .* its name too."""
    photos = find_photos(root)
    if pattern is None:
        raise PairspaceError(
            f"{root} holds photos such as {photos[0]}. Say which part of that is which, "
            "as in --pattern '{object}/{state}' or --pattern '{state}_{object}'."
        )
    shortest, longest = (_compile(pattern, greedy, one_kind) for greedy in (False, True))
    entries, misfits = [], []
    for photo in photos:
        first, last = shortest.fullmatch(photo), longest.fullmatch(photo)
        if not first or not last:
            misfits.append(photo)
        elif first.groupdict() != last.groupdict():
            raise PairspaceError(
                f"{root / photo} fits {pattern} in two ways: {first.groupdict()} and {last.groupdict()}. "
                "Rename its folder so that the separator stands only between the labels, or list the photos in a table."
            )
        else:
            entries.append(Entry(str(root / photo), photo, **first.groupdict()))
    if misfits:
        raise PairspaceError(
            f"{len(misfits):,} of the photos in {root} do not fit the pattern {pattern}: {some(misfits)}. "
            "Move them, or change --pattern."
        )
    deeper = [entry.image for entry in entries if entry.image.count("/") > pattern.strip("/").count("/") + 1]
    if deeper:
        log.warning(
            f"{len(deeper):,} photos lie deeper than {pattern} reaches, such as {deeper[0]}. "
            "Their first folders are taken as the labels."
        )
    return assemble(root, entries, one_kind)


def _compile(pattern: str, greedy: bool, one_kind: bool) -> re.Pattern[str]:
    pieces = re.split(r"(\{[^{}]*\}|\*)", pattern.replace("\\", "/").strip("/"))
    fields = [piece[1:-1] for piece in pieces[1::2] if piece != "*"]
    if len({"state", "object"} & {*fields}) < 2 - one_kind or {*fields} - {*_FIELDS} or len(set(fields)) < len(fields):
        raise PairspaceError(
            f"The pattern {pattern!r} must have {{state}} and {{object}} once each. "
            f"It may also have {{split}}, {{group}} and *."
        )
    run = "[^/]+" if greedy else "[^/]+?"
    body = "".join(
        re.escape(piece) if place % 2 == 0 else run if piece == "*" else f"(?P<{piece[1:-1]}>{run})"
        for place, piece in enumerate(pieces)
    )
    ending = re.search(r"\.(\*|\w+)$", pattern)
    if ending and ending[1] == "*":
        return re.compile(body.removesuffix(run) + r"[^/.]+", re.IGNORECASE)
    return re.compile(body if ending else f"{body}/.+", re.IGNORECASE)
