"""Tables of state × object scores, and their files."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.data.labels import is_typo, spelling_key
from pairspace.data.tables import OBJECT_HEADERS, STATE_HEADERS, read_numbers, read_table, write_csv
from pairspace.data.text import name_key, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike
from pairspace.storage.inputs import first_bytes, reading, why_absent
from pairspace.storage.ownership import has_header, require_replaceable
from pairspace.storage.unpickle import load_pickle

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)

_COLUMNS = {"state": STATE_HEADERS, "object": OBJECT_HEADERS, "score": ("score", "feasibility", "scores")}


@dataclass(frozen=True, eq=False)
class Feasibility:
    """A score for each pair of a vocabulary, which says how likely that pair is to exist."""

    name: str  # of the source, as printed beside figures
    vocabulary: Vocabulary
    scores: np.ndarray  # [states, objects] float64; NaN where the source has no score, which no mask removes

    def save(self, out: PathLike, overwrite: bool = False) -> None:
        """Write a state,object,score table that people can edit. A pair with no score has an empty cell."""
        require_table_place(Path(out), overwrite)
        pairs = itertools.product(self.vocabulary.states, self.vocabulary.objects)
        rows = []
        for (state, object_), score in zip(pairs, self.scores.ravel().tolist(), strict=True):
            cell = None if math.isnan(score) else float(f"{score:.6g}")
            rows.append((state, object_, cell))
        write_csv(Path(out), list(_COLUMNS), rows)


def require_table_place(out: Path, overwrite: bool) -> None:
    """Refuse a path that a table of scores may not be written to."""
    require_replaceable(out, overwrite, "a table of scores", has_header(_COLUMNS))


def distinct_names(sources: Sequence[Feasibility]) -> list[Feasibility]:
    """Number the sources that share a name, such as files from different folders."""
    counts = Counter(source.name for source in sources)
    named = []
    for number, source in enumerate(sources, 1):
        if counts[source.name] > 1:
            source = replace(source, name=f"{source.name} ({number})")
        named.append(source)
    return named


def read_feasibility(file: PathLike, vocabulary: Vocabulary | None = None) -> Feasibility:
    """Read a state,object,score table, or a `.npy` of {object: {state: score}} as the paper's authors give.

    Without a vocabulary, the file's own names make one.
    """
    path = Path(file)
    if why_absent(path) == "missing":
        raise PairspaceError(f"There is no feasibility file {path}. Check the path.")
    with reading(path):
        is_array = first_bytes(path).startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy"
    table = _read_dict(path) if is_array else _read_rows(path)
    if table.empty:
        raise PairspaceError(f"{path} has no scores. Add a row for each pair.")
    state_counts = Counter(table["state"].tolist())
    object_counts = Counter(table["object"].tolist())
    vocabulary = vocabulary or Vocabulary(_commonest_spellings(state_counts), _commonest_spellings(object_counts))
    state_index = _match_names(path, state_counts, vocabulary.states)
    object_index = _match_names(path, object_counts, vocabulary.objects)

    pairs = table["state"].map(state_index) * len(vocabulary.objects) + table["object"].map(object_index)
    given = table.assign(pair=pairs).dropna().drop_duplicates(["pair", "score"])
    if given.empty:
        raise PairspaceError(
            f"{path} scores no pair of this data set, whose states are {some(vocabulary.states, 3)} and "
            f"objects {some(vocabulary.objects, 3)}. Is it for another data set, or are its columns swapped?"
        )
    for pair in given["pair"][given["pair"].duplicated()]:
        (first, one), (second, other), *_ = given["score"][given["pair"] == pair].items()
        raise PairspaceError(
            f"{path}, row {second}: '{vocabulary.pair_name(int(pair))}' scores {other:g}, but {one:g} at row {first}. "
            "Keep one of them."
        )
    scores = np.full(vocabulary.shape, np.nan)
    scores.flat[given["pair"].to_numpy(np.int64)] = given["score"].to_numpy()

    if unknown := (state_counts.keys() - state_index.keys()) | (object_counts.keys() - object_index.keys()):
        log.warning(f"{path}: scores for names that the data set lacks are unused: {some(map(repr, sorted(unknown)))}.")
    unscored = np.flatnonzero(np.isnan(scores))
    if len(unscored):
        names = some(map(vocabulary.pair_name, unscored.tolist()))
        log.warning(
            f"{path} has no score for {len(unscored):,} of {scores.size:,} pairs, which stay feasible: {names}."
        )
    return Feasibility(path.name, vocabulary, scores)


def _commonest_spellings(counts: Counter[str]) -> tuple[str, ...]:
    """The distinct names, sorted, each in its commonest spelling."""
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    spellings = {name_key(name): tidy(name) for name in rarest_first}  # a commoner one replaces a rarer
    return tuple(sorted(spellings.values()))


def _match_names(path: Path, rows: Counter[str], names: Sequence[str]) -> dict[str, int]:
    """Find the index in `names` of each name that `rows` counts. Failing an exact match, another spelling will do."""
    exact = {name: index for index, name in enumerate(names)}
    loose = {spelling_key(name.replace("_", " ")): index for name, index in exact.items()}
    found = {name: exact.get(name, loose.get(spelling_key(name.replace("_", " ")))) for name in rows}
    matches = {name: index for name, index in found.items() if index is not None}
    most = max(rows.values())
    incomplete = [name for name in names if rows[name] < most]
    for unknown, name in itertools.product(sorted(rows.keys() - matches.keys())[:100], incomplete):
        if rows[unknown] + rows[name] <= most and is_typo(unknown, name):
            raise PairspaceError(f"{path}: {unknown!r} looks like a typo of {name!r}. Mend it, or delete its rows.")
    return matches


def _read_rows(path: Path) -> "DataFrame":
    """Read a table of state, object and score, which is NaN where its cell is empty."""
    table = read_table(path, _COLUMNS, required=list(_COLUMNS))
    for number in table.index[(table["state"] == "") | (table["object"] == "")]:
        raise PairspaceError(f"{path}, row {number} lacks its state or its object. Fill it in, or delete the row.")
    return table.assign(score=read_numbers(path, table["score"]))


def _read_dict(path: Path) -> "DataFrame":
    import pandas as pd

    table = load_pickle(path)
    if not isinstance(table, dict) or not all(isinstance(row, dict) for row in table.values()):
        raise PairspaceError(
            f"{path} does not hold {{object: {{state: score}}}}. A bare matrix has no names to check: "
            "save it as a state,object,score table."
        )
    rows = [(str(state), str(object_), score) for object_, row in table.items() for state, score in row.items()]
    for state, object_, score in rows:
        if not isinstance(score, Real) or not math.isfinite(score):
            raise PairspaceError(f"{path}, [{object_!r}][{state!r}]: {score!r} is not a finite number. Mend it.")
    return pd.DataFrame(rows, columns=list(_COLUMNS), dtype=object).astype({"score": float})
