"""Saying when the published protocol's few samples misrepresent the exact curve, and why."""

import numpy as np

from pairspace.eval.curves import MARGIN, Curve, Outcomes

_TITLES = {"best_seen": "best seen accuracy", "best_hm": "HM", "auc": "AUC"}  # best unseen is always exact


def sampling_warnings(outcomes: Outcomes, published: Curve, exact: Curve) -> list[str]:
    if not (apart := _far_apart(published, exact)):
        return []
    figures = (f"{_TITLES[name]} {getattr(published, name):.1%} against {getattr(exact, name):.1%}" for name in apart)
    return [
        f"The published protocol's figures are far from the exact curve's ({', '.join(figures)}). "
        f"{_cause(outcomes, exact)} The exact curve is the truer one."
    ]


def _far_apart(first: Curve, second: Curve) -> list[str]:
    """The figures that differ by a tenth of their size. Half a point is always too little, and five are enough."""
    pairs = {name: (getattr(first, name), getattr(second, name)) for name in _TITLES}
    return [
        name for name, (one, other) in pairs.items() if abs(one - other) > min(max(0.1 * max(one, other), 0.005), 0.05)
    ]


def _cause(outcomes: Outcomes, exact: Curve) -> str:
    hits = ~outcomes.is_seen & ~np.isnan(outcomes.thresholds)
    gaps = outcomes.gaps[hits]
    distinct = np.unique(gaps)
    if not len(gaps):
        return "The protocol takes its biases from the unseen images that can be hits, and there are none."
    if len(distinct) > 1 and not _far_apart(outcomes.published(margin=np.diff(distinct).min() / 2), exact):
        return (
            f"The protocol takes each bias {MARGIN:g} under a gap between two scores, which is too coarse for "
            "scores that lie so close together. Multiplying them by a large constant would mend that."
        )
    if len(distinct) < min(20, len(gaps) / 2):
        return (
            f"The scores are tied: the protocol takes its biases from {len(gaps):,} gaps between scores, and the "
            f"number of distinct gaps is {len(distinct)}."
        )
    if not np.array_equal(gaps, outcomes.thresholds[hits]):
        return "Beyond top-1, the gaps that the protocol takes as biases are not where images become hits."
    return (
        f"The protocol takes its biases from the {len(gaps):,} unseen images that can be hits, at most about twenty "
        "of them, and so misses where the curve turns."
    )
