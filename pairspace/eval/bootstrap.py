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
    intervals = paired_intervals(first, second, lambda outcomes: {"value": value(outcomes)}, resamples, seed)
    return intervals["value"]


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

    def difference(one: Outcomes, other: Outcomes) -> np.ndarray:
        return np.subtract(list(figures(one).values()), list(figures(other).values()))

    rng = np.random.default_rng(seed)
    seed_count = len(first)
    strata = [np.flatnonzero(is_seen), np.flatnonzero(~is_seen)]
    resampled = []  # [resamples, figures]
    for _ in range(resamples):
        rows = np.concatenate([rng.choice(stratum, len(stratum)) for stratum in strata if len(stratum)])
        # A seed that is drawn several times is computed once.
        drawn, counts = np.unique(rng.integers(seed_count, size=seed_count), return_counts=True)
        differences = [difference(first[i].take(rows), second[i].take(rows)) for i in drawn]
        resampled.append(counts @ differences / seed_count)

    observed = [difference(one, other) for one, other in zip(first, second, strict=True)]
    means = np.mean(observed, axis=0).tolist()
    lows, highs = np.quantile(resampled, [0.025, 0.975], axis=0).tolist()
    return {name: (means[i], lows[i], highs[i]) for i, name in enumerate(figures(first[0]))}
