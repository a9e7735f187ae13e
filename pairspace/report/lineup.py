"""Sorting runs and files of scores into the methods and data sets of a main table, and naming both."""

import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pairspace.data import Dataset
from pairspace.data.benchmarks import recognise
from pairspace.errors import PairspaceError, some
from pairspace.features.cache import Cache, Data, read_either
from pairspace.runs.comparison import count_settings
from pairspace.runs.run import Run
from pairspace.runs.scorer import Scorer
from pairspace.runs.sweep import Sweep
from pairspace.runs.titles import head_title, method_title
from pairspace.storage.files import PathLike

_BENCHMARK_TITLES = {"ut-zappos": "UT-Zappos", "mit-states": "MIT-States", "cgqa": "C-GQA"}


class ScoreFiles(NamedTuple):
    """A method's scores of the test split of `data`, from other code. Each file is a seed, and may be a pattern."""

    method: str
    data: Data
    files: PathLike | Sequence[PathLike]

    def paths(self) -> list[Path]:
        files = [self.files] if isinstance(self.files, str | os.PathLike) else self.files
        paths: list[Path] = []
        for file in map(Path, files):
            if file.exists():
                paths.append(file)
                continue
            pattern = file.expanduser()
            matches = sorted(Path(pattern.anchor).glob(str(pattern.relative_to(pattern.anchor))))
            if not matches:
                raise PairspaceError(f"No file of scores matches {file}, for {self.method}. Check the path.")
            paths += matches
        return paths


@dataclass(eq=False)
class Column:
    """A data set, with all that was run on it."""

    dataset: Dataset
    scorer: Scorer
    cache: Cache | None = None  # one of its caches, which knows copies without reading the photos
    places: list[Path] = field(default_factory=list)  # of its caches and folders
    runs: dict[str, list[Run]] = field(default_factory=dict)  # by method
    files: dict[str, list[Path]] = field(default_factory=dict)  # by method
    stopped: dict[str, list[Run]] = field(default_factory=dict)  # by method: the runs that halving stopped
    deleted: Counter[str] = field(default_factory=Counter)  # by method: the stopped settings whose folders are gone

    def settings_tried(self, method: str) -> int:
        """How many settings validation chose a method's best from."""
        return count_settings([*self.runs[method], *self.stopped.get(method, ())]) + self.deleted[method]

    @property
    def stem(self) -> str:
        return self.places[0].resolve().name.removesuffix(".zarr")

    @property
    def title(self) -> str:
        benchmark = recognise(self.dataset)
        return _BENCHMARK_TITLES.get(benchmark.name, benchmark.name) if benchmark else self.stem


class Names:
    """The user's names for heads, sources and data sets. A key is a name in any letter case, or a path."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = {str(key).strip(): " ".join(name.split()) for key, name in given.items()}
        self._used: set[str] = set()
        self._nameable: list[str] = []
        if not all(self._given.values()):
            raise PairspaceError("A name is empty. Give it as --name OLD=NEW.")

    def find(self, texts: Sequence[str] = (), places: Sequence[Path] = ()) -> str | None:
        """The user's name for a thing that goes by these texts and paths. The first of each is its usual one."""
        self._nameable += [*texts[:1], *map(str, places[:1])]
        folded = {text.casefold() for text in texts}
        resolved = {place.resolve() for place in places}
        keys = [key for key in self._given if key.casefold() in folded or Path(key).resolve() in resolved]
        self._used.update(keys)
        return self._given[keys[0]] if keys else None

    def require_all_used(self) -> None:
        for key in self._given:
            if key not in self._used:
                raise PairspaceError(
                    f"{key!r} is no head, source or data set of this table, so it cannot be named. "
                    f"Name one of: {some(dict.fromkeys(self._nameable), 12)}."
                )


def line_up(
    sources: Sequence[Run | Sweep],
    scores: Sequence[ScoreFiles],
    given_names: Mapping[str, str],
    new_scorer: Callable[[], Scorer],
) -> tuple[list[str], dict[str, Column]]:
    """The methods, and the data sets by title, in the order given. A data set is known by its contents."""
    names = Names(given_names)
    methods = []
    by_digest: dict[str, Column] = {}
    by_cache: dict[str, Column] = {}

    def column_of(dataset: Dataset, place: object, cache: Cache | None = None) -> Column:
        column = by_digest.setdefault(dataset.digest(), Column(dataset, new_scorer()))
        column.cache = column.cache or cache
        column.places.append(Path(str(place)))
        return column

    for source in sources:
        source_name = names.find(places=[source.path])
        is_mixed = len({method_title(run) for run in runs_of(source)}) > 1
        if source_name and is_mixed:
            raise PairspaceError(f"{source.path} holds several methods, so it cannot have one name. Name its heads.")
        for run in runs_of(source):
            identity = run.record.cache.identity
            if identity not in by_cache:
                run_cache = new_scorer().cache(run)
                by_cache[identity] = column_of(run_cache.dataset, run_cache.path, run_cache)
            method = source_name or _method_name(run, names)
            by_cache[identity].runs.setdefault(method, []).append(run)
            methods.append(method)
        if isinstance(source, Sweep):
            column = by_cache[source.runs[0].record.cache.identity]
            for run in stopped_of(source):
                method = source_name or _method_name(run, names)
                column.stopped.setdefault(method, []).append(run)
                methods.append(method)
            column.deleted[source_name or _method_name(source.runs[0], names)] += _deleted_settings(source)
    for entry in scores:
        dataset, cache = read_either(entry.data)
        if cache:
            column = column_of(dataset, cache.path, cache)
        else:
            column = column_of(dataset, dataset.root if isinstance(entry.data, Dataset) else entry.data)
        method = names.find([entry.method]) or entry.method
        if method in column.runs:
            raise PairspaceError(f"{method} has both runs and files of scores on {column.title}. Rename one.")
        column.files.setdefault(method, []).extend(entry.paths())
        methods.append(method)
    columns = _by_title(list(by_digest.values()), names)
    for column in columns.values():
        column.scorer.choose_figures([run for runs in column.runs.values() for run in runs])
    names.require_all_used()
    return list(dict.fromkeys(methods)), columns


def runs_of(source: Run | Sweep) -> list[Run]:
    return source.runs if isinstance(source, Sweep) else [source]


def stopped_of(source: Run | Sweep) -> list[Run]:
    return [stopped.run for stopped in source.stopped] if isinstance(source, Sweep) else []


def _deleted_settings(sweep: Sweep) -> int:
    """How many of a sweep's settings have no folder left. Each setting of a grid has the same number of runs."""
    if sweep.tried == len(sweep.runs) + len(sweep.stopped):
        return 0
    runs_of_each = len(sweep.runs) // count_settings(sweep.runs)
    return sweep.tried // runs_of_each - count_settings([*sweep.runs, *stopped_of(sweep)])


def _method_name(run: Run, names: Names) -> str:
    """The user's name for a run's method, or else for its head, followed by the method's additions."""
    method = method_title(run)
    head = head_title(run.settings.head)
    method_name = names.find([method])
    head_name = names.find([run.settings.head, head])
    return method_name or (head_name or head) + method.removeprefix(head)


def _by_title(columns: Sequence[Column], names: Names) -> dict[str, Column]:
    usual_titles = [column.title for column in columns]
    titled: dict[str, Column] = {}
    for column, title in zip(columns, usual_titles, strict=True):
        spellings = [title, column.stem]
        if benchmark := recognise(column.dataset):
            spellings.append(benchmark.name)
            if usual_titles.count(title) > 1:
                title += f" ({column.stem})"
        title = names.find(spellings, column.places) or title
        if title in titled:
            raise PairspaceError(
                f"{titled[title].places[0]} and {column.places[0]} differ in their images, labels "
                f"or splits, but would both be called {title}. Name one by its path: --name PATH=NAME."
            )
        titled[title] = column
    return titled
