"""Line plots. They use no pyplot state, so they are safe inside a user's own script or notebook."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pairspace.eval import Point, Result
from pairspace.eval.curves import Curve
from pairspace.report.document import TITLES

if TYPE_CHECKING:
    from pairspace.runs.answers import Bin

# Okabe and Ito's colours, which colour-blind readers can tell apart
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
STYLE: Any = {
    "text.parse_math": False,  # a $ in a label is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}


class Scan(NamedTuple):
    thresholds: list[float]
    removed: list[Any]  # the share of pairs that each threshold removes
    scores: dict[str, np.ndarray]  # head -> [thresholds, seeds]


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


def seen_unseen_curves(results: Mapping[str, tuple[Result, Point]]) -> Figure:
    figure = new_figure(4.8, 3.9)
    axes = figure.subplots()
    for index, (label, (result, chosen)) in enumerate(results.items()):
        colour, exact, sampled = _colour(index), result.exact, result.published
        axes.plot(100 * exact.unseen, 100 * exact.seen, color=colour, lw=1.2, label=f"{label}, bias {chosen.bias:.3g}")
        axes.plot(100 * sampled.unseen, 100 * sampled.seen, ".", color=colour, ms=4, clip_on=False)
        axes.plot(
            100 * chosen.unseen, 100 * chosen.seen, "*", color=colour, ms=13, mec="white", zorder=3, clip_on=False
        )
    axes.set(xlabel="Unseen accuracy (%)", ylabel="Seen accuracy (%)", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower left")
    return figure


def curves_by_method(methods: Mapping[str, Sequence[Curve]]) -> Figure:
    figure = new_figure(4.8, 3.9)
    axes, lines = figure.subplots(), {}
    for index, (method, curves) in enumerate(methods.items()):
        for curve in curves:
            (lines[method],) = axes.plot(100 * curve.unseen, 100 * curve.seen, color=_colour(index), lw=1, alpha=0.8)
    axes.set(xlabel="Unseen accuracy (%)", ylabel="Seen accuracy (%)", xlim=(0, None), ylim=(0, None))
    axes.legend(lines.values(), lines, loc="lower left")
    return figure


def learning_curves(
    histories: Mapping[str, Sequence[tuple[Sequence[Mapping[str, float]], int]]], criterion: str
) -> Figure:
    """`histories` maps a label to each seed's history and kept epoch."""
    longest = max(map(len, histories))
    columns = 5 if longest < 16 else 2 if longest < 48 else 1
    lines = sum(len(textwrap.wrap(label, 110)) for label in histories)
    figure = new_figure(8, 3.1 + 0.19 * -(-lines // columns))
    losses, scores = figure.subplots(1, 2)
    for index, (label, seeds) in enumerate(histories.items()):
        for number, (history, kept) in enumerate(seeds):
            line: dict[str, Any] = {"color": _colour(index), "lw": 1, "alpha": 0.8}
            loss = {entry["epoch"]: entry["loss"] for entry in history if "loss" in entry}  # epoch 0 has none
            score = {entry["epoch"]: 100 * entry[criterion] for entry in history}
            named = {"label": textwrap.fill(label, 110)} if number == 0 else {}
            losses.plot([*loss], [*loss.values()], marker="." * (len(loss) == 1), **line | named)
            scores.plot([*score], [*score.values()], **line)
            scores.plot(kept, score[kept], "o", color=_colour(index), ms=5, mec="white", zorder=3)
    for axes, name in ((losses, "Training loss"), (scores, f"Validation {TITLES[criterion]} (%)")):
        axes.set(xlabel="Epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=columns)
    return figure


def against_setting(
    scores: Mapping[str, Mapping[str, Sequence[float]]], setting: str, figure_name: str, ordered: bool
) -> Figure:
    """`scores` maps a split to each value of the setting to each seed's score. Ordered values are joined."""
    figure = new_figure(max(4.8, 0.9 * max(map(len, scores.values()))), 3.2)
    axes = figure.subplots()
    for index, (split, by_value) in enumerate(scores.items()):
        places = np.arange(len(by_value)) + 0.16 * (index - (len(scores) - 1) / 2)
        means, spreads = zip(*(_mean_and_sd(np.array(seeds)) for seeds in by_value.values()), strict=True)
        line = "-" if ordered else ""
        axes.errorbar(places, means, spreads, color=_colour(index), marker="o", ms=4, capsize=3, ls=line, label=split)
        for place, seeds in zip(places, by_value.values(), strict=True):
            axes.plot([place + 0.06] * len(seeds), 100 * np.array(seeds), ".", color=_colour(index), ms=3, alpha=0.5)
        axes.set_xticks(range(len(by_value)), [textwrap.fill(value, 13) for value in by_value])
    axes.set(xlabel=setting, ylabel=f"{figure_name} (%)")
    axes.legend()
    return figure


def against_threshold(scans: Mapping[str, Scan], figure_name: str) -> Figure:
    figure = new_figure(0.8 + 4 * len(scans), 4.2)
    grid = figure.subplots(2, len(scans), sharex="col", sharey="row", squeeze=False, height_ratios=(3, 1))
    for (above, below), (source, scan) in zip(grid.T, scans.items(), strict=True):
        for index, (head, scores) in enumerate(scan.scores.items()):
            (mean, spread), best = _mean_and_sd(scores), np.argmax(scores.mean(axis=1))
            above.plot(scan.thresholds, mean, color=_colour(index), label=head)
            above.fill_between(scan.thresholds, mean - spread, mean + spread, color=_colour(index), alpha=0.2, lw=0)
            above.plot(scan.thresholds[best], mean[best], "*", color=_colour(index), ms=13, mec="white")
        above.set_title(source)
        below.plot(scan.thresholds, 100 * np.array(scan.removed), color=COLOURS[-1])
        below.set_xlabel("Threshold")
    grid[0, 0].set_ylabel(f"Validation {figure_name} (%)")
    grid[1, 0].set_ylabel("Removed (%)")
    grid[0, 0].legend()
    return figure


def trade_off(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Each curve is the shares accepted and rejected at rising thresholds, and last of all at zero."""
    figure = new_figure(4.8, 4.2)
    axes, lines = figure.subplots(), []
    for index, (accepted, rejected) in enumerate(curves.values()):
        lines += axes.plot(100 * accepted[:-1], 100 * rejected[:-1], color=_colour(index), lw=1.2)
        axes.plot(100 * accepted[-1], 100 * rejected[-1], "o", color=_colour(index), mec="white", ms=8, zorder=3)
    axes.plot([0, 100], [100, 0], ":", color=COLOURS[-1], lw=1)
    axes.set(xlabel="Real pairs accepted (%)", ylabel="Other pairs rejected (%)")
    axes.legend(lines, list(curves), loc="lower left")
    return figure


def reliability(bins: Sequence["Bin"]) -> Figure:
    figure = new_figure(4.8, 4.8)
    above, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    chances = 100 * np.array([each.probability for each in bins])
    right, low, high, photos = np.array([each.accuracy for each in bins]).T
    above.plot([0, 100], [0, 100], ":", color=COLOURS[-1], lw=1)
    spans = 100 * np.stack([right - low, high - right])
    above.errorbar(chances, 100 * right, spans, color=COLOURS[0], marker="o", ms=4, lw=1.2, elinewidth=0.7)
    above.set(ylabel="Right (%)", xlim=(0, 102), ylim=(0, 102))
    bars = below.bar(np.minimum(chances // 10, 9) * 10 + 5, photos, 9, color=COLOURS[-1])
    below.bar_label(bars, fmt="{:,.0f}", size=7)
    below.set(xlabel="Probability of the first answer (%)", ylabel="Photos", yticks=[], ylim=(0, 1.3 * photos.max()))
    return figure


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _mean_and_sd(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """In percent, over the last axis."""
    return 100 * values.mean(axis=-1), 100 * values.std(axis=-1, ddof=int(values.shape[-1] > 1))
