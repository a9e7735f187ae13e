"""The entries of a main table: one method's figures on one data set, from runs or from files of scores."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pairspace.data import Dataset
from pairspace.errors import PairspaceError
from pairspace.eval.classes import PerClass
from pairspace.eval.curves import Curve
from pairspace.features.inspection import Data
from pairspace.report.document import Note, Percent
from pairspace.report.groups import Scorer, group_runs, setting_label
from pairspace.report.score_files import evaluate_file
from pairspace.runs import Run
from pairspace.settings import FIELDS, FILE_SETTINGS, KNOWN, show_setting
from pairspace.storage.files import PathLike

_SAID_ELSEWHERE = ("head", "seed", "threshold", "mask_seen", *FILE_SETTINGS)


class ScoreFiles(NamedTuple):
    """A method's scores of the test split of `data`, from other code. Each file is a seed, and may be a pattern."""

    method: str
    data: Data
    files: PathLike | Sequence[PathLike]

    def paths(self) -> list[Path]:
        found: list[Path] = []
        for file in map(Path, [self.files] if isinstance(self.files, str | os.PathLike) else self.files):
            whole = file.expanduser()
            matches = [file] if file.exists() else sorted(Path(whole.anchor).glob(str(whole.relative_to(whole.anchor))))
            if not matches:
                raise PairspaceError(f"No file of scores matches {file}, for {self.method}. Check the path.")
            found += matches
        return found


@dataclass(frozen=True)
class Entry:
    figures: list[dict[str, float]]  # for each seed
    classes: list[PerClass]
    curves: list[Curve]  # exact
    conditions: dict[str, str]  # in words; entries are comparable where these are equal
    origin: str  # the setting, or the files
    rivals: int = 1  # how many settings validation chose it from
    validation: Percent | None = None
    ranked_by: str | None = None
    settings: dict[str, str] = field(default_factory=dict)  # those that every head has
    notes: list[Note] = field(default_factory=list)


def entry_of_runs(runs: Sequence[Run], scorer: Scorer, split: str, world: str) -> Entry:
    """Of the setting that is best on validation. No other is scored on `split`."""
    settings = group_runs(runs, scorer)
    best, evaluations = settings[0], settings[0].evaluations(split, world)
    first, own = evaluations[0], best.first.settings
    labels = (
        f"partial labels ({Path(own.partial).name})"
        if own.partial
        else f"{best.first.labels.replace('none', 'no')} labels"
    )
    conditions = {
        "world": f"{world} world",
        "mask": f"mask {first.mask}" if first.mask else "no mask",
        "backbone": f"backbone {first.predictions.cache.backbone}",
        "labels": labels,
        "seeds": _seeds(len(best.runs)) + f" and {len(best.failed)} that failed" * bool(best.failed),
        "leaks": _leaks([each.leaked for each in evaluations]),
    }
    options = {name: show_setting(value) for name, value in own.options.items() if name not in KNOWN}
    general = {name: show_setting(getattr(own, name)) for name in FIELDS if name not in _SAID_ELSEWHERE}
    return Entry(
        [each.figures() for each in evaluations],
        [each.per_class() for each in evaluations],
        [each.result.exact for each in evaluations if each.run.criterion != "accuracy"],
        conditions,
        setting_label(best.values | options, best.first),
        len(settings),
        Percent(best.ranking_scores()),
        f"{best.ranking_world}-world validation {best.criterion}",
        general,
    )


def entry_of_files(files: Sequence[Path], dataset: Dataset, scorer: Scorer, world: str) -> Entry:
    files = list({file.resolve(): file for file in files}.values())
    scored = [evaluate_file(file, dataset, world=world, topk=scorer.topk, **scorer.masking) for file in files]
    values = defaultdict(list)
    for each in scored:
        values["world"].append(f"{each.conditions['world']} world")
        values["mask"].append(f"mask {each.conditions['mask']}" if each.conditions["mask"] else "no mask")
    conditions = {name: " or ".join(dict.fromkeys(texts)) for name, texts in values.items()}
    conditions |= {"backbone": "backbone unknown", "labels": "full labels", "seeds": _seeds(len(files)), "leaks": ""}
    notes = [Note(f"{each.path}, {world} world: {text}", True) for each in scored for text in each.result.warnings()]
    figures = [each.result.published.figures() for each in scored]
    if any(figures.count(each) > 1 for each in figures):
        notes.append(Note(f"{files[0]} and the other seeds of its method include files with equal figures.", True))
    names = ", ".join(file.name for file in files)
    classes, curves = [each.per_class() for each in scored], [each.result.exact for each in scored]
    return Entry(figures, classes, curves, conditions, f"scores from {names}", notes=notes)


def _seeds(count: int) -> str:
    return f"{count} seed{'s' * (count != 1)}"


def _leaks(counts: Sequence[int | None]) -> str:
    most = max(count or 0 for count in counts)
    return f"a LEAK of {most:,} photos that were trained on" if most else ""
