"""Evaluating any model's pair scores, a batch at a time."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval import inputs
from pairspace.eval.curves import Outcomes
from pairspace.eval.kernels import MASKED, NO_PAIR, SEEN, UNSEEN, merge_shortlists, shortlist_rows
from pairspace.eval.result import Ranking, Result
from pairspace.runtime.threads import quick_map

_VALUES_PER_PART = 1_000_000  # what one thread converts and scans at a time


class Shortlists(NamedTuple):
    """Each image's k best seen and k best unseen pairs. No bias can bring any other pair into its top k."""

    scores: np.ndarray  # [images, seen / unseen, k] float64, best first; −∞ where a group runs out
    pairs: np.ndarray  # likewise, pair indices; NO_PAIR where it runs out

    def top(self, bias: float) -> np.ndarray:
        """[images, k] pair indices, best first, and −1 where the candidates run out."""
        return merge_shortlists(self.scores, self.pairs, float(bias))

    def outcomes(self, true_pairs: np.ndarray, is_seen: np.ndarray) -> Outcomes:
        """Find the bias at which each image becomes a hit, or stops being one.

        If r pairs of its own group are ahead of the true pair, it must beat the other group's (k − r)-th, its rival.
        """
        k = self.pairs.shape[2]
        rows = np.arange(len(is_seen))
        true_group = np.where(is_seen, SEEN, UNSEEN)
        other_group = np.where(is_seen, UNSEEN, SEEN)
        is_true_pair = self.pairs[rows, true_group] == true_pairs[:, None]  # [images, k]
        ahead = is_true_pair.argmax(axis=1)
        true_scores = np.where(is_true_pair.any(axis=1), self.scores[rows, true_group, ahead], np.nan)
        rival = k - 1 - ahead
        lead = true_scores - self.scores[rows, other_group, rival]
        return Outcomes(
            is_seen=is_seen,
            thresholds=np.where(is_seen, lead, -lead),
            wins_tie=true_pairs < self.pairs[rows, other_group, rival],
            gaps=self.scores[rows, other_group, -1] - true_scores,
        )


class Stream:
    """Takes batches of pair scores, and keeps only each image's k best seen and k best unseen pairs.

    seen: [states, objects] bool, the training pairs.
    candidates: [states, objects] bool, the pairs that may be predicted. None is every pair that is scored.
    pairs: [columns, 2], the (state, object) of each column of scores. None is all pairs, by pair index.
    """

    def __init__(self, seen: Any, candidates: Any = None, topk: int = 1, pairs: Any = None) -> None:
        self._seen = inputs.as_pair_matrix(seen, "seen").copy()
        self._state_count, self._object_count = self._seen.shape
        shape = (self._state_count, self._object_count)
        self._k = inputs.as_topk(topk, self._seen.size)

        # Columns are scanned in the order of their pairs, since ties go by pair index.
        column_pairs = np.arange(self._seen.size) if pairs is None else inputs.as_pair_indices(pairs, shape)
        is_sorted = (np.diff(column_pairs) >= 0).all()
        self._column_order = None if is_sorted else np.argsort(column_pairs)
        self._pairs = np.sort(column_pairs)
        self._kinds = np.where(self._seen.take(self._pairs), SEEN, UNSEEN).astype(np.int8)
        if candidates is not None:
            candidates = inputs.as_pair_matrix(candidates, "candidates", shape)
            self._kinds[~candidates.take(self._pairs)] = MASKED

        self._shortlists: list[Shortlists] = []  # one for each batch
        self._true_pairs: list[np.ndarray] = []

    def update(self, scores: Any, states: Any, objects: Any) -> None:
        """Add a batch: NumPy arrays, or torch tensors on any device.

        scores: [images, columns] or [images, states, objects]. −∞ rules a pair out for that image.
        states, objects: [images] true indices.
        """
        scores = self._check_shape(scores)
        if len(scores) == len(states) == len(objects) == 0:
            return
        states = inputs.as_labels(states, "states", len(scores), self._state_count)
        objects = inputs.as_labels(objects, "objects", len(scores), self._object_count)
        true_pairs = states * self._object_count + objects
        self._require_scored(true_pairs)
        self._shortlists.append(self.shortlist(scores))
        self._true_pairs.append(true_pairs)

    def result(self) -> Result:
        """The figures of all the images so far."""
        return self.ranking().result()

    def top_pairs(self, bias: float = 0.0) -> np.ndarray:
        """[images, topk] pair indices of all the images so far, best first; −1 where the candidates run out."""
        return self._all_shortlists().top(inputs.as_bias(bias))

    def ranking(self) -> Ranking:
        """The part of `result` that needs no curve, and so works on images of one kind too."""
        shortlists = self._all_shortlists()
        true_pairs = np.concatenate(self._true_pairs)
        top = shortlists.top(0.0)  # [images, k]
        top_states, top_objects = np.divmod(top, self._object_count)
        true_states, true_objects = np.divmod(true_pairs[:, None], self._object_count)
        is_pair = top >= 0
        state_hits = ((top_states == true_states) & is_pair).any(axis=1)
        object_hits = ((top_objects == true_objects) & is_pair).any(axis=1)
        outcomes = shortlists.outcomes(true_pairs, self._seen.take(true_pairs))
        outcomes = replace(outcomes, label_hits=np.array([state_hits, object_hits]))
        return Ranking(outcomes, float(state_hits.mean()), float(object_hits.mean()))

    def shortlist(self, scores: Any) -> Shortlists:
        """The shortlists of one batch, which is not added to the stream."""
        scores = self._check_shape(scores)
        best_scores = np.empty((len(scores), 2, self._k))
        best_columns = np.full(best_scores.shape, len(self._pairs))
        step = max(1, _VALUES_PER_PART // len(self._pairs))

        def scan_part(start: int) -> None:
            rows = slice(start, start + step)
            part = self._in_pair_order(scores[rows])
            part_best = np.full((len(part), 2, self._k), -np.inf, part.dtype)
            invalid = shortlist_rows(part, self._kinds, part_best, best_columns[rows])
            if invalid >= 0:
                row, column = divmod(invalid, len(self._pairs))
                image = sum(map(len, self._true_pairs)) + start + row
                raise inputs.InvalidScore(
                    f"Image {image} has the score {part[row, column]} for the pair "
                    f"{self._state_and_object(self._pairs[column])}. Has the model diverged?"
                )
            best_scores[rows] = part_best

        quick_map(scan_part, range(0, len(scores), step))
        best_pairs = np.where(best_scores > -np.inf, self._pairs.take(best_columns, mode="clip"), NO_PAIR)
        return Shortlists(best_scores, best_pairs)

    def _check_shape(self, scores: Any) -> Any:
        """Check a batch's shape. An array or a tensor is returned as it is, since a copy could double its memory."""
        if not hasattr(scores, "shape"):
            scores = inputs.as_array(scores, "scores")
        row_shapes: list[tuple[int, ...]] = [(len(self._pairs),)]
        if len(self._pairs) == self._seen.size and self._column_order is None:
            row_shapes.append(self._seen.shape)
        if tuple(scores.shape[1:]) not in row_shapes:
            raise PairspaceError(
                f"scores has shape {tuple(scores.shape)}. Give a row of {len(self._pairs):,} scores for each "
                "image, or name the pair of each column with `pairs`."
            )
        return scores

    def _in_pair_order(self, scores: Any) -> np.ndarray:
        """Some rows of a batch as the kernel takes them: [images, columns] floats, whose pairs ascend."""
        array = inputs.as_array(scores, "scores").reshape(len(scores), -1)
        if array.dtype.kind not in "fiub":
            raise PairspaceError(f"scores has type {array.dtype}. Give real numbers.")
        if self._column_order is not None:
            array = array.take(self._column_order, axis=1)
        dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
        return inputs.read_only(array, dtype)

    def _require_scored(self, true_pairs: np.ndarray) -> None:
        columns = self._pairs.searchsorted(true_pairs)
        absent = self._pairs.take(columns, mode="clip") != true_pairs
        if absent.any():
            pair = self._state_and_object(true_pairs[absent.argmax()])
            raise PairspaceError(
                f"The true pair {pair} of an image is not in `pairs`. List every pair of the split; to rule some out, "
                "use `candidates`."
            )

    def _state_and_object(self, pair: Any) -> tuple[int, int]:
        return divmod(int(pair), self._object_count)

    def _all_shortlists(self) -> Shortlists:
        if not self._shortlists:
            raise PairspaceError("There are no images to evaluate. Call `update` with each batch first.")
        scores = np.concatenate([batch.scores for batch in self._shortlists])
        pairs = np.concatenate([batch.pairs for batch in self._shortlists])
        return Shortlists(scores, pairs)
