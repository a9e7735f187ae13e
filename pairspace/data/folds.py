"""Cross-validation over held-out pairs, within the training and validation images."""

from itertools import compress

import numpy as np

from pairspace.data.dataset import SPLITS, Dataset
from pairspace.data.groups import group_numbers
from pairspace.errors import PairspaceError

_TRAIN, _VAL, _UNUSED = range(len(SPLITS))


def fold_dataset(dataset: Dataset, folds: int, fold: int, groups: np.ndarray | None = None) -> Dataset:
    """The same rows, split anew. Those that the fold does not use, the test images among them, are marked as test.

    Each pair is unseen in at most one fold, and every state and object stays in training. A fold's seen validation
    images are 1 / `folds` of each other pair's. So that a few large pairs do not decide, no pair is validated on
    more images than one of average size would be. No group has images in both training and validation.
    `groups` numbers each image's group, if that is not the data set's own.
    """
    if dataset.is_partial:
        raise PairspaceError("Folds hold out pairs, which partial labels do not tell. Leave out --folds.")
    groups = group_numbers(dataset) if groups is None else groups
    rng, rows = np.random.default_rng(0), np.flatnonzero(dataset.splits != SPLITS.index("test"))
    rows = rng.permutation(rows)
    pair_of = dataset.states[rows].astype(np.int64) * dataset.vocabulary.shape[1] + dataset.objects[rows]
    pairs, counts = np.unique(pair_of, return_counts=True)
    by_pair = np.split(rows[np.argsort(pair_of, kind="stable")], counts.cumsum()[:-1])
    unseen_in, most = _deal(pairs, counts, dataset.vocabulary.shape, folds, rng), int(np.ceil(counts.mean()))

    splits, validated = np.full(len(dataset), _UNUSED, np.int8), _deal_groups(by_pair, groups, folds, most) == fold
    for own in compress(by_pair, unseen_in != fold):
        splits[own] = np.where(validated[own], _VAL, _TRAIN)
    trained = np.isin(groups, groups[splits == _TRAIN])
    for own in compress(by_pair, unseen_in == fold):
        splits[own[~trained[own]][:most]] = _VAL
    listed = (result := dataset.with_splits(splits)).pairs
    for kind, found in (("seen", listed[_VAL] & listed[_TRAIN]), ("unseen", listed[_VAL] & ~listed[_TRAIN])):
        if not found.any():
            raise PairspaceError(
                f"Fold {fold} would have no {kind} images to validate on: the {len(rows):,} images form only "
                f"{len(np.unique(groups[rows])):,} groups, and no fold may divide one. Lower --folds, or use smaller "
                "groups. Identical files count as one group."
            )
    return result


def _deal_groups(by_pair: list[np.ndarray], groups: np.ndarray, folds: int, most: int) -> np.ndarray:
    """[images]: the fold that validates on each image's group, or −1. `by_pair` has each pair's rows, shuffled."""
    in_order = [list(dict.fromkeys(groups[own].tolist())) for own in by_pair]
    fold_of: dict[int, int] = {}
    sizes, turn = np.bincount(groups[np.concatenate(by_pair)]), 0
    for own in in_order:
        if not fold_of.keys() & own:
            fold_of[own[0]] = -1  # one always trains, so that the pair is seen
    for own in in_order:
        free = [group for group in own if group not in fold_of]
        turn *= sizes[own].max() > 1  # a pair of few, large groups cannot reach every fold, so the next goes on
        for group, images in zip(free, sizes[free].cumsum() - sizes[free], strict=True):
            fold_of[group], turn = (turn % folds, turn + 1) if images < most else (-1, turn)
    return np.array([fold_of.get(group, -1) for group in groups.tolist()])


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
