"""From labels as the user wrote them to a data set: one spelling for each label, and its number."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pairspace.data.dataset import SPLITS, TRAIN, UNKNOWN, Dataset, Vocabulary, listed_pairs
from pairspace.data.text import FULL_WIDTH, name_key, tidy
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)

ANY = "any"  # the one state of photos that are labelled with objects alone, or the other way about
SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "dev": "val", "testing": "test"}
SPLIT_NAMES |= {split: split for split in SPLITS}
_FEW = 3  # photos, up to which a spelling may be a slip
_LONG_TAIL = 30  # labels with so few photos, beyond which one more is no sign of a slip


class Entry(NamedTuple):
    """One photo and its labels, as the user wrote them."""

    where: str  # its place in the user's file or folder, for messages
    image: str
    state: str = ""
    object: str = ""
    split: str = ""
    group: str = ""


def assemble(root: Path, entries: Sequence[Entry], one_kind: bool = False) -> Dataset:
    """Make a data set of the entries, in their order. An entry with no split is left in training."""
    if one_kind:
        entries = _fill_absent_kind(root, entries)
    splits = np.array([parse_split(entry.split, entry.where) if entry.split else TRAIN for entry in entries], np.int8)
    for entry, split in zip(entries, splits.tolist(), strict=True):
        require_utf8(entry.image + entry.state + entry.object + entry.group, entry.where)
        if not tidy(entry.state) and not tidy(entry.object):
            raise PairspaceError(f"{entry.where} has neither a state nor an object. Label it, or delete the row.")
        if split != TRAIN and not (tidy(entry.state) and tidy(entry.object)):
            raise PairspaceError(
                f"{entry.where} lacks its state or its object, as only a training photo may. "
                "Label it, or move it to train."
            )

    state_names, states = _number_labels("state", entries)
    object_names, objects = _number_labels("object", entries)
    if not state_names or not object_names:
        raise PairspaceError(f"No photo in {root} has {'an object' if state_names else 'a state'}. Label some.")
    partial = [entries[row].where for row in np.flatnonzero((states == UNKNOWN) | (objects == UNKNOWN)).tolist()]
    if partial:
        log.warning(
            f"{len(partial):,} of the photos lack a state or an object ({some(partial, 2, '; ')}), so those are "
            "partial labels."
        )

    vocabulary = Vocabulary(state_names, object_names)
    images = tuple(entry.image for entry in entries)
    pairs = listed_pairs(vocabulary, states, objects, splits)
    groups = None
    if any(entry.group for entry in entries):
        keys = [name_key(entry.group) for entry in entries]
        whole = {f"{key}.0": key for key in keys}  # as pandas writes the numbers of a column with gaps
        groups = tuple(whole.get(key, key) for key in keys)
    blank_splits = {}
    if any(entry.split for entry in entries):
        blank_splits = {row: entry.where for row, entry in enumerate(entries) if not entry.split}
    return Dataset(root, vocabulary, images, states, objects, splits, pairs, groups, blank_splits=blank_splits)


def _fill_absent_kind(root: Path, entries: Sequence[Entry]) -> Sequence[Entry]:
    """Give every entry the state ANY if they have objects alone, or the object ANY if they have states alone."""
    has_states = any(entry.state for entry in entries)
    if has_states == any(entry.object for entry in entries):
        return entries
    kind = "object" if has_states else "state"
    log.warning(f"No photo in {root} has a label for its {kind}, so every {kind} is {ANY!r}.")
    return [entry._replace(**{kind: ANY}) for entry in entries]


def _number_labels(kind: str, entries: Sequence[Entry]) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sorted names of the entries' states or objects, and each entry's index among them."""
    labels = [getattr(entry, kind) for entry in entries]

    def refuse(name: str, fault: str) -> PairspaceError:
        where = next(entry.where for entry, label in zip(entries, labels, strict=True) if tidy(label) == name)
        return PairspaceError(
            f"{where}: the {kind} {name!r} {fault}. Mend it. If it is a label of its own, give it a name that "
            "differs more."
        )

    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        if tidy(label):
            spellings[spelling_key(label)][tidy(label)] += count
    name_of = {}
    for key, counts in spellings.items():
        commonest = max(sorted(counts), key=counts.__getitem__)  # a tie goes to the first in order
        for spelling, count in counts.items():
            if _surely_meant(spelling) != _surely_meant(commonest) and not _is_rare(count, counts[commonest]):
                raise refuse(spelling, f"may be another spelling of {commonest!r}")
        whole = re.sub(r"\.0+$", "", commonest)
        name_of[key] = whole if whole in counts else commonest
        if len(counts) > 1:
            log.warning(f"The {kind}s {some(map(repr, sorted(counts)))} are taken as one: {name_of[key]!r}.")
    for name, fault in _slips({name_of[key]: counts.total() for key, counts in spellings.items()}):
        raise refuse(name, fault)
    if len(name_of) > 1 and name_of.keys() <= SPLIT_NAMES.keys():
        raise PairspaceError(
            f"{entries[0].where}: the {kind}s are {some(name_of.values())}, which are splits. Mend --pattern, as in "
            "'{split}/{object}/{state}', or the table's header."
        )

    names = tuple(sorted(name_of.values()))
    index_of = {spelling_key(name): index for index, name in enumerate(names)}
    number_of = {label: index_of.get(spelling_key(label), UNKNOWN) for label in set(labels)}
    return names, np.array([number_of[label] for label in labels], np.int32)


def _surely_meant(spelling: str) -> str:
    """A spelling without what never tells labels apart: the capitals of `Ripe` or `RIPE`, and the end of `1.0`.

    The case of a short word may, as in `5 mM` and `5 mm`.
    """
    words = re.split(r"([^\W\d_]{3,})", re.sub(r"\.0+$", "", spelling.translate(FULL_WIDTH)))
    words[1::2] = [word.casefold() if word.isupper() or word.istitle() else word for word in words[1::2]]
    return "".join(words)


def _is_rare(count: int, usual: int) -> bool:
    return count <= _FEW and 5 * count <= usual


def _slips(photos: dict[str, int]) -> Iterator[tuple[str, str]]:
    """Yield each label that is a list of others or a rare misspelling of one, and its fault. `photos` counts them."""
    photos_of = {name_key(name): count for name, count in photos.items()}
    rare = [name for name, count in photos.items() if count <= _FEW]
    for name, count in photos.items():
        parts = [part.strip(" '\"()[]{}") for part in re.split("[,;|/+&]", name_key(name))]
        counts = [photos_of.get(part, 0) for part in parts]
        is_list = re.search("[;|]", name) or _is_rare(count, max(counts))  # a common black/white is a label
        if len(parts) > 1 and all(counts) and is_list:
            yield name, f"has several labels: {some(map(repr, parts))}"
    if len(rare) <= _LONG_TAIL:
        for name, other in product(rare, photos):
            if _is_rare(photos[name], photos[other]) and is_typo(name, other):
                yield name, f"is rare, and looks like a typo of {other!r}"


def spelling_key(label: str) -> str:
    """What the spellings of one label may have in common: all but case, spaces and a number's idle zeros."""
    key = name_key(label).replace(" ", "")
    if re.fullmatch(r"-?\d{1,18}(\.\d{1,9})?", key):
        return str(Decimal(key).normalize())
    return key


def is_typo(name: str, other: str) -> bool:
    """Whether two names differ by a last full stop, two swapped letters, or one character in a word of five or more."""
    shorter, longer = sorted((name_key(name), name_key(other)), key=len)
    at = len(os.path.commonprefix([shorter, longer]))  # noqa: RUF071
    if shorter == longer or re.search(r"[\d+<>]", shorter[at : at + 1] + longer[at]):  # these tell labels apart
        return False
    if longer == f"{shorter}.":
        return True
    swapped = len(longer) > 2 and shorter[at:] == longer[at : at + 2][::-1] + longer[at + 2 :]
    word = re.split("[ _-]", longer[:at])[-1] + re.split("[ _-]", longer[at:])[0]
    return swapped or (len(word) >= 5 and longer[at + 1 :] in (shorter[at:], shorter[at + 1 :]))


def require_utf8(name: str, where: str) -> None:
    """Refuse a name with other bytes than UTF-8. Python holds them as surrogates, which no table or cache can store."""
    if not name.isascii() and re.search("[\ud800-\udfff]", name):
        shown = where.encode(errors="backslashreplace").decode().replace("\\udc", "\\x")
        raise PairspaceError(f"{shown}: its name is not UTF-8, or the system's locale is not. Give it a new name.")


def parse_split(text: str, where: str) -> int:
    """The index of the split that a cell or a folder names."""
    if name_key(text) not in SPLIT_NAMES:
        raise PairspaceError(f"{where} has the split {text!r}. Give every row train, val or test, or give none.")
    return SPLITS.index(SPLIT_NAMES[name_key(text)])
