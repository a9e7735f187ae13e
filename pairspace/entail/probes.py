"""Claims made from a data set's labels: for each photo one true claim, and three that are wrong in known places."""

import itertools
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pairspace.data import SPLITS, Dataset, read_dataset
from pairspace.data.tables import table_text
from pairspace.entail.claims import CONTRADICTED, ENTAILED, LABELS
from pairspace.entail.elements import pair_elements
from pairspace.errors import PairspaceError
from pairspace.storage.files import PathLike, relative_path
from pairspace.storage.ownership import has_header, lone_file, require_apart

_HEADER = ("image", "split", "state", "object", "label", "elements")


def write_pair_claims(
    dataset: PathLike | Dataset, out: PathLike, seed: int = 0, by_frequency: bool = False, overwrite: bool = False
) -> int:
    """Write a table of claims, and return their number. Only those of val and test have element labels.

    A wrong word is drawn uniformly, or `by_frequency` in its split, which is harder: a rare word then tells nothing.
    """
    require_apart(Path(out), [] if isinstance(dataset, Dataset) else [dataset])
    dataset = read_dataset(dataset)
    if dataset.is_partial:
        raise PairspaceError("A photo that lacks its state or its object has no true claim. Label every photo in full.")
    root = relative_path(dataset.root.resolve(), Path(out).parent)
    rows = _rows(dataset, root, np.random.default_rng(seed), by_frequency)
    with lone_file(Path(out), overwrite, "a table of claims", has_header(_HEADER)) as temporary:
        temporary.write_text(table_text(_HEADER, rows), encoding="utf-8", newline="")
    return 4 * len(dataset)


def _rows(dataset: Dataset, root: str, rng: np.random.Generator, by_frequency: bool) -> Iterator[tuple[str, ...]]:
    for wrong_state, wrong_object in itertools.product((False, True), repeat=2):
        states = _others(dataset.states, dataset.splits, rng, by_frequency) if wrong_state else dataset.states
        objects = _others(dataset.objects, dataset.splits, rng, by_frequency) if wrong_object else dataset.objects
        are_wrong = (wrong_object, wrong_state, wrong_object or wrong_state)  # in the order of a pair's elements
        labels = [LABELS[CONTRADICTED if wrong else ENTAILED] for wrong in are_wrong]
        for image, split, state, object_ in zip(dataset.images, dataset.splits, states, objects, strict=True):
            pair = dataset.vocabulary.states[state], dataset.vocabulary.objects[object_]
            truths = ""
            if SPLITS[split] != "train":
                names = [element.name for element in pair_elements(*pair)]
                truths = json.dumps(dict(zip(names, labels, strict=True)))
            yield posixpath.normpath(posixpath.join(root, image)), SPLITS[split], *pair, labels[-1], truths


def _others(labels: np.ndarray, splits: np.ndarray, rng: np.random.Generator, by_frequency: bool) -> np.ndarray:
    """For each photo, a label that is not its own."""
    others = labels.copy()
    for split in np.unique(splits):
        pool = labels[splits == split] if by_frequency else np.unique(labels)
        if len(set(pool)) < 2:
            raise PairspaceError(f"All {SPLITS[split]} photos share a state or an object. Add photos of others.")
        for label in np.unique(pool):
            photos = (splits == split) & (labels == label)
            others[photos] = rng.choice(pool[pool != label], photos.sum())
    return others
