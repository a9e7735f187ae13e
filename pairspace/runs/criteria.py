"""The figure that a run is chosen by, and the figures that it is reported with.

auc: full labels. The published protocol, with a bias on unseen pairs.
hm: partial labels. The seen pairs are unknown to the model, so there is no bias.
accuracy: partial labels, where not even the data set can tell seen images from unseen ones; or no seen pairs.
"""

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.eval import Outcomes


def choose_criterion(dataset: Dataset, needs_training: bool = True) -> str:
    if needs_training and not len(dataset.rows("train")):
        raise PairspaceError(
            "There are no training images. Extract again without --held-out-only, if you gave that, "
            "or else mark some images as train."
        )
    if not len(is_seen := _is_seen(dataset, "val")):
        raise PairspaceError(
            "The data set has no val images, which set a run's bias and probabilities. Mark some as val."
        )
    if dataset.is_partial or not dataset.seen.any():
        return "hm" if 0 < is_seen.sum() < len(is_seen) else "accuracy"
    require_both_kinds(dataset, "val")
    return "auc"


def figures(outcomes: Outcomes, criterion: str) -> dict[str, float]:
    """Fractions, with the criterion among them."""
    if criterion == "auc":
        return outcomes.published().figures()
    if criterion == "accuracy":
        return {"accuracy": float(outcomes.hits(0.0).mean())}
    point = outcomes.at(0.0)
    return {"seen": point.seen, "unseen": point.unseen, "hm": point.hm}


def require_both_kinds(dataset: Dataset, split: str) -> None:
    is_seen = _is_seen(dataset, split)
    for kind, absent in (("seen", not is_seen.any()), ("unseen", is_seen.all())):
        if absent:
            raise PairspaceError(
                f"The {split} split has no {kind} images among its {len(is_seen):,}, so there is no seen/unseen "
                "curve. Give it images both of training pairs and of other pairs, as `pairspace split` does."
            )


def _is_seen(dataset: Dataset, split: str) -> np.ndarray:
    return dataset.seen.take(dataset.true_pairs(split))
