"""Where a photo's best pairs and its own label stand among all pairs, without holding a score for each pair."""

from typing import NamedTuple

import numpy as np

from pairspace.data.dataset import UNKNOWN
from pairspace.runtime.jit import kernel

FIRST, SECOND, BEST_SEEN, BEST_UNSEEN = range(4)


class Standings(NamedTuple):
    pairs: np.ndarray  # [photos, 4]: the first and the second pair, the best seen one and the best unseen
    scores: np.ndarray  # [photos, 4]: theirs, or −∞ where there is no such pair
    label_ranks: np.ndarray  # [photos]: how many pairs score above the best that fits its labels


def standings(
    terms: np.ndarray, offsets: np.ndarray, common: np.ndarray, unseen: np.ndarray, labels: np.ndarray
) -> Standings:
    """From [photos, terms] values, [states, objects] offsets and unseen pairs, and [photos, 2] labels.

    The terms are the states', the objects', and then those of the pairs whose indices are `common`.
    """
    photos = len(terms)
    found = Standings(np.zeros((photos, 4), int), np.full((photos, 4), -np.inf, np.float32), np.zeros(photos, int))
    _stand(terms, offsets.copy(), common, unseen, np.ascontiguousarray(labels), *found)
    return found


@kernel
def _stand(
    terms: np.ndarray,
    table: np.ndarray,
    common: np.ndarray,
    unseen: np.ndarray,
    labels: np.ndarray,
    pairs: np.ndarray,
    scores: np.ndarray,
    label_ranks: np.ndarray,
) -> None:
    states, objects = table.shape
    flat = table.reshape(-1)
    common_offsets = flat[common]
    seen_pairs = np.flatnonzero(~unseen)
    for photo in range(len(terms)):
        of_states = terms[photo, :states]
        of_objects = terms[photo, states : states + objects]
        flat[common] = common_offsets + terms[photo, states + objects :]
        best_pairs = pairs[photo]
        best = scores[photo]

        of_label = np.float32(-np.inf)
        for state in _fitting(labels[photo, 0], states):
            for object_ in _fitting(labels[photo, 1], objects):
                of_label = max(of_label, of_states[state] + of_objects[object_] + table[state, object_])
        for pair in seen_pairs:
            score = of_states[pair // objects] + of_objects[pair % objects] + flat[pair]
            _enter(int(pair), score, BEST_SEEN, best_pairs, best)

        for state in range(states):
            # Counting vectorises, and shows that most states have no unseen pair worth a closer look.
            least = min(best[SECOND], best[BEST_UNSEEN])
            of_state = of_states[state]
            above_label = 0
            contenders = 0
            for object_ in range(objects):
                score = of_state + of_objects[object_] + table[state, object_]
                above_label += score > of_label
                contenders += (score > least) & unseen[state, object_]
            label_ranks[photo] += above_label
            for object_ in range(objects if contenders else 0):
                score = of_state + of_objects[object_] + table[state, object_]
                if score > least and unseen[state, object_]:
                    _enter(state * objects + object_, score, BEST_UNSEEN, best_pairs, best)


@kernel
def _enter(pair: int, score: float, kind: int, best_pairs: np.ndarray, best: np.ndarray) -> None:
    """Give a pair each place that it wins: first, second, and the best of its kind."""
    if score > best[FIRST]:
        best[SECOND], best_pairs[SECOND] = best[FIRST], best_pairs[FIRST]
        best[FIRST], best_pairs[FIRST] = score, pair
    elif score > best[SECOND]:
        best[SECOND], best_pairs[SECOND] = score, pair
    if score > best[kind]:
        best[kind], best_pairs[kind] = score, pair


@kernel
def _fitting(label: int, classes: int) -> range:
    return range(classes) if label == UNKNOWN else range(label, label + 1)
