"""Which pairs are candidates: those of a world, less any that a mask removes for scoring too low."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.feasibility.table import Feasibility

WORLDS = ("open", "closed")
BOTH = "both"

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Mask:
    """Feasibility scores and a threshold, which together rule pairs out."""

    feasibility: Feasibility
    threshold: float = 0.0
    mask_seen: bool = False  # whether seen pairs can be removed too

    def kept(self, seen: np.ndarray) -> np.ndarray:
        """[states, objects] bool: the pairs that stay candidates."""
        kept = ~(self.feasibility.scores <= self.threshold)  # a pair with no score is NaN, and stays
        if not self.mask_seen:
            return kept | seen
        if not kept.any():
            raise PairspaceError(f"The mask {self} removes every pair. Lower --threshold.")
        return kept

    def __str__(self) -> str:
        rule = f"{self.feasibility.name} > {self.threshold:.6g}"
        return f"{rule}, seen pairs too" if self.mask_seen else rule


def oracle_mask(dataset: Dataset) -> Mask:
    """The mask that keeps the pairs that any split lists. It knows the test split, so it is a ceiling and no method."""
    listed = dataset.pairs.any(axis=0)
    return Mask(Feasibility("oracle", dataset.vocabulary, listed.astype(float)))


def partial_label_mask(mask: Mask, seen: np.ndarray, mask_seen: bool | None = None) -> Mask:
    """The mask for a run on partial labels, to which the seen pairs are unknown."""
    if mask_seen is False:
        raise PairspaceError(
            "With partial labels the seen pairs are unknown, so no mask can spare them. Leave out --no-mask-seen."
        )
    if reveals_seen_pairs(mask.feasibility, seen):
        raise PairspaceError(
            f"{mask.feasibility.name} scores every seen pair exactly 1, as CompCos's formula does, so it gives "
            "away the seen pairs. With partial labels, use scores from outside knowledge."
        )
    return Mask(mask.feasibility, mask.threshold, mask_seen=True)


def reveals_seen_pairs(feasibility: Feasibility, seen: np.ndarray) -> bool:
    """Whether the scores were made from the seen pairs, as by CompCos's formula."""
    if not seen.any() or (feasibility.scores[seen] != 1).any():
        return False
    return len(np.unique(feasibility.scores[~seen])) > 2  # a table of yes and no may rightly give each seen pair 1


def removed_by(unmasked: np.ndarray, candidates: np.ndarray, true_pairs: np.ndarray) -> dict[str, int]:
    """Count what a mask takes from the candidates, given each image's pair index."""
    removed = unmasked & ~candidates
    distinct_true_pairs = np.unique(true_pairs)
    return {
        "pairs": int(removed.sum()),
        "of_pairs": int(unmasked.sum()),
        "true_pairs": int(removed.take(distinct_true_pairs).sum()),
        "of_true_pairs": len(distinct_true_pairs),
        "images": int(removed.take(true_pairs).sum()),
    }


def world_variants(mask: T | None, worlds: Sequence[str] = WORLDS) -> list[tuple[str, str, T | None]]:
    """The (name, world, mask) of the conditions that are shown side by side: each world with the mask, then without."""
    variants: list[tuple[str, str, T | None]] = []
    for world in worlds:
        if mask:
            variants.append((world, world, mask))
            variants.append((f"{world}_unmasked", world, None))
        else:
            variants.append((world, world, None))
    return variants
