"""Each image's k best seen and k best unseen pairs. No bias can bring any other pair into its top k."""

from typing import Any, NamedTuple

import numpy as np

from pairspace.eval.curves import Outcomes
from pairspace.runtime.jit import inlined, kernel, lean_kernel

NO_PAIR = np.iinfo(np.int64).max
SEEN, UNSEEN, MASKED = 0, 1, 2  # the kinds of pair
_BLOCK = 512


class Shortlists(NamedTuple):
    scores: np.ndarray  # [images, seen / unseen, k] float64, best first; −∞ where a group runs out
    pairs: np.ndarray  # likewise, pair indices; NO_PAIR where it runs out

    def top(self, bias: float) -> np.ndarray:
        """[images, k] pair indices, best first, and −1 where the candidates run out."""
        return _merge(self.scores, self.pairs, float(bias))

    def outcomes(self, true_pairs: np.ndarray, is_seen: np.ndarray) -> Outcomes:
        """An image whose true pair has r of its group ahead is a hit if it beats the other group's (k − r)-th."""
        images, own = np.arange(len(is_seen)), np.where(is_seen, SEEN, UNSEEN)
        found = self.pairs[images, own] == true_pairs[:, None]
        ahead = found.argmax(axis=1)
        rival = (images, 1 - own, found.shape[1] - 1 - ahead)
        true_scores = np.where(found.any(axis=1), self.scores[images, own, ahead], np.nan)
        lead = true_scores - self.scores[rival]
        gaps = self.scores[images, 1 - own, -1] - true_scores
        return Outcomes(is_seen, np.where(is_seen, lead, -lead), true_pairs < self.pairs[rival], gaps)


@inlined
def beats(score: float, pair: Any, other_score: float, other_pair: int) -> bool:
    """Equal scores rank by pair index, lowest first."""
    return score > other_score or (score == other_score and pair < other_pair)


@lean_kernel
def shortlist_rows(scores: np.ndarray, kinds: np.ndarray, best: np.ndarray, columns: np.ndarray) -> int:
    """Fill `best` and `columns`, [images, 2, k], from [images, columns] scores whose pairs ascend.

    A vectorised test passes over each block of columns in which nothing beats the end of its list.
    Returns the flat index of a candidate's score that is NaN or +∞, or else −1.
    """
    last = best.shape[2] - 1
    for row in range(len(scores)):
        for start in range(0, len(kinds), _BLOCK):
            block, block_kinds = scores[row, start : start + _BLOCK], kinds[start : start + _BLOCK]
            seen_bar, unseen_bar, notable = best[row, SEEN, last], best[row, UNSEEN, last], np.int32(0)
            for i in range(len(block)):
                bar = seen_bar if block_kinds[i] == SEEN else unseen_bar
                notable = np.int32(notable | np.int32((block_kinds[i] != MASKED) & (not block[i] <= bar)))
            for i in range(len(block) if notable else 0):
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
def _merge(scores: np.ndarray, pairs: np.ndarray, bias: float) -> np.ndarray:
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
