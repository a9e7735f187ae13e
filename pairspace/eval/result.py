"""The result of an evaluation: its figures, their warnings, and the accuracy of each class."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pairspace.eval.curves import MARGIN, Curve, Outcomes, Point
from pairspace.eval.inputs import require_both_kinds

log = logging.getLogger(__name__)

# The figures that sampling the curve can change. The best unseen accuracy is always exact.
_SAMPLED_FIGURES = {"best_seen": "best seen accuracy", "best_hm": "HM", "auc": "AUC"}


@dataclass(frozen=True, eq=False)
class Result:
    """The four figures of the published protocol, as fractions, and all that lies behind them.

    State and object accuracy are at top-k. For state and object probabilities they are those of each classifier
    alone. For pair scores they count the images whose true state, or object, is in a top pair at zero bias.
    """

    best_seen: float
    best_unseen: float
    best_hm: float
    auc: float
    published: Curve
    exact: Curve
    state_accuracy: float
    object_accuracy: float
    outcomes: Outcomes

    @property
    def best_hm_bias(self) -> float:
        """The bias, added to unseen pairs' scores, at which `best_hm` is reached."""
        return float(self.published.biases[self.published.hm.argmax()])

    def at(self, bias: float) -> Point:
        """Seen and unseen accuracy, and their harmonic mean, at one bias."""
        return self.outcomes.at(bias)

    def warnings(self) -> list[str]:
        """A warning, with the cause, if the four figures are far from the exact curve's."""
        comparisons = []
        for name in _figures_far_apart(self.published, self.exact):
            published = getattr(self.published, name)
            exact = getattr(self.exact, name)
            comparisons.append(f"{_SAMPLED_FIGURES[name]} {published:.1%} against {exact:.1%}")
        if not comparisons:
            return []
        return [
            f"The published protocol's figures are far from the exact curve's ({', '.join(comparisons)}). "
            f"{_why_sampling_misleads(self.outcomes, self.exact)} The exact curve is the truer one."
        ]


class Ranking(NamedTuple):
    """The part of a result that needs no curve, and so exists for images of one kind too."""

    outcomes: Outcomes
    state_accuracy: float
    object_accuracy: float

    def take(self, rows: np.ndarray) -> "Ranking":
        """The ranking of some of the images."""
        outcomes = self.outcomes.take(rows)
        assert outcomes.label_hits is not None
        return Ranking(outcomes, *outcomes.label_hits.mean(axis=1).tolist())

    def result(self, warn: bool = True) -> Result:
        """Draw the curves, which needs both seen and unseen images."""
        require_both_kinds(self.outcomes.is_seen)
        published = self.outcomes.published()
        result = Result(
            best_seen=published.best_seen,
            best_unseen=published.best_unseen,
            best_hm=published.best_hm,
            auc=published.auc,
            published=published,
            exact=self.outcomes.exact(),
            state_accuracy=self.state_accuracy,
            object_accuracy=self.object_accuracy,
            outcomes=self.outcomes,
        )
        if warn:
            for warning in result.warnings():
                log.warning(warning)
        return result


class ClassAccuracy(NamedTuple):
    name: str
    images: int
    accuracy: float | None  # None if it has no images


PerClass = dict[str, list[ClassAccuracy]]  # "state" and "object", each in the vocabulary's order


def per_class(outcomes: Outcomes, labels: Sequence[np.ndarray], names: Sequence[Sequence[str]]) -> PerClass:
    """Split state accuracy by true state, and object accuracy by true object.

    `labels` and `names` are of the states, then of the objects. Weighted by images, the parts give the overall figures.
    """
    assert outcomes.label_hits is not None
    return {
        "state": _class_accuracies(outcomes.label_hits[0], labels[0], names[0]),
        "object": _class_accuracies(outcomes.label_hits[1], labels[1], names[1]),
    }


def per_class_json(classes: PerClass) -> dict[str, Any]:
    return {f"per_{kind}": [row._asdict() for row in rows] for kind, rows in classes.items()}


def _class_accuracies(hits: np.ndarray, labels: np.ndarray, names: Sequence[str]) -> list[ClassAccuracy]:
    labels = labels.astype(np.int64)
    image_counts = np.bincount(labels, minlength=len(names)).tolist()
    hit_counts = np.bincount(labels, weights=hits, minlength=len(names)).tolist()
    return [
        ClassAccuracy(name, images, correct / images if images else None)
        for name, images, correct in zip(names, image_counts, hit_counts, strict=True)
    ]


def _figures_far_apart(first: Curve, second: Curve) -> list[str]:
    """The figures that differ by a tenth of their size. Half a point is always too little, and five are enough."""
    names = []
    for name in _SAMPLED_FIGURES:
        one = getattr(first, name)
        other = getattr(second, name)
        tolerance = min(max(0.1 * max(one, other), 0.005), 0.05)
        if abs(one - other) > tolerance:
            names.append(name)
    return names


def _why_sampling_misleads(outcomes: Outcomes, exact: Curve) -> str:
    """A sentence on why the published protocol's few biases misrepresent the exact curve."""
    hits = ~outcomes.is_seen & ~np.isnan(outcomes.thresholds)
    gaps = outcomes.gaps[hits]
    distinct = np.unique(gaps)
    if not len(gaps):
        return "The protocol takes its biases from the unseen images that can be hits, and there are none."
    if len(distinct) > 1:
        with_finer_margin = outcomes.published(margin=np.diff(distinct).min() / 2)
        if not _figures_far_apart(with_finer_margin, exact):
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
