"""Writing a split to a table, and keeping it as the photos change."""

import logging
import os
from pathlib import Path

import numpy as np

from pairspace.data.dataset import UNKNOWN, Dataset
from pairspace.data.placing import UNPLACED, extend_split, stratified_split
from pairspace.data.readers.layouts import read_dataset
from pairspace.data.readers.photo_table import require_photos, require_split_place, write_photo_table
from pairspace.data.splitting import split_dataset
from pairspace.errors import PairspaceError
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)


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
    require_split_place(out := Path(out), overwrite)
    if not no_photos:
        require_photos(dataset, out)
    earlier = _splits_in(keep or out, dataset) if keep or (out.exists() and out.stat().st_size) else None
    old = np.full(len(dataset), UNPLACED) if earlier is None else earlier.copy()
    if keep and (old == UNPLACED).all():
        raise PairspaceError(f"{keep} lists none of the photos in {dataset.root}. Check that it is their split.")
    if dataset.blank_splits and not keep:
        old = dataset.splits.copy()
        old[list(dataset.blank_splits)] = UNPLACED
    elif not keep and UNPLACED not in old and (stratified or (seed, unseen, held_out) != (None,) * 3):
        anew = True
    seed, unseen, held_out = seed or 0, *(0.3 if share is None else share for share in (unseen, held_out))

    if not anew and old.max() > 0:
        result = extend_split(dataset, old, seed, held_out)
        log.info(f"{np.sum(old != UNPLACED):,} photos keep their splits, and {np.sum(old == UNPLACED):,} are placed.")
    elif stratified:
        result = stratified_split(dataset, seed, held_out)
    else:
        result = split_dataset(dataset, seed, unseen, held_out)
    if earlier is not None and (moved := np.sum((earlier != UNPLACED) & (earlier != result.splits))):
        log.warning(f"{moved:,} photos are now in another split than before. Runs on the earlier split have seen some.")
    write_photo_table(result, out, overwrite)
    return result


def _splits_in(table: PathLike, dataset: Dataset) -> np.ndarray:
    """[images]: each photo's split in an earlier table. One that has lost a label can only be trained on."""
    earlier = read_dataset(table, split=False)
    split_of = dict(zip(_paths(earlier), earlier.splits.tolist(), strict=True))
    splits = np.array([split_of.get(path, UNPLACED) for path in _paths(dataset)])
    return np.where((dataset.states == UNKNOWN) | (dataset.objects == UNKNOWN), np.minimum(splits, 0), splits)


def _paths(dataset: Dataset) -> list[str]:
    root = dataset.root.resolve()
    return [os.path.normpath(root / image) for image in dataset.images]
