"""The state × object map of accuracy."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pairspace.data import Vocabulary
from pairspace.report.plots import new_figure, styled

_NAMED = 30  # the most rows or columns that can each have a legible name
_CELL = 0.27  # inches
_MARKERS = {"seen": "s", "unseen": "o"}


@dataclass(frozen=True, eq=False)
class PairAccuracy:
    """The accuracy of each pair that has images. Every array has an entry for each of those."""

    vocabulary: Vocabulary
    pairs: np.ndarray
    counts: np.ndarray  # of images
    by_seed: np.ndarray  # [seeds, pairs]
    is_seen: np.ndarray

    @classmethod
    def of(cls, vocabulary: Vocabulary, truth: np.ndarray, hits: np.ndarray, seen: np.ndarray) -> Self:
        """Tally [seeds, images] `hits` by each image's true pair. `seen` is [states, objects]."""
        pairs, pair_of_image, counts = np.unique(truth, return_inverse=True, return_counts=True)
        by_seed = np.array([np.bincount(pair_of_image, seed_hits) / counts for seed_hits in hits])
        return cls(vocabulary, pairs, counts, by_seed, seen.take(pairs))

    @property
    def accuracy(self) -> np.ndarray:
        return self.by_seed.mean(axis=0)

    @property
    def states(self) -> np.ndarray:
        return self.pairs // len(self.vocabulary.objects)

    @property
    def objects(self) -> np.ndarray:
        return self.pairs % len(self.vocabulary.objects)


class Map(NamedTuple):
    name: str  # of its files
    description: str
    figure: Figure


@styled
def accuracy_maps(tally: PairAccuracy) -> list[Map]:
    """One map, or for a large vocabulary a close-up and an overview."""
    height, width = tally.vocabulary.shape
    if max(height, width) <= _NAMED:
        whole = _named_map(tally, np.arange(height), np.arange(width))
        return [Map("map", "Accuracy of each pair that has images", whole)]
    states = _commonest_first(tally.states, tally.counts)
    objects = _commonest_first(tally.objects, tally.counts)
    close_up = _named_map(tally, states[:_NAMED], objects[:_NAMED])
    description = "Accuracy of every pair that has images, larger for more images. The dashed box is the map above"
    return [
        Map("map", "Accuracy of the pairs of the commonest states and objects", close_up),
        Map("map-overview", description, _overview(tally, states, objects)),
    ]


def _commonest_first(indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    totals = np.bincount(indices, counts)
    return np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]


def _places(indices: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Where each index stands in `order`, or −1."""
    places = np.full(max(indices.max(), order.max()) + 1, -1)
    places[order] = np.arange(len(order))
    return places[indices]


def _named_map(tally: PairAccuracy, states: np.ndarray, objects: np.ndarray) -> Figure:
    row_names = [_short(tally.vocabulary.states[index]) for index in states]
    column_names = [_short(tally.vocabulary.objects[index]) for index in objects]
    # In inches: the margins for the names, the grid, and the whole figure with its colour bar and legend.
    left = max(0.3 + 0.075 * max(map(len, row_names)), 0.06 * len(column_names[0]))
    below = 0.3 + 0.06 * max(map(len, column_names))
    wide = _CELL * len(objects)
    tall = _CELL * len(states)
    width = left + wide + 1.9
    height = below + max(tall, 1.6) + 0.15
    figure = Figure((width, height))  # laid out by hand, so that a mark fills its cell exactly
    axes = figure.add_axes((left / width, below / height, wide / width, tall / height))
    rows = _places(tally.states, states)
    columns = _places(tally.objects, objects)
    marks = _scatter(axes, tally, rows, columns, np.full(len(rows), (0.9 * _CELL * 72) ** 2))
    for row, column, accuracy in zip(rows, columns, tally.accuracy, strict=True):
        if row >= 0 and column >= 0:
            colour = "white" if accuracy < 0.55 else "black"
            axes.text(column, row, f"{100 * accuracy:.0f}", ha="center", va="center_baseline", size=7, color=colour)
    axes.set_yticks(range(len(states)), row_names)
    axes.set_xticks(range(len(objects)), column_names, rotation=50, ha="right", rotation_mode="anchor")
    axes.set(xlim=(-0.5, len(objects) - 0.5), ylim=(len(states) - 0.5, -0.5))
    bar = figure.add_axes(((left + wide + 0.2) / width, below / height, 0.14 / width, min(max(tall, 1.6), 3) / height))
    figure.colorbar(marks, cax=bar, label="Accuracy (%)")
    _legend(figure)
    return figure


def _overview(tally: PairAccuracy, states: np.ndarray, objects: np.ndarray) -> Figure:
    """A map of all pairs, by rank. The square-root scale gives most room to the corner where most pairs are."""
    figure = new_figure(10, 7)
    axes = figure.subplots()
    rows = np.sqrt(_places(tally.states, states) + 1)
    columns = np.sqrt(_places(tally.objects, objects) + 1)
    marks = _scatter(axes, tally, rows, columns, 8 + 50 * np.sqrt(tally.counts / tally.counts.max()))
    for axis, order, names in (
        (axes.yaxis, states, tally.vocabulary.states),
        (axes.xaxis, objects, tally.vocabulary.objects),
    ):
        ranks = np.unique((np.linspace(1, np.sqrt(len(order)), _NAMED) ** 2).round().astype(int))
        axis.set_ticks(np.sqrt(ranks), [f"{_short(names[order[rank - 1]])} ({rank})" for rank in ranks], size=7)
    axes.tick_params("x", rotation=90)
    right = np.sqrt(min(len(objects), _NAMED) + 0.5)
    bottom = np.sqrt(min(len(states), _NAMED) + 0.5)
    axes.plot([0.6, right, right], [bottom, bottom, 0.6], "--", color="black", lw=0.8)
    axes.set(xlim=(0.6, columns.max() + 0.4), ylim=(rows.max() + 0.4, 0.6))
    axes.set(
        xlabel=f"{len(objects)} objects, commonest first (rank)", ylabel=f"{len(states)} states, commonest first (rank)"
    )
    figure.colorbar(marks, ax=axes, label="Accuracy (%)", shrink=0.5)
    _legend(figure)
    return figure


def _scatter(
    axes: Axes, tally: PairAccuracy, rows: np.ndarray, columns: np.ndarray, sizes: np.ndarray
) -> PathCollection:
    """Draw a mark for each pair that has a row and a column, and return some marks for a colour bar."""
    for kind, marker in _MARKERS.items():
        drawn = (tally.is_seen == (kind == "seen")) & (rows >= 0) & (columns >= 0)
        marks = axes.scatter(
            columns[drawn],
            rows[drawn],
            sizes[drawn],
            100 * tally.accuracy[drawn],
            marker=marker,
            vmin=0,
            vmax=100,
            lw=0,
        )
    return marks


def _legend(figure: Figure) -> None:
    handles = [Line2D([], [], color="grey", marker=marker, ls="", ms=8) for marker in _MARKERS.values()]
    figure.legend(handles, list(_MARKERS), loc="upper right", handletextpad=0.1)


def _short(name: str) -> str:
    return name if len(name) <= 34 else f"{name[:33]}…"
