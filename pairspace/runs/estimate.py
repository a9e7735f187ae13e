"""What cross-validation says of a fitted run, and every reason to doubt it."""

from typing import Any, NamedTuple

import numpy as np

from pairspace.data.dataset import UNKNOWN
from pairspace.errors import PairspaceError, some
from pairspace.runs.answers import FoldAnswers, told_apart
from pairspace.runs.folder import ANSWERS, CALIBRATION
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike

NEAR = 0.98  # the cosine from which two photos are near-duplicates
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
        self.run = run = open_run(run)
        if not run.is_fitted:
            raise PairspaceError(f"{run.path} was not made by `fit`, and was not cross-validated. Use `evaluate`.")
        tensors, self.record = run.tensors(ANSWERS), run.record["fit"]
        self.answers = FoldAnswers.stored(tensors, "photos")
        self.new_pairs = FoldAnswers.stored(tensors, "pairs") if "pairs.rows" in tensors else None
        self._nearest = [tensors[f"nearest.{name}"].numpy() for name in ("cosine", "beside", "by_chance")]  # or NaN
        self.too_close = self.answers.gaps < float(run.tensors(CALIBRATION)["close_gap"])

    def trades(self) -> list[Trade]:
        """No bias, and those at which a quarter, a half and three quarters of new pairs' photos get an unseen pair."""
        if not self.new_pairs or not self.answers.known("pair").any():
            return []
        biases = np.quantile(self.new_pairs.leads, [0.25, 0.5, 0.75], method="lower").astype(float).round(1)
        return [
            Trade(bias, self.answers.accuracy_at(bias), self.new_pairs.accuracy_at(bias))
            for bias in sorted({0.0, *biases[np.isfinite(biases) & (biases > 0)].tolist()})
        ]

    def warnings(self) -> list[str]:
        return [*self._near_duplicates(), *self._learnt_by_backbone(), *self._rare_labels()]

    def as_dict(self) -> dict[str, Any]:
        vocabulary = self.run.vocabulary
        return {
            "run": str(self.run.path),
            **self.answers.figures(),
            **self.answers.per_class(vocabulary),
            "new_pairs": self.new_pairs and self.new_pairs.figures(),
            "suspect_images": len(self.answers.suspects()),
            **{name: self.record[name] for name in ("folds", "members", "test_images")},
            "warnings": self.warnings(),
        }

    def _near_duplicates(self) -> list[str]:
        cosines, beside, by_chance = self._nearest
        measured, findings = ~np.isnan(cosines), {}
        if (share := np.mean(cosines[measured] >= NEAR)) >= _MANY_NEAR:
            findings[f"{share:.0%} had a near-duplicate among those learnt from (cosine ≥ {NEAR})"] = cosines < NEAR
        if (share := beside[measured].mean()) - (chance := by_chance[measured].mean()) >= _MANY_BESIDE:
            findings[
                f"{share:.0%} looked most like a photo beside them by name, against {chance:.0%} by chance, as "
                "near-duplicate shots of one specimen do"
            ] = beside == 0
        if not findings:
            return []
        kind = next(kind for kind in told_apart(self.run.vocabulary) if self.answers.known(kind).any())
        rest = self.answers.accuracy(kind, np.all([*findings.values()], axis=0))
        others = f" On the others, {kind} accuracy was {rest.value:.1%}, which may flatter too." if rest else ""
        return [
            f"The estimate may flatter. Of the held-out photos, {' and '.join(findings)}.{others} If photos show one "
            "specimen, give them one group, in a column `group` or as {group} in the pattern, and fit again."
        ]

    def _learnt_by_backbone(self) -> list[str]:
        count = self.record["backbone_images"]
        text = f"The estimate flatters: the backbone was fine-tuned on {count:,} of these photos. "
        return [text + "Judge the model on other photos, with `pairspace evaluate`."] * bool(count)

    def _rare_labels(self) -> list[str]:
        found, vocabulary = [], self.run.vocabulary
        kinds = ("States", vocabulary.states), ("Objects", vocabulary.objects)
        for (kind, names), labels in zip(kinds, self.answers.labels.T, strict=True):
            counts = np.bincount(labels[labels != UNKNOWN], minlength=len(names))
            if rare := [f"{names[index]} ({counts[index]})" for index in np.flatnonzero(counts < _FEW_PHOTOS)]:
                found.append(f"{kind} with fewer than {_FEW_PHOTOS} photos, which it will often miss: {some(rare)}.")
        return found
