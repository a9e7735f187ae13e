"""How much of a difference between two settings could be luck."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval.curves import Outcomes


def _auc(outcomes: Outcomes) -> float:
    return outcomes.published().auc


def paired_bootstrap(
    first: Sequence[Outcomes],
    second: Sequence[Outcomes],
    value: Callable[[Outcomes], float] = _auc,
    resamples: int = 1000,
    seed: int = 0,
) -> tuple[float, float, float]:
    """The mean figure of `first` minus that of `second`, and the ends of its 95% percentile interval.

    Each side has one `Outcomes` for each seed, in the same order and over the same images. A resample
    draws seeds, seen images and unseen images with replacement, and gives both sides the same draw.
    `value` computes the figure, by default the published AUC.
    """
    return paired_intervals(first, second, lambda outcomes: {"": value(outcomes)}, resamples, seed)[""]


def paired_intervals(
    first: Sequence[Outcomes],
    second: Sequence[Outcomes],
    figures: Callable[[Outcomes], Mapping[str, float]],
    resamples: int = 1000,
    seed: int = 0,
) -> dict[str, tuple[float, float, float]]:
    """`paired_bootstrap` for several named figures, from one set of resamples."""
    if not first or len(first) != len(second):
        raise PairspaceError("A paired comparison needs the same seeds on both sides. Train the missing ones.")
    is_seen = first[0].is_seen
    if not all(np.array_equal(outcomes.is_seen, is_seen) for outcomes in (*first, *second)):
        raise PairspaceError("A paired comparison needs the same images on both sides. Evaluate one split.")

    def apart(ours: Outcomes, theirs: Outcomes) -> np.ndarray:
        return np.subtract([*figures(ours).values()], [*figures(theirs).values()])

    rng, kinds = np.random.default_rng(seed), (np.flatnonzero(is_seen), np.flatnonzero(~is_seen))
    differences = []
    for _ in range(resamples):
        rows = np.concatenate([rng.choice(kind, len(kind)) for kind in kinds if len(kind)])
        drawn, counts = np.unique(rng.integers(len(first), size=len(first)), return_counts=True)
        differences.append(counts @ [apart(first[i].take(rows), second[i].take(rows)) for i in drawn] / len(first))
    means = np.mean([*map(apart, first, second)], axis=0).tolist()
    lows, highs = np.quantile(differences, [0.025, 0.975], axis=0).tolist()
    return dict(zip(figures(first[0]), zip(means, lows, highs, strict=True), strict=True))
