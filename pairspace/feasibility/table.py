"""Tables of state × object scores, and their files."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

import numpy as np

from pairspace.data.dataset import Vocabulary
from pairspace.data.readers.tables import OBJECT_HEADERS, STATE_HEADERS, parse_number, read_table, write_csv
from pairspace.data.readers.text import name_key, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike
from pairspace.storage.opening import first_bytes, reading, why_absent
from pairspace.storage.ownership import has_header, require_replaceable
from pairspace.storage.pickles import load_pickle

log = logging.getLogger(__name__)

_COLUMNS = {"state": STATE_HEADERS, "object": OBJECT_HEADERS, "score": ("score", "feasibility", "scores")}
Entry = tuple[str, str, str, float]  # where it stands in its file, state, object, score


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
        scores = (None if math.isnan(score) else float(f"{score:.6g}") for score in self.scores.ravel().tolist())
        write_csv(Path(out), list(_COLUMNS), ((*pair, score) for pair, score in zip(pairs, scores, strict=True)))


def require_table_place(out: Path, overwrite: bool) -> None:
    require_replaceable(out, overwrite, "a table of scores", has_header(_COLUMNS))


def distinct_names(sources: Sequence[Feasibility]) -> list[Feasibility]:
    """Files of one name, from different folders, are numbered."""
    names = [source.name for source in sources]
    return [
        source if names.count(source.name) == 1 else replace(source, name=f"{source.name} ({number})")
        for number, source in enumerate(sources, 1)
    ]


def read_feasibility(file: PathLike, vocabulary: Vocabulary | None = None) -> Feasibility:
    """Read a state,object,score table, or a `.npy` of {object: {state: score}} as the paper's authors give.

    Without a vocabulary, the file's own names make one.
    """
    path = Path(file)
    if why_absent(path) == "missing":
        raise PairspaceError(f"There is no feasibility file {path}. Check the path.")
    with reading(path):
        is_array = first_bytes(path).startswith(np.lib.format.MAGIC_PREFIX) or path.suffix.lower() == ".npy"
    entries = list(_dict_entries(path) if is_array else _table_entries(path))
    if not entries:
        raise PairspaceError(f"{path} has no scores. Add a row for each pair.")
    states, objects = Counter(entry[1] for entry in entries), Counter(entry[2] for entry in entries)
    vocabulary = vocabulary or Vocabulary(_one_spelling(states), _one_spelling(objects))
    state_index, object_index = _match_names(states, vocabulary.states), _match_names(objects, vocabulary.objects)

    scores = np.full(vocabulary.shape, np.nan)
    first_given: dict[tuple[int, int], tuple[str, float]] = {}
    foreign = set()
    for where, state, object_, score in entries:
        if state not in state_index or object_ not in object_index:
            foreign.add(object_ if state in state_index else state)
        elif not math.isnan(score):
            pair = state_index[state], object_index[object_]
            earlier, scores[pair] = first_given.setdefault(pair, (where, score))
            if scores[pair] != score:
                raise PairspaceError(
                    f"{path}, {where}: '{state} {object_}' scores {score:g}, but {scores[pair]:g} at {earlier}. "
                    "Keep one of them."
                )
    if not first_given:
        raise PairspaceError(
            f"{path} scores no pair of this data set, whose states are {some(vocabulary.states, 3)} and "
            f"objects {some(vocabulary.objects, 3)}. Is it for another data set, or are its columns swapped?"
        )
    if foreign:
        log.warning(f"{path}: scores for names that the data set lacks are unused: {some(map(repr, sorted(foreign)))}.")
    unscored = np.flatnonzero(np.isnan(scores))
    if len(unscored):
        names = some(map(vocabulary.pair_name, unscored.tolist()))
        log.warning(
            f"{path} has no score for {len(unscored):,} of {scores.size:,} pairs, which stay feasible: {names}."
        )
    return Feasibility(path.name, vocabulary, scores)


def _one_spelling(names: Counter[str]) -> tuple[str, ...]:
    """The commonest of each name's spellings."""
    rising = sorted(names, key=lambda name: (names[name], name))
    return tuple(sorted({name_key(name): tidy(name) for name in rising}.values()))


def _match_names(given: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """An exact name wins; otherwise case, spacing and _ for a space do not matter."""

    def loose(name: str) -> str:
        return name_key(name.replace("_", " "))

    exact = {name: index for index, name in enumerate(names)}
    by_key = {loose(name): index for name, index in exact.items()}
    matches = {name: exact.get(name, by_key.get(loose(name))) for name in given}
    return {name: index for name, index in matches.items() if index is not None}


def _table_entries(path: Path) -> Iterator[Entry]:
    for number, cells in read_table(path, _COLUMNS, required=list(_COLUMNS)):
        if not cells["state"] or not cells["object"]:
            raise PairspaceError(f"{path}, row {number} lacks its state or its object. Fill it in, or delete the row.")
        score = parse_number(cells["score"], f"{path}, row {number}") if cells["score"] else math.nan
        yield f"row {number}", cells["state"], cells["object"], score


def _dict_entries(path: Path) -> Iterator[Entry]:
    table = load_pickle(path)
    if not isinstance(table, dict) or not all(isinstance(row, dict) for row in table.values()):
        raise PairspaceError(
            f"{path} does not hold {{object: {{state: score}}}}. A bare matrix has no names to check: "
            "save it as a state,object,score table."
        )
    for object_, row in table.items():
        for state, score in row.items():
            where = f"[{object_!r}][{state!r}]"
            if not isinstance(score, Real) or not math.isfinite(score):
                raise PairspaceError(f"{path}, {where}: {score!r} is not a finite number. Mend or remove it.")
            yield where, str(state), str(object_), float(score)
