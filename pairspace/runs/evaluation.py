"""The figures of some scores on one split, with the conditions that they hold under. This needs no torch."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from pairspace.errors import PairspaceError, counted
from pairspace.eval import Outcomes, Point, Result
from pairspace.eval.result import PerClass, Ranking, per_class, per_class_json
from pairspace.feasibility import Mask
from pairspace.feasibility.mask import removed_by, world_variants
from pairspace.runs.criteria import figures, is_benchmark
from pairspace.storage.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

    from pairspace.runs.run import Run
    from pairspace.runs.scores import Scores

log = logging.getLogger(__name__)

SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Conditions:
    """What figures hold under. Two figures are comparable only where their conditions are equal."""

    split: str | None  # None for a file of scores that brings its own labels
    world: str
    mask: str | None
    topk: int
    backbone: str | None  # None for a file of scores
    labels: str | None  # what the training photos had: "full", "partial" or "none". A file does not say.
    head_mask: str | None = None  # one that the head itself puts on pairs

    def phrases(self) -> dict[str, str]:
        """Each condition that a caption states, in words."""
        return {
            "split": f"{SPLIT_NAMES[self.split]} split" if self.split else "the file's own images",
            "world": f"{self.world} world",
            "mask": mask_phrase(self.mask, self.head_mask),
            "k": f"top-{self.topk}",
            "backbone": f"backbone {self.backbone or 'unknown'}",
        }

    def caption(self, others: Iterable["Conditions"] = (), without: Sequence[str] = ()) -> str:
        """The conditions in words. One that differs among `others` is "as shown", so a table must show it."""
        other_phrases = [other.phrases() for other in others]
        parts = []
        for name, phrase in self.phrases().items():
            if name not in without:
                is_shared = all(other[name] == phrase for other in other_phrases)
                parts.append(phrase if is_shared else f"{name} as shown")
        return ", ".join(parts)

    def as_dict(self) -> dict[str, Any]:
        values = asdict(self)
        if self.labels is None:
            del values["labels"]
        if self.head_mask is None:
            del values["head_mask"]
        return values


class Predictions(ABC):
    """A source of scores, with the true labels of the images that it scores: a run on a cache, or a file."""

    seen: np.ndarray  # [states, objects] bool
    names: tuple[Sequence[str], Sequence[str]]  # of the states, and of the objects
    criterion = "auc"
    leaves_out_leaks = False
    run: "Run | None" = None

    @abstractmethod
    def title(self, *worlds: str) -> str:
        """What begins the caption of figures in these worlds."""

    @abstractmethod
    def labels(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The true state and the true object of each image."""

    @abstractmethod
    def world_pairs(self, split: str, world: str) -> np.ndarray:
        """[states, objects] bool: the pairs of a world, before any mask."""

    @abstractmethod
    def rank(self, split: str, world: str, candidates: np.ndarray, topk: int) -> Ranking:
        """Rank each image's true pair among the candidates, by the scores for that world."""

    @abstractmethod
    def conditions(self, split: str, world: str, mask: Mask | None, topk: int) -> Conditions:
        """Complete the choices of an evaluation with what the source knows of itself."""

    @abstractmethod
    def origin(self, split: str, world: str) -> dict[str, Any]:
        """Where the scores come from, for JSON."""

    def candidates(self, split: str, world: str, mask: Mask | None) -> np.ndarray:
        """[states, objects] bool: the pairs of a world that a mask keeps."""
        pairs = self.world_pairs(split, world)
        return pairs & mask.kept(self.seen) if mask else pairs

    def recorded_bias(self, world: str, mask: Mask | None, topk: int) -> float | None:
        """Validation's bias, or None if it has to be chosen again on that split."""
        return 0.0

    def scores(self, split: str, world: str) -> "Scores":
        """The head's scores of the split's images."""
        raise self._figures_only()

    def images(self, split: str) -> list[str]:
        """The name of each image."""
        raise self._figures_only()

    def _figures_only(self) -> PairspaceError:
        return PairspaceError(f"{self.title()} gives figures only. For each image's pairs, use `pairspace.eval`.")

    def leaked(self, split: str) -> int | None:
        """How many of the split's photos the model was trained on, or None if that cannot be told."""
        return None

    def refuse_leaks(self, split: str) -> None:
        """Raise if the model was trained on the split's photos, and the user has not allowed that."""
        return

    def warnings(self, split: str) -> list[str]:
        """The reasons to doubt any figure of these scores."""
        return []


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The figures of a run or of a file of scores on one split, in one world and under one mask."""

    predictions: Predictions
    split: str
    world: str = "open"
    mask: Mask | None = None
    topk: int = 1
    exact: bool | None = None  # whether the exact curve's figures lead, where a table decides that for all its rows

    @property
    def run(self) -> "Run | None":
        """The run that was scored, or None for a file."""
        return self.predictions.run

    @cached_property
    def conditions(self) -> Conditions:
        return self.predictions.conditions(self.split, self.world, self.mask, self.topk)

    @property
    def candidates(self) -> np.ndarray:
        """[states, objects] bool: the pairs that may be predicted."""
        return self.predictions.candidates(self.split, self.world, self.mask)

    @cached_property
    def ranking(self) -> Ranking:
        self.predictions.refuse_leaks(self.split)
        return self._unchecked_ranking

    @cached_property
    def _unchecked_ranking(self) -> Ranking:
        """The ranking with no check for leaks, which do not matter where it only chooses a bias."""
        return self.predictions.rank(self.split, self.world, self.candidates, self.topk)

    @property
    def outcomes(self) -> Outcomes:
        return self.ranking.outcomes

    @property
    def has_curve(self) -> bool:
        """Whether there are both seen and unseen images, which `result` needs."""
        is_seen = self.outcomes.is_seen
        return bool(is_seen.any() and not is_seen.all())

    @cached_property
    def result(self) -> Result:
        """The curves over the bias. For a run on partial labels they assume what it was not told: the seen pairs."""
        return self.ranking.result(warn=False)

    @cached_property
    def is_exact(self) -> bool:
        """Whether the headline figures are the exact curve's."""
        if self.predictions.criterion != "auc":
            return False
        if self.exact is not None:
            return self.exact
        return leads_with_exact(self.predictions.seen, [self.run] if self.run else [])

    def figures(self) -> dict[str, float]:
        """The headline figures, as fractions: the exact or published four, or with partial labels those at no bias."""
        return self.figures_of(self.outcomes)

    def figures_of(self, outcomes: Outcomes) -> dict[str, float]:
        """The same figures of other outcomes, such as a resample."""
        return figures(outcomes, self.predictions.criterion, self.is_exact)

    @property
    def score(self) -> float:
        """The headline figure that epochs are chosen by, and that tables rank by."""
        return self.figures()[self.predictions.criterion]

    @cached_property
    def bias(self) -> float:
        """Validation's bias: that of the best harmonic mean there, or zero for a run that was not chosen by AUC."""
        recorded = self.predictions.recorded_bias(self.world, self.mask, self.topk)
        if recorded is not None:
            return recorded
        validation = self if self.split == "val" else replace(self, split="val")
        return validation._unchecked_ranking.outcomes.best_bias()

    @property
    def deployed(self) -> Point:
        return self.result.at(self.bias)

    def predicted_pairs(self) -> np.ndarray:
        """[images] the first pair predicted for each image of the split, at validation's bias."""
        return self._top_pairs(1)[:, 0]

    def scores(self) -> np.ndarray:
        """[images, states, objects] float32: a run's scores, with no bias, and −∞ for a pair that is no candidate."""
        candidates = self.candidates
        scores = np.full((len(self.true_pairs()), *candidates.shape), -np.inf, np.float32)
        for rows, block in self.predictions.scores(self.split, self.world).blocks(candidates):
            scores[rows, candidates] = block.cpu().numpy()
        return scores

    def table(self, topk: int = 3) -> "pd.DataFrame":
        """A DataFrame with a row for each photo: its labels, and a run's `topk` best pairs at validation's bias."""
        import pandas as pd

        states, objects = (np.array([*names, None]) for names in self.predictions.names)  # −1 picks None
        true_states, true_objects = self.predictions.labels(self.split)
        top = self._top_pairs(topk)
        table = {
            "image": self.predictions.images(self.split),
            "state": states[true_states],
            "object": objects[true_objects],
            "seen": self.outcomes.is_seen,
            "right": top[:, 0] == self.true_pairs(),
        }
        for rank, pairs in enumerate(top.T, 1):
            state, object_ = np.where(pairs < 0, -1, np.divmod(pairs, len(objects) - 1))
            table |= {f"state_{rank}": states[state], f"object_{rank}": objects[object_]}
        return pd.DataFrame(table)

    def save_scores(self, out: PathLike, overwrite: bool = False) -> None:
        """Write a run's scores and the labels as a .npz, to which `evaluate_file` gives these same figures."""
        from pairspace.runs.saved_scores import save_scores

        save_scores(self, out, overwrite)

    def _top_pairs(self, topk: int) -> np.ndarray:
        scores = self.predictions.scores(self.split, self.world)
        return scores.top_pairs(self.predictions.seen, self.candidates, self.bias, topk)

    def true_pairs(self) -> np.ndarray:
        """[images] the true pair of each image of the split."""
        states, objects = self.predictions.labels(self.split)
        return states.astype(np.int64) * self.predictions.seen.shape[1] + objects

    def per_class(self) -> PerClass:
        """State accuracy over the images of each state, and object accuracy over those of each object."""
        return per_class(self.outcomes, self.predictions.labels(self.split), self.predictions.names)

    def removed(self) -> dict[str, int]:
        """What the mask takes from the candidates. True pairs are those of this split's images."""
        return removed_by(self.predictions.world_pairs(self.split, self.world), self.candidates, self.true_pairs())

    @property
    def leaked(self) -> int | None:
        """How many of the split's photos the model was trained on, or None if that cannot be told."""
        return self.predictions.leaked(self.split)

    def warnings(self) -> list[str]:
        """Every reason to doubt the headline figures."""
        return self.predictions.warnings(self.split) + ([] if self.is_exact else self._sampling_warnings())

    def _sampling_warnings(self) -> list[str]:
        return self.result.warnings() if self.predictions.criterion == "auc" else []

    def both_worlds(self) -> dict[str, "Evaluation"]:
        """The same source in each world, and without the mask too if there is one. Logs any further warnings."""
        logged = set(self.warnings())
        variants = {}
        for name, world, mask in world_variants(self.mask):
            variants[name] = replace(self, world=world, mask=mask)
            for warning in variants[name].warnings():
                if warning not in logged:
                    log.warning(f"{name}: {warning}")
        return variants

    def as_dict(self) -> dict[str, Any]:
        """For JSON. Whichever figures lead, the published four have the plain keys, and the exact ones `exact`."""
        curves: dict[str, Any] = {}
        if self.has_curve:
            curves = {**self.result.published.figures(), "exact": self.result.exact.figures()}
            if self.run:  # a file has no validation split on which to choose a bias
                curves["deployed"] = self.deployed._asdict()
                curves["unbiased"] = self.result.at(0.0)._asdict()
        return {
            **self.figures(),
            **curves,
            "state_accuracy": self.ranking.state_accuracy,
            "object_accuracy": self.ranking.object_accuracy,
            **self.conditions.as_dict(),
            "mask_removed": self.removed() if self.conditions.mask else None,
            "seen_images": int(self.outcomes.is_seen.sum()),
            "unseen_images": int((~self.outcomes.is_seen).sum()),
            **self.predictions.origin(self.split, self.world),
            "warnings": self.predictions.warnings(self.split) + self._sampling_warnings(),
            **per_class_json(self.per_class()),
        }


def leads_with_exact(seen: np.ndarray, runs: Sequence["Run"]) -> bool:
    """Whether a table of these runs, or of files alone, leads with the exact curve's figures.

    Runs are shown as their epochs were chosen. Where those differ, the exact curve leads.
    """
    return any(run.record.exact for run in runs) if runs else not is_benchmark(seen)


def mask_phrase(*masks: object) -> str:
    """Some masks in words. Any may be None."""
    names = " and ".join(str(mask) for mask in masks if mask)
    return f"mask {names}" if names else "no mask"


def caption_of(evaluations: Sequence[Evaluation], without: Sequence[str] = ()) -> str:
    """The conditions of the evaluations in one table or plot, and any leak that flatters them."""
    first, *others = (evaluation.conditions for evaluation in evaluations)
    caption = first.caption(others, without)
    if leak := leak_phrase(evaluations):
        caption += f", with {leak}"
    return caption


def leak_phrase(evaluations: Iterable[Evaluation]) -> str:
    """The largest leak among some evaluations in words, or nothing."""
    leaky = [evaluation for evaluation in evaluations if evaluation.leaked]
    if not leaky:
        return ""
    most = max(evaluation.leaked or 0 for evaluation in leaky)
    if all(evaluation.predictions.leaves_out_leaks for evaluation in leaky):
        return f"{counted(most, 'leaked photo')} left out"
    return f"a LEAK of {counted(most, 'photo')} from training or validation"


def refuse_idle_mask_options(threshold: float | None, mask_seen: bool | None) -> None:
    """Raise if the user has said how to mask, although there are no scores to mask by."""
    if threshold is not None or mask_seen:
        raise PairspaceError("--threshold and --mask-seen do nothing without scores. Add --feasibility FILE.")
