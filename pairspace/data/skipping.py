"""Leaving photos out of a data set, with the result of deleting their rows."""

import logging
from dataclasses import replace

import numpy as np

from pairspace.data.dataset import UNKNOWN, Dataset, Vocabulary, listed_pairs
from pairspace.data.splitting import split_dataset
from pairspace.errors import some

log = logging.getLogger(__name__)


def keep_rows(dataset: Dataset, kept: np.ndarray) -> Dataset:
    """A benchmark keeps its listed pairs. Either way, the pairs that lose their last training photo are named."""
    if len(kept) == len(dataset):
        return dataset
    rest = dataset.subset(kept)
    before, after = (listed_pairs(each.vocabulary, each.states, each.objects, each.splits) for each in (dataset, rest))
    if len(emptied := np.flatnonzero(before[0] & ~after[0])):
        outcome = "They no longer count as seen" if dataset.labels_from_rows else "They are listed, and so stay seen"
        outcome = "The split is drawn again without them" if dataset.default_split else outcome
        names = some(map(dataset.vocabulary.pair_name, emptied.tolist()), 20)
        log.warning(f"These pairs have no readable training photo: {names}. {outcome}.")
    if not dataset.labels_from_rows:
        return rest
    state_names, states = _renumbered(rest.vocabulary.states, rest.states)
    object_names, objects = _renumbered(rest.vocabulary.objects, rest.objects)
    vocabulary = Vocabulary(state_names, object_names)
    pairs = listed_pairs(vocabulary, states, objects, rest.splits)
    rest = replace(rest, vocabulary=vocabulary, states=states, objects=objects, pairs=pairs)
    return split_dataset(rest) if dataset.default_split else rest


def _renumbered(names: tuple[str, ...], labels: np.ndarray) -> tuple[tuple[str, ...], np.ndarray]:
    used = np.unique(labels[labels != UNKNOWN])
    numbers = np.where(labels == UNKNOWN, UNKNOWN, used.searchsorted(labels))
    return tuple(names[index] for index in used), numbers.astype(np.int32)
