"""Coverage against accuracy: how many photos a model may answer, if its answers are to be right so often."""

from typing import NamedTuple

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.runs.accuracy import Share, share_of

_THRESHOLDS = 100
_SLACK = 0.02  # how far under a promise the lower end of the accuracy's interval may lie


class Cut(NamedTuple):
    """The held-out photos whose first pair has at least some probability."""

    threshold: float
    coverage: float  # their share of all
    accuracy: Share


def cuts_of(probabilities: np.ndarray, hits: np.ndarray, groups: np.ndarray) -> list[Cut]:
    """The cuts at each hundredth of the photos, from all of them to the surest."""
    if not len(hits):
        return []
    thresholds = np.unique(np.quantile(probabilities, np.arange(_THRESHOLDS) / _THRESHOLDS, method="lower"))
    cuts = []
    for threshold in thresholds.tolist():
        answered = probabilities >= threshold
        cuts.append(Cut(threshold, float(answered.mean()), share_of(hits[answered], groups[answered])))
    return cuts


def cut_for(cuts: list[Cut], accuracy: float) -> Cut | None:
    """The widest cut that was right so often, on enough photos to leave little doubt."""
    return next((cut for cut in cuts if _promise(cut) >= accuracy), None)


def threshold_for(cuts: list[Cut], accuracy: float, run: object) -> float:
    if not 0 < accuracy < 1:
        raise PairspaceError(f"--min-accuracy is {accuracy:g}. Give a share between 0 and 1, such as 0.95.")
    if cut := cut_for(cuts, accuracy):
        return cut.threshold
    most = np.floor(100 * max(map(_promise, cuts), default=0)) / 100
    raise PairspaceError(
        f"{run} cannot promise an accuracy of {accuracy:g}. Its held-out photos bear out at most {most:g}, however "
        "few it answers. Lower --min-accuracy, or label more photos."
    )


def _promise(cut: Cut) -> float:
    return min(cut.accuracy.value, cut.accuracy.low + _SLACK)
