"""Writing a split to a table, and keeping it as the photos change."""

import logging
import os
import posixpath
from pathlib import Path

import numpy as np

from pairspace.data.dataset import SPLITS, TRAIN, UNKNOWN, Dataset
from pairspace.data.images import PHOTO_ENDING
from pairspace.data.readers import read_dataset, require_utf8
from pairspace.data.splits import UNPLACED, extend_split, split_dataset, stratified_split
from pairspace.data.tables import write_csv
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike, relative_path
from pairspace.storage.ownership import has_header, require_replaceable

log = logging.getLogger(__name__)

_HEADER = ("image", "state", "object", "split")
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

    Old photos keep their splits: those of the table `keep`, of a data set in which only some rows have one, or of the
    table at `out`. That last is drawn again if no photo is new and a seed or a share asks for a draw.
    `anew` keeps none. Every photo must exist, unless `no_photos` says that the names are of features to import.
    """
    if (stratified and unseen is not None) or (keep and anew):
        raise PairspaceError("--stratified holds out no pair, and --anew keeps nothing. Leave out --unseen or --keep.")
    out = Path(out)
    _require_writable(out, overwrite)
    if not no_photos:
        _require_photos(dataset, out)

    earlier = np.full(len(dataset), UNPLACED)
    if keep or (out.exists() and out.stat().st_size):
        earlier = _splits_in(keep or out, dataset)
    if keep and (earlier == UNPLACED).all():
        raise PairspaceError(f"{keep} lists none of the photos in {dataset.root}. Check that it is their split.")
    kept = earlier
    asks_for_draw = stratified or seed is not None or unseen is not None or held_out is not None
    if not keep and dataset.blank_splits:
        kept = dataset.splits.copy()
        kept[list(dataset.blank_splits)] = UNPLACED
    elif not keep and asks_for_draw and UNPLACED not in earlier:
        anew = True

    seed = seed or 0
    unseen = _DEFAULT_SHARE if unseen is None else unseen
    held_out = _DEFAULT_SHARE if held_out is None else held_out
    if not anew and kept.max() > TRAIN:
        result = extend_split(dataset, kept, seed, held_out)
        log.info(f"{np.sum(kept != UNPLACED):,} photos keep their splits, and {np.sum(kept == UNPLACED):,} are placed.")
    elif stratified:
        result = stratified_split(dataset, seed, held_out)
    else:
        result = split_dataset(dataset, seed, unseen, held_out)

    moved = np.sum((earlier != UNPLACED) & (earlier != result.splits))
    if moved:
        log.warning(f"{moved:,} photos are now in another split than before. Runs on the earlier split have seen some.")
    write_photo_table(result, out, overwrite)
    return result


def write_photo_table(dataset: Dataset, out: PathLike, overwrite: bool = False) -> None:
    """Write a CSV that `read_dataset` reads back as the same data set, wherever it is written."""
    path = Path(out)
    _require_writable(path, overwrite)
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
    write_csv(path, list(columns), zip(*columns.values(), strict=True))


def _require_writable(out: Path, overwrite: bool) -> None:
    require_replaceable(out, overwrite, "a split", has_header(_HEADER, (*_HEADER, "group")))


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


def _splits_in(table: PathLike, dataset: Dataset) -> np.ndarray:
    """[images]: each photo's split in an earlier table. One that has lost a label can only be trained on."""
    earlier = read_dataset(table, split=False)
    split_of = dict(zip(_absolute_paths(earlier), earlier.splits.tolist(), strict=True))
    splits = np.array([split_of.get(path, UNPLACED) for path in _absolute_paths(dataset)])
    lacks_label = (dataset.states == UNKNOWN) | (dataset.objects == UNKNOWN)
    splits[lacks_label & (splits != UNPLACED)] = TRAIN
    return splits


def _absolute_paths(dataset: Dataset) -> list[str]:
    root = dataset.root.resolve()
    return [os.path.normpath(root / image) for image in dataset.images]
