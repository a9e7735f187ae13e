"""The state × object map of accuracy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from pairspace.data import Vocabulary
from pairspace.report.plots import new_figure

_NAMED = 30  # the most rows or columns that can each have a legible name
_CELL = 0.27  # inches
_MARKERS = {"seen": "s", "unseen": "o"}


@dataclass(frozen=True, eq=False)
class PairAccuracy:
    """One entry for each pair that has images."""

    vocabulary: Vocabulary
    pairs: np.ndarray
    counts: np.ndarray
    accuracy: np.ndarray
    is_seen: np.ndarray

    @property
    def states(self) -> np.ndarray:
        return self.pairs // len(self.vocabulary.objects)

    @property
    def objects(self) -> np.ndarray:
        return self.pairs % len(self.vocabulary.objects)


def accuracy_maps(tally: PairAccuracy) -> list[tuple[str, str, Figure]]:
    """A file name, a description and a figure: one map, or for a large vocabulary an overview and a close-up."""
    height, width = tally.vocabulary.shape
    if max(height, width) <= _NAMED:
        return [
            ("map", "Accuracy of each pair that has images", _named_map(tally, np.arange(height), np.arange(width)))
        ]
    states, objects = (_commonest_first(index, tally.counts) for index in (tally.states, tally.objects))
    return [
        (
            "map",
            "Accuracy of the pairs of the commonest states and objects",
            _named_map(tally, states[:_NAMED], objects[:_NAMED]),
        ),
        (
            "map-overview",
            "Accuracy of every pair that has images, larger for more images. The dashed box is the map above",
            _overview(tally, states, objects),
        ),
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
    left, below = 0.3 + 0.075 * max(map(len, row_names)), 0.3 + 0.06 * max(map(len, column_names))
    left = max(left, 0.06 * len(column_names[0]))
    wide, tall = _CELL * len(objects), _CELL * len(states)
    width, height = left + wide + 1.9, below + max(tall, 1.6) + 0.15
    figure = Figure((width, height))  # laid out by hand, so that a mark fills its cell exactly
    axes = figure.add_axes((left / width, below / height, wide / width, tall / height))
    rows, columns = _places(tally.states, states), _places(tally.objects, objects)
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
    _legend(figure, "upper right")
    return figure


def _overview(tally: PairAccuracy, states: np.ndarray, objects: np.ndarray) -> Figure:
    """Ranks are on a square-root scale, which gives most room to the corner where most pairs are."""
    figure = new_figure(10, 7)
    axes = figure.subplots()
    rows, columns = np.sqrt(_places(tally.states, states) + 1), np.sqrt(_places(tally.objects, objects) + 1)
    marks = _scatter(axes, tally, rows, columns, 8 + 50 * np.sqrt(tally.counts / tally.counts.max()))
    for axis, order, names in (
        (axes.yaxis, states, tally.vocabulary.states),
        (axes.xaxis, objects, tally.vocabulary.objects),
    ):
        ranks = np.unique((np.linspace(1, np.sqrt(len(order)), _NAMED) ** 2).round().astype(int))
        axis.set_ticks(np.sqrt(ranks), [f"{_short(names[order[rank - 1]])} ({rank})" for rank in ranks], size=7)
    axes.tick_params("x", rotation=90)
    right, bottom = (np.sqrt(min(len(order), _NAMED) + 0.5) for order in (objects, states))
    axes.plot([0.6, right, right], [bottom, bottom, 0.6], "--", color="black", lw=0.8)
    axes.set(xlim=(0.6, columns.max() + 0.4), ylim=(rows.max() + 0.4, 0.6))
    axes.set(
        xlabel=f"{len(objects)} objects, commonest first (rank)", ylabel=f"{len(states)} states, commonest first (rank)"
    )
    figure.colorbar(marks, ax=axes, label="Accuracy (%)", shrink=0.5)
    _legend(figure, "upper right")
    return figure


def _scatter(axes: Axes, tally: PairAccuracy, rows: np.ndarray, columns: np.ndarray, sizes: np.ndarray) -> Any:
    for kind, marker in _MARKERS.items():
        own = (tally.is_seen == (kind == "seen")) & (rows >= 0) & (columns >= 0)
        marks = axes.scatter(
            columns[own], rows[own], sizes[own], 100 * tally.accuracy[own], marker=marker, vmin=0, vmax=100, lw=0
        )
    return marks


def _legend(figure: Figure, place: Any) -> None:
    handles = [Line2D([], [], color="grey", marker=marker, ls="", ms=8) for marker in _MARKERS.values()]
    figure.legend(handles, list(_MARKERS), loc=place, handletextpad=0.1)


def _short(name: str) -> str:
    return name if len(name) <= 34 else f"{name[:33]}…"
