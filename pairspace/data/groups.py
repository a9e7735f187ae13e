"""Joining groups of photos that must stay together."""

import math

import numpy as np


class Groups:
    """Groups of photos, which are joined two at a time."""

    def __init__(self, groups: np.ndarray) -> None:
        self.groups = groups.tolist()
        self.sizes = np.bincount(groups).tolist()
        self.parents = list(range(len(self.sizes)))

    def join(self, first_photo: int, second_photo: int, most: float = math.inf) -> None:
        """Join the groups of two photos, unless they would then have more than `most` photos."""
        first = self._leader(first_photo)
        second = self._leader(second_photo)
        if first != second and self.sizes[first] + self.sizes[second] <= most:
            self.parents[second] = first
            self.sizes[first] += self.sizes[second]

    def numbers(self) -> np.ndarray:
        """[photos]: the groups as they now are, numbered from zero."""
        return np.unique([self._leader(photo) for photo in range(len(self.groups))], return_inverse=True)[1]

    def _leader(self, photo: int) -> int:
        group = self.groups[photo]
        while self.parents[group] != group:
            self.parents[group] = self.parents[self.parents[group]]
            group = self.parents[group]
        return int(group)
