"""A user's own labelled photos, as names, on their way to becoming a data set."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pairspace.data.dataset import SPLITS, UNKNOWN, Dataset, Vocabulary, listed_pairs
from pairspace.data.readers.text import name_key, tidy
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

ANY = "any"  # the one state of photos that are labelled with objects alone, or the other way about
_SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}


class Entry(NamedTuple):
    where: str  # its place in the user's file or folder, for messages
    image: str
    state: str = ""
    object: str = ""
    split: str = ""
    group: str = ""


def assemble(root: Path, entries: Sequence[Entry], one_kind: bool = False) -> Dataset:
    """Rows keep their order. An entry with no split is left in training."""
    lacking = [kind for kind in ("state", "object") if not any(getattr(entry, kind) for entry in entries)]
    if one_kind and len(lacking) == 1:
        log.warning(
            f"No photo in {root} has a label for its {(kind := lacking[0])}, so every {kind} is {ANY!r}. "
            f"If they have one, put {{{kind}}} in --pattern, or name its column with --column {kind}=HEADER."
        )
        entries = [entry._replace(**{kind: ANY}) for entry in entries]
    blank = {row: entry.where for row, entry in enumerate(entries) if not entry.split}
    splits = np.array([parse_split(entry.split, entry.where) if entry.split else 0 for entry in entries], np.int8)
    for entry, split in zip(entries, splits, strict=True):
        require_utf8(entry.image + entry.state + entry.object + entry.group, entry.where)
        if not tidy(entry.state) and not tidy(entry.object):
            raise PairspaceError(f"{entry.where} has neither a state nor an object. Label it, or delete the row.")
        if split and not (tidy(entry.state) and tidy(entry.object)):
            raise PairspaceError(
                f"{entry.where} lacks its state or its object, as only a training photo may. "
                "Label it, or move it to train."
            )
    state_names, states = _number("state", [entry.state for entry in entries])
    object_names, objects = _number("object", [entry.object for entry in entries])
    if not state_names or not object_names:
        raise PairspaceError(f"No photo in {root} has {'an object' if state_names else 'a state'}. Label some.")
    if partial := [
        entry.where
        for entry, labels in zip(entries, zip(states, objects, strict=True), strict=True)
        if UNKNOWN in labels
    ]:
        log.warning(
            f"{len(partial):,} of the photos lack a state or an object ({some(partial, 2, '; ')}), so training will "
            "be with partial labels. `train` then scores at zero bias."
        )
    vocabulary, images = Vocabulary(state_names, object_names), tuple(entry.image for entry in entries)
    groups = tuple(name_key(entry.group) for entry in entries) if any(entry.group for entry in entries) else None
    pairs, blank = listed_pairs(vocabulary, states, objects, splits), blank if len(blank) < len(entries) else {}
    return Dataset(root, vocabulary, images, states, objects, splits, pairs, groups, blank_splits=blank)


def require_utf8(name: str, where: str) -> None:
    """Python holds other bytes in a file's name as surrogates, which no table or cache can store."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        shown = where.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
        raise PairspaceError(f"{shown}: its name is not UTF-8, or the system's locale is not. Give it a new name.")


def parse_split(text: str, where: str) -> int:
    name = _SPLIT_NAMES.get(name_key(text), name_key(text))
    if name not in SPLITS:
        raise PairspaceError(f"{where} has the split {text!r}. Give every row train, val or test, or give none.")
    return SPLITS.index(name)


def _number(kind: str, labels: Sequence[str]) -> tuple[tuple[str, ...], np.ndarray]:
    """The sorted names, and each label's index. Spellings that differ in case or spacing take the commonest."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    keys = {label: name_key(label).replace(" ", "") for label in set(labels)}
    for label, count in Counter(labels).items():
        if keys[label]:
            spellings[keys[label]][tidy(label)] += count
    chosen = {key: min(counts, key=lambda name: (-counts[name], name)) for key, counts in spellings.items()}
    for key, counts in spellings.items():
        if len(counts) > 1:
            log.warning(f"The {kind}s {some(map(repr, sorted(counts)))} are taken as one: {chosen[key]!r}.")
    names = tuple(sorted(chosen.values()))
    index = {name: number for number, name in enumerate(names)}
    return names, np.array([index[chosen[keys[label]]] if keys[label] else UNKNOWN for label in labels], np.int32)
