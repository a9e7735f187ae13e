"""Sorting runs and files of scores by method and by data set, and naming both."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pairspace.data import Dataset
from pairspace.data.benchmarks import recognise
from pairspace.errors import PairspaceError, some
from pairspace.features.inspection import read_either
from pairspace.report.entries import ScoreFiles
from pairspace.report.groups import Scorer, head_title, method_title
from pairspace.runs import Run, Sweep

_BENCHMARK_TITLES = {"ut-zappos": "UT-Zappos", "mit-states": "MIT-States", "cgqa": "C-GQA"}


@dataclass(eq=False)
class Column:
    """A data set, with all that was run on it."""

    dataset: Dataset
    scorer: Scorer
    places: list[Path] = field(default_factory=list)  # of its caches and folders
    runs: dict[str, list[Run]] = field(default_factory=dict)  # by method
    files: dict[str, list[Path]] = field(default_factory=dict)

    @property
    def stem(self) -> str:
        return self.places[0].resolve().name.removesuffix(".zarr")

    @property
    def title(self) -> str:
        benchmark = recognise(self.dataset)
        return _BENCHMARK_TITLES.get(benchmark.name, benchmark.name) if benchmark else self.stem


class Names:
    """The user's names. A key is a name in any letter case, or a path."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = {str(key).strip(): " ".join(name.split()) for key, name in given.items()}
        self._used: set[str] = set()
        self._offered: dict[str, None] = {}
        if not all(self._given.values()):
            raise PairspaceError("A name is empty. Give it as --name OLD=NEW.")

    def find(self, texts: Sequence[str] = (), places: Sequence[Path] = ()) -> str | None:
        self._offered |= dict.fromkeys([*texts[:1], *map(str, places[:1])])
        folded, resolved = {text.casefold() for text in texts}, {place.resolve() for place in places}
        keys = [key for key in self._given if key.casefold() in folded or Path(key).resolve() in resolved]
        self._used.update(keys)
        return self._given[keys[0]] if keys else None

    def require_all_used(self) -> None:
        if unused := [key for key in self._given if key not in self._used]:
            raise PairspaceError(
                f"{unused[0]!r} is no head, source or data set of this table, so it cannot be named. "
                f"Name one of: {some(self._offered, 12)}."
            )


def line_up(
    sources: Sequence[Run | Sweep],
    scores: Sequence[ScoreFiles],
    given_names: Mapping[str, str],
    new_scorer: Callable[[], Scorer],
) -> tuple[list[str], dict[str, Column]]:
    """The methods, and the data sets by name, in the order given. A data set is known by its contents."""
    names, methods = Names(given_names), list[str]()
    columns: dict[str, Column] = {}
    by_cache: dict[str, Column] = {}

    def column_of(dataset: Dataset, place: Path) -> Column:
        column = columns.setdefault(dataset.digest(), Column(dataset, new_scorer()))
        column.places.append(place)
        return column

    for source in sources:
        is_mixed = len({method_title(run) for run in runs_of(source)}) > 1
        if (named := names.find(places=[source.path])) and is_mixed:
            raise PairspaceError(f"{source.path} holds several methods, so it cannot have one name. Name its heads.")
        for run in runs_of(source):
            if (identity := run.record["cache"]["identity"]) not in by_cache:
                own = new_scorer().cache(run)
                by_cache[identity] = column_of(own.dataset, Path(str(own.path)))
            methods.append(named or _method(run, names))
            by_cache[identity].runs.setdefault(methods[-1], []).append(run)
    for entry in scores:
        dataset, cache = read_either(entry.data)
        place = cache.path if cache else dataset.root if isinstance(entry.data, Dataset) else entry.data
        column = column_of(dataset, Path(str(place)))
        methods.append(names.find([entry.method]) or entry.method)
        if methods[-1] in column.runs:
            raise PairspaceError(f"{methods[-1]} has both runs and files of scores on {column.title}. Rename one.")
        column.files.setdefault(methods[-1], []).extend(entry.paths())
    titles = _titles(list(columns.values()), names)
    names.require_all_used()
    return list(dict.fromkeys(methods)), dict(zip(titles, columns.values(), strict=True))


def runs_of(source: Run | Sweep) -> list[Run]:
    return source.runs if isinstance(source, Sweep) else [source]


def _method(run: Run, names: Names) -> str:
    title, plain = method_title(run), head_title(run.settings.head)
    of_method, of_head = names.find([title]), names.find([run.settings.head, plain])
    return of_method or (of_head or plain) + title.removeprefix(plain)


def _titles(columns: Sequence[Column], names: Names) -> list[str]:
    usual, titles = [column.title for column in columns], []
    for column in columns:
        benchmark = recognise(column.dataset)
        given = names.find([column.title, column.stem, *([benchmark.name] if benchmark else [])], column.places)
        titles.append(given or column.title + f" ({column.stem})" * (usual.count(column.title) > 1 and bool(benchmark)))
        if titles.count(titles[-1]) > 1:
            raise PairspaceError(
                f"{columns[titles.index(titles[-1])].places[0]} and {column.places[0]} differ in their images, labels "
                f"or splits, but would both be called {titles[-1]}. Name one by its path: --name PATH=NAME."
            )
    return titles
