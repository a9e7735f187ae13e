"""Telling from a file's answers that its rows or its columns are not in the order that they are read in.

Each function takes the first pair of each image, or −1, and the true states and objects.
"""

import math
import re
from collections.abc import Sequence

import numpy as np

from pairspace.errors import PairspaceError, some

_STANDARD_ERRORS = 3  # luck goes beyond this about once in 700 times


def refuse_objects_first(
    first_pairs: np.ndarray, states: np.ndarray, objects: np.ndarray, shape: tuple[int, ...]
) -> None:
    """Raise if the scores are clearly better when their columns are read with the objects first."""
    state_count, object_count = shape
    as_given = first_pairs == states * object_count + objects
    transposed = first_pairs == objects * state_count + states
    if _clearly_better(transposed, as_given):
        raise PairspaceError(
            "its pairs seem to be in the wrong order, with the objects first. Read in that way, "
            f"{transposed.mean():.1%} of the images are named rightly, against {as_given.mean():.1%}. "
            "Save the scores as [images, states, objects], or name the pair of each column with `pairs`."
        )


def refuse_other_sorting(
    first_pairs: np.ndarray, states: np.ndarray, objects: np.ndarray, names: Sequence[Sequence[str]]
) -> None:
    """Raise if states or objects are clearly better named when their columns are read in another usual order.

    `names` has the states and the objects, which are sorted as text.
    """
    answered = first_pairs >= 0
    guesses = np.divmod(first_pairs[answered], len(names[1]))
    for kind, own, named, labels in zip(("states", "objects"), names, guesses, (states, objects), strict=True):
        orders = {
            "by number": sorted(own, key=_numbers_and_words),
            "whatever their case": sorted(own, key=str.casefold),
        }
        index_of = {name: index for index, name in enumerate(own)}
        for manner, order in orders.items():
            as_given = named == labels[answered]
            reordered = np.array([index_of[name] for name in order])[named] == labels[answered]
            if _clearly_better(reordered, as_given):
                raise PairspaceError(
                    f"its {kind} seem to be sorted {manner}. Read in that way, {reordered.mean():.1%} are named "
                    f"rightly, against {as_given.mean():.1%}. Save the scores with the {kind} sorted as text, as "
                    f"Python's `sorted` does: {some(own, 30)}."
                )


def _numbers_and_words(name: str) -> list[str | float]:
    """A key by which `size 2` comes before `size 10`."""
    pieces = re.split(r"((?:^-)?\d+(?:\.\d+)?)", name.casefold())  # text, number, text, ...
    return [float(piece) if place % 2 else piece for place, piece in enumerate(pieces)]


def _clearly_better(hits: np.ndarray, other_hits: np.ndarray) -> bool:
    """McNemar's test, on two [images] bool."""
    gain = int(hits.sum()) - int(other_hits.sum())
    return gain > _STANDARD_ERRORS * math.sqrt(np.sum(hits != other_hits))


def refuse_chance(first_pairs: np.ndarray, states: np.ndarray, objects: np.ndarray, shape: tuple[int, ...]) -> None:
    """Raise unless pairs, states or objects are named rightly more often than if the rows were shuffled."""
    answered = first_pairs >= 0
    if not answered.any():
        return
    pairs = first_pairs[answered]
    states = states[answered]
    objects = objects[answered]
    named_states, named_objects = np.divmod(pairs, shape[1])
    kinds = [(pairs, states * shape[1] + objects), (named_states, states), (named_objects, objects)]
    if not any(_beats_chance(named, labels) for named, labels in kinds):
        raise PairspaceError(
            "its scores are at chance, most likely because they are in another order than the labels. Rows must be "
            "in the order of the split's images, and states and objects in sorted order. If the order is right, save "
            "`states` and `objects` with the scores, in a .npz."
        )


def _beats_chance(named: np.ndarray, labels: np.ndarray) -> bool:
    images = len(labels)
    chance = np.bincount(labels, minlength=named.max() + 1)[named].mean() / images
    spread = math.sqrt(images * chance * (1 - chance))
    # One more hit is asked for, since a few lucky ones are many standard errors where chance is tiny.
    return bool(np.sum(named == labels) > images * chance + _STANDARD_ERRORS * spread + 1)
