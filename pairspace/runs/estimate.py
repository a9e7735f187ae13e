"""How well a fitted run will do on new photos, and the reasons to doubt that."""

from typing import Any, NamedTuple

import numpy as np

from pairspace.data.dataset import UNKNOWN
from pairspace.errors import PairspaceError, some
from pairspace.runs.accuracy import FoldAnswers, told_apart
from pairspace.runs.calibration import EVEN_ODDS
from pairspace.runs.coverage import Cut, cuts_of
from pairspace.runs.record import ANSWERS, CALIBRATION
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike

_NEAR = 0.98  # the cosine from which two photos are near-duplicates
_MANY_NEAR = 0.05  # a smaller share of near-duplicates moves no estimate by much
_MANY_BESIDE = 0.15  # of the photos, beyond chance
_FEW_PHOTOS = 5


class Trade(NamedTuple):
    """What a bias for unseen pairs costs and gains."""

    bias: float
    usual: float  # the accuracy on photos like those of the data set
    new: float  # and on photos of a pair that has none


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
        self._beside = tensors["nearest.beside"].numpy()
        self._beside_by_chance = tensors["nearest.by_chance"].numpy()
        # Only a run whose folds could divide near-duplicates stores their cosines.
        self._cosines = np.asarray(tensors.get("nearest.cosine", np.zeros_like(self._beside)))

    def cuts(self) -> list[Cut]:
        """How often the first pair was right, among the photos whose probability reached each threshold."""
        answers = self.answers
        known = answers.known("pair")
        return cuts_of(answers.probabilities[known], answers.hits("pair")[known], answers.groups[known])

    def trades(self) -> list[Trade]:
        """No bias, and those at which a quarter, a half and three quarters of new pairs' photos get an unseen pair."""
        if not self.new_pairs or not self.answers.known("pair").any():
            return []
        quartiles = np.quantile(self.new_pairs.leads, [0.25, 0.5, 0.75], method="lower").astype(float).round(1)
        biases = sorted({0.0, *quartiles[np.isfinite(quartiles) & (quartiles > 0)].tolist()})
        return [Trade(bias, self.answers.accuracy_at(bias), self.new_pairs.accuracy_at(bias)) for bias in biases]

    def warnings(self) -> list[str]:
        """Every reason to doubt the estimate."""
        warnings = self._specimen_warnings()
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
            "backbone": self.run.backbone,
            "learning_curve": self.findings.get("learning_curve", []),
            "test_images": self.findings["test_images"],
            "warnings": self.warnings(),
        }

    def _specimen_warnings(self) -> list[str]:
        """Warn of near-duplicates and consecutive shots that the folds divided."""
        measured = ~np.isnan(self._beside)
        unaffected = measured.copy()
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
