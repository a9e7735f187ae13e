"""Finding the photos that show one specimen, so that cross-validation holds them out together."""

import math
from collections.abc import Sequence

import numpy as np

from pairspace.data.groups import Groups
from pairspace.data.text import shot_order
from pairspace.features.likeness import Likeness, Neighbours
from pairspace.features.near_copies import near_copies

BESIDE = 3  # places to either side, by name
_NEAR = 0.65  # of the usual distance. With more, independent photos are joined, and the estimate falls too low
_NEAR_BY_CHANCE = 0.05
_SURELY_NEAR = 0.3  # of the distance within a label
_LARGEST_CHAIN = 0.5  # of a label's photos, where they are near but not surely so
_MANY_BESIDE = 0.15  # of the photos, beyond chance
_STANDARD_ERRORS = 3
_LONGEST_RUN = 0.3  # of a label's photos, so that each label has a run for most folds


def group_specimens(
    likeness: Likeness, images: Sequence[str], groups: np.ndarray, thumbnails: np.ndarray | None = None
) -> np.ndarray:
    """[photos]: the `groups`, joined where a label's photos are near-copies, nearly alike or consecutive shots.

    Shots from several sides need not be near-copies. But each then looks most like one beside it by name, and only
    where that is common are runs joined.
    """
    points = likeness.points
    by_label = _by_label_and_name(likeness.labels, images)
    neighbours = [Neighbours.of(points[places], points[places]) for places in by_label]
    joined = Groups(groups)
    if thumbnails is not None:
        for copy, original in zip(*near_copies(thumbnails, likeness.labels, thumbnails, likeness.labels), strict=True):
            joined.join(copy, original)
    for places, nearest in zip(by_label, neighbours, strict=True):
        photos, ranks = np.nonzero(likeness.are_near(nearest, _NEAR, _NEAR_BY_CHANCE))
        links = zip(nearest.distances[photos, ranks], places[photos], places[nearest.rows[photos, ranks]], strict=True)
        for distance, first, second in sorted(links):
            is_sure = distance <= _SURELY_NEAR
            joined.join(first, second, most=math.inf if is_sure else _LARGEST_CHAIN * len(places))
    if _names_follow_shots(by_label, neighbours, groups):
        for places in by_label:
            steps = np.linalg.norm(np.diff(points[places], axis=0), axis=1)
            for step in steps.argsort(kind="stable").tolist():  # so that runs end where the picture changes most
                joined.join(places[step], places[step + 1], most=_LONGEST_RUN * len(places))

    found = joined.numbers()
    return groups if len(np.unique(found)) == len(np.unique(groups)) else found


def _by_label_and_name(labels: np.ndarray, images: Sequence[str]) -> list[np.ndarray]:
    """The places of each label's photos, in the order of their names, in which 9 comes before 10."""
    keys = list(map(shot_order, images))
    by_name = np.array(sorted(range(len(keys)), key=keys.__getitem__))
    _, kinds, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    order = by_name[kinds.ravel()[by_name].argsort(kind="stable")]
    return np.split(order, counts.cumsum()[:-1])


def _names_follow_shots(by_label: list[np.ndarray], neighbours: list[Neighbours], groups: np.ndarray) -> bool:
    """Whether a photo's nearest outside its group stands beside it by name far more often than by chance."""
    beside = []
    chances = []
    for places, nearest in zip(by_label, neighbours, strict=True):
        own = groups[places]  # [photos]
        is_outside = own[nearest.rows] != own[:, None]
        photos = np.flatnonzero(is_outside.any(axis=1))
        others = nearest.rows[photos, is_outside[photos].argmax(axis=1)]
        beside.append(np.abs(others - photos) <= BESIDE)
        window = photos[:, None] + np.arange(-BESIDE, BESIDE + 1)
        is_there = (window >= 0) & (window < len(places))
        outside_beside = (is_there & (own.take(window, mode="clip") != own[photos, None])).sum(axis=1)
        chances.append(outside_beside / (len(places) - np.bincount(own)[own[photos]]))
    chance = np.concatenate(chances)
    excess = np.concatenate(beside).sum() - chance.sum()
    # Two photos are often each other's nearest, which doubles the variance.
    standard_error = math.sqrt(2 * (chance * (1 - chance)).sum())
    return bool(excess > max(_MANY_BESIDE * len(chance), _STANDARD_ERRORS * standard_error))
