"""Partial supervision: training images that keep only their state or only their object."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.data.dataset import UNKNOWN, Dataset
from pairspace.errors import PairspaceError, some
from pairspace.settings import HALF
from pairspace.storage.pickles import load_pickle

KEEPS_STATE, KEEPS_OBJECT = 0, 1


def hide_labels(dataset: Dataset, partial: str, seed: int = 0) -> Dataset:
    """`partial` is a file of the authors' kind, or "half" for a seeded half-and-half split."""
    rows = dataset.rows("train")
    states, objects = dataset.states.copy(), dataset.objects.copy()
    if dataset.is_partial:
        raise PairspaceError("Some training labels are already missing, so none can be hidden. Leave --partial out.")
    keeps = _half_and_half(dataset, rows, seed) if partial == HALF else _read_choices(Path(partial), len(rows))
    states[rows[keeps == KEEPS_OBJECT]] = UNKNOWN
    objects[rows[keeps == KEEPS_STATE]] = UNKNOWN
    return replace(dataset, states=states, objects=objects)


def _read_choices(path: Path, images: int) -> np.ndarray:
    if not path.is_file():
        raise PairspaceError(f"There is no file {path}. Give --partial a partial_*_split.pkl, or the word {HALF}.")
    choices = load_pickle(path)
    if not isinstance(choices, list | tuple | np.ndarray) or len(choices) != images:
        held = f"{len(choices):,} entries" if isinstance(choices, list | tuple | np.ndarray) else "no list"
        raise PairspaceError(
            f"{path} has {held}, and the data set has {images:,} training images. "
            "Use the file made for this data set, with no photo skipped."
        )
    for number, choice in enumerate(choices, 1):
        if not np.isscalar(choice) or choice not in (KEEPS_STATE, KEEPS_OBJECT):
            raise PairspaceError(f"{path}, entry {number} is {choice!r}. Give 0 to keep the state, 1 for the object.")
    return np.array(choices)


def _half_and_half(dataset: Dataset, rows: np.ndarray, seed: int) -> np.ndarray:
    """Every state and object first gets an image of its own; the rest even out the halves."""
    order = np.random.default_rng(seed).permutation(len(rows))
    labels = (dataset.states[rows], dataset.objects[rows])
    images_of: dict[tuple[int, int], list[int]] = {}
    for image in order.tolist():
        for kind in (KEEPS_STATE, KEEPS_OBJECT):
            images_of.setdefault((kind, int(labels[kind][image])), []).append(image)

    keeps, lacking = np.full(len(rows), -1), []
    for kind, label in images_of:
        if not _claim((kind, label), images_of, labels, keeps):
            lacking.append((dataset.vocabulary.states, dataset.vocabulary.objects)[kind][label])
    if lacking:
        raise PairspaceError(
            f"There are too few training images to keep one label of each and still have every state and object: "
            f"{some(lacking)} would be lost. Add images of them."
        )
    free = order[keeps[order] < 0]
    more_states = len(rows) // 2 - np.count_nonzero(keeps == KEEPS_STATE)
    keeps[free] = np.where(np.arange(len(free)) < more_states, KEEPS_STATE, KEEPS_OBJECT)
    return keeps


def _claim(
    start: tuple[int, int],
    images_of: dict[tuple[int, int], list[int]],
    labels: tuple[np.ndarray, ...],
    keeps: np.ndarray,
) -> bool:
    """Give a label a free image, or one whose holder can move to another, and so on: an augmenting path."""
    taken_by: dict[tuple[int, int], tuple[tuple[int, int], int] | None] = {start: None}
    queue = [start]
    for label in queue:
        for image in images_of[label]:
            if keeps[image] < 0:
                move: tuple[tuple[int, int], int] | None = (label, image)
                while move:
                    keeps[move[1]] = move[0][0]
                    move = taken_by[move[0]]
                return True
            holder = (int(keeps[image]), int(labels[keeps[image]][image]))
            if holder not in taken_by:
                taken_by[holder] = (label, image)
                queue.append(holder)
    return False
