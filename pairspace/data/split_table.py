"""Writing a split to a table, and keeping it as the photos change."""

import logging
import os
import posixpath
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pairspace.data.dataset import SPLITS, TRAIN, UNKNOWN, Dataset
from pairspace.data.images import PHOTO_ENDING, fingerprint_all
from pairspace.data.labels import require_utf8
from pairspace.data.readers import PHOTO_COLUMNS, read_dataset
from pairspace.data.splits import split_dataset
from pairspace.data.stratified import UNPLACED, extend_split
from pairspace.data.tables import read_table, write_csv
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike, relative_path
from pairspace.storage.ownership import has_header, require_replaceable

log = logging.getLogger(__name__)

_HEADER = ("image", "state", "object", "split")
_HASH = "sha256"
_OPTIONAL_COLUMNS = ((), ("group",), (_HASH,), ("group", _HASH))
_DEFAULT_SHARE = 0.3


def write_split(
    dataset: Dataset,
    out: PathLike,
    *,
    seed: int | None = None,
    unseen: float | None = None,
    held_out: float | None = None,
    stratified: bool = False,
    keep: PathLike | None = None,
    anew: bool = False,
    no_photos: bool = False,
    overwrite: bool = False,
) -> Dataset:
    """Split a data set that was read with `split=False`, and write its table.

    Old photos keep their splits: those of the table `keep`, or else of a data set in which only some rows have one and
    of the table at `out`. They are known by their bytes, and then by their paths. Only `anew` draws a split again.
    Every photo must exist, unless `no_photos` says that the names are of features to import.
    """
    if (stratified and unseen is not None) or (keep and anew):
        raise PairspaceError("--stratified holds out no pair, and --anew keeps nothing. Leave out --unseen or --keep.")
    out = Path(out)
    _require_writable(out, overwrite)
    if not no_photos:
        _require_photos(dataset, out)

    fingerprints, _ = fingerprint_all(dataset)
    earlier = _earlier_splits(dataset, fingerprints, out, keep, anew)
    kept = np.full(len(dataset), UNPLACED) if anew else earlier
    old = np.count_nonzero(kept != UNPLACED)

    seed = seed or 0
    unseen = _DEFAULT_SHARE if unseen is None else unseen
    held_out = _DEFAULT_SHARE if held_out is None else held_out
    if old or stratified:
        result = extend_split(dataset, kept, seed, held_out, fingerprints=fingerprints)
    else:
        result = split_dataset(dataset, seed, unseen, held_out, fingerprints=fingerprints)

    if old:
        log.info(f"{old:,} photos keep their splits, and {len(dataset) - old:,} are placed. Only --anew draws again.")
    if moved := np.sum((earlier != UNPLACED) & (earlier != result.splits)):
        log.warning(f"{moved:,} photos are now in another split than before. Runs on the earlier split have seen some.")
    _write_table(result, fingerprints, out, overwrite)
    return result


def write_photo_table(dataset: Dataset, out: PathLike, overwrite: bool = False) -> None:
    """Write a CSV that `read_dataset` reads back as the same data set, wherever it is written."""
    _require_writable(Path(out), overwrite)
    fingerprints, _ = fingerprint_all(dataset)
    _write_table(dataset, fingerprints, Path(out), overwrite)


def _write_table(dataset: Dataset, fingerprints: Sequence[str], path: Path, overwrite: bool) -> None:
    root = relative_path(dataset.root.resolve(), path.parent)
    require_utf8(root, str(dataset.root))
    vocabulary = dataset.vocabulary
    columns = {
        "image": [posixpath.normpath(posixpath.join(root, image)) for image in dataset.images],
        "state": ["" if index == UNKNOWN else vocabulary.states[index] for index in dataset.states],
        "object": ["" if index == UNKNOWN else vocabulary.objects[index] for index in dataset.objects],
        "split": [SPLITS[index] for index in dataset.splits],
    }
    if dataset.groups:
        columns["group"] = list(dataset.groups)
    if any(fingerprints):
        columns[_HASH] = list(fingerprints)
    _require_writable(path, overwrite)  # a file may have appeared meanwhile
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _require_writable(out: Path, overwrite: bool) -> None:
    headers = [(*_HEADER, *more) for more in _OPTIONAL_COLUMNS]
    require_replaceable(out, overwrite, "a split", has_header(*headers))


def _require_photos(dataset: Dataset, out: Path) -> None:
    """Refuse a data set with absent photos.

    Where there is no photo at all, bare file names that `out` repeats unchanged are those of features to import.
    """
    absent = [image for image in dataset.images if not (dataset.root / image).is_file()]
    if not absent:
        return
    are_bare = all("/" not in image and PHOTO_ENDING.search(image) for image in absent)
    stay_bare = are_bare and out.parent.resolve() == dataset.root
    if stay_bare and not any(PHOTO_ENDING.search(path.name) for path in dataset.root.rglob("*")):
        log.warning(f"{dataset.root} holds no photos, so these are only names, for `import`. For paths, give --images.")
        return
    raise PairspaceError(
        f"{len(absent):,} of the {len(dataset):,} photos are not in {dataset.root}: {some(absent)}. Mend those "
        "paths, or say where they start with --images. If the names need no files, pass --no-photos."
    )


def _earlier_splits(
    dataset: Dataset, fingerprints: Sequence[str], out: Path, keep: PathLike | None, anew: bool
) -> np.ndarray:
    """[images]: the split that each photo had, or UNPLACED. What only a new draw would do is refused, unless `anew`."""
    table = keep or (out if out.exists() and out.stat().st_size else None)
    splits = _splits_in(table, dataset, fingerprints) if table else np.full(len(dataset), UNPLACED)
    own = _given_splits(dataset)
    if dataset.blank_splits and not keep:
        return np.where(own == UNPLACED, splits, own)
    if anew or (splits != UNPLACED).any():
        return splits
    if table:
        raise PairspaceError(
            f"{table} lists none of the photos in {dataset.root}, so their splits cannot be kept. Check that it is "
            "their split. To draw another, pass --anew and no --keep."
        )
    if (own != UNPLACED).any():
        log.info("The data set has a split of its own. This table has a new one, so runs on the two cannot be mixed.")
    return splits


def _given_splits(dataset: Dataset) -> np.ndarray:
    """[images]: the splits that a data set's source names, and UNPLACED where it names none."""
    if dataset.default_split or not (dataset.splits.any() or dataset.blank_splits):
        return np.full(len(dataset), UNPLACED)
    splits = dataset.splits.astype(int)
    splits[list(dataset.blank_splits)] = UNPLACED
    return splits


def _splits_in(table: PathLike, dataset: Dataset, fingerprints: Sequence[str]) -> np.ndarray:
    """[images]: each photo's split in an earlier table. One that has lost a label can only be trained on."""
    earlier = read_dataset(table, split=False, missing="" if Path(table).is_file() else ())
    hashes = _hashes_in(Path(table), earlier)
    keys = [
        (fingerprints, hashes),
        (_absolute_paths(dataset), _absolute_paths(earlier)),
        # Of a photo that has moved and has no recorded hash, only the file's name is left.
        (_lone_names(dataset.images), _lone_names(earlier.images, unless=hashes)),
    ]
    earlier_splits = _given_splits(earlier).tolist()
    splits = np.full(len(dataset), UNPLACED)
    for ours, theirs in keys:
        split_of: dict[str, int] = {}
        for key, split in zip(theirs, earlier_splits, strict=True):
            if key and split != UNPLACED:
                split_of[key] = min(split, split_of.get(key, split))  # of copies in several splits, training decides
        found = [split_of.get(key, UNPLACED) for key in ours]
        splits = np.where(splits == UNPLACED, found, splits)
    lacks_label = (dataset.states == UNKNOWN) | (dataset.objects == UNKNOWN)
    splits[lacks_label & (splits != UNPLACED)] = TRAIN
    return splits


def _hashes_in(table: Path, listed: Dataset) -> list[str]:
    """The hash of each photo that a table lists: the recorded one, or else that of its file, or else ""."""
    if table.is_file():
        rows = read_table(table, PHOTO_COLUMNS | {_HASH: (_HASH,)}, ["image", "state", "object"])
        if _HASH in rows and any(rows[_HASH]):
            return rows[_HASH].tolist()
    return fingerprint_all(listed)[0]


def _lone_names(images: Sequence[str], unless: Sequence[str] = ()) -> list[str]:
    """Each file's name without its folders, or "" if another has that name or `unless` has a better key for it."""
    names = [posixpath.basename(image) for image in images]
    counts = Counter(names)
    better_keys = unless or [""] * len(names)
    return [name if counts[name] == 1 and not key else "" for name, key in zip(names, better_keys, strict=True)]


def _absolute_paths(dataset: Dataset) -> list[str]:
    root = dataset.root.resolve()
    return [os.path.normpath(root / image) for image in dataset.images]
