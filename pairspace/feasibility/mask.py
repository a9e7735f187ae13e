"""Removing the pairs that score too low from the candidates."""

from dataclasses import dataclass

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.feasibility.table import Feasibility


@dataclass(frozen=True, eq=False)
class Mask:
    """Feasibility scores and a threshold, which together rule pairs out."""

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


def oracle_mask(dataset: Dataset) -> Mask:
    """It keeps the pairs that any split lists. It knows the test split, so it is a ceiling and no method."""
    return Mask(Feasibility("oracle", dataset.vocabulary, dataset.pairs.any(axis=0).astype(float)))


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


def blind_mask(mask: Mask, seen: np.ndarray, mask_seen: bool | None = None) -> Mask:
    """The mask for a run on partial labels, to which the seen pairs are unknown."""
    if mask_seen is False:
        raise PairspaceError(
            "With partial labels the seen pairs are unknown, so no mask can spare them. Leave out --no-mask-seen."
        )
    if gives_away(mask.feasibility, seen):
        raise PairspaceError(
            f"{mask.feasibility.name} scores every seen pair exactly 1, as CompCos's formula does, so it gives "
            "away the seen pairs. With partial labels, use scores from outside knowledge."
        )
    return Mask(mask.feasibility, mask.threshold, mask_seen=True)


def gives_away(feasibility: Feasibility, seen: np.ndarray) -> bool:
    """Whether the scores were made from the seen pairs, as by CompCos's formula."""
    return bool(seen.any() and (feasibility.scores[seen] == 1).all() and len(np.unique(feasibility.scores[~seen])) > 2)
