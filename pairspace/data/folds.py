"""Cross-validation over held-out pairs, within the training and validation images."""

import numpy as np

from pairspace.data.dataset import TEST, TRAIN, VAL, Dataset
from pairspace.data.leaks import group_numbers
from pairspace.errors import PairspaceError

_NO_FOLD = -1


def fold_dataset(dataset: Dataset, folds: int, fold: int, groups: np.ndarray | None = None) -> Dataset:
    """Split the same rows anew. Those that the fold does not use, the test images among them, are marked as test.

    Each pair is unseen in at most one fold, and every state and object stays in training. A fold's seen validation
    images are 1 / `folds` of each other pair's. So that a few large pairs do not decide, no pair is validated on
    more images than one of average size would be. No group has images in both training and validation.
    `groups` numbers each image's group, if that is not the data set's own.
    """
    if dataset.is_partial:
        raise PairspaceError("Folds hold out pairs, which partial labels do not tell. Leave out --folds.")
    if groups is None:
        groups = group_numbers(dataset)
    rng = np.random.default_rng(0)
    rows = rng.permutation(np.flatnonzero(dataset.splits != TEST))
    pair_of = dataset.states[rows].astype(np.int64) * dataset.vocabulary.shape[1] + dataset.objects[rows]
    pairs, counts = np.unique(pair_of, return_counts=True)
    rows_by_pair = np.split(rows[np.argsort(pair_of, kind="stable")], counts.cumsum()[:-1])
    unseen_in = _deal_pairs(pairs, counts, dataset.vocabulary.shape, folds, rng)
    most = int(np.ceil(counts.mean()))
    validated = _deal_groups(rows_by_pair, groups, folds, most) == fold

    splits = np.full(len(dataset), TEST, np.int8)
    for index in np.flatnonzero(unseen_in != fold):
        pair_rows = rows_by_pair[index]
        splits[pair_rows] = np.where(validated[pair_rows], VAL, TRAIN)
    group_trains = np.isin(groups, groups[splits == TRAIN])  # [images]
    for index in np.flatnonzero(unseen_in == fold):
        pair_rows = rows_by_pair[index]
        usable = pair_rows[~group_trains[pair_rows]]
        splits[usable[:most]] = VAL

    result = dataset.with_splits(splits)
    for kind, of_kind in (("seen", result.seen), ("unseen", ~result.seen)):
        if not (result.pairs[VAL] & of_kind).any():
            raise PairspaceError(
                f"Fold {fold} would have no {kind} images to validate on: the {len(rows):,} images form only "
                f"{len(np.unique(groups[rows])):,} groups, and no fold may divide one. Lower --folds, or use smaller "
                "groups. Identical files count as one group."
            )
    return result


def _deal_pairs(
    pairs: np.ndarray, counts: np.ndarray, shape: tuple[int, int], folds: int, rng: np.random.Generator
) -> np.ndarray:
    """[pairs]: the fold in which each is unseen. Largest first, each goes to the emptiest fold that can lose it."""
    states, objects = np.divmod(pairs, shape[1])
    seen_by_state = np.tile(np.bincount(states), (folds, 1))  # [folds, states] pairs that are still seen
    seen_by_object = np.tile(np.bincount(objects), (folds, 1))  # [folds, objects]
    unseen_in = np.full(len(pairs), _NO_FOLD)
    sizes = np.zeros(folds, int)
    for index in np.lexsort((rng.random(len(pairs)), -counts)):
        state = states[index]
        object_ = objects[index]
        able = np.flatnonzero((seen_by_state[:, state] > 1) & (seen_by_object[:, object_] > 1))
        if len(able):
            fold = rng.choice(able[sizes[able] == sizes[able].min()])
            unseen_in[index] = fold
            sizes[fold] += 1
            seen_by_state[fold, state] -= 1
            seen_by_object[fold, object_] -= 1
    if not sizes.all():
        raise PairspaceError(
            f"Only {sizes.sum()} pairs can be held out with every state and object left in training, which is too "
            f"few for {folds} folds. Lower --folds, or add photos of other pairs."
        )
    return unseen_in


def _deal_groups(rows_by_pair: list[np.ndarray], groups: np.ndarray, folds: int, most: int) -> np.ndarray:
    """[images]: the fold that validates on each image's group. A pair's groups are dealt until it has `most` images."""
    groups_by_pair = [list(dict.fromkeys(groups[rows].tolist())) for rows in rows_by_pair]  # shuffled, as the rows are
    sizes = np.bincount(groups[np.concatenate(rows_by_pair)])
    fold_of: dict[int, int] = {}
    for pair_groups in groups_by_pair:
        if not any(group in fold_of for group in pair_groups):
            fold_of[pair_groups[0]] = _NO_FOLD  # one always trains, so that the pair is seen

    turn = 0
    for pair_groups in groups_by_pair:
        # A pair of few, large groups cannot reach every fold, so it goes on where the last pair stopped.
        if sizes[pair_groups].max() == 1:
            turn = 0
        dealt_images = 0
        for group in pair_groups:
            if group in fold_of:
                continue
            if dealt_images < most:
                fold_of[group] = turn % folds
                dealt_images += sizes[group]
                turn += 1
            else:
                fold_of[group] = _NO_FOLD
    return np.array([fold_of.get(group, _NO_FOLD) for group in groups.tolist()])
