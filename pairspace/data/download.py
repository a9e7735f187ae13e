"""Fetching a benchmark and arranging it in the standard layout."""

import logging
import shutil
import stat
import tarfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from pairspace.data.benchmarks import (
    BENCHMARKS,
    METADATA,
    PAIR_LISTS,
    Benchmark,
    leaves_folder,
    read_metadata,
    read_standard,
)
from pairspace.data.dataset import SPLITS, Dataset
from pairspace.errors import PairspaceError, counted, look_up, some
from pairspace.runtime.progress import progress
from pairspace.storage.fetch import fetch
from pairspace.storage.files import LOCK_NAME, PathLike, write_lock
from pairspace.storage.inputs import reading, require_plausible
from pairspace.storage.ownership import is_vacant, not_ours, remove, remove_if_vacant, require_free

log = logging.getLogger(__name__)

_DAMAGED = ("is not a whole zip or tar archive", "Delete it and get it again.")  # the fault, and the remedy


def download(name: str, out: PathLike, archives: Sequence[PathLike] = ()) -> Dataset:
    """Make `out` the root of a benchmark. What `archives` do not supply is downloaded.

    The work is done in a folder beside `out`, which takes its place once the counts are right.
    """
    benchmark = look_up(BENCHMARKS, name, "benchmark")
    out = Path(out).resolve()
    staging = out.with_name(f"{out.name}.pairspace-download")
    if not is_vacant(out) and not (out / METADATA).exists():
        raise not_ours(out, "benchmark")
    if (out / METADATA).exists():
        dataset = read_standard(out)
        _check_counts(dataset, benchmark, out)
        absent = [image for image in dataset.images if not (dataset.root / image).is_file()]
        if absent:
            raise PairspaceError(
                f"{out} lacks {counted(len(absent), 'photo')}: {some(absent)}. Download into a new folder."
            )
        log.info(f"{out} already holds {name}.")
        _delete_downloads(staging, benchmark, archives)  # left by a kill in the last moment
        return dataset

    contents = {Path(archive): member_names(Path(archive)) for archive in archives}
    with write_lock(out, staging / LOCK_NAME):
        require_free(staging, ["root"], lambda _: _is_unpacked(staging / "root"))
        remove(staging, lambda name: name.split("/")[0] == "root")
        dataset = _arrange(benchmark, contents, staging)
        remove_if_vacant(out)
        (staging / "root").rename(out)
    _delete_downloads(staging, benchmark, archives)
    log.info(benchmark.terms)
    return replace(dataset, root=out / "images")


def _is_unpacked(root: Path) -> bool:
    """Whether the folder holds nothing but what `_arrange` makes."""
    expected = {METADATA, "images", Path(PAIR_LISTS[0]).parent.name}
    return root.is_dir() and all(path.name in expected for path in root.iterdir())


def _file_name(url: str) -> str:
    return url.rsplit("/", 1)[1]


def _delete_downloads(staging: Path, benchmark: Benchmark, archives: Sequence[PathLike]) -> None:
    """Delete what was downloaded. An archive that the user put there and named stays."""
    fetched = {_file_name(benchmark.images_url), _file_name(benchmark.split_url)}
    given = {Path(archive).resolve() for archive in archives}
    remove(staging, lambda name: name.partition(".part")[0] in fetched and staging / name not in given)
    remove_if_vacant(staging)


def _arrange(benchmark: Benchmark, contents: dict[Path, list[str]], staging: Path) -> Dataset:
    """Unpack the benchmark into `staging`/root. `contents` has the members' names of each archive at hand."""
    root = staging / "root"
    given = set(contents)
    used: set[Path] = set()

    def gather(wanted: dict[str, Path], url: str, what: str) -> None:
        """Unpack the wanted members from the archives at hand, or from `url` if they hold none."""
        found = {archive: _match(names, wanted) for archive, names in contents.items()}
        if not any(found.values()):
            remedy = f"Get the archive of {what} another way, and pass it with --archive FILE."
            if given - used:
                log.info(f"{some(sorted(given - used))}: {what} of {benchmark.name} are not in there.")
            archive = fetch(url, staging / _file_name(url), remedy)
            contents[archive] = member_names(archive)
            found = {archive: _match(contents[archive], wanted)}
        supplied = {path for members in found.values() for path in members.values()}
        absent = [source for source, path in wanted.items() if path not in supplied]
        if absent:
            raise PairspaceError(
                f"{len(absent):,} of {what} of {benchmark.name} are not in {some(found)}: {some(absent)}. "
                "Pass the whole, original archive with --archive FILE."
            )
        for archive, members in found.items():
            if members:
                used.add(archive)
                unpack(archive, members)

    split_files = {f"{benchmark.split_folder}/{name}": root / name for name in (METADATA, *PAIR_LISTS)}
    gather(split_files, benchmark.split_url, "the split files")
    dataset = read_standard(root)
    _check_counts(dataset, benchmark, some(used))
    sources = {row["image"]: row.get(benchmark.source_field, row["image"]) for row in read_metadata(root)}
    gather({sources[image]: dataset.root / image for image in dataset.images}, benchmark.images_url, "the photos")
    if given - used:
        log.warning(f"{some(sorted(given - used))}: nothing in there belongs to {benchmark.name}.")
    return dataset


def _match(members: list[str], wanted: dict[str, Path]) -> dict[str, Path]:
    """Map each member whose path ends in a wanted one to its destination."""
    by_key = {_path_key(source): path for source, path in wanted.items()}
    depths = sorted({len(key) for key in by_key}, reverse=True)
    matches = {}
    for member in members:
        key = _path_key(member)
        for depth in depths:
            if key[-depth:] in by_key:
                matches[member] = by_key[key[-depth:]]
                break
    return matches


def _path_key(name: str) -> tuple[str, ...]:
    """A path's parts in one spelling. Archives have spaces or %-escapes where the metadata has underscores or dots."""
    *folders, file = unicodedata.normalize("NFC", name).split("/")
    folders = [unquote(folder).replace(" ", "_") for folder in folders]
    return (*folders, file)


def _check_counts(dataset: Dataset, benchmark: Benchmark, source: object) -> None:
    """Refuse a data set whose counts are not the benchmark's."""
    states, objects = dataset.vocabulary.shape
    counts: list[tuple[str, int, int | None]] = [
        ("states", states, benchmark.shape[0]),
        ("objects", objects, benchmark.shape[1]),
        ("seen pairs", int(dataset.seen.sum()), benchmark.seen_pairs),
    ]
    for split, expected in zip(SPLITS, benchmark.images, strict=True):
        counts.append((f"{split} images", len(dataset.rows(split)), expected))
    wrong = [f"{found:,} {name}, not {expected:,}" for name, found, expected in counts if expected not in (None, found)]
    if wrong:
        raise PairspaceError(
            f"{source} is not the {benchmark.name} that papers report on: it has {'; '.join(wrong)}. "
            "Use the original release, in a new --out folder."
        )


class _Member(NamedTuple):
    name: str
    size: int
    is_link: bool  # or anything else that is no regular file
    open: Callable[[], Any]


def member_names(archive: Path) -> list[str]:
    """List the files in a zip or tar archive. One with links, escaping paths or an implausible size is refused."""
    names = []
    total = 0
    with reading(archive, *_DAMAGED):
        for member in _members(archive):
            if member.is_link or leaves_folder(member.name):
                problem = "is a link" if member.is_link else "points outside the archive's folder"
                raise PairspaceError(
                    f"{archive} is refused: its member {member.name!r} {problem}. Use the original archive."
                )
            total += member.size + tarfile.BLOCKSIZE  # so that empty members count too
            require_plausible(archive, total)
            names.append(member.name)
    return names


def unpack(archive: Path, destinations: Mapping[str, Path]) -> None:
    """Copy each named member to its destination. A member's own name is never used as one."""
    copies: Counter[Path] = Counter()
    with reading(archive, *_DAMAGED), progress(f"Unpacking {archive.name}", len(destinations), "file") as bar:
        for member in _members(archive):
            if path := destinations.get(member.name):
                path.parent.mkdir(parents=True, exist_ok=True)
                with member.open() as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                copies[path] += 1
                bar.update()
    repeated = [path.name for path, count in copies.items() if count > 1]
    if repeated:
        log.warning(f"{archive} has several members for {some(repeated)}. The last of each is used.")


def _members(archive: Path) -> Iterator[_Member]:
    """Yield all of an archive's members but its folders, in order."""
    if tarfile.is_tarfile(archive):  # asked first, since a tar file that holds a zip passes for one
        with tarfile.open(archive) as tar:
            for info in tar:
                if not info.isdir():
                    yield _Member(info.name, info.size, not info.isfile(), partial(tar.extractfile, info))
        return
    with zipfile.ZipFile(archive, metadata_encoding="utf-8") as zipped:
        for entry in zipped.infolist():
            if not entry.is_dir():
                is_link = stat.S_ISLNK(entry.external_attr >> 16)
                yield _Member(entry.filename, entry.file_size, is_link, partial(zipped.open, entry))
