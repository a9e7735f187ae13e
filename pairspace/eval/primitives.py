"""Evaluating a model that scores a pair as p(state) × p(object)."""

import logging
from typing import Any

import numpy as np

from pairspace.eval import inputs
from pairspace.eval.curves import Outcomes
from pairspace.eval.kernels import Group, group_of, rank_true_pairs, shortlist_pairs
from pairspace.eval.result import Ranking, Result
from pairspace.eval.shortlists import Shortlists
from pairspace.runtime.cores import quick_map

log = logging.getLogger(__name__)

_VALUES_PER_PART = 500_000  # less work than this does not pay for waking a thread


def evaluate(
    state_probs: Any, object_probs: Any, states: Any, objects: Any, seen: Any, candidates: Any = None, topk: int = 1
) -> Result:
    """Evaluate predictions by the seen/unseen protocol. Arguments are NumPy arrays or torch tensors.

    state_probs, object_probs: [images, states] and [images, objects] probabilities.
    states, objects: [images] true indices.
    seen: [states, objects] bool, the training pairs.
    candidates: [states, objects] bool, the pairs that may be predicted. None is the open world.
    """
    return rank(state_probs, object_probs, states, objects, seen, candidates, topk).result()


def rank(
    state_probs: Any, object_probs: Any, states: Any, objects: Any, seen: Any, candidates: Any = None, topk: int = 1
) -> Ranking:
    """The part of `evaluate` that needs no curve, and so works on images of one kind too."""
    probs = inputs.as_probabilities(state_probs, object_probs)
    images, shape = len(probs[0]), (probs[0].shape[1], probs[1].shape[1])
    states = inputs.as_labels(states, "states", images, shape[0])
    objects = inputs.as_labels(objects, "objects", images, shape[1])
    seen = inputs.as_pair_matrix(seen, "seen", shape)
    candidates = None if candidates is None else inputs.as_pair_matrix(candidates, "candidates", shape)
    k = inputs.as_topk(topk, seen.size)
    true_pairs = states * shape[1] + objects
    is_seen = seen.take(true_pairs)

    labels = (states, objects, is_seen, np.ones(images, bool) if candidates is None else candidates.take(true_pairs))
    bits = (probs[0].view(f"i{probs[0].itemsize}"), probs[1].view(f"i{probs[1].itemsize}"))
    groups = _groups(seen, candidates)
    label_hits = np.empty((2, images), bool)
    outcomes = Outcomes(is_seen, np.full(images, np.nan), np.zeros(images, bool), np.full(images, np.nan), label_hits)
    out = (outcomes.thresholds, outcomes.wins_tie, outcomes.gaps, label_hits)

    step = max(1, _VALUES_PER_PART // sum(shape))

    def rank_part(start: int) -> float:
        scratch = (np.empty(k + 16)[:k], np.empty(k + 16, np.int64)[:k])  # padded: threads share no cache line
        return rank_true_pairs(probs, bits, labels, groups, scratch, (start, min(start + step, images)), out)

    largest = np.max(quick_map(rank_part, range(0, images, step)))
    if np.isnan(largest):
        inputs.require_valid(*probs)
    if largest > 1.01:
        log.warning(f"A probability is {largest:g}. The published protocol takes probabilities: apply softmax.")
    return Ranking(outcomes, *label_hits.mean(axis=1).tolist())


def top_pairs(
    state_probs: Any, object_probs: Any, seen: Any, candidates: Any = None, bias: float = 0.0, topk: int = 1
) -> np.ndarray:
    """[images, topk] pair indices, best first, at a finite bias; −1 where the candidates run out."""
    probs = inputs.as_probabilities(state_probs, object_probs)
    inputs.require_valid(*probs)
    shape = (probs[0].shape[1], probs[1].shape[1])
    seen = inputs.as_pair_matrix(seen, "seen", shape)
    candidates = None if candidates is None else inputs.as_pair_matrix(candidates, "candidates", shape)
    shortlists = shortlist_pairs(probs, _groups(seen, candidates), inputs.as_topk(topk, seen.size))
    return Shortlists(*shortlists).top(inputs.as_bias(bias))


def _groups(seen: np.ndarray, candidates: np.ndarray | None) -> tuple[Group, Group]:
    if candidates is None:
        return group_of(seen.copy()), group_of(~seen)
    return group_of(seen & candidates), group_of(candidates > seen)
