"""State accuracy split up by true state, and object accuracy by true object."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pairspace.eval.curves import Outcomes


class ClassAccuracy(NamedTuple):
    name: str
    images: int
    accuracy: float | None  # None if it has no images


PerClass = dict[str, list[ClassAccuracy]]  # "state" and "object", each in the vocabulary's order


def per_class(outcomes: Outcomes, labels: Sequence[np.ndarray], names: Sequence[Sequence[str]]) -> PerClass:
    """`labels` and `names` are of the states, then of the objects. Weighted by images, these give the overall ones."""
    assert outcomes.label_hits is not None
    found = {}
    for kind, hits, true, own in zip(("state", "object"), outcomes.label_hits, labels, names, strict=True):
        images, right = (np.bincount(true.astype(np.int64), weights, len(own)).tolist() for weights in (None, hits))
        found[kind] = [
            ClassAccuracy(name, count, hit / count if count else None)
            for name, count, hit in zip(own, images, right, strict=True)
        ]
    return found


def per_class_json(classes: PerClass) -> dict[str, Any]:
    return {f"per_{kind}": [each._asdict() for each in own] for kind, own in classes.items()}
