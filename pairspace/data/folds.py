"""Cross-validation over held-out pairs, within the training and validation images."""

from dataclasses import replace

import numpy as np

from pairspace.data.dataset import SPLITS, Dataset, listed_pairs
from pairspace.errors import PairspaceError

_TRAIN, _VAL, _UNUSED = range(len(SPLITS))


def fold_dataset(dataset: Dataset, folds: int, fold: int) -> Dataset:
    """The same rows, split anew. Those that the fold does not use, the test images among them, are marked as test.

    Each pair is unseen in at most one fold, and every state and object stays in training. A fold's seen validation
    images are 1 / `folds` of each other pair's. So that a few large pairs do not decide, no pair is validated on
    more images than one of average size would be.
    """
    if dataset.is_partial:
        raise PairspaceError("Folds hold out pairs, which partial labels do not tell. Leave out --folds.")
    rng, rows = np.random.default_rng(0), np.flatnonzero(dataset.splits != SPLITS.index("test"))
    rows = rng.permutation(rows)
    pair_of = dataset.states[rows].astype(np.int64) * dataset.vocabulary.shape[1] + dataset.objects[rows]
    pairs, counts = np.unique(pair_of, return_counts=True)
    by_pair = np.split(rows[np.argsort(pair_of, kind="stable")], counts.cumsum()[:-1])
    unseen_in, most = _deal(pairs, counts, dataset.vocabulary.shape, folds, rng), int(np.ceil(counts.mean()))

    splits = np.full(len(dataset), _UNUSED, np.int8)
    for own, own_fold in zip(by_pair, unseen_in, strict=True):
        if own_fold == fold:
            splits[own[:most]] = _VAL
        else:
            splits[own] = _TRAIN
            splits[own[1 : 1 + most][fold::folds]] = _VAL  # the first always trains, so that the pair is seen
    listed = listed_pairs(dataset.vocabulary, dataset.states, dataset.objects, splits)
    return replace(dataset, splits=splits, pairs=listed)


def _deal(
    pairs: np.ndarray, counts: np.ndarray, shape: tuple[int, int], folds: int, rng: np.random.Generator
) -> np.ndarray:
    """The fold in which each pair is unseen, or −1. Largest first, each goes to the emptiest fold that can lose it."""
    states, objects = np.divmod(pairs, shape[1])
    left = [np.tile(np.bincount(labels), (folds, 1)) for labels in (states, objects)]  # [folds, classes] seen pairs
    unseen_in, sizes = np.full(len(pairs), -1), np.zeros(folds, int)
    for index in np.lexsort((rng.random(len(pairs)), -counts)):
        able = np.flatnonzero((left[0][:, states[index]] > 1) & (left[1][:, objects[index]] > 1))
        if len(able):
            unseen_in[index] = fold = rng.choice(able[sizes[able] == sizes[able].min()])
            sizes[fold] += 1
            left[0][fold, states[index]] -= 1
            left[1][fold, objects[index]] -= 1
    if not sizes.all():
        raise PairspaceError(
            f"Only {sizes.sum()} pairs can be held out with every state and object left in training, which is too "
            f"few for {folds} folds. Lower --folds, or add photos of other pairs."
        )
    return unseen_in
