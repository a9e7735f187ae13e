"""Ranking pairs: by p(state) × p(object), without forming an image's table of scores, or from rows of any scores.

A *group* is the seen or the unseen candidates, as a matrix and as sparse rows: the objects that go with
state s are `objects[starts[s]:starts[s + 1]]`. Scores are float64, in which a product of two float32 is exact.
Pair a *beats* pair b if it scores more, or scores the same and has the lower index.
"""

from typing import Any

import numpy as np

from pairspace.runtime.jit import inlined, kernel, lean_kernel

Group = tuple[np.ndarray, np.ndarray, np.ndarray]  # members, starts, objects
NO_PAIR = np.iinfo(np.int64).max
SEEN, UNSEEN, MASKED = 0, 1, 2  # the kinds of pair
_BLOCK = 512


@inlined
def beats(score: float, pair: Any, other_score: float, other_pair: int) -> bool:
    return score > other_score or (score == other_score and pair < other_pair)


@kernel
def group_of(members: np.ndarray) -> Group:
    """`members` is [states, objects] bool."""
    starts = np.zeros(len(members) + 1, np.uint64)
    objects = np.empty(members.size + 1, np.uint32)
    end = np.uint64(0)
    for state in range(len(members)):
        row = members[state]
        for object_ in range(len(row)):
            objects[end] = object_
            end += np.uint64(row[object_])
        starts[state + 1] = end
    return members, starts, objects


@inlined
def _largest(probs: np.ndarray, bits: np.ndarray) -> Any:
    """The first index of the largest value, or -1 if any is negative, infinite or NaN.

    `bits` is `probs` viewed as integers, which order non-negative floats alike, and whose minimum and
    maximum vectorise. So one quick pass both finds the maximum and checks the input.
    """
    low = high = bits[0]
    for i in range(len(bits)):
        low, high = min(low, bits[i]), max(high, bits[i])
    if low < 0:  # a sign bit is set, which only -0.0 may do
        for i in range(len(probs)):
            if not probs[i] >= 0:
                return -1
        if high <= 0:
            return 0
    best = np.int32(len(bits))
    for i in range(len(bits)):
        best = min(best, np.int32(i) if bits[i] == high else np.int32(len(bits)))
    return np.int64(best) if probs[best] < np.inf else -1


@inlined
def _in_top(probs: np.ndarray, true: int, best: int, k: int) -> bool:
    if true == best or k == 1:
        return true == best
    ahead, own = 0, probs[true]
    for i in range(len(probs)):
        ahead += (probs[i] > own) | ((probs[i] == own) & (i < true))
    return ahead < k


@inlined
def _fill(scores: np.ndarray, pairs: np.ndarray, score: float, pair: int) -> None:
    for slot in range(len(scores)):
        scores[slot], pairs[slot] = score, pair


@inlined
def _search(
    state_probs: np.ndarray,
    object_probs: np.ndarray,
    best_state: int,
    best_object: int,
    group: Group,
    scores: np.ndarray,
    pairs: np.ndarray,
    enough: int,
) -> int:
    """Merge a group's pairs into the sorted list (scores, pairs), and count those that entered it.

    No pair of state s scores more than p(s) × max p(object), so a state is skipped whole unless that
    bound beats the end of the list. The likeliest state goes first, to raise the bar early.
    The search ends once `enough` pairs have entered.
    """
    members, starts, objects = group
    width, last, entered = len(object_probs), len(scores) - 1, 0
    ceiling, bar, bar_pair = np.float64(object_probs[best_object]), scores[last], pairs[last]
    top_score, top_pair = state_probs[best_state] * ceiling, best_state * width + best_object
    if top_score > 0:  # then no pair beats this one, which often settles the search
        if not beats(top_score, top_pair, bar, bar_pair):
            return 0
        if last == 0 and members[best_state, best_object]:
            scores[0], pairs[0] = top_score, top_pair
            return 1

    state, following = best_state, 0
    while state < len(state_probs):
        probability, first_pair = np.float64(state_probs[state]), state * width
        if beats(probability * ceiling, first_pair, bar, bar_pair):
            for place in range(starts[state], starts[state + 1]):
                score = probability * object_probs[objects[place]]
                if score < bar:
                    continue
                pair = first_pair + np.int64(objects[place])
                if beats(score, pair, bar, bar_pair):
                    slot = last
                    while slot > 0 and beats(score, pair, scores[slot - 1], pairs[slot - 1]):
                        scores[slot], pairs[slot] = scores[slot - 1], pairs[slot - 1]
                        slot -= 1
                    scores[slot], pairs[slot] = score, pair
                    bar, bar_pair = scores[last], pairs[last]
                    entered += 1
                    if entered == enough:
                        return entered
        state = following
        while state < len(state_probs) and (state_probs[np.uint64(state)] * ceiling < bar or state == best_state):
            state += 1
        following = state + 1
    return entered


@lean_kernel
def rank_true_pairs(
    probs: tuple[np.ndarray, np.ndarray],
    bits: tuple[np.ndarray, np.ndarray],
    labels: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    groups: tuple[Group, Group],
    scratch: tuple[np.ndarray, np.ndarray],
    rows: tuple[int, int],
    out: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
) -> float:
    """Fill `out` for these rows. Returns their largest probability, or NaN if one is invalid.

    A bias never reorders a group. So if r < k pairs of its own group beat an image's true pair, the
    image is a hit exactly when the true pair beats the (k − r)-th best pair of the other group, its *rival*.
    """
    states, objects, is_seen, is_candidate = labels
    thresholds, wins_tie, gaps, primitive_hits = out
    scores, pairs = scratch  # [k] each
    k, largest = len(scores), 0.0
    for row in range(rows[0], rows[1]):
        state_probs, object_probs = probs[0][row], probs[1][row]
        best_state, best_object = _largest(state_probs, bits[0][row]), _largest(object_probs, bits[1][row])
        if best_state < 0 or best_object < 0:
            return np.nan
        largest = max(largest, state_probs[best_state], object_probs[best_object])
        primitive_hits[0, row] = _in_top(state_probs, states[row], best_state, k)
        primitive_hits[1, row] = _in_top(object_probs, objects[row], best_object, k)
        if not is_candidate[row]:
            continue

        true_score = np.float64(state_probs[states[row]]) * object_probs[objects[row]]
        true_pair = states[row] * len(object_probs) + objects[row]
        own, other = (groups[0], groups[1]) if is_seen[row] else (groups[1], groups[0])
        _fill(scores, pairs, true_score, true_pair)
        ahead = _search(state_probs, object_probs, best_state, best_object, own, scores, pairs, k)
        if ahead == k:
            continue
        _fill(scores, pairs, -np.inf, NO_PAIR)
        _search(state_probs, object_probs, best_state, best_object, other, scores, pairs, -1)
        rival = k - ahead - 1
        thresholds[row] = true_score - scores[rival] if is_seen[row] else scores[rival] - true_score
        wins_tie[row] = true_pair < pairs[rival]
        gaps[row] = scores[k - 1] - true_score
    return largest


@kernel
def shortlist_pairs(
    probs: tuple[np.ndarray, np.ndarray], groups: tuple[Group, Group], k: int
) -> tuple[np.ndarray, np.ndarray]:
    """The scores and the pairs of `Shortlists`."""
    scores, pairs = np.full((len(probs[0]), 2, k), -np.inf), np.full((len(probs[0]), 2, k), NO_PAIR)
    for row in range(len(scores)):
        state_probs, object_probs = probs[0][row], probs[1][row]
        state, object_ = int(np.argmax(state_probs)), int(np.argmax(object_probs))
        for side in range(2):
            _search(state_probs, object_probs, state, object_, groups[side], scores[row, side], pairs[row, side], -1)
    return scores, pairs


@lean_kernel
def shortlist_rows(scores: np.ndarray, kinds: np.ndarray, best: np.ndarray, columns: np.ndarray) -> int:
    """Fill `best` and `columns`, [images, 2, k], from [images, columns] scores whose pairs ascend.

    A vectorised test passes over each block of columns in which nothing beats the end of its list.
    Returns the flat index of a candidate's score that is NaN or +∞, or else −1.
    """
    last = best.shape[2] - 1
    for row in range(len(scores)):
        for start in range(0, len(kinds), _BLOCK):
            block = scores[row, start : start + _BLOCK]
            block_kinds = kinds[start : start + _BLOCK]
            seen_bar, unseen_bar = best[row, SEEN, last], best[row, UNSEEN, last]
            notable = np.int32(0)
            for i in range(len(block)):
                bar = seen_bar if block_kinds[i] == SEEN else unseen_bar
                notable = np.int32(notable | np.int32((block_kinds[i] != MASKED) & (not block[i] <= bar)))
            if not notable:
                continue
            for i in range(len(block)):
                score, kind = block[i], block_kinds[i]
                if kind == MASKED or score <= best[row, kind, last]:
                    continue
                if not score < np.inf:
                    return row * len(kinds) + start + i
                slot = last
                while slot > 0 and score > best[row, kind, slot - 1]:
                    best[row, kind, slot] = best[row, kind, slot - 1]
                    columns[row, kind, slot] = columns[row, kind, slot - 1]
                    slot -= 1
                best[row, kind, slot], columns[row, kind, slot] = score, start + i
    return -1


@kernel
def merge_shortlists(scores: np.ndarray, pairs: np.ndarray, bias: float) -> np.ndarray:
    """Each image's k best pairs of both groups, with `bias` added to the unseen ones. −1 fills any empty places."""
    top = np.full((len(scores), scores.shape[2]), -1)
    for row in range(len(top)):
        seen = unseen = 0
        for place in range(min(top.shape[1], np.sum(pairs[row] != NO_PAIR))):
            # The bias is compared with a difference, as thresholds are: adding it would round small scores away.
            lead = scores[row, SEEN, seen] - scores[row, UNSEEN, unseen]
            if beats(bias, pairs[row, UNSEEN, unseen], lead, pairs[row, SEEN, seen]):
                top[row, place] = pairs[row, UNSEEN, unseen]
                unseen += 1
            else:
                top[row, place] = pairs[row, SEEN, seen]
                seen += 1
    return top
