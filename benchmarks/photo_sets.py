"""Small sets of real photos, each split in two ways that share their test photos."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from pairspace.data import Dataset, read_dataset, split_dataset
from pairspace.data.dataset import TEST, TRAIN, VAL

SIZES = {"cards": (64, 64), "cars": (96, 64), "myntra": (48, 64)}  # widths and heights that two cores can afford
_COLOURS, _ARTICLES, _PHOTOS_A_PAIR = 10, 20, 12  # in the part of Myntra


def whole_set(name: str, archives: Path, folder: Path) -> Dataset:
    return read_dataset(_unpacked(name, archives, folder) / "labels.csv")


def common_labels(dataset: Dataset) -> np.ndarray:
    """The rows of Myntra's commonest colours and articles."""
    colours = np.bincount(dataset.states).argsort()[-_COLOURS:]
    articles = np.bincount(dataset.objects).argsort()[-_ARTICLES:]
    return np.flatnonzero(np.isin(dataset.states, colours) & np.isin(dataset.objects, articles))


def seen_only(name: str, archives: Path, folder: Path) -> Dataset:
    """The set with training and test photos of every pair, and no validation photos."""
    root = _unpacked(name, archives, folder)
    table = root / "labels.csv"
    if name == "myntra":
        table = root / "part.csv"
        _part_of_myntra(pd.read_csv(root / "labels.csv")).to_csv(table, index=False)
    return read_dataset(table, split=False)


def with_unseen(dataset: Dataset) -> Dataset:
    """The same test photos, with three pairs in ten taken out of training. The photos that leave it validate."""
    rows = dataset.rows("train")
    drawn = split_dataset(replace(dataset.subset(rows), default_split=False), held_out=0.15)
    splits = np.full(len(dataset), TEST, np.int8)
    splits[rows] = np.where(drawn.splits == TRAIN, TRAIN, VAL)
    return dataset.with_splits(splits)


def _unpacked(name: str, archives: Path, folder: Path) -> Path:
    root = folder / name
    if not root.exists():
        with zipfile.ZipFile(archives / f"{name}.zip") as archive:
            archive.extractall(root)
    return root


def _part_of_myntra(labels: pd.DataFrame) -> pd.DataFrame:
    """Some photos of each pair of the commonest colours and articles. Every third is a test photo."""
    colours = labels.state.value_counts().index[:_COLOURS]
    articles = labels.object.value_counts().index[:_ARTICLES]
    common = labels[labels.state.isin(colours) & labels.object.isin(articles)].sample(frac=1, random_state=0)
    place = common.groupby(["state", "object"]).cumcount()
    common = common.assign(split=np.where(place % 3 == 2, "test", "train"))
    return common.loc[place < _PHOTOS_A_PAIR, ["image", "state", "object", "split"]]
