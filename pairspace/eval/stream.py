"""Evaluating any model's pair scores, a batch at a time."""

from dataclasses import replace
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval import inputs
from pairspace.eval.result import Ranking, Result
from pairspace.eval.shortlists import MASKED, NO_PAIR, SEEN, UNSEEN, Shortlists, shortlist_rows
from pairspace.runtime.cores import quick_map

_VALUES_PER_PART = 1_000_000  # what one thread converts and scans at a time


class Stream:
    """Takes batches of pair scores, and keeps only each image's k best seen and k best unseen pairs.

    seen: [states, objects] bool, the training pairs.
    candidates: [states, objects] bool, the pairs that may be predicted. None is every pair that is scored.
    pairs: [columns, 2], the (state, object) of each column of scores. None is all pairs, by pair index.
    """

    def __init__(self, seen: Any, candidates: Any = None, topk: int = 1, pairs: Any = None) -> None:
        self._seen = inputs.as_pair_matrix(seen, "seen").copy()
        self._shape = shape = self._seen.shape[0], self._seen.shape[1]
        self._k = inputs.as_topk(topk, self._seen.size)
        listed = np.arange(self._seen.size) if pairs is None else inputs.as_pair_indices(pairs, shape)
        self._order = np.argsort(listed) if (np.diff(listed) < 0).any() else None  # ties go by pair index
        self._pairs = np.sort(listed)
        self._kinds = np.where(self._seen.take(self._pairs), SEEN, UNSEEN).astype(np.int8)
        if candidates is not None:
            self._kinds[~inputs.as_pair_matrix(candidates, "candidates", shape).take(self._pairs)] = MASKED
        self._shortlists: list[Shortlists] = []
        self._true_pairs: list[np.ndarray] = []

    def update(self, scores: Any, states: Any, objects: Any) -> None:
        """Add a batch: NumPy arrays, or torch tensors on any device.

        scores: [images, columns] or [images, states, objects]. −∞ rules a pair out for that image.
        states, objects: [images] true indices.
        """
        scores = self._checked(scores)
        if len(scores) or len(states) or len(objects):
            states = inputs.as_labels(states, "states", len(scores), self._shape[0])
            true_pairs = states * self._shape[1] + inputs.as_labels(objects, "objects", len(scores), self._shape[1])
            self._require_scored(true_pairs)
            self._shortlists.append(self.shortlist(scores))
            self._true_pairs.append(true_pairs)

    def result(self) -> Result:
        """The figures of all the images so far."""
        return self.ranking().result()

    def top_pairs(self, bias: float = 0.0) -> np.ndarray:
        """[images, topk] pair indices of all the images so far, best first; −1 where the candidates run out."""
        return self._gathered().top(inputs.as_bias(bias))

    def ranking(self) -> Ranking:
        shortlists, true_pairs = self._gathered(), np.concatenate(self._true_pairs)
        top, truth = shortlists.top(0.0), np.divmod(true_pairs[:, None], self._shape[1])
        parts = zip(np.divmod(top, self._shape[1]), truth, strict=True)
        label_hits = np.array([((guess == true) & (top >= 0)).any(axis=1) for guess, true in parts])
        outcomes = shortlists.outcomes(true_pairs, self._seen.take(true_pairs))
        return Ranking(replace(outcomes, label_hits=label_hits), *label_hits.mean(axis=1).tolist())

    def shortlist(self, scores: Any) -> Shortlists:
        """Those of one batch, which is not added."""
        scores = self._checked(scores)
        best = np.empty((len(scores), 2, self._k))
        columns = np.full(best.shape, len(self._pairs))
        step = max(1, _VALUES_PER_PART // len(self._pairs))

        def scan(start: int) -> None:
            rows = slice(start, start + step)
            part = self._by_pair_index(scores[rows])
            own = np.full((len(part), 2, self._k), -np.inf, part.dtype)
            bad = shortlist_rows(part, self._kinds, own, columns[rows])
            if bad >= 0:
                row, column = divmod(bad, len(self._pairs))
                raise inputs.InvalidScore(
                    f"Image {sum(map(len, self._true_pairs)) + start + row} has the score {part[row, column]} for the "
                    f"pair {divmod(int(self._pairs[column]), self._shape[1])}. Has the model diverged?"
                )
            best[rows] = own

        quick_map(scan, range(0, len(scores), step))
        return Shortlists(best, np.where(best > -np.inf, self._pairs.take(columns, mode="clip"), NO_PAIR))

    def _checked(self, scores: Any) -> Any:
        """The batch as it is, since converting it whole could double its memory."""
        scores = scores if hasattr(scores, "shape") else inputs.as_array(scores, "scores")
        as_matrices = [self._shape] if len(self._pairs) == self._seen.size and self._order is None else []
        if tuple(scores.shape[1:]) not in [(len(self._pairs),), *as_matrices]:
            raise PairspaceError(
                f"scores has shape {tuple(scores.shape)}. Give a row of {len(self._pairs):,} scores for each "
                "image, or name the pair of each column with `pairs`."
            )
        return scores

    def _by_pair_index(self, scores: Any) -> np.ndarray:
        array = inputs.as_array(scores, "scores").reshape(len(scores), -1)
        if array.dtype.kind not in "fiub":
            raise PairspaceError(f"scores has type {array.dtype}. Give real numbers.")
        dtype = np.float32 if array.dtype.kind == "f" and array.itemsize <= 4 else np.float64
        return inputs.frozen(array if self._order is None else array.take(self._order, axis=1), dtype)

    def _require_scored(self, true_pairs: np.ndarray) -> None:
        absent = self._pairs.take(self._pairs.searchsorted(true_pairs), mode="clip") != true_pairs
        if absent.any():
            raise PairspaceError(
                f"The true pair {divmod(int(true_pairs[absent.argmax()]), self._shape[1])} of an image is not in "
                "`pairs`. List every pair of the split; to rule some out, use `candidates`."
            )

    def _gathered(self) -> Shortlists:
        if not self._shortlists:
            raise PairspaceError("There are no images to evaluate. Call `update` with each batch first.")
        return Shortlists(*map(np.concatenate, zip(*self._shortlists, strict=True)))
