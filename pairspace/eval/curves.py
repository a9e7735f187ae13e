"""From each image's threshold of bias to the seen/unseen curves and their figures."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pairspace.runtime.jit import kernel

FIGURES = ("best_seen", "best_unseen", "best_hm", "auc")
MARGIN = 1e-4  # the published protocol takes each bias this far under an image's gap


class Point(NamedTuple):
    """Hit rates at one bias, and their harmonic mean."""

    bias: float
    seen: float
    unseen: float
    hm: float


@dataclass(frozen=True, eq=False)
class Curve:
    """Hit rates over seen and over unseen images, at ascending biases."""

    biases: np.ndarray
    seen: np.ndarray
    unseen: np.ndarray

    @property
    def hm(self) -> np.ndarray:
        total = self.seen + self.unseen
        return 2 * self.seen * self.unseen / np.where(total > 0, total, 1)

    @property
    def best_seen(self) -> float:
        return float(self.seen.max())

    @property
    def best_unseen(self) -> float:
        return float(self.unseen.max())

    @property
    def best_hm(self) -> float:
        return float(self.hm.max())

    @property
    def auc(self) -> float:
        return float(np.trapezoid(self.seen, self.unseen))

    def figures(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in FIGURES}


@dataclass(frozen=True, eq=False)
class Outcomes:
    """All that the protocol needs to know of each image.

    A seen image is a hit at biases under its threshold, an unseen image at biases over it.
    """

    is_seen: np.ndarray  # bool
    thresholds: np.ndarray  # NaN for an image that no bias makes a hit
    wins_tie: np.ndarray  # bool: whether it is a hit at the threshold itself
    gaps: np.ndarray  # of an unseen image: the k-th best seen score minus its own
    label_hits: np.ndarray | None = None  # [2, images] bool: whether it counts for state, and for object, accuracy

    def take(self, rows: np.ndarray) -> "Outcomes":
        """The outcomes of some of the images, given by their indices or by a boolean mask."""
        label_hits = None
        if self.label_hits is not None:
            indices = np.arange(len(self.gaps))[rows]
            label_hits = self.label_hits.take(indices, axis=1)  # quicker than indexing along the second axis
        return Outcomes(self.is_seen[rows], self.thresholds[rows], self.wins_tie[rows], self.gaps[rows], label_hits)

    def hits(self, bias: float) -> np.ndarray:
        """[images] bool: whether each image is a hit at this bias."""
        clear_hits = np.where(self.is_seen, bias < self.thresholds, bias > self.thresholds)
        return clear_hits | (self.wins_tie & (self.thresholds == bias))

    def at(self, bias: float) -> Point:
        """Seen and unseen accuracy, and their harmonic mean, at one bias."""
        curve = self._curve(np.array([bias], np.float64))
        return Point(bias, float(curve.seen[0]), float(curve.unseen[0]), float(curve.hm[0]))

    def published(self, margin: float = MARGIN) -> Curve:
        """The curve at about twenty of the unseen images' gaps and at +∞, as papers sample it."""
        can_be_hit = ~self.is_seen & ~np.isnan(self.thresholds)
        biases = np.sort(self.gaps[can_be_hit]) - margin
        stride = max(len(biases) // 20, 1)
        return self._curve(np.append(biases[::stride], np.inf))

    def exact(self) -> Curve:
        """The curve at every threshold, between every two, and beyond both ends."""
        thresholds = self._distinct_thresholds()
        biases = np.empty(max(2 * len(thresholds) + 1, 2))
        biases[0] = -np.inf
        biases[1:-1:2] = thresholds
        biases[2:-1:2] = _midpoints(thresholds)
        biases[-1] = np.inf
        return self._curve(biases)

    def best_bias(self) -> float:
        """A finite bias of the best harmonic mean, clear of every threshold so that rounding cannot matter."""
        thresholds = self._distinct_thresholds()
        if not len(thresholds):
            return 0.0
        biases = np.concatenate([[thresholds[0] - MARGIN], _midpoints(thresholds), [thresholds[-1] + MARGIN]])
        hm = self._curve(biases).hm
        best = biases[hm == hm.max()]
        return float(best[np.abs(best).argmin()])

    def _distinct_thresholds(self) -> np.ndarray:
        return np.unique(self.thresholds[np.isfinite(self.thresholds)])

    @cached_property
    def _flips(self) -> tuple[np.ndarray, np.ndarray]:
        """The least bias at which each seen hit is lost, and at which each unseen hit is gained. Both are sorted."""
        rows = np.flatnonzero(~np.isnan(self.thresholds))
        thresholds = self.thresholds[rows]
        is_seen = self.is_seen[rows]
        # A seen image that wins its tie, and an unseen one that loses it, flip just past the threshold.
        flips_late = self.wins_tie[rows] == is_seen
        flips = np.where(flips_late, np.nextafter(thresholds, np.inf), thresholds)
        flips[is_seen & (thresholds == np.inf)] = np.nan  # never lost; NaN sorts last and is never reached
        return np.sort(flips[is_seen]), np.sort(flips[~is_seen])

    def _curve(self, biases: np.ndarray) -> Curve:
        lost, gained = self._flips
        seen_images = np.count_nonzero(self.is_seen)
        unseen_images = len(self.is_seen) - seen_images
        seen = (len(lost) - _count_reached(lost, biases)) / seen_images
        unseen = _count_reached(gained, biases) / unseen_images
        return Curve(biases, seen, unseen)


def _midpoints(values: np.ndarray) -> np.ndarray:
    return (values[:-1] + values[1:]) / 2


@kernel
def _count_reached(flips: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """How many flips are at or under each bias. Both ascend."""
    counts = np.empty(len(biases))
    count = 0
    for i in range(len(biases)):
        while count < len(flips) and flips[count] <= biases[i]:
            count += 1
        counts[i] = count
    return counts
