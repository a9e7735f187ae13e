"""Who is held out in each round of cross-validation. No group is ever divided."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from pairspace.data.dataset import UNKNOWN

FOLDS = 5


class Round(NamedTuple):
    learnt: np.ndarray  # places among the photos
    held_out: np.ndarray


def photo_rounds(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> list[Round]:
    """Each photo is held out once. A group goes to the fold that has least of its labels, and then least of all."""
    kinds = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    members = defaultdict(list)
    for place in rng.permutation(len(groups)).tolist():
        members[groups[place]].append(place)
    folds, count = np.empty(len(groups), int), min(FOLDS, len(members))
    held, sizes = np.zeros((count, kinds.max() + 1), int), [0] * count
    for places in sorted(members.values(), key=len, reverse=True):
        alike = held[:, kinds[places]].sum(1).tolist()
        folds[places] = fold = min(range(count), key=lambda fold: (alike[fold], sizes[fold]))
        np.add.at(held[fold], kinds[places], 1)
        sizes[fold] += len(places)
    return [Round(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(count)]


def pair_rounds(labels: np.ndarray, groups: np.ndarray, most: int, rng: np.random.Generator) -> list[Round]:
    """Each round holds out about a fifth of the pairs whole, whose states and objects stay in other pairs."""
    full = (labels != UNKNOWN).all(1)
    pairs, photos_pairs = np.unique(labels[full], axis=0, return_inverse=True)
    waiting, rounds = rng.permutation(len(pairs)).tolist(), []
    for _ in range(most):
        states, objects = (Counter(column.tolist()) for column in pairs.T)
        taken: list[int] = []
        for pair in waiting:
            state, object_ = pairs[pair].tolist()
            if len(taken) < len(pairs) / FOLDS and states[state] > 1 and objects[object_] > 1:
                taken.append(pair)
                states[state] -= 1
                objects[object_] -= 1
        waiting = np.setdiff1d(waiting, taken, assume_unique=True).tolist()
        held_out = np.flatnonzero(full)[np.isin(photos_pairs.ravel(), taken)]
        learnt = np.flatnonzero(~np.isin(groups, groups[held_out]))
        if len(held_out) and len(learnt) >= len(groups) / 3:  # with less, it would say little of the whole
            rounds.append(Round(learnt, held_out))
    return rounds
