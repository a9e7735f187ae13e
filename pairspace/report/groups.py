"""Runs grouped into settings: those that differ only in their seed."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, some
from pairspace.eval import paired_bootstrap
from pairspace.feasibility import Mask
from pairspace.features import Cache
from pairspace.heads import find_head
from pairspace.heads.declaration import parse_for
from pairspace.heads.registry import unread_settings
from pairspace.report.document import SPLIT_NAMES, TITLES, Difference, Note
from pairspace.runs import Evaluation, Run
from pairspace.runs.criteria import figures
from pairspace.runs.evaluation import Predictions
from pairspace.settings import FILE_SETTINGS, show_setting

log = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("head", "backbone", "source", "layers", "feasibility", "partial")
_UNREAD = "–"


class Scorer:
    """Evaluates the runs of one data set under one world and k, predicting only once for each."""

    def __init__(
        self,
        world: str = "open",
        topk: int = 1,
        cache: Cache | None = None,
        device: str = "auto",
        allow_leaks: bool = False,
    ) -> None:
        self._allow_leaks = allow_leaks
        self._runs: list[Run] = []
        self._evaluations: list[Evaluation] = []
        self.world, self.topk, self._given, self._device = world, topk, cache, device
        self._caches: dict[str, Cache] = {}
        self._predictions: dict[Path, Predictions] = {}

    def predictions(self, run: Run) -> Predictions:
        if run.path not in self._predictions:
            self._predictions[run.path] = Predictions(run, self.cache(run), self._device, self._allow_leaks)
        return self._predictions[run.path]

    def cache(self, run: Run) -> Cache:
        identity = run.record["cache"]["identity"]
        self._runs.append(run)
        if identity not in self._caches:
            cache = run.cache(self._given)
            for other in self._caches.values():
                if other.dataset.digest() != cache.dataset.digest():
                    raise PairspaceError(
                        f"{cache.path} and {other.path} differ in their images, labels or splits, so their "
                        "runs cannot share a table. Make a report for each."
                    )
            self._caches[identity] = cache
        return self._caches[identity]

    def evaluate(self, run: Run, split: str, mask: Mask | None) -> Evaluation:
        self._evaluations.append(Evaluation(self.predictions(run), split, self.world, mask, self.topk))
        return self._evaluations[-1]

    def warn(self) -> list[Note]:
        """Log every reason to doubt what was scored. Runs with one reason share the first's note."""
        found = [(run, "", text) for run in self._runs for text in run.code_warnings()]
        for each in self._evaluations:
            on_split = (text for text in each.warnings() if text not in each.run.code_warnings())
            found += [(each.run, f", {SPLIT_NAMES[each.split]} split", text) for text in on_split]
        alike: dict[str, dict[str, str]] = defaultdict(dict)
        for run, split, text in found:
            alike[split + re.sub(r"\(.*\)|\d", "", text)].setdefault(run.path.resolve().name, f"{split}: {text}")
        notes = []
        for first, *others in map(list, (texts.items() for texts in alike.values())):
            likewise = f" Likewise {some((name for name, _ in others), 3)}." if others else ""
            notes.append(Note("".join(first) + likewise, urgent=True))
            log.warning(notes[-1].text)
        return notes


@dataclass(eq=False)
class Setting:
    values: dict[str, str]  # what tells it from the others
    runs: list[Run]  # finished, by seed
    failed: list[Run]
    scorer: Scorer
    _evaluations: dict[str, list[Evaluation]] = field(default_factory=dict)

    @property
    def first(self) -> Run:
        return (self.runs or self.failed)[0]

    @property
    def label(self) -> str:
        return setting_label(self.values, self.first)

    @property
    def seeds(self) -> str:
        failed = [f"{run.settings.seed} failed" for run in self.failed]
        return ", ".join([*(str(run.settings.seed) for run in self.runs), *failed])

    @property
    def criterion(self) -> str:
        """The title of the figure that runs are chosen by."""
        return TITLES[self.first.criterion]

    def evaluations(self, split: str) -> list[Evaluation]:
        if split not in self._evaluations:
            self._evaluations[split] = [self.scorer.evaluate(run, split, run.mask) for run in self.runs]
        return self._evaluations[split]

    def scores(self, split: str) -> list[float]:
        """Each seed's value of the figure that runs are chosen by."""
        return [evaluation.score for evaluation in self.evaluations(split)]


def group_runs(runs: Sequence[Run], scorer: Scorer) -> list[Setting]:
    """The settings, best on validation first. One with a failed seed comes after all that have none."""
    if all(run.status == "failed" for run in runs):
        raise PairspaceError(f"Every run failed, as {runs[0].path} did: {runs[0].failure}. Try a lower --lr.")
    if len({run.criterion for run in runs}) > 1:
        raise PairspaceError(
            "Full and partial labels are scored in different ways, and cannot share a table. Make a report for each."
        )
    groups: dict[tuple[Any, ...], dict[int, Run]] = defaultdict(dict)
    for run in runs:
        groups[tuple(sorted((run.key | {"seed": None, "code": run.record.get("head_code")}).items()))].setdefault(
            run.settings.seed, run
        )
    by_seed = [[group[seed] for seed in sorted(group)] for group in groups.values()]
    settings = [
        Setting(
            values,
            [run for run in group if run.status == "finished"],
            [run for run in group if run.status == "failed"],
            scorer,
        )
        for group, values in zip(by_seed, distinguishing_values([group[0] for group in by_seed]), strict=True)
    ]
    return sorted(settings, key=lambda each: (bool(each.failed), -np.mean(each.scores("val") or [-1])))


def select(settings: Sequence[Setting], selector: str) -> Setting:
    """The one setting that a text such as `depth=3,lr=0.001` describes."""
    terms = [
        (name.strip().replace("-", "_"), text.strip())
        for name, _, text in (term.partition("=") for term in selector.split(","))
    ]

    def fits(setting: Setting, name: str, text: str) -> bool:
        if setting.values.get(name) == text or name in ("backbone", "source", "code"):
            return setting.values.get(name) == text
        own = setting.runs[0].settings
        if name not in own.as_dict() and any(name in each.first.settings.as_dict() for each in settings):
            return False  # another head's option
        return parse_for(find_head(own.head), name, text) == getattr(own, name)

    found = [each for each in settings if each.runs and all(fits(each, *term) for term in terms)]
    if len(found) != 1:
        raise PairspaceError(
            f"{selector!r} describes {len(found)} settings. Describe one of: "
            f"{some((each.label for each in found or settings), 12, '; ')}."
        )
    return found[0]


def difference(first: Sequence[Evaluation], second: Sequence[Evaluation]) -> Difference | None:
    """First minus second over the seeds that both have, or None if they share none."""
    sides = [{each.run.settings.seed: each.outcomes for each in side} for side in (first, second)]
    seeds = sorted(sides[0].keys() & sides[1].keys())
    if not seeds:
        return None
    criterion, (ours, theirs) = first[0].run.criterion, ([side[seed] for seed in seeds] for side in sides)
    return Difference(*paired_bootstrap(ours, theirs, lambda outcomes: figures(outcomes, criterion)[criterion]))


def setting_label(values: dict[str, str], run: Run) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items() if value != _UNREAD) or run.settings.head


def distinguishing_values(runs: Sequence[Run]) -> list[dict[str, str]]:
    """For each run, its values of whatever is not the same in all. A setting that its head does not read has none."""
    shown = [
        {name: show_setting(value) for name, value in run.settings.as_dict().items() if name not in ("seed", "fold")}
        | {name: Path(str(getattr(run.settings, name) or "none")).name for name in FILE_SETTINGS}
        | {"backbone": run.extraction["backbone"], "source": Path(run.record["cache"]["path"]).name}
        | {"code": (run.record.get("head_code") or "built-in")[-8:]}
        for run in runs
    ]
    for name in (
        "feasibility",
        "partial",
        "vectors",
        "source",
    ):  # these count by their contents, which a name may not tell apart
        names = {run.key[name]: values[name] for run, values in zip(runs, shown, strict=True)}
        for run, values in zip(runs, shown, strict=True):
            digest = run.key[name]
            values[name] = names[digest] + (f" ({digest[:6]})" if [*names.values()].count(names[digest]) > 1 else "")
    every = dict.fromkeys((name for values in shown for name in values), _UNREAD)
    shown = [every | values for values in shown]
    varying = [name for name in every if len({values[name] for values in shown}) > 1]
    heads = {values["head"] for values in shown}
    if len(heads) > 1:  # a head's name stands for its own recipe
        with_head = {name: {(values["head"], values[name]) for values in shown} for name in varying}
        varying = [name for name in varying if name in _ALWAYS_SHOWN or len(with_head[name]) > len(heads)]
    unread = {head: unread_settings(find_head(head)) for head in heads}
    return [{name: _UNREAD if name in unread[each["head"]] else each[name] for name in varying} for each in shown]
