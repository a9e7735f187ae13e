"""Telling by their features which photos show the same thing, as two shots or two crops do."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

from pairspace.features.cache import Cache
from pairspace.shapes import joined_widths

_WIDTH = 256  # random directions, which keep a distance to within a few percent
_SAMPLE = 2048  # photos, or pairs of them, that set a scale
_VALUES_AT_A_TIME = 1 << 22
NEIGHBOURS = 20  # the distance to the last of these is what is usual around a photo
_ROUNDING = 0.02  # of the distance within a label: what is usual is never less, however many copies there are
_COPY = 0.5  # of the usual distance
_COPY_BY_CHANCE = 0.001
_COPY_IF_ALONE = 0.8  # of the distance within a label
_LEAD = 0.25  # of that distance squared: how far the next nearest must lag for the nearest to stand alone
_MANY_DIMENSIONS = 24  # with fewer, a photo may stand alone by chance


class Neighbours(NamedTuple):
    """The nearest photos of each of some others, nearest first. Both are [photos, neighbours]."""

    distances: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, queries: np.ndarray, among: np.ndarray) -> Self:
        """Search `among` for each of the queries. Both are [photos, width] points."""
        count = min(NEIGHBOURS, len(among))
        lengths = np.square(among).sum(axis=1)
        size = max(1, _VALUES_AT_A_TIME // len(among))
        distances = []
        rows = []
        for start in range(0, len(queries), size):
            block = queries[start : start + size]
            squares = lengths - 2 * block @ among.T + np.square(block).sum(axis=1, keepdims=True)
            nearest = squares.argpartition(count - 1, axis=1)[:, :count]
            order = np.take_along_axis(squares, nearest, 1).argsort(axis=1)
            nearest = np.take_along_axis(nearest, order, 1)
            distances.append(np.sqrt(np.take_along_axis(squares, nearest, 1).clip(min=0)))
            rows.append(nearest)
        return cls(np.concatenate(distances), np.concatenate(rows))


class Likeness:
    """Some of a cache's photos as points, in a space where two photos of one label usually lie 1 apart.

    No fixed distance or cosine would tell near-copies, since those differ by backbone and by data set.
    """

    def __init__(self, cache: Cache, layers: Sequence[str], rows: np.ndarray) -> None:
        size = max(2, 4 * _VALUES_AT_A_TIME // sum(cache.widths[layer] for layer in layers))
        stride = -(-len(rows) // min(size, _SAMPLE))
        sample = _roots(cache.features(layers, rows[::stride]))
        self._mean = sample.mean(axis=0)
        # Each layer counts alike. A scale for each channel would blow up those that are all but dead in these photos.
        channels = joined_widths(cache.shapes_of(layers))
        by_layer = np.split(sample.var(axis=0, dtype=np.float64), np.cumsum(channels)[:-1])
        self._scale = np.repeat([(variance.sum() or 1) ** -0.5 for variance in by_layer], channels).astype(np.float32)
        self._directions = None
        if len(self._mean) > _WIDTH:
            self._directions = np.random.default_rng(0).standard_normal((len(self._mean), _WIDTH), np.float32)

        blocks = np.split(rows, range(size, len(rows), size))
        points = np.concatenate([self._points_of(cache.features(layers, block)) for block in blocks])
        self.labels = cache.dataset.labels_of(rows)  # [photos, 2]
        steps = _steps_within_labels(points, self.labels)
        unit = np.float32(np.median(np.linalg.norm(steps, axis=1)))
        self._scale /= unit
        self.points = points / unit  # [photos, width]
        # A label's photos vary along about this many directions: the effective rank of their differences.
        variances = np.linalg.eigvalsh((steps.T @ steps).astype(float))
        shares = variances[variances > 0] / variances.sum()
        self.dimensions = float(np.exp(-shares @ np.log(shares)))

    def are_near(self, nearest: Neighbours, share: float, by_chance: float) -> np.ndarray:
        """[photos, neighbours] bool: those within a `share` of the usual distance, around the photo and in a label.

        In few dimensions photos lie close anyway. The share is then lowered, until it takes in this many `by_chance`.
        """
        # A squared distance is then about chi-squared, and its cube root about normal (Wilson and Hilferty).
        variance = 2 / (9 * self.dimensions)
        root = NormalDist(1 - variance, variance**0.5).inv_cdf(by_chance / NEIGHBOURS)
        share = min(share, max(root, _ROUNDING ** (2 / 3)) ** (3 / 2))
        return nearest.distances <= share * nearest.distances[:, -1:].clip(_ROUNDING, 1)

    def nearest(self, features: np.ndarray) -> Neighbours:
        """The nearest of these photos to each of some others."""
        return Neighbours.of(self._points_of(features), self.points)

    def originals(self, features: np.ndarray) -> np.ndarray:
        """[photos]: for each of some other photos, the place of the one among these that it repeats, or −1."""
        nearest = self.nearest(features)
        is_copy = self.are_near(nearest, _COPY, _COPY_BY_CHANCE)[:, 0]
        if self.dimensions >= _MANY_DIMENSIONS:
            # Heavy compression moves a photo away from all of these alike, and its original then only stands out.
            first, second = nearest.distances[:, :2].T
            is_copy |= (first <= _COPY_IF_ALONE) & (second**2 - first**2 >= _LEAD)
        return np.where(is_copy, nearest.rows[:, 0], -1)

    def _points_of(self, features: np.ndarray) -> np.ndarray:
        scaled = (_roots(features) - self._mean) * self._scale
        return scaled if self._directions is None else scaled @ self._directions


def _roots(features: np.ndarray) -> np.ndarray:
    """[photos, ..., channels] -> [photos, channels]: the signed square roots of the means over any positions."""
    pooled = features.reshape(len(features), -1, features.shape[-1]).mean(axis=1)
    return np.sign(pooled) * np.sqrt(np.abs(pooled))


def _steps_within_labels(points: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[pairs, width]: differences between photos of one label, or between any two if no label's photos differ."""
    rng = np.random.default_rng(0)
    for kinds in (labels, np.zeros_like(labels)):
        rounds = []
        for _ in range(-(-_SAMPLE // len(points))):  # few photos are paired several times over
            order = np.lexsort((rng.random(len(points)), *kinds.T))
            places = rng.permutation(len(order) - 1)[:_SAMPLE]
            first, second = order[places], order[places + 1]
            alike = (kinds[first] == kinds[second]).all(axis=1)
            rounds.append(points[first[alike]] - points[second[alike]])
        steps = np.concatenate(rounds)
        if steps.any():
            return steps[steps.any(axis=1)]
    return np.ones_like(points[:1])  # all are one point, so any unit will do
