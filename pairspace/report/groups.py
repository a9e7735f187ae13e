"""Runs grouped into settings: those that differ only in their seed."""

import logging
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.errors import PairspaceError, some
from pairspace.eval.bootstrap import paired_intervals
from pairspace.eval.worlds import BOTH, WORLDS
from pairspace.feasibility import Mask
from pairspace.features import Cache
from pairspace.heads import HEADS, find_head
from pairspace.heads.declaration import parse_for
from pairspace.heads.registry import unread_settings
from pairspace.report.document import SPLIT_NAMES, TITLES, Difference, Note
from pairspace.runs import Evaluation, Run
from pairspace.runs.criteria import figures
from pairspace.runs.evaluation import Predictions, choose_mask
from pairspace.settings import FILE_SETTINGS, FINETUNE_SETTINGS, KNOWN, show_setting

log = logging.getLogger(__name__)

_ALWAYS_SHOWN = ("head", "backbone", "source", "layers", "feasibility", "partial")
_UNREAD = "–"


class Scorer:
    """Evaluates the runs of one data set under one k, predicting only once for each.

    With the world "both", tables are of the open world unless they say otherwise. `masking` is for `choose_mask`.
    """

    def __init__(
        self,
        world: str = "open",
        topk: int = 1,
        cache: Cache | None = None,
        device: str = "auto",
        allow_leaks: bool = False,
        masking: Mapping[str, Any] | None = None,
    ) -> None:
        self.worlds = WORLDS if world == BOTH else (world,)
        self.world, self.topk, self._given, self._device = self.worlds[0], topk, cache, device
        self._allow_leaks = allow_leaks
        self.masking = {name: value for name, value in (masking or {}).items() if value is not None}
        self._runs: list[Run] = []
        self._masks: dict[Path, Mask | None] = {}
        self._evaluations: dict[tuple[Path, str, str, Mask | None], Evaluation] = {}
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

    def mask(self, run: Run) -> Mask | None:
        if run.path not in self._masks:
            self._masks[run.path] = choose_mask(run, **self.masking)
        return self._masks[run.path]

    def evaluate(self, run: Run, split: str, mask: Mask | None, world: str | None = None) -> Evaluation:
        """For figures that are shown, or that rank what is shown: `warn` speaks of each."""
        evaluation = Evaluation(self.predictions(run), split, world or self.world, mask, self.topk)
        return self._evaluations.setdefault((run.path, split, evaluation.world, mask), evaluation)

    def warn(self, prefix: str = "") -> list[Note]:
        """Log every reason to doubt what was scored. Runs with one reason share the first's note."""
        found = [(run, "", "", text) for run in self._runs for text in run.warnings()]
        for each in self._evaluations.values():
            other = f", {each.world} world" * (each.world != self.world)
            other += (f", mask {each.mask}" if each.mask else ", no mask") * (each.mask is not self.mask(each.run))
            on_split = (text for text in each.warnings() if text not in each.run.warnings())
            found += [(each.run, f", {SPLIT_NAMES[each.split]} split", other, text) for text in on_split]
        alike: dict[str, dict[str, str]] = defaultdict(dict)
        for run, split, other, text in found:
            alike[split + re.sub(r"\(.*\)|\d", "", text)].setdefault(run.path.resolve().name, f"{split}{other}: {text}")
        notes = []
        for first, *others in map(list, (texts.items() for texts in alike.values())):
            likewise = f" Likewise {some((name for name, _ in others), 3)}." if others else ""
            notes.append(Note(prefix + "".join(first) + likewise, urgent=True))
            log.warning(notes[-1].text)
        return notes


@dataclass(eq=False)
class Setting:
    values: dict[str, str]  # what tells it from the others
    runs: list[Run]  # finished, by seed
    failed: list[Run]
    scorer: Scorer
    ranking_world: str  # that of the validation figure which ranks it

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

    @property
    def ranked_by(self) -> str:
        return "closed-world " * (self.ranking_world != self.scorer.world) + f"validation {self.criterion}"

    def evaluations(self, split: str, world: str | None = None) -> list[Evaluation]:
        return [self.scorer.evaluate(run, split, self.scorer.mask(run), world) for run in self.runs]

    def scores(self, split: str, world: str | None = None) -> list[float]:
        """Each seed's value of the figure that runs are chosen by."""
        return [evaluation.score for evaluation in self.evaluations(split, world)]

    def ranking_scores(self) -> list[float]:
        return self.scores("val", self.ranking_world)


def group_runs(runs: Sequence[Run], scorer: Scorer) -> list[Setting]:
    """The settings, best on validation first. One with a failed seed comes after all that have none.

    Runs whose epochs were all chosen in the closed world are ranked there, whichever world is shown.
    """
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
    world = "closed" if all(run.settings.select == "closed" for run in runs) else scorer.world
    settings = [
        Setting(
            values,
            [run for run in group if run.status == "finished"],
            [run for run in group if run.status == "failed"],
            scorer,
            world,
        )
        for group, values in zip(by_seed, distinguishing_values([group[0] for group in by_seed]), strict=True)
    ]
    return sorted(settings, key=lambda each: (bool(each.failed), -np.mean(each.ranking_scores() or [-1])))


def select(settings: Sequence[Setting], selector: str) -> Setting:
    """The one setting that a text such as `depth=3,lr=0.001` describes."""
    terms = [
        (name.strip().replace("-", "_"), text.strip())
        for name, _, text in (term.partition("=") for term in selector.split(","))
    ]

    def fits(setting: Setting, name: str, text: str) -> bool:
        if setting.values.get(name) == text or name in ("backbone", "source", "code"):
            return setting.values.get(name) == text
        readers = [each.first.settings for each in settings if name in read_settings_of(each.first)]
        if readers and name not in read_settings_of(setting.first):
            return False  # another head's option
        try:
            return parse_for(find_head(setting.first.settings.head), name, text) == getattr(
                setting.first.settings, name
            )
        except PairspaceError:
            if len({each.head for each in readers}) > 1 and name not in KNOWN:
                return False  # heads may give one name different types
            raise

    found = [each for each in settings if each.runs and all(fits(each, *term) for term in terms)]
    if len(found) != 1:
        raise PairspaceError(
            f"{selector!r} describes {len(found)} settings. Describe one of: "
            f"{some((each.label for each in found or settings), 12, '; ')}."
        )
    return found[0]


def differences(first: Sequence[Evaluation], second: Sequence[Evaluation]) -> dict[str, Difference]:
    """First minus second in each figure, over the seeds that both have. Nothing if they share none."""
    sides = [{each.run.settings.seed: each.outcomes for each in side} for side in (first, second)]
    seeds = sorted(sides[0].keys() & sides[1].keys())
    if not seeds:
        return {}
    criterion, (ours, theirs) = first[0].run.criterion, ([side[seed] for seed in seeds] for side in sides)
    intervals = paired_intervals(ours, theirs, lambda outcomes: figures(outcomes, criterion))
    return {name: Difference(*interval) for name, interval in intervals.items()}


def read_settings_of(run: Run) -> dict[str, Any]:
    """A run's settings and options, less those that its head does not read."""
    unread = unread_settings(find_head(run.settings.head))
    return {name: value for name, value in run.settings.as_dict().items() if name not in unread}


def head_title(name: str) -> str:
    """Two heads never look alike: a title belongs to the first that has it."""
    title = find_head(name).title or name
    owner = next((other for other, head in HEADS.items() if getattr(head, "title", None) == title), name)
    return title if owner == name else f"{title} ({name})"


def method_title(run: Run) -> str:
    """Its head's title, with the additions that the paper's tables count as methods of their own."""
    values, published = read_settings_of(run), find_head(run.settings.head).paper
    additions = {
        " (closed world)": values.get("train_world") == "closed" != published.get("train_world"),
        ", marginalised": values.get("marginalise"),
        " + pseudo-labels": values["pseudo_labels"] != "none",
        " + entropy": values.get("entropy") and run.is_partial,
    }
    return head_title(run.settings.head) + "".join(text for text, used in additions.items() if used)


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
    methods = [(run.settings.head, bool(run.record.get("finetuned"))) for run in runs]
    if len(set(methods)) > 1:  # a head, frozen or fine-tuned, stands for its recipe, but not for options with no flag
        with_method = {name: set(zip(methods, (values[name] for values in shown), strict=True)) for name in varying}
        always = {*_ALWAYS_SHOWN, *every.keys() - {*KNOWN, "code"}}
        varying = [name for name in varying if name in always or len(with_method[name]) > len(set(methods))]
    unread = {
        (head, tuned): {*unread_settings(find_head(head)), *(() if tuned else FINETUNE_SETTINGS)}
        for head, tuned in set(methods)
    }
    return [
        {name: _UNREAD if name in unread[method] else values[name] for name in varying}
        for values, method in zip(shown, methods, strict=True)
    ]
