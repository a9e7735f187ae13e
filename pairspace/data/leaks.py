"""Photos that stand in more than one split."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence

from pairspace.data.dataset import SPLITS, Dataset
from pairspace.errors import PairspaceError, some

log = logging.getLogger(__name__)


def across_splits(dataset: Dataset, keys: Sequence[str]) -> list[list[int]]:
    """The rows of each key that occurs in several splits. An empty key is no key."""
    repeated = {key for key, count in Counter(keys).items() if key and count > 1}
    rows_of, splits = defaultdict(list), dataset.splits.tolist()
    for row, key in enumerate(keys):
        if key in repeated:
            rows_of[key].append(row)
    return [rows for rows in rows_of.values() if len({splits[row] for row in rows}) > 1]


def leaked_paths(dataset: Dataset) -> tuple[str | None, bool]:
    """A sentence on the paths that stand in two splits, if any do, and whether one of them is trained on."""
    leaks = across_splits(dataset, dataset.images)
    message = f"Photos that stand in two splits under one path: {len(leaks):,}, such as {_examples(dataset, leaks)}."
    return message if leaks else None, any(dataset.splits[rows].min() == 0 for rows in leaks)


def leaked_copies(dataset: Dataset, fingerprints: Sequence[str]) -> str | None:
    leaks = [rows for rows in across_splits(dataset, fingerprints) if len({dataset.images[row] for row in rows}) > 1]
    message = f"Photos with an identical copy in another split: {len(leaks):,}, such as {_examples(dataset, leaks)}."
    return message if leaks else None


def divided_groups(dataset: Dataset) -> str | None:
    names = [(dataset.groups or ())[rows[0]] for rows in across_splits(dataset, dataset.groups or ())]
    return f"Groups divided between splits: {len(names):,}: {some(names)}." if names else None


def guard_against_leaks(dataset: Dataset, fingerprints: Sequence[str], allowed: bool) -> None:
    paths, trained_on = leaked_paths(dataset)
    if trained_on and not allowed:
        raise PairspaceError(f"{paths} The figures would flatter. Keep each photo in one split, or pass --allow-leaks.")
    for message in filter(None, (paths, leaked_copies(dataset, fingerprints), divided_groups(dataset))):
        log.warning(message)


def _examples(dataset: Dataset, leaks: list[list[int]]) -> str:
    by_split = [{SPLITS[dataset.splits[row]]: dataset.images[row] for row in rows} for rows in leaks[:2]]
    return some((" = ".join(f"{image} ({split})" for split, image in each.items()) for each in by_split), 2, "; ")
