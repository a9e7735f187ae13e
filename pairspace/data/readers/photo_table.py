"""A table of image, state, object and optionally split and group."""
# ruff: noqa: PTH111, PTH118, PTH208 (a Path for each of a million rows is slow)

import logging
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from urllib.parse import unquote

from pairspace.data.dataset import SPLITS, UNKNOWN, Dataset
from pairspace.data.photo_files import PHOTO_ENDING
from pairspace.data.readers.listing import Entry, assemble, require_utf8
from pairspace.data.readers.tables import OBJECT_HEADERS, STATE_HEADERS, Row, read_table, write_csv
from pairspace.data.readers.text import name_key
from pairspace.errors import PairspaceError, look_up, some
from pairspace.storage.files import PathLike, relative_path
from pairspace.storage.ownership import has_header, require_replaceable

log = logging.getLogger(__name__)

PHOTO_COLUMNS: dict[str, Sequence[str]] = {
    "image": ("image", "path", "file", "filename", "filepath", "img", "photo", "imagepath", "imagefile", "imagename"),
    "state": STATE_HEADERS,
    "object": OBJECT_HEADERS,
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "group_id", "specimen"),
}
MISSING = {"na", "n/a", "#n/a", "<na>", "nan", "none", "null", "\\n", "?", "-"}


def read_photo_table(
    path: Path, named: Mapping[str, str], root: Path | None, missing: Sequence[str] = (), one_kind: bool = False
) -> Dataset:
    """`named` maps our name for a column to the table's. Paths are relative to `root`, or else to the table."""
    for name in named:
        look_up(PHOTO_COLUMNS, name, "column")
    taken = {header.casefold() for header in named.values()}
    columns = {
        name: [named[name]] if name in named else [h for h in headers if h not in taken]
        for name, headers in PHOTO_COLUMNS.items()
    }
    required = dict.fromkeys(("image", "state", "object", *named))
    either = {"state", "object"} - named.keys() if one_kind else ()
    rows = read_table(path, columns, list(required), "Name the right ones, as in --column state=HEADER.", either=either)
    if not rows:
        raise PairspaceError(f"{path} has no rows under its header. Add a row for each photo.")
    blank = set(map(name_key, missing))
    for number, cells in rows:
        if blank:
            cells.update({name: "" for name, cell in cells.items() if name_key(cell) in blank})
        if not cells["image"]:
            raise PairspaceError(f"{path}, row {number} names no image. Fill it in, or delete the row.")
    warn_of_missing(path, rows, "pass --missing {!r}")
    images = [cells["image"] for _, cells in rows]
    if not root:  # a table that is a link has its photos beside its target, unless that lies in some tool's store
        target = path.resolve().parent
        root = target if any(map(_finder(target), images[:100])) else path.parent
    located = zip(rows, locate_photos(root, images), strict=True)
    entries = [Entry(f"{path}, row {row.number}", **row.cells | {"image": image}) for row, image in located]
    return assemble(root, entries, one_kind)


def warn_of_missing(path: Path, rows: Sequence[Row], remedy: str) -> None:
    """The way that R, pandas and databases write a missing value may also be a true label."""
    numbers = defaultdict(list)
    for number, cells in rows:
        for cell in {cells.get(name, "") for name in ("state", "object", "group")}:
            if cell.casefold() in MISSING:
                numbers[cell].append(number)
    for cell, own in numbers.items():
        log.warning(
            f"{path}, rows {some(own)}: {cell!r} is read as a name. If it means missing, {remedy.format(cell)}."
        )


def write_photo_table(dataset: Dataset, out: PathLike, overwrite: bool = False) -> None:
    """A CSV that `read_photo_table` reads back as the same data set, wherever it is written."""
    path = Path(out)
    require_split_place(path, overwrite)
    vocabulary, root = dataset.vocabulary, relative_path(dataset.root.resolve(), path.parent)
    columns = {
        "image": [posixpath.normpath(posixpath.join(root, image)) for image in dataset.images],
        "state": ["" if index == UNKNOWN else vocabulary.states[index] for index in dataset.states],
        "object": ["" if index == UNKNOWN else vocabulary.objects[index] for index in dataset.objects],
        "split": [SPLITS[index] for index in dataset.splits],
    } | ({"group": list(dataset.groups)} if dataset.groups else {})
    require_utf8(root, str(dataset.root))
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def require_split_place(out: Path, overwrite: bool) -> None:
    require_replaceable(out, overwrite, "a split", has_header(PHOTO_COLUMNS, list(PHOTO_COLUMNS)[:-1]))


def require_photos(dataset: Dataset, out: Path) -> None:
    """Where there is no photo at all, bare file names that `out` repeats unchanged are those of features to import."""
    absent = [image for image in dataset.images if not (dataset.root / image).is_file()]
    bare = out.parent.resolve() == dataset.root and all("/" not in it and PHOTO_ENDING.search(it) for it in absent)
    if absent and bare and not any(PHOTO_ENDING.search(path.name) for path in dataset.root.rglob("*")):
        log.warning(f"{dataset.root} holds no photos, so these are only names, for `import`. For paths, give --images.")
    elif absent:
        raise PairspaceError(
            f"{len(absent):,} of the {len(dataset):,} photos are not in {dataset.root}: {some(absent)}. Mend those "
            "paths, or say where they start with --images. If the names need no files, pass --no-photos."
        )


def locate_photos(root: Path, images: list[str]) -> list[str]:
    """The names as the files have them. A table may give URLs, ids with no extension, or another computer's paths."""
    find = _finder(root)
    found, given = list(map(find, images)), [posixpath.normpath(image.replace("\\", "/")) for image in images]
    if not any(found) and all(re.match("/|.:/", plain_path(image)) for image in images):
        paths = list(map(plain_path, images))
        shared = os.path.commonprefix([path.split("/")[:-1] for path in paths])  # noqa: RUF071
        originals = [re.sub(r"(/upload/(?:\d+/)?)[0-9a-f]{8}-", r"\1", path) for path in paths]  # Label Studio's prefix
        for names, depth in product((paths, originals), range(1, len(shared) + 1)):
            if any(found := [find(name.split("/", depth)[-1]) for name in names]):
                log.warning(f"The table's folder {'/'.join(shared[:depth])}/ is taken to be {root}.")
                break
    elif respelled := [(old, new) for old, new in zip(given, found, strict=True) if new and not new.startswith(old)]:
        example = "{} is taken for {}".format(*respelled[0])
        log.warning(f"{len(respelled):,} paths differ from their files in case, accents or escapes: {example}.")
    return [new or old for old, new in zip(given, found, strict=True)]


def plain_path(name: str) -> str:
    """Without a URL's host, query and %-escapes, also as Label Studio writes one for a local file."""
    name = re.sub(r"^.*/local-files/\?d=/?", "/", name.replace("\\", "/"))
    name = re.sub(r"^\w+://[^/]*([^?]*).*", r"\1", name)
    return posixpath.normpath(unquote(name).replace("\\", "/"))


def loose_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold().strip()


def _finder(root: Path) -> Callable[[str], str | None]:
    @cache
    def names_in(folder: str) -> dict[str, list[str]]:
        by_key = defaultdict(list)
        for name in sorted(os.listdir(root / folder)):
            for key in {loose_name(name), loose_name(PHOTO_ENDING.sub("", name))}:
                by_key[key].append(posixpath.join(folder, name))
        return by_key

    def match(name: str, exists: Callable[[str], bool]) -> str | None:
        if exists(os.path.join(root, name)):
            return name
        parent, last = posixpath.split(name)
        if not last or name.count("/") > 100 or (folder := match_folder(parent)) is None:
            return None
        rivals = [it for it in names_in(folder).get(loose_name(last), []) if exists(os.path.join(root, it))]
        if len(rivals) > 1:
            raise PairspaceError(f"{name!r} could be {' or '.join(rivals)}, in {root}. Give the file's exact name.")
        return rivals[0] if rivals else None

    def find(image: str) -> str | None:
        found = match(written := posixpath.normpath(image.replace("\\", "/")), os.path.isfile)
        for other in () if found else dict.fromkeys((os.path.expanduser(plain_path(image)), image)):
            found = found or (match(other, os.path.isfile) if other != written else None)
        return found

    match_folder = cache(partial(match, exists=os.path.isdir))
    return find
