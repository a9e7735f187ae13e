"""How often a model's first answer is right, on labelled photos that it had not learnt from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN, Dataset, Vocabulary
from pairspace.errors import PairspaceError, some
from pairspace.runs.calibration import EVEN_ODDS
from pairspace.runs.record import ANSWERS, CALIBRATION
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike

_COLUMNS = {"pair": [0, 1], "state": [0], "object": [1]}  # of the labels that each kind of answer must match
_BINS = 10
_Z = 1.96  # for 95% intervals
_NEAR = 0.98  # the cosine from which two photos are near-duplicates
_MANY_NEAR = 0.05  # a smaller share of near-duplicates moves no estimate by much
_MANY_BESIDE = 0.15  # of the photos, beyond chance
_FEW_PHOTOS = 5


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


class Trade(NamedTuple):
    """What a bias for unseen pairs costs and gains."""

    bias: float
    usual: float  # the accuracy on photos like those of the data set
    new: float  # and on photos of a pair that has none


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

    def labels_by_kind(self, vocabulary: Vocabulary) -> list[tuple[str, tuple[str, ...], np.ndarray]]:
        """The kind, its names and each photo's label, for the states and then for the objects."""
        return [("state", vocabulary.states, self.labels[:, 0]), ("object", vocabulary.objects, self.labels[:, 1])]

    def per_class(self, vocabulary: Vocabulary) -> dict[str, list[dict[str, Any]]]:
        """The shares of `class_shares`, for JSON."""
        records = {}
        for kind, shares in self.class_shares(vocabulary).items():
            records[f"per_{kind}"] = [
                {"name": name, "images": photos, "accuracy": value, "accuracy_interval": [low, high]}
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


class Estimate:
    """How well a fitted run will do on new photos, from its cross-validation.

    Each photo was named by a model that had learnt neither from it nor from its group.
    """

    def __init__(self, run: PathLike | Run) -> None:
        self.run = open_run(run)
        if self.run.record.fit is None:
            raise PairspaceError(f"{self.run.path} was not made by `fit`, and was not cross-validated. Use `evaluate`.")
        self.findings = self.run.record.fit
        tensors = self.run.tensors(ANSWERS)
        self.answers = FoldAnswers.stored(tensors, "photos")
        self.new_pairs = FoldAnswers.stored(tensors, "pairs") if "pairs.rows" in tensors else None
        too_close = self.answers.gaps < float(self.run.tensors(CALIBRATION)["close_gap"])
        self.in_doubt = too_close | (self.answers.probabilities < EVEN_ODDS)
        # These describe each photo's nearest among those learnt from, and are NaN where that was not measured.
        self._cosines = tensors["nearest.cosine"].numpy()
        self._beside = tensors["nearest.beside"].numpy()
        self._beside_by_chance = tensors["nearest.by_chance"].numpy()

    def trades(self) -> list[Trade]:
        """No bias, and those at which a quarter, a half and three quarters of new pairs' photos get an unseen pair."""
        if not self.new_pairs or not self.answers.known("pair").any():
            return []
        quartiles = np.quantile(self.new_pairs.leads, [0.25, 0.5, 0.75], method="lower").astype(float).round(1)
        biases = sorted({0.0, *quartiles[np.isfinite(quartiles) & (quartiles > 0)].tolist()})
        return [Trade(bias, self.answers.accuracy_at(bias), self.new_pairs.accuracy_at(bias)) for bias in biases]

    def warnings(self) -> list[str]:
        """Every reason to doubt the estimate."""
        warnings = self._near_duplicate_warnings()
        if count := self.findings.get("backbone_images"):
            warnings.append(
                f"The estimate flatters: the backbone was fine-tuned on {count:,} of these photos. "
                "Judge the model on other photos, with `pairspace evaluate`."
            )
        for kind, names, labels in self.answers.labels_by_kind(self.run.vocabulary):
            counts = np.bincount(labels[labels != UNKNOWN], minlength=len(names))
            if rare := [f"{names[label]} ({counts[label]})" for label in np.flatnonzero(counts < _FEW_PHOTOS)]:
                warnings.append(
                    f"{kind.title()}s with fewer than {_FEW_PHOTOS} photos, which it will often miss: {some(rare)}."
                )
        return warnings

    def as_dict(self) -> dict[str, Any]:
        return {
            "run": str(self.run.path),
            **self.answers.figures(),
            **self.answers.per_class(self.run.vocabulary),
            "new_pairs": self.new_pairs.figures() if self.new_pairs else None,
            "suspect_images": len(self.answers.suspects()),
            "folds": self.findings["folds"],
            "members": self.findings["members"],
            "test_images": self.findings["test_images"],
            "warnings": self.warnings(),
        }

    def _near_duplicate_warnings(self) -> list[str]:
        measured = ~np.isnan(self._cosines)
        unaffected = np.ones(len(measured), bool)
        findings = []
        near = np.mean(self._cosines[measured] >= _NEAR)
        if near >= _MANY_NEAR:
            findings.append(f"{near:.0%} had a near-duplicate among those learnt from (cosine ≥ {_NEAR})")
            unaffected &= self._cosines < _NEAR
        beside = self._beside[measured].mean()
        chance = self._beside_by_chance[measured].mean()
        if beside - chance >= _MANY_BESIDE:
            findings.append(
                f"{beside:.0%} looked most like a photo beside them by name, against {chance:.0%} by chance, as "
                "near-duplicate shots of one specimen do"
            )
            unaffected &= self._beside == 0
        if not findings:
            return []
        kind = next(kind for kind in told_apart(self.run.vocabulary) if self.answers.known(kind).any())
        rest = self.answers.accuracy(kind, unaffected)
        others = f" On the others, {kind} accuracy was {rest.value:.1%}, which may flatter too." if rest else ""
        return [
            f"The estimate may flatter. Of the held-out photos, {' and '.join(findings)}.{others} If photos show one "
            "specimen, give them one group, in a column `group` or as {group} in the pattern, and fit again."
        ]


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
