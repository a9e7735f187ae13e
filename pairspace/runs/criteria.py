"""A run's criterion: the figure that it is chosen and reported by.

It is one of these:
auc: for full labels. It is the exact curve's, unless it is to be set beside a paper's.
hm: where most training photos lack a label. The seen pairs are unknown to the model, so there is no bias.
accuracy: where the settings select it, where not even the data set can tell seen images from unseen ones, or where no
pair is seen.
"""

import numpy as np

from pairspace.data.benchmarks import BENCHMARKS
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.eval import Outcomes
from pairspace.settings import Settings

_LEAST_UNSEEN = 0.05


def choose_criterion(dataset: Dataset, select: str, needs_training: bool = True) -> str:
    if needs_training and not len(dataset.rows("train")):
        raise PairspaceError(
            "There are no training images. Extract again without --held-out-only, if you gave that, "
            "or else mark some images as train."
        )
    is_seen = _is_seen(dataset, "val")
    if not len(is_seen):
        raise PairspaceError(
            "The data set has no val images, which set a run's bias and probabilities. Mark some as val."
        )
    if select == "accuracy":
        return "accuracy"
    if dataset.is_mostly_partial or not dataset.seen.any():
        return "hm" if 0 < is_seen.sum() < len(is_seen) else "accuracy"
    require_both_kinds(dataset, "val", " Or pass --select accuracy, to train with no curve.")
    return "auc"


def selected_by(settings: Settings, criterion: str) -> str:
    """The figure of a history that chooses the epoch."""
    return "closed_auc" if settings.select == "closed" else criterion


def is_benchmark(seen: np.ndarray) -> bool:
    """Whether these seen pairs are a benchmark's, on which figures follow the published protocol."""
    return any(seen.shape == known.shape and seen.sum() == known.seen_pairs for known in BENCHMARKS.values())


def figures(outcomes: Outcomes, criterion: str, exact: bool) -> dict[str, float]:
    """The figures that a run is reported with, as fractions. The criterion is among them."""
    if criterion == "auc":
        curve = outcomes.exact() if exact else outcomes.published()
        return curve.figures()
    if criterion == "accuracy":
        return {"accuracy": float(outcomes.hits(0.0).mean())}
    point = outcomes.at(0.0)
    return {"seen": point.seen, "unseen": point.unseen, "hm": point.hm}


def require_both_kinds(dataset: Dataset, split: str, other_remedy: str = "") -> None:
    """Refuse a split that lacks seen images or unseen ones."""
    is_seen = _is_seen(dataset, split)
    if not is_seen.any() or is_seen.all():
        kind = "unseen" if is_seen.any() else "seen"
        raise PairspaceError(
            f"The {split} split has no {kind} images among its {len(is_seen):,}, so there is no seen/unseen "
            f"curve. Give it images both of training pairs and of other pairs, as `pairspace split` does.{other_remedy}"
        )


def has_too_few_unseen(dataset: Dataset) -> bool:
    """Whether validation's unseen photos are so few that an AUC would be noise, where labels are full."""
    is_seen = _is_seen(dataset, "val")
    return bool(not dataset.is_mostly_partial and (~is_seen).sum() < _LEAST_UNSEEN * len(is_seen))


def _is_seen(dataset: Dataset, split: str) -> np.ndarray:
    return dataset.seen.take(dataset.true_pairs(split))
