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
from pairspace.data.tables import OBJECT_HEADERS, STATE_HEADERS, parse_number, read_table, write_csv
from pairspace.data.text import name_key, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import PathLike
from pairspace.storage.inputs import first_bytes, reading, why_absent
from pairspace.storage.ownership import has_header, require_replaceable
from pairspace.storage.unpickle import load_pickle

log = logging.getLogger(__name__)

_COLUMNS = {"state": STATE_HEADERS, "object": OBJECT_HEADERS, "score": ("score", "feasibility", "scores")}
_Entry = tuple[str, str, str, float]  # where it stands in its file, state, object, score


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
    entries = list(_dict_entries(path) if is_array else _table_entries(path))
    if not entries:
        raise PairspaceError(f"{path} has no scores. Add a row for each pair.")
    state_counts = Counter(state for _, state, _, _ in entries)
    object_counts = Counter(object_ for _, _, object_, _ in entries)
    vocabulary = vocabulary or Vocabulary(_commonest_spellings(state_counts), _commonest_spellings(object_counts))
    state_index = _match_names(state_counts, vocabulary.states)
    object_index = _match_names(object_counts, vocabulary.objects)

    scores = np.full(vocabulary.shape, np.nan)
    first_given: dict[tuple[int, int], str] = {}  # where in the file each pair got its score
    unknown_names = set()
    for where, state, object_, score in entries:
        if state not in state_index:
            unknown_names.add(state)
        elif object_ not in object_index:
            unknown_names.add(object_)
        elif not math.isnan(score):
            pair = (state_index[state], object_index[object_])
            if pair not in first_given:
                first_given[pair] = where
                scores[pair] = score
            elif scores[pair] != score:
                raise PairspaceError(
                    f"{path}, {where}: '{state} {object_}' scores {score:g}, but {scores[pair]:g} at "
                    f"{first_given[pair]}. Keep one of them."
                )
    if not first_given:
        raise PairspaceError(
            f"{path} scores no pair of this data set, whose states are {some(vocabulary.states, 3)} and "
            f"objects {some(vocabulary.objects, 3)}. Is it for another data set, or are its columns swapped?"
        )
    if unknown_names:
        names = some(map(repr, sorted(unknown_names)))
        log.warning(f"{path}: scores for names that the data set lacks are unused: {names}.")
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


def _match_names(given: Iterable[str], names: Sequence[str]) -> dict[str, int]:
    """Find each given name's index in `names`. Failing an exact match, case, spacing and _ for a space are ignored."""

    def loose_key(name: str) -> str:
        return name_key(name.replace("_", " "))

    exact = {name: index for index, name in enumerate(names)}
    loose = {loose_key(name): index for name, index in exact.items()}
    matches = {}
    for name in given:
        if name in exact:
            matches[name] = exact[name]
        elif loose_key(name) in loose:
            matches[name] = loose[loose_key(name)]
    return matches


def _table_entries(path: Path) -> Iterator[_Entry]:
    for number, cells in read_table(path, _COLUMNS, required=list(_COLUMNS)):
        if not cells["state"] or not cells["object"]:
            raise PairspaceError(f"{path}, row {number} lacks its state or its object. Fill it in, or delete the row.")
        score = parse_number(cells["score"], f"{path}, row {number}") if cells["score"] else math.nan
        yield f"row {number}", cells["state"], cells["object"], score


def _dict_entries(path: Path) -> Iterator[_Entry]:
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
