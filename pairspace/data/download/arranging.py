"""Fetching a benchmark and arranging it in the standard layout."""

import logging
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from pairspace.data.benchmarks import BENCHMARKS, Benchmark
from pairspace.data.dataset import SPLITS, Dataset
from pairspace.data.download.archives import member_names, unpack
from pairspace.data.download.fetch import fetch
from pairspace.data.readers.standard import METADATA, PAIR_LISTS, read_metadata, read_standard
from pairspace.errors import PairspaceError, look_up, some
from pairspace.storage.files import PathLike, sole_writer
from pairspace.storage.ownership import is_vacant, not_ours, remove, remove_if_vacant, require_free

log = logging.getLogger(__name__)


def download(name: str, out: PathLike, archives: Sequence[PathLike] = ()) -> Dataset:
    """Make `out` the root of a benchmark. What `archives` do not supply is downloaded.

    The work is done in a folder beside `out`, which takes its place once the counts are right.
    """
    benchmark = look_up(BENCHMARKS, name, "benchmark")
    out = Path(out).resolve()
    work = out.with_name(f"{out.name}.pairspace-download")
    if not is_vacant(out) and not (out / METADATA).exists():
        raise not_ours(out, "benchmark")
    if (out / METADATA).exists():
        dataset = read_standard(out)
        _check_counts(dataset, benchmark, out)
        absent = [image for image in dataset.images if not (dataset.root / image).is_file()]
        if absent:
            raise PairspaceError(f"{out} lacks {len(absent):,} photos: {some(absent)}. Download into a new folder.")
        log.info(f"{out} already holds {name}.")
        _tidy(work, benchmark, archives)  # left by a kill in the last moment
        return dataset

    contents = {Path(archive): member_names(Path(archive)) for archive in archives}
    with sole_writer(out, work / ".lock"):
        require_free(work, ["root"], lambda _: _is_unpacked(work / "root"))
        remove(work, lambda name: name.split("/")[0] == "root")
        dataset = _arrange(benchmark, contents, work)
        remove_if_vacant(out)
        (work / "root").rename(out)
    _tidy(work, benchmark, archives)
    log.info(benchmark.terms)
    return replace(dataset, root=out / "images")


def _is_unpacked(root: Path) -> bool:
    """Whether it holds nothing but what `_arrange` makes."""
    return root.is_dir() and {path.name for path in root.iterdir()} <= {
        METADATA,
        "images",
        Path(PAIR_LISTS[0]).parts[0],
    }


def _tidy(work: Path, benchmark: Benchmark, archives: Sequence[PathLike]) -> None:
    """Delete what was downloaded. An archive that the user put there and named stays."""
    fetched = {url.rsplit("/", 1)[1] for url in (benchmark.images_url, benchmark.split_url)}
    given = {Path(archive).resolve() for archive in archives}
    remove(work, lambda name: name.partition(".part")[0] in fetched and work / name not in given)
    remove_if_vacant(work)


def _arrange(benchmark: Benchmark, contents: dict[Path, list[str]], work: Path) -> Dataset:
    root, given = work / "root", set(contents)
    used: set[Path] = set()

    def gather(wanted: dict[str, Path], url: str, what: str) -> None:
        """Unpack the wanted members from the archives at hand, or from `url` if they hold none."""
        found = {archive: _match(names, wanted) for archive, names in contents.items()}
        if not any(found.values()):
            remedy = f"Get the archive of {what} another way, and pass it with --archive FILE."
            if given - used:
                log.info(f"{some(sorted(given - used))}: {what} of {benchmark.name} are not in there.")
            archive = fetch(url, work / url.rsplit("/", 1)[1], remedy)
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
    """Each member whose path ends in a wanted one, with its destination."""
    by_key = {_path_key(source): path for source, path in wanted.items()}
    depths = sorted({len(key) for key in by_key}, reverse=True)
    matches = {}
    for member in members:
        key = _path_key(member)
        path = next((by_key[key[-depth:]] for depth in depths if key[-depth:] in by_key), None)
        if path:
            matches[member] = path
    return matches


def _path_key(name: str) -> tuple[str, ...]:
    """Folders in archives have spaces or %-escapes where the metadata has underscores or dots."""
    *folders, file = unicodedata.normalize("NFC", name).split("/")
    return (*(unquote(folder).replace(" ", "_") for folder in folders), file)


def _check_counts(dataset: Dataset, benchmark: Benchmark, source: object) -> None:
    names = ("states", "objects", "seen pairs", *(f"{split} images" for split in SPLITS))
    found = (*dataset.vocabulary.shape, dataset.seen.sum(), *(len(dataset.rows(split)) for split in SPLITS))
    expected = (*benchmark.shape, benchmark.seen_pairs, *benchmark.images)
    wrong = [
        f"{count:,} {name}, not {right:,}"
        for name, count, right in zip(names, found, expected, strict=True)
        if right is not None and count != right
    ]
    if wrong:
        raise PairspaceError(
            f"{source} is not the {benchmark.name} that papers report on: it has {'; '.join(wrong)}. "
            "Use the original release, in a new --out folder."
        )
