"""Evaluating a model whose pair scores are p(state) × p(object), or the inner product of two embeddings."""

from dataclasses import replace
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval import inputs
from pairspace.eval.curves import Outcomes
from pairspace.eval.kernels import Group, group_of, rank_true_pairs, shortlist_pairs
from pairspace.eval.result import Ranking, Result
from pairspace.eval.stream import Shortlists, Stream
from pairspace.runtime.threads import quick_map

_VALUES_PER_PART = 500_000  # less work than this does not pay for waking a thread
_LEAST_PRODUCT = 1e-300
_SCORES_PER_BLOCK = 25_000_000


def evaluate(
    state_probs: Any,
    object_probs: Any,
    states: Any,
    objects: Any,
    seen: Any,
    candidates: Any = None,
    topk: int = 1,
    *,
    logarithms: bool = False,
) -> Result:
    """Evaluate predictions by the seen/unseen protocol. Arguments are NumPy arrays or torch tensors.

    state_probs, object_probs: [images, states] and [images, objects] probabilities.
    states, objects: [images] true indices.
    seen: [states, objects] bool, the training pairs.
    candidates: [states, objects] bool, the pairs that may be predicted. None is the open world.
    logarithms: a pair's score, to which the bias is added, is the logarithm of the product, and not the product.
    """
    return rank(state_probs, object_probs, states, objects, seen, candidates, topk, logarithms=logarithms).result()


def rank(
    state_probs: Any,
    object_probs: Any,
    states: Any,
    objects: Any,
    seen: Any,
    candidates: Any = None,
    topk: int = 1,
    *,
    logarithms: bool = False,
) -> Ranking:
    """The part of `evaluate` that needs no curve, and so works on images of one kind too."""
    state_probs, object_probs = inputs.as_probabilities(state_probs, object_probs)
    images, state_count = state_probs.shape
    object_count = object_probs.shape[1]
    states = inputs.as_labels(states, "states", images, state_count)
    objects = inputs.as_labels(objects, "objects", images, object_count)
    seen, candidates = _pair_matrices(seen, candidates, (state_count, object_count))
    k = inputs.as_topk(topk, seen.size)

    true_pairs = states * object_count + objects
    is_seen = seen.take(true_pairs)
    is_candidate = np.ones(images, bool) if candidates is None else candidates.take(true_pairs)
    label_hits = np.empty((2, images), bool)
    outcomes = Outcomes(
        is_seen=is_seen,
        thresholds=np.full(images, np.nan),
        wins_tie=np.zeros(images, bool),
        gaps=np.full(images, np.nan),
        label_hits=label_hits,
    )

    # The kernel's arguments. It fills the arrays of `outcomes`, a part of the rows on each thread.
    probs = (state_probs, object_probs)
    integer_type = f"i{state_probs.itemsize}"
    bits = (state_probs.view(integer_type), object_probs.view(integer_type))
    labels = (states, objects, is_seen, is_candidate)
    groups = _groups(seen, candidates)
    out = (outcomes.thresholds, outcomes.wins_tie, outcomes.gaps, label_hits)
    step = max(1, _VALUES_PER_PART // (state_count + object_count))

    def rank_part(start: int) -> float:
        scratch = (np.empty(k + 16)[:k], np.empty(k + 16, np.int64)[:k])  # padded: threads share no cache line
        rows = (start, min(start + step, images))
        return rank_true_pairs(probs, bits, labels, groups, scratch, rows, out)

    largest = np.max(quick_map(rank_part, range(0, images, step)))
    if np.isnan(largest):
        inputs.require_valid(state_probs, object_probs)
    if largest > 1.01:
        raise PairspaceError(f"A probability is {largest:g}, which is over 1. Apply softmax to the logits.")
    if logarithms:
        shortlists = _logarithms(Shortlists(*shortlist_pairs(probs, groups, k)))
        outcomes = replace(shortlists.outcomes(true_pairs, is_seen), label_hits=label_hits)
    state_accuracy, object_accuracy = label_hits.mean(axis=1).tolist()
    return Ranking(outcomes, state_accuracy, object_accuracy)


def top_pairs(
    state_probs: Any,
    object_probs: Any,
    seen: Any,
    candidates: Any = None,
    bias: float = 0.0,
    topk: int = 1,
    *,
    logarithms: bool = False,
) -> np.ndarray:
    """[images, topk] pair indices, best first, at a finite bias; −1 where the candidates run out."""
    state_probs, object_probs = inputs.as_probabilities(state_probs, object_probs)
    inputs.require_valid(state_probs, object_probs)
    seen, candidates = _pair_matrices(seen, candidates, (state_probs.shape[1], object_probs.shape[1]))
    k = inputs.as_topk(topk, seen.size)
    shortlists = Shortlists(*shortlist_pairs((state_probs, object_probs), _groups(seen, candidates), k))
    if logarithms:
        shortlists = _logarithms(shortlists)
    return shortlists.top(inputs.as_bias(bias))


def _logarithms(shortlists: Shortlists) -> Shortlists:
    """A product of zero stays a candidate, as it is without logarithms."""
    logarithms = np.log(shortlists.scores.clip(min=_LEAST_PRODUCT))
    return shortlists._replace(scores=np.where(shortlists.scores < 0, -np.inf, logarithms))


def evaluate_embeddings(
    image_embeddings: Any,
    pair_embeddings: Any,
    states: Any,
    objects: Any,
    seen: Any,
    candidates: Any = None,
    topk: int = 1,
    *,
    pairs: Any = None,
    offsets: Any = None,
) -> Result:
    """Evaluate the scores ⟨image, pair⟩ + offset, in blocks of images. Arguments are arrays or torch tensors.

    image_embeddings: [images, width].
    pair_embeddings: [pairs, width], by pair index unless `pairs` gives the (state, object) of each row.
    offsets: [pairs]. To rank by Euclidean distance, give −‖pair‖² and double the image embeddings.
    The rest is as in `evaluate`.
    """
    stream = stream_embeddings(
        image_embeddings, pair_embeddings, states, objects, seen, candidates, topk, pairs, offsets
    )
    return stream.result()


def stream_embeddings(
    image_embeddings: Any,
    pair_embeddings: Any,
    states: Any,
    objects: Any,
    seen: Any,
    candidates: Any,
    topk: int,
    pairs: Any,
    offsets: Any,
) -> Stream:
    """A stream that has taken in all the scores of `evaluate_embeddings`."""
    stream = Stream(seen, candidates, topk, pairs)
    image_embeddings = inputs.as_embeddings(image_embeddings, "image_embeddings")
    pair_embeddings = inputs.as_embeddings(pair_embeddings, "pair_embeddings")
    images, width = image_embeddings.shape
    state_count, object_count = np.shape(seen)
    pair_count = state_count * object_count if pairs is None else len(pairs)
    if pair_embeddings.shape != (pair_count, width):
        raise PairspaceError(
            f"pair_embeddings has shape {pair_embeddings.shape}. Give {(pair_count, width)}: a row for each pair."
        )
    if offsets is not None:
        offsets = inputs.as_offsets(offsets, pair_count)
    states = inputs.as_labels(states, "states", images, state_count)
    objects = inputs.as_labels(objects, "objects", images, object_count)

    step = max(1, _SCORES_PER_BLOCK // pair_count)
    buffer = np.empty((min(step, images), pair_count), np.result_type(image_embeddings, pair_embeddings))
    for start in range(0, images, step):
        rows = slice(start, start + step)
        block = image_embeddings[rows]
        scores = np.matmul(block, pair_embeddings.T, out=buffer[: len(block)])
        if offsets is not None:
            scores += offsets
        stream.update(scores, states[rows], objects[rows])
    return stream


def _pair_matrices(seen: Any, candidates: Any, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray | None]:
    seen = inputs.as_pair_matrix(seen, "seen", shape)
    if candidates is not None:
        candidates = inputs.as_pair_matrix(candidates, "candidates", shape)
    return seen, candidates


def _groups(seen: np.ndarray, candidates: np.ndarray | None) -> tuple[Group, Group]:
    """The seen and the unseen candidates, as the kernels take them."""
    if candidates is None:
        return group_of(seen.copy()), group_of(~seen)  # a copy is writable, so that both have one type in Numba
    return group_of(seen & candidates), group_of(candidates & ~seen)
