"""The pairs that a run may name in new photos."""

import numpy as np

from pairspace.errors import PairspaceError, look_up
from pairspace.feasibility import Mask
from pairspace.runs.provenance import photos_of
from pairspace.runs.run import Run


def candidate_pairs(run: Run, world: str, mask: Mask | None) -> np.ndarray:
    """[states, objects] bool. The open world has every pair, the closed one those of the run's data set."""
    worlds = {"open": lambda: np.ones_like(run.seen), "closed": lambda: _photographed(run), "seen": lambda: run.seen}
    candidates = look_up(worlds, world, "world")() & (mask.kept(run.seen) if mask else True)
    if not candidates.any():
        raise PairspaceError(f"No pair of {run.path} is left to name in the {world} world. Use --world open.")
    return candidates


def _photographed(run: Run) -> np.ndarray:
    if (photos := photos_of(run)) is None:
        raise PairspaceError(f"{run.path} does not record its pairs, and its cache is gone. Use --world seen or open.")
    pairs, (states, objects) = run.seen.copy(), np.divmod(photos.labels, 1 << 32)
    full = (states >= 0) & (states < pairs.shape[0]) & (objects < pairs.shape[1])
    pairs[states[full], objects[full]] = True
    return pairs
