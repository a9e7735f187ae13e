"""What a model said of labelled photos that it had not learnt from, and the figures that follow."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN, Vocabulary

KINDS = ("pair", "state", "object")
_BINS = 10
_Z = 1.96


class Share(NamedTuple):
    """A share of photos, with its 95% interval."""

    value: float
    low: float
    high: float
    photos: int


class Bin(NamedTuple):
    probability: float  # the mean of its photos
    accuracy: Share


@dataclass(frozen=True, eq=False)
class Answers:
    """Each array has a row for each photo."""

    rows: np.ndarray  # in the data set
    groups: np.ndarray
    labels: np.ndarray  # [photos, 2]: the state and the object, or UNKNOWN
    named: np.ndarray  # [photos, 2]: those of the first pair
    probabilities: np.ndarray  # of the first pair

    def __len__(self) -> int:
        return len(self.rows)

    def known(self, kind: str) -> np.ndarray:
        """[photos] bool: whether its pair, its state or its object is labelled."""
        return (self.labels[:, _columns(kind)] != UNKNOWN).all(1)

    def hits(self, kind: str) -> np.ndarray:
        return (self.labels == self.named)[:, _columns(kind)].all(1)

    def contradicted(self) -> np.ndarray:
        """[photos] bool: whether its first pair differs from a label that it has."""
        return ((self.labels != self.named) & (self.labels != UNKNOWN)).any(1)

    def accuracy(self, kind: str = "pair", among: np.ndarray | bool = True) -> Share | None:
        """None if no photo has that label."""
        counted = self.known(kind) & among
        return share_of(self.hits(kind)[counted], self.groups[counted]) if counted.any() else None

    def reliability(self) -> list[Bin]:
        """The fully labelled photos, in ten bins of equal width by the probability of their first pair."""
        bins = np.minimum((self.probabilities * _BINS).astype(int), _BINS - 1)
        members = (self.known("pair") & (bins == number) for number in range(_BINS))
        return [
            Bin(float(self.probabilities[own].mean()), share)
            for own in members
            if (share := self.accuracy("pair", own))
        ]

    def calibration_error(self) -> float | None:
        """The expected calibration error: how far a bin's probability is from its accuracy, on average."""
        bins = self.reliability()
        errors = [abs(each.probability - each.accuracy.value) for each in bins]
        return float(np.average(errors, weights=[each.accuracy.photos for each in bins])) if bins else None

    def class_shares(self, vocabulary: Vocabulary) -> dict[str, dict[str, Share]]:
        """By kind and by name: how often the photos of each state, and of each object, were given it."""
        shares: dict[str, dict[str, Share]] = {}
        for kind, names, labels in zip(KINDS[1:], (vocabulary.states, vocabulary.objects), self.labels.T, strict=True):
            order, hits = np.argsort(labels, kind="stable"), self.hits(kind)
            found, starts = np.unique(labels[order], return_index=True)
            parts = zip(found, np.split(order, starts[1:]), strict=True)
            shares[kind] = {names[n]: share_of(hits[own], self.groups[own]) for n, own in parts if n != UNKNOWN}
        return shares

    def per_class(self, vocabulary: Vocabulary) -> dict[str, list[dict[str, Any]]]:
        return {
            f"per_{kind}": [
                {"name": name, "images": own.photos, "accuracy": own.value, "accuracy_interval": [own.low, own.high]}
                for name, own in shares.items()
            ]
            for kind, shares in self.class_shares(vocabulary).items()
        }

    def figures(self) -> dict[str, Any]:
        pair, state, object_ = map(self.accuracy, KINDS)
        return {
            "accuracy": pair and pair.value,
            "accuracy_interval": pair and [pair.low, pair.high],
            "state_accuracy": state and state.value,
            "object_accuracy": object_ and object_.value,
            "calibration_error": self.calibration_error(),
            "images": len(self),
        }

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": torch.tensor(values) for name, values in vars(self).items()}

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(*(tensors[f"{prefix}.{field.name}"].numpy() for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class FoldAnswers(Answers):
    """Those of cross-validation."""

    label_probabilities: np.ndarray  # of what the photo is labelled with
    label_ranks: np.ndarray  # how many pairs score above the best that fits its labels
    gaps: np.ndarray  # between the probabilities of the first pair and the second
    leads: np.ndarray  # of the best seen pair's score over the best unseen pair's: the bias at which they swap
    best_of_kind: np.ndarray  # [photos, 2] bool: whether the best seen pair fits its labels; and the best unseen

    def accuracy_at(self, bias: float) -> float:
        """Of the pair, had unseen pairs been given this bias."""
        return float(np.where(self.leads >= bias, *self.best_of_kind.T)[self.known("pair")].mean())

    def suspects(self) -> np.ndarray:
        """The places of the photos whose first pair contradicts their labels, likeliest mistake first."""
        places = np.flatnonzero(self.label_ranks > 0)
        odds = self.label_probabilities[places] / self.probabilities[places]
        return places[np.argsort(odds, kind="stable")]


def told_apart(vocabulary: Vocabulary) -> list[str]:
    """The kinds that a figure says something of. With one state or one object, a pair is the other kind."""
    several = [kind for kind, count in zip(KINDS[1:], vocabulary.shape, strict=True) if count > 1]
    return [*KINDS] if len(several) > 1 else several


def share_of(hits: np.ndarray, groups: np.ndarray) -> Share:
    """Wilson's interval. Photos of one group count for less, by as much as they fail or succeed together."""
    value, members = float(hits.mean()), np.unique(groups, return_inverse=True)[1]
    count = members.max() + 1
    variance = np.square(np.bincount(members, hits - value)).sum() / len(hits) ** 2 * count / max(1, count - 1)
    size = float(np.clip(value * (1 - value) / variance, count, len(hits))) if variance > 1e-12 else float(count)
    centre, half = value + _Z**2 / (2 * size), _Z * math.sqrt(value * (1 - value) / size + (_Z / (2 * size)) ** 2)
    low, high = ((centre + sign * half) / (1 + _Z**2 / size) for sign in (-1, 1))
    return Share(value, max(0.0, min(low, value)), min(1.0, max(high, value)), len(hits))


def _columns(kind: str) -> list[int]:
    return {"pair": [0, 1], "state": [0], "object": [1]}[kind]
