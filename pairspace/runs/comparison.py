"""Grouping runs into settings, ranking the settings on validation, and the differences between them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, some
from pairspace.eval.bootstrap import paired_intervals
from pairspace.eval.curves import FIGURES
from pairspace.feasibility import Mask
from pairspace.heads import find_head
from pairspace.heads.options import parse_for
from pairspace.runs.evaluation import Evaluation
from pairspace.runs.run import Run
from pairspace.runs.scorer import Scorer
from pairspace.runs.titles import distinguishing_values, setting_label, used_settings
from pairspace.settings import FIELDS

Intervals = dict[str, tuple[float, float, float]]  # figure -> a difference, and the ends of its 95% interval


@dataclass(eq=False)
class Setting:
    """The runs that differ only in their seed."""

    values: dict[str, str]  # what tells it from the other settings
    runs: list[Run]  # finished, by seed
    failed: list[Run]
    scorer: Scorer
    ranking_world: str  # the world of the validation figure that ranks it

    @property
    def first(self) -> Run:
        return (self.runs or self.failed)[0]

    @property
    def label(self) -> str:
        return setting_label(self.values, self.first)

    @property
    def seeds(self) -> str:
        finished = [str(run.settings.seed) for run in self.runs]
        failed = [f"{run.settings.seed} failed" for run in self.failed]
        return ", ".join(finished + failed)

    def evaluations(self, split: str, world: str | None = None) -> list[Evaluation]:
        """Each seed's evaluation, under the mask that the scorer gives it."""
        return [self.scorer.evaluate(run, split, self.scorer.mask(run), world) for run in self.runs]

    def evaluations_under(self, mask: Mask | None, split: str, world: str | None = None) -> list[Evaluation]:
        return [self.scorer.evaluate(run, split, mask, world) for run in self.runs]

    def scores(self, split: str, world: str | None = None) -> list[float]:
        """Each seed's value of the figure that settings are ranked by."""
        return [evaluation.score for evaluation in self.evaluations(split, world)]

    def ranking_scores(self) -> list[float]:
        return self.scores("val", self.ranking_world)


def rank_settings(
    runs: Sequence[Run], scorer: Scorer, stopped: Sequence[Run] = (), world: str | None = None
) -> list[Setting]:
    """The settings, best on validation in a `world` first. One with a failed seed comes after all that have none.

    Runs whose epochs were all chosen in the closed world are ranked there, whichever world is shown. The runs that
    halving `stopped` are not ranked, but each setting says how it differs from them too.
    """
    require_some_finished(runs)
    require_one_criterion({run.criterion for run in runs})
    world = "closed" if selected_in_closed_world(runs) else world or scorer.world
    settings = []
    for values, group in _group(runs, stopped):
        finished = [run for run in group if run.status == "finished"]
        failed = [run for run in group if run.status == "failed"]
        settings.append(Setting(values, finished, failed, scorer, world))
    return sorted(settings, key=lambda setting: (bool(setting.failed), -np.mean(setting.ranking_scores() or [-1])))


def selected_in_closed_world(runs: Sequence[Run]) -> bool:
    return all(run.settings.select == "closed" for run in runs)


def require_some_finished(runs: Sequence[Run]) -> None:
    if all(run.status == "failed" for run in runs):
        raise PairspaceError(f"Every run failed, as {runs[0].path} did: {runs[0].failure}. Try a lower --lr.")


def require_one_criterion(criteria: set[str]) -> None:
    if len(criteria) > 1:
        raise PairspaceError(
            "Full and partial labels, and runs chosen by accuracy, are scored in different ways, and cannot share a "
            "table. Make a report for each."
        )


def count_settings(runs: Sequence[Run]) -> int:
    return len(set(map(_setting_key, runs)))


def _setting_key(run: Run) -> tuple[Any, ...]:
    key = run.key | {"seed": None, "fold": None, "code": run.record.head_code}
    return tuple(sorted(key.items()))


def _group(runs: Sequence[Run], others: Sequence[Run] = ()) -> list[tuple[dict[str, str], list[Run]]]:
    """For each setting, what tells it from the rest and from `others`, and its runs by fold and seed.

    A repeated run counts once.
    """
    by_key: dict[tuple[Any, ...], dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        by_key[_setting_key(run)].setdefault((run.settings.fold, run.settings.seed), run)
    groups = [[group[place] for place in sorted(group)] for group in by_key.values()]
    values = distinguishing_values([*(group[0] for group in groups), *others])
    return list(zip(values, groups, strict=False))


def find_setting(settings: Sequence[Setting], selector: str) -> Setting:
    """The one setting that a text such as `depth=3,lr=0.001` describes."""
    terms = []
    for term in selector.split(","):
        name, _, text = term.partition("=")
        terms.append((name.strip().replace("-", "_"), text.strip()))
    found = [
        setting
        for setting in settings
        if setting.runs and all(_has_value(setting, name, text, settings) for name, text in terms)
    ]
    if len(found) != 1:
        labels = some((setting.label for setting in found or settings), 12, "; ")
        raise PairspaceError(f"{selector!r} describes {len(found)} settings. Describe one of: {labels}.")
    return found[0]


def _has_value(setting: Setting, name: str, text: str, settings: Sequence[Setting]) -> bool:
    """Whether a setting has this value, as its label shows it or in another spelling, such as 1e-3 for 0.001."""
    if setting.values.get(name) == text:
        return True
    if name in ("backbone", "source", "code"):  # these are no settings, and have one spelling
        return False
    run = setting.first
    heads = {other.first.settings.head for other in settings if name in used_settings(other.first)}
    if heads and run.settings.head not in heads:
        return False  # it is another head's option
    try:
        return parse_for(find_head(run.settings.head), name, text) == getattr(run.settings, name)
    except PairspaceError:
        if len(heads) > 1 and name not in FIELDS:
            return False  # heads may give one name different types
        raise


def differences(first: Setting, second: Setting, split: str) -> Intervals:
    """The first setting minus the second in each figure, over the seeds that both have. Empty if they share none."""
    ours = dict(zip((run.settings.seed for run in first.runs), first.evaluations(split), strict=True))
    theirs = dict(zip((run.settings.seed for run in second.runs), second.evaluations(split), strict=True))
    seeds = sorted(ours.keys() & theirs.keys())
    if not seeds:
        return {}
    return paired_differences([ours[seed] for seed in seeds], [theirs[seed] for seed in seeds])


def paired_differences(first: Sequence[Evaluation], second: Sequence[Evaluation]) -> Intervals:
    """The first evaluations minus the second in each figure. Both are of the same seeds, in the same order."""
    return paired_intervals(
        [evaluation.outcomes for evaluation in first],
        [evaluation.outcomes for evaluation in second],
        first[0].figures_of,
    )


@dataclass(frozen=True, eq=False)
class FoldedSetting:
    """The runs that differ only in their fold and their seed."""

    values: dict[str, str]  # what tells it from the other settings
    runs: list[Run]
    curves: dict[str, np.ndarray]  # a figure, or the loss -> [folds, epochs], averaged over seeds

    @property
    def label(self) -> str:
        return setting_label(self.values, self.runs[0])

    @property
    def epoch(self) -> int:
        """The best epoch of the curve averaged over all folds, so that a noisy curve gains nothing."""
        return 1 + int(self.curves["auc"].mean(axis=0).argmax())

    def at_epoch(self, figure: str = "auc") -> np.ndarray:
        """[folds] a figure at the best epoch."""
        return self.curves[figure][:, self.epoch - 1]


def rank_folded_settings(runs: Sequence[Run], scorer: Scorer) -> list[FoldedSetting]:
    """The cross-validated settings, best first. One with a failed run is left out."""
    if len({run.settings.folds for run in runs}) > 1:
        raise PairspaceError("These runs were not validated on the same folds. Make a report for each sweep.")
    if len({run.record.exact for run in runs}) > 1:
        raise PairspaceError(
            "Some of these folds have the exact curve's figures, and some the published protocol's. "
            "Make a report for each sweep."
        )
    if scorer.worlds != ("open",) or scorer.topk != 1 or scorer.masking:
        raise PairspaceError(
            "Folds are ranked as they were validated: open world, top-1. Leave out --world and --topk, "
            "and any other mask."
        )
    for run in runs:
        scorer.cache(run)  # refuses runs of different data sets
    settings = []
    for values, group in _group(runs):
        if all(run.status != "failed" for run in group):
            settings.append(FoldedSetting(values, group, _fold_curves(group)))
    if not settings:
        failed = next(run for run in runs if run.status == "failed")
        raise PairspaceError(f"Every setting has a failed run, as {failed.path}: {failed.failure}. Try a lower --lr.")
    return sorted(settings, key=lambda setting: -setting.at_epoch().mean())


def _fold_curves(runs: Sequence[Run]) -> dict[str, np.ndarray]:
    folds = runs[0].settings.folds or 1
    curves = defaultdict(list)
    for fold in range(folds):
        histories = [run.history for run in runs if run.settings.fold == fold]
        if not histories:
            raise PairspaceError(f"{runs[0].path} is one of {folds} folds. Report on its whole sweep.")
        for name in (*FIGURES, "loss"):
            by_seed = [[epoch[name] for epoch in history] for history in histories]
            curves[name].append(np.mean(by_seed, axis=0))
    return {name: np.array(by_fold) for name, by_fold in curves.items()}
