"""Removing the pairs that score too low from the candidates."""

from dataclasses import dataclass

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.feasibility.table import Feasibility


@dataclass(frozen=True, eq=False)
class Mask:
    feasibility: Feasibility
    threshold: float = 0.0
    mask_seen: bool = False  # whether seen pairs can be removed too

    def kept(self, seen: np.ndarray) -> np.ndarray:
        """[states, objects] bool: the pairs that stay candidates."""
        kept = ~(self.feasibility.scores <= self.threshold)
        if self.mask_seen and not kept.any():
            raise PairspaceError(f"The mask {self} removes every pair. Lower --threshold.")
        return kept if self.mask_seen else kept | seen

    def __str__(self) -> str:
        return f"{self.feasibility.name} > {self.threshold:.6g}" + (", seen pairs too" if self.mask_seen else "")


def removed_by(unmasked: np.ndarray, candidates: np.ndarray, true_pairs: np.ndarray) -> dict[str, int]:
    """What a mask takes from the candidates, given each image's pair index."""
    gone, distinct = unmasked & ~candidates, np.unique(true_pairs)
    return {
        "pairs": int(gone.sum()),
        "of_pairs": int(unmasked.sum()),
        "true_pairs": int(gone.take(distinct).sum()),
        "of_true_pairs": len(distinct),
        "images": int(gone.take(true_pairs).sum()),
    }
