"""Which photos must stay on one side of a split."""

from collections.abc import Sequence

import numpy as np

from pairspace.data.dataset import Dataset


def group_numbers(dataset: Dataset, fingerprints: Sequence[str] = ()) -> np.ndarray:
    """[images]: photos are joined by a group's name, by their path, or by having the same bytes."""
    parents = list(range(len(dataset)))

    def leader(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    for keys in (dataset.groups or (), dataset.images, fingerprints):
        first: dict[str, int] = {}
        for row, key in enumerate(keys):
            if key:
                parents[leader(row)] = leader(first.setdefault(key, row))
    return np.unique([leader(row) for row in range(len(dataset))], return_inverse=True)[1]
