"""The layout that the field's benchmarks share."""

import logging
import re
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from pairspace.data.dataset import SPLITS, Dataset, Vocabulary
from pairspace.data.readers.text import read_text, tidy
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import atomic, write_text
from pairspace.storage.opening import why_absent
from pairspace.storage.torch_files import load_torch

log = logging.getLogger(__name__)

METADATA = "metadata_compositional-split-natural.t7"
PAIR_LISTS = tuple(f"compositional-split-natural/{split}_pairs.txt" for split in SPLITS)
_FIELDS = ("image", "attr", "obj", "set")
_JOINERS = [*map(re.compile, (r"(?<=\S)\+(?=\S)", r"\s*[,;]\s*", r"\s+", r"\s*[+\t]\s*"))]  # the first that fits best


def read_standard(root: Path) -> Dataset:
    """Rows marked NA, or whose pair is in no list, are not part of a benchmark."""
    missing = [name for name in (METADATA, *PAIR_LISTS) if why_absent(root / name) == "missing"]
    if missing:
        raise PairspaceError(
            f"{root} is not a whole data set in the standard layout: it lacks {some(missing)}. "
            "`pairspace download` arranges a benchmark."
        )
    vocabulary, pairs = read_pair_lists([root / name for name in PAIR_LISTS])
    state_index = {name: index for index, name in enumerate(vocabulary.states)}
    object_index = {name: index for index, name in enumerate(vocabulary.objects)}
    listed = np.logical_or.reduce(pairs)

    images, labels, unlisted = [], [], []
    for number, row in enumerate(rows := read_metadata(root), 1):
        if "NA" in (row["attr"], row["set"]):
            continue
        state, object_ = state_index.get(row["attr"]), object_index.get(row["obj"])
        if state is None or object_ is None or not listed[state, object_]:
            unlisted.append(f"{row['attr']} {row['obj']}")
            continue
        if row["set"] not in SPLITS:
            raise PairspaceError(f"{root / METADATA}, row {number}: set is {row['set']!r}. Use train, val, test or NA.")
        if row["set"] == "train" and not pairs[0, state, object_]:
            raise PairspaceError(
                f"{root / METADATA}, row {number}: {row['image']} is a training image of "
                f"'{row['attr']} {row['obj']}', which would count as unseen. Add the pair to "
                "train_pairs.txt, or move the image to another split."
            )
        images.append(row["image"])
        labels.append((state, object_, SPLITS.index(row["set"])))
    if not images:
        raise PairspaceError(f"No row of {root / METADATA} has a listed pair. Are these its own pair lists?")
    if marked := len(rows) - len(images) - len(unlisted):
        log.info(f"{marked:,} rows of {root / METADATA} are marked NA, and are no part of the benchmark.")
    if unlisted:
        log.warning(
            f"{len(unlisted):,} rows of {root / METADATA} are left out, as their pairs are in no list: "
            f"{some(sorted(set(unlisted)))}."
        )
    states, objects, splits = np.array(labels, np.int32).T.copy()
    return Dataset(root / "images", vocabulary, tuple(images), states, objects, splits.astype(np.int8), pairs)


def read_metadata(root: Path) -> list[dict[str, Any]]:
    path = root / METADATA
    rows = load_torch(path)
    if not isinstance(rows, list | tuple):
        raise PairspaceError(f"{path} must hold a list of {{image, attr, obj, set}}. Get the file again.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row, dict) or not all(isinstance(row.get(field), str) for field in _FIELDS):
            raise PairspaceError(f"{path}, row {number}: give image, attr, obj and set, each as text.")
        if leaves_folder(row["image"]):
            raise PairspaceError(f"{path}, row {number}: {row['image']!r} must be a path inside images/.")
    return list(rows)


def read_pair_lists(paths: list[Path]) -> tuple[Vocabulary, np.ndarray]:
    """The sorted vocabulary, and [lists, states, objects] bool."""
    lines = [
        (index, f"{path}, line {number}", line.strip(" \t\u200b\ufeff"))
        for index, path in enumerate(paths)
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if tidy(line)
    ]
    if not lines:
        raise PairspaceError(f"{paths[0]} is empty. Give a line of 'state object' for each pair.")
    joiner = max(_JOINERS, key=lambda joiner: sum(len(joiner.split(line.strip())) == 2 for *_, line in lines))
    entries = []
    for index, where, line in lines:
        if len(names := joiner.split(line.strip())) != 2 or not all(names):
            raise PairspaceError(
                f"{where}: {line[:80]!r} is not 'state object'. Give two words a line, with _ for a space inside a "
                "name, or write every line as 'state+object'."
            )
        entries.append((index, *names))
    states, state_ids = np.unique([entry[1] for entry in entries], return_inverse=True)
    objects, object_ids = np.unique([entry[2] for entry in entries], return_inverse=True)
    vocabulary = Vocabulary(tuple(states.tolist()), tuple(objects.tolist()))  # within the limits
    pairs = np.zeros((len(paths), *vocabulary.shape), bool)
    pairs[np.array([entry[0] for entry in entries], int), state_ids, object_ids] = True
    return vocabulary, pairs


def write_standard(root: Path, rows: list[dict[str, str]]) -> None:
    """Write the metadata and pair lists for rows of {image, attr, obj, set}."""
    import torch

    for split, name in zip(SPLITS, PAIR_LISTS, strict=True):
        pairs = {f"{row['attr']} {row['obj']}\n" for row in rows if row["set"] == split}
        write_text(root / name, "".join(sorted(pairs)))
    with atomic(root / METADATA) as temporary:
        torch.save(rows, temporary)


def leaves_folder(name: str) -> bool:
    """Whether a relative path could point outside its folder, on any system."""
    if name[1:2] != ":" and not name.startswith(("/", "\\")) and ".." not in name:
        return False  # nearly every name, and much quicker than parsing it
    path = PureWindowsPath(name)
    return bool(path.anchor) or ".." in path.parts
