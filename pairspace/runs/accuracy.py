"""How often a model's first answer is right, on labelled photos that it had not learnt from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN, Dataset, Vocabulary

_COLUMNS = {"pair": [0, 1], "state": [0], "object": [1]}  # of the labels that each kind of answer must match
_BINS = 10
_Z = 1.96  # for 95% intervals


class Share(NamedTuple):
    """A share of photos, with its 95% interval."""

    value: float
    low: float
    high: float
    photos: int


class Yardsticks(NamedTuple):
    """What an accuracy stands beside, since one common label can make it high."""

    balanced: float  # the mean of each label's accuracy
    commonest: float  # the accuracy of always naming the commonest label


class Bin(NamedTuple):
    """The photos whose first answers have about the same probability."""

    probability: float  # their mean
    accuracy: Share


class Suspect(NamedTuple):
    """A photo whose label is not the likeliest one."""

    image: str
    label: str
    label_probability: float
    likelier: str
    likelier_probability: float
    row: int  # in the data set


@dataclass(frozen=True, eq=False)
class Answers:
    """A model's first answers, beside the labels. Each array has a row for each photo."""

    rows: np.ndarray  # in the data set
    groups: np.ndarray
    labels: np.ndarray  # [photos, 2]: the state and the object, or UNKNOWN
    named: np.ndarray  # [photos, 2]: those of the first pair
    probabilities: np.ndarray  # of the first pair

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, places: slice | np.ndarray) -> Self:
        return type(self)(**{name: values[places] for name, values in vars(self).items()})

    def known(self, kind: str) -> np.ndarray:
        """[photos] bool: whether a photo's "pair", "state" or "object" is labelled."""
        return (self.labels[:, _COLUMNS[kind]] != UNKNOWN).all(1)

    def hits(self, kind: str) -> np.ndarray:
        """[photos] bool: whether a photo's "pair", "state" or "object" was named rightly."""
        return (self.labels == self.named)[:, _COLUMNS[kind]].all(1)

    def contradicted(self) -> np.ndarray:
        """[photos] bool: whether a photo's first pair differs from a label that it has."""
        return ((self.labels != self.named) & (self.labels != UNKNOWN)).any(1)

    def accuracy(self, kind: str = "pair", among: np.ndarray | bool = True) -> Share | None:
        """The share of right answers, or None if no photo has that kind of label."""
        counted = self.known(kind) & among
        if not counted.any():
            return None
        return share_of(self.hits(kind)[counted], self.groups[counted])

    def yardsticks(self, kind: str = "pair") -> Yardsticks | None:
        """Those of the "pair", the "state" or the "object", or None if no photo has that kind of label."""
        known = self.known(kind)
        if not known.any():
            return None
        labels = self.labels[known][:, _COLUMNS[kind]]
        _, label_of_photo, photos = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
        hits = np.bincount(label_of_photo.ravel(), self.hits(kind)[known])  # [labels]
        return Yardsticks(float(np.mean(hits / photos)), float(photos.max() / photos.sum()))

    def reliability(self) -> list[Bin]:
        """The fully labelled photos, in ten bins of equal width by the probability of their first pair."""
        numbers = np.minimum((self.probabilities * _BINS).astype(int), _BINS - 1)
        bins = []
        for number in range(_BINS):
            members = self.known("pair") & (numbers == number)
            if share := self.accuracy("pair", members):
                bins.append(Bin(float(self.probabilities[members].mean()), share))
        return bins

    def calibration_error(self) -> float | None:
        """The expected calibration error: how far a bin's probability is from its accuracy, on average."""
        bins = self.reliability()
        if not bins:
            return None
        errors = [abs(probability - accuracy.value) for probability, accuracy in bins]
        return float(np.average(errors, weights=[accuracy.photos for _, accuracy in bins]))

    def class_shares(self, vocabulary: Vocabulary) -> dict[str, dict[str, Share]]:
        """How often the photos of each state, and of each object, were given it: by kind, and then by name."""
        shares: dict[str, dict[str, Share]] = {}
        for kind, names, labels in self.labels_by_kind(vocabulary):
            hits = self.hits(kind)
            order = np.argsort(labels, kind="stable")
            classes, starts = np.unique(labels[order], return_index=True)
            shares[kind] = {}
            for label, members in zip(classes, np.split(order, starts[1:]), strict=True):
                if label != UNKNOWN:
                    shares[kind][names[label]] = share_of(hits[members], self.groups[members])
        return shares

    def confusions(self, kind: str, classes: np.ndarray) -> np.ndarray:
        """[labelled, named]: how many photos of each of these states, or objects, were given each. They ascend."""
        (column,) = _COLUMNS[kind]
        both = np.stack([self.labels[:, column], self.named[:, column]])
        labelled, named = np.searchsorted(classes, both[:, np.isin(both, classes).all(0)])
        return np.bincount(labelled * len(classes) + named, minlength=len(classes) ** 2).reshape(len(classes), -1)

    def precisions(self, vocabulary: Vocabulary) -> dict[str, dict[str, float | None]]:
        """Of the photos that were given each state, and each object, the share that has it. It is None if none was."""
        precisions = {}
        for (kind, names, _), named in zip(self.labels_by_kind(vocabulary), self.named.T, strict=True):
            known = self.known(kind)
            given = np.bincount(named[known], minlength=len(names)).tolist()
            right = np.bincount(named[known], self.hits(kind)[known], len(names)).tolist()
            shares = [hits / count if count else None for hits, count in zip(right, given, strict=True)]
            precisions[kind] = dict(zip(names, shares, strict=True))
        return precisions

    def labels_by_kind(self, vocabulary: Vocabulary) -> list[tuple[str, tuple[str, ...], np.ndarray]]:
        """The kind, its names and each photo's label, for the states and then for the objects."""
        return [("state", vocabulary.states, self.labels[:, 0]), ("object", vocabulary.objects, self.labels[:, 1])]

    def per_class(self, vocabulary: Vocabulary) -> dict[str, list[dict[str, Any]]]:
        """The shares of `class_shares`, for JSON."""
        records = {}
        precisions = self.precisions(vocabulary)
        for kind, shares in self.class_shares(vocabulary).items():
            records[f"per_{kind}"] = [
                {
                    "name": name,
                    "images": photos,
                    "accuracy": value,
                    "accuracy_interval": [low, high],
                    "precision": precisions[kind][name],
                }
                for name, (value, low, high, photos) in shares.items()
            ]
        return records

    def figures(self) -> dict[str, Any]:
        pair = self.accuracy("pair")
        state = self.accuracy("state")
        object_ = self.accuracy("object")
        figures = {
            "accuracy": pair.value if pair else None,
            "accuracy_interval": [pair.low, pair.high] if pair else None,
            "state_accuracy": state.value if state else None,
            "object_accuracy": object_.value if object_ else None,
            "calibration_error": self.calibration_error(),
            "images": len(self),
        }
        for kind, suffix in (("pair", "accuracy"), ("state", "state_accuracy"), ("object", "object_accuracy")):
            balanced, commonest = self.yardsticks(kind) or (None, None)
            figures |= {f"balanced_{suffix}": balanced, f"commonest_{suffix}": commonest}
        return figures

    def tensors(self, prefix: str) -> dict[str, Tensor]:
        return {f"{prefix}.{name}": torch.tensor(values) for name, values in vars(self).items()}

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor], prefix: str) -> Self:
        return cls(*(tensors[f"{prefix}.{field.name}"].numpy() for field in fields(cls)))


@dataclass(frozen=True, eq=False)
class FoldAnswers(Answers):
    """The answers of cross-validation, with what is needed to find suspect labels and to try a bias."""

    label_probabilities: np.ndarray  # of what the photo is labelled with
    label_ranks: np.ndarray  # how many pairs score above the best that fits its labels
    gaps: np.ndarray  # between the probabilities of the first pair and the second
    leads: np.ndarray  # of the best seen pair's score over the best unseen pair's: the bias at which they swap
    best_of_kind: np.ndarray  # [photos, 2] bool: whether the best seen pair fits its labels; and the best unseen

    def accuracy_at(self, bias: float) -> float:
        """The pair accuracy if unseen pairs had been given this bias."""
        seen_fits, unseen_fits = self.best_of_kind.T
        hits = np.where(self.leads >= bias, seen_fits, unseen_fits)
        return float(hits[self.known("pair")].mean())

    def suspects(self) -> np.ndarray:
        """The places of the photos whose first pair contradicts their labels, likeliest mistake first."""
        places = np.flatnonzero(self.label_ranks > 0)
        odds = self.label_probabilities[places] / self.probabilities[places]
        return places[np.argsort(odds, kind="stable")]


def suspects_of(answers: FoldAnswers, dataset: Dataset) -> list[Suspect]:
    """The photos whose labels a model that had not learnt from them doubts, likeliest mistake first."""
    return [
        Suspect(
            dataset.images[answers.rows[place]],
            label_name(dataset.vocabulary, answers.labels[place]),
            float(answers.label_probabilities[place]),
            label_name(dataset.vocabulary, answers.named[place]),
            float(answers.probabilities[place]),
            int(answers.rows[place]),
        )
        for place in answers.suspects()
    ]


def label_name(vocabulary: Vocabulary, labels: Sequence[int]) -> str:
    """The name of a state and an object, less either that is unknown or is the only one of its kind."""
    kinds = zip((vocabulary.states, vocabulary.objects), labels, strict=True)
    return " ".join(names[label] for names, label in kinds if label != UNKNOWN and len(names) > 1)


def told_apart(vocabulary: Vocabulary) -> list[str]:
    """The kinds that a figure says something of. With one state or one object, a pair is the other kind."""
    kinds = [kind for kind, count in zip(("state", "object"), vocabulary.shape, strict=True) if count > 1]
    return ["pair", *kinds] if len(kinds) == 2 else kinds


def share_of(hits: np.ndarray, groups: np.ndarray) -> Share:
    """The share of hits, with Wilson's interval. A group's photos count for less if they fail or succeed together."""
    value = float(hits.mean())
    group_of_photo = np.unique(groups, return_inverse=True)[1]
    group_count = group_of_photo.max() + 1
    residuals = np.bincount(group_of_photo, hits - value)  # [groups]
    variance = np.square(residuals).sum() / len(hits) ** 2 * group_count / max(1, group_count - 1)
    # The effective size is the number of independent photos that would give this variance.
    size = float(group_count)
    if variance > 1e-12:
        size = float(np.clip(value * (1 - value) / variance, group_count, len(hits)))
    centre = value + _Z**2 / (2 * size)
    half_width = _Z * math.sqrt(value * (1 - value) / size + (_Z / (2 * size)) ** 2)
    low = (centre - half_width) / (1 + _Z**2 / size)
    high = (centre + half_width) / (1 + _Z**2 / size)
    return Share(value, max(0.0, min(low, value)), min(1.0, max(high, value)), len(hits))
