"""Partial supervision: training images that keep only their state or only their object."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pairspace.data.dataset import UNKNOWN, Dataset
from pairspace.errors import PairspaceError, some
from pairspace.settings import HALF
from pairspace.storage.unpickle import load_pickle

KEEPS_STATE = 0
KEEPS_OBJECT = 1
_UNDECIDED = -1

Label = tuple[int, int]  # KEEPS_STATE and a state, or KEEPS_OBJECT and an object


def hide_labels(dataset: Dataset, partial: str, seed: int = 0) -> Dataset:
    """Hide one label of each training image.

    `partial` is a file of the authors' kind, or "half" for a seeded half-and-half split.
    """
    if dataset.is_partial:
        raise PairspaceError("Some training labels are already missing, so none can be hidden. Leave --partial out.")
    rows = dataset.rows("train")
    keeps = _half_and_half(dataset, rows, seed) if partial == HALF else _read_choices(Path(partial), len(rows))
    states = dataset.states.copy()
    objects = dataset.objects.copy()
    states[rows[keeps == KEEPS_OBJECT]] = UNKNOWN
    objects[rows[keeps == KEEPS_STATE]] = UNKNOWN
    return replace(dataset, states=states, objects=objects)


def _read_choices(path: Path, images: int) -> np.ndarray:
    """[images]: the label that each training image keeps, by a file."""
    if not path.is_file():
        raise PairspaceError(f"There is no file {path}. Give --partial a partial_*_split.pkl, or the word {HALF}.")
    choices = load_pickle(path)
    is_list = isinstance(choices, list | tuple | np.ndarray)
    if not is_list or len(choices) != images:
        held = f"{len(choices):,} entries" if is_list else "no list"
        raise PairspaceError(
            f"{path} has {held}, and the data set has {images:,} training images. "
            "Use the file made for this data set, with no photo skipped."
        )
    for number, choice in enumerate(choices, 1):
        if not np.isscalar(choice) or choice not in (KEEPS_STATE, KEEPS_OBJECT):
            raise PairspaceError(f"{path}, entry {number} is {choice!r}. Give 0 to keep the state, 1 for the object.")
    return np.array(choices)


def _half_and_half(dataset: Dataset, rows: np.ndarray, seed: int) -> np.ndarray:
    """[rows]: the label that each keeps. Every state and object first gets an image; the rest even out the halves."""
    order = np.random.default_rng(seed).permutation(len(rows))
    labels = (dataset.states[rows], dataset.objects[rows])
    names = (dataset.vocabulary.states, dataset.vocabulary.objects)
    images_of: dict[Label, list[int]] = {}
    for image in order.tolist():
        for kind in (KEEPS_STATE, KEEPS_OBJECT):
            images_of.setdefault((kind, int(labels[kind][image])), []).append(image)

    keeps = np.full(len(rows), _UNDECIDED)
    lacking = []
    for kind, index in images_of:
        if not _claim((kind, index), images_of, labels, keeps):
            lacking.append(names[kind][index])
    if lacking:
        raise PairspaceError(
            f"There are too few training images to keep one label of each and still have every state and object: "
            f"{some(lacking)} would be lost. Add images of them."
        )
    free = order[keeps[order] == _UNDECIDED]
    more_states = len(rows) // 2 - np.count_nonzero(keeps == KEEPS_STATE)
    keeps[free] = np.where(np.arange(len(free)) < more_states, KEEPS_STATE, KEEPS_OBJECT)
    return keeps


def _claim(start: Label, images_of: dict[Label, list[int]], labels: tuple[np.ndarray, ...], keeps: np.ndarray) -> bool:
    """Give a label a free image, or one whose holder can move to another, and so on: an augmenting path."""
    # For each label that is reached: the label that wants its image, and that image.
    wanted_by: dict[Label, tuple[Label, int] | None] = {start: None}
    queue = [start]
    for label in queue:
        for image in images_of[label]:
            if keeps[image] == _UNDECIDED:
                move: tuple[Label, int] | None = (label, image)
                while move:
                    taker, taken_image = move
                    keeps[taken_image] = taker[0]
                    move = wanted_by[taker]
                return True
            kind = int(keeps[image])
            holder = (kind, int(labels[kind][image]))
            if holder not in wanted_by:
                wanted_by[holder] = (label, image)
                queue.append(holder)
    return False
