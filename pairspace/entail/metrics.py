"""The figures of a set of verdicts, all as fractions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pairspace.entail.claims import ENTAILED, LABELS, UNLABELLED, Claim
from pairspace.errors import PairspaceError

Verdicts = Sequence[Sequence[int]]  # for each claim, the label of each of its elements


def score(claims: Sequence[Claim], verdicts: Verdicts) -> dict[str, Any]:
    """The accuracies and recalls of some verdicts, as fractions.

    Elements are pooled over claims. `recall` is the mean over the classes that occur. None: nothing to count.
    """
    if [len(labels) for labels in verdicts] != [len(claim.elements) for claim in claims]:
        raise PairspaceError("Give one verdict for each element of each claim.")
    truths = np.array([truth for claim in claims for truth in claim.truths])
    hits = truths == np.array([label for labels in verdicts for label in labels])
    recalls = {name: _mean(hits[truths == label]) for label, name in enumerate(LABELS)}
    claim_hits = []
    structural_checks = []
    for claim, labels in zip(claims, verdicts, strict=True):
        claim_hits.append(max(labels) == claim.label)
        for element, label in zip(claim.elements, labels, strict=True):
            if passed := [label >= labels[node] for node in element.nodes]:
                structural_checks += [*passed, all(passed)]
    return {
        "element_accuracy": _mean(hits[truths != UNLABELLED]),
        "recall": _mean([recall for recall in recalls.values() if recall is not None]),
        **{f"recall_{name}": recall for name, recall in recalls.items()},
        "claim_accuracy": _mean(claim_hits),
        "structural_accuracy": _mean(structural_checks),
    }


def copied(claims: Sequence[Claim], labels: Sequence[int]) -> Verdicts:
    """Each claim's label, given to all its elements."""
    return [[label] * len(claim.elements) for claim, label in zip(claims, labels, strict=True)]


def trivial_scores(claims: Sequence[Claim]) -> dict[str, dict[str, Any]]:
    """The scores of two answers that need no model."""
    return {
        "always entailed": score(claims, copied(claims, [ENTAILED] * len(claims))),
        "true claim label copied": score(claims, copied(claims, [claim.label for claim in claims])),
    }


def _mean(values: Any) -> float | None:
    return float(np.mean(values)) if len(values) else None
