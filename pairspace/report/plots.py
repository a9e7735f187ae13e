"""Line plots. They use no pyplot state, so they are safe inside a user's own script or notebook."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pairspace.eval import Point, Result
from pairspace.eval.curves import Curve
from pairspace.report.document import TITLES

if TYPE_CHECKING:
    from pairspace.runs.accuracy import Bin
    from pairspace.runs.coverage import Cut
    from pairspace.runs.scorer import ThresholdScan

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
styled = matplotlib.rc_context(STYLE)  # decorates whatever draws a figure or saves one

History = Sequence[Mapping[str, float]]  # the figures of each epoch


def new_figure(width: float, height: float) -> Figure:
    return Figure((width, height), layout="constrained")


@styled
def seen_unseen_curves(results: Mapping[str, tuple[Result, Point]]) -> Figure:
    """For each label, its exact curve, the published protocol's samples, and a star at the chosen bias."""
    figure = new_figure(4.8, 3.9)
    axes = figure.subplots()
    for index, (label, (result, chosen)) in enumerate(results.items()):
        colour = _colour(index)
        legend = f"{label}, bias {chosen.bias:.3g}"
        axes.plot(*_percent(result.exact), color=colour, lw=1.2, label=legend)
        axes.plot(*_percent(result.published), ".", color=colour, ms=4, clip_on=False)
        axes.plot(*_percent(chosen), "*", color=colour, ms=13, mec="white", zorder=3, clip_on=False)
    axes.set(xlabel="Unseen accuracy (%)", ylabel="Seen accuracy (%)", xlim=(0, None), ylim=(0, None))
    axes.legend(loc="lower left")
    return figure


@styled
def curves_by_method(methods: Mapping[str, Sequence[Curve]]) -> Figure:
    """Each seed's curve, with a colour for each method."""
    figure = new_figure(4.8, 3.9)
    axes = figure.subplots()
    lines = {}
    for index, (method, curves) in enumerate(methods.items()):
        for curve in curves:
            lines[method] = axes.plot(*_percent(curve), color=_colour(index), lw=1, alpha=0.8)[0]
    axes.set(xlabel="Unseen accuracy (%)", ylabel="Seen accuracy (%)", xlim=(0, None), ylim=(0, None))
    axes.legend(lines.values(), lines.keys(), loc="lower left")
    return figure


@styled
def learning_curves(histories: Mapping[str, Sequence[tuple[History, int]]], criterion: str) -> Figure:
    """The loss and a validation figure by epoch. `histories` maps a label to each seed's history and kept epoch."""
    longest = max(map(len, histories))
    if longest < 16:
        legend_columns = 5
    elif longest < 48:
        legend_columns = 2
    else:
        legend_columns = 1
    legend_lines = sum(len(textwrap.wrap(label, 110)) for label in histories)
    figure = new_figure(8, 3.1 + 0.19 * math.ceil(legend_lines / legend_columns))
    loss_axes, score_axes = figure.subplots(1, 2)
    for index, (label, seeds) in enumerate(histories.items()):
        line: dict[str, Any] = {"color": _colour(index), "lw": 1, "alpha": 0.8}
        for number, (history, kept) in enumerate(seeds):
            losses = {entry["epoch"]: entry["loss"] for entry in history if "loss" in entry}  # epoch 0 has none
            scores = {entry["epoch"]: 100 * entry[criterion] for entry in history}
            legend = textwrap.fill(label, 110) if number == 0 else None
            marker = "." if len(losses) == 1 else ""  # one point makes no line
            loss_axes.plot(list(losses), list(losses.values()), marker=marker, label=legend, **line)
            score_axes.plot(list(scores), list(scores.values()), **line)
            score_axes.plot(kept, scores[kept], "o", color=_colour(index), ms=5, mec="white", zorder=3)
    for axes, name in ((loss_axes, "Training loss"), (score_axes, f"Validation {TITLES[criterion]} (%)")):
        axes.set(xlabel="Epoch", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside lower center", ncols=legend_columns)
    return figure


@styled
def against_setting(
    scores: Mapping[str, Mapping[str, Sequence[float]]], setting: str, figure_name: str, ordered: bool
) -> Figure:
    """A figure against a setting. `scores` is by split, then by value, then by seed. Ordered values are joined."""
    figure = new_figure(max(4.8, 0.9 * max(map(len, scores.values()))), 3.2)
    axes = figure.subplots()
    line = "-" if ordered else ""
    for index, (split, by_value) in enumerate(scores.items()):
        colour = _colour(index)
        places = np.arange(len(by_value)) + 0.16 * (index - (len(scores) - 1) / 2)  # splits stand side by side
        means, spreads = np.array([_mean_and_sd(np.array(seeds)) for seeds in by_value.values()]).T
        axes.errorbar(places, means, spreads, color=colour, marker="o", ms=4, capsize=3, ls=line, label=split)
        for place, seeds in zip(places, by_value.values(), strict=True):
            axes.plot([place + 0.06] * len(seeds), 100 * np.array(seeds), ".", color=colour, ms=3, alpha=0.5)
        axes.set_xticks(range(len(by_value)), [textwrap.fill(value, 13) for value in by_value])
    axes.set(xlabel=setting, ylabel=f"{figure_name} (%)")
    axes.legend()
    return figure


@styled
def against_threshold(scans: Mapping[str, Mapping[str, "ThresholdScan"]], figure_name: str) -> Figure:
    """A figure, and the share of pairs removed, against the threshold. `scans` is by source, then by head."""
    figure = new_figure(0.8 + 4 * len(scans), 4.2)
    grid = figure.subplots(2, len(scans), sharex="col", sharey="row", squeeze=False, height_ratios=(3, 1))
    for (above, below), (source, by_head) in zip(grid.T, scans.items(), strict=True):
        first = next(iter(by_head.values()))  # every head has the same masks
        thresholds = [mask.threshold for mask in first.masks]
        for index, (head, scan) in enumerate(by_head.items()):
            colour = _colour(index)
            mean, spread = _mean_and_sd(scan.scores)
            above.plot(thresholds, mean, color=colour, label=head)
            above.fill_between(thresholds, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0)
            above.plot(thresholds[scan.best], mean[scan.best], "*", color=colour, ms=13, mec="white")
        above.set_title(source)
        below.plot(thresholds, 100 * first.removed, color=COLOURS[-1])
        below.set_xlabel("Threshold")
    grid[0, 0].set_ylabel(f"Validation {figure_name} (%)")
    grid[1, 0].set_ylabel("Removed (%)")
    grid[0, 0].legend()
    return figure


@styled
def trade_off(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Figure:
    """Pairs rejected against pairs accepted. Each curve has its shares at rising thresholds, and lastly at zero."""
    figure = new_figure(4.8, 4.2)
    axes = figure.subplots()
    lines = []
    for index, (accepted, rejected) in enumerate(curves.values()):
        lines += axes.plot(100 * accepted[:-1], 100 * rejected[:-1], color=_colour(index), lw=1.2)
        axes.plot(100 * accepted[-1], 100 * rejected[-1], "o", color=_colour(index), mec="white", ms=8, zorder=3)
    axes.plot([0, 100], [100, 0], ":", color=COLOURS[-1], lw=1)
    axes.set(xlabel="Real pairs accepted (%)", ylabel="Other pairs rejected (%)")
    axes.legend(lines, list(curves), loc="lower left")
    return figure


@styled
def reliability(bins: Sequence["Bin"]) -> Figure:
    """Accuracy against the probability of the first answer, above the number of photos in each bin."""
    figure = new_figure(4.8, 4.8)
    above, below = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    chances = 100 * np.array([probability for probability, _ in bins])
    right, low, high, photos = np.array([accuracy for _, accuracy in bins]).T
    above.plot([0, 100], [0, 100], ":", color=COLOURS[-1], lw=1)
    spans = 100 * np.stack([right - low, high - right])
    above.errorbar(chances, 100 * right, spans, color=COLOURS[0], marker="o", ms=4, lw=1.2, elinewidth=0.7)
    above.set(ylabel="Right (%)", xlim=(0, 102), ylim=(0, 102))
    centres = np.minimum(chances // 10, 9) * 10 + 5
    bars = below.bar(centres, photos, 9, color=COLOURS[-1])
    below.bar_label(bars, fmt="{:,.0f}", size=7)
    below.set(xlabel="Probability of the first answer (%)", ylabel="Photos", yticks=[], ylim=(0, 1.3 * photos.max()))
    return figure


@styled
def coverage(cuts: Sequence["Cut"]) -> Figure:
    """Accuracy against the share of photos that are answered, with its interval."""
    figure = new_figure(4.8, 3.2)
    axes = figure.subplots()
    answered = [100 * cut.coverage for cut in cuts]
    right, low, high, _ = 100 * np.array([cut.accuracy for cut in cuts]).T
    axes.plot(answered, right, color=COLOURS[0], lw=1.4, clip_on=False)
    axes.fill_between(answered, low, high, color=COLOURS[0], alpha=0.2, lw=0)
    least = max(0, min(low[0], right.min()) - 5)
    axes.set(xlabel="Photos answered (%)", ylabel="Right, of those (%)", xlim=(0, 100), ylim=(least, 100))
    return figure


@styled
def against_photos(photos: Sequence[int], accuracies: Mapping[str, Sequence[float]]) -> Figure:
    """Each kind's accuracy against the number of photos that were learnt from."""
    figure = new_figure(4.8, 3.2)
    axes = figure.subplots()
    for index, (kind, values) in enumerate(accuracies.items()):
        axes.plot(photos, 100 * np.array(values), "o-", color=_colour(index), ms=4, lw=1.2, label=f"the {kind}")
    axes.set(xscale="log", xlabel="Photos learnt from", ylabel="Named rightly (%)")
    axes.set_xticks(photos, [f"{count:,}" for count in photos])
    axes.minorticks_off()
    axes.legend()
    return figure


@styled
def confusion_matrix(counts: np.ndarray, totals: np.ndarray, names: Sequence[str]) -> Figure:
    """[labelled, named] counts of photos, each shaded by its share of its label's `totals`."""
    labels = [name if len(name) <= 22 else f"{name[:21]}…" for name in names]
    side = 1.6 + 0.26 * len(names)
    figure = new_figure(side + 0.4, side)
    axes = figure.subplots()
    shares = counts / totals.clip(min=1)[:, None]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        colour = "white" if shares[row, column] > 0.55 else "black"
        text = str(count) if count < 1000 else f"{count / 1000:.0f}k"
        axes.text(column, row, text, ha="center", va="center", size=7, color=colour)
    axes.set_xticks(range(len(names)), labels, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(names)), labels)
    axes.set(xlabel="Named", ylabel="Labelled")
    axes.grid(False)
    return figure


def _colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def _percent(rates: Curve | Point) -> tuple[Any, Any]:
    """Unseen and seen accuracy in percent, as the x and y of a plot."""
    return 100 * rates.unseen, 100 * rates.seen


def _mean_and_sd(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the sample sd over the last axis, in percent. One value has an sd of 0."""
    ddof = 1 if values.shape[-1] > 1 else 0
    return 100 * values.mean(axis=-1), 100 * values.std(axis=-1, ddof=ddof)
