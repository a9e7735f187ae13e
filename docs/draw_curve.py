"""Draws the picture in concepts.md from a run's test split: python -m docs.draw_curve RUN"""

import sys
from pathlib import Path

import matplotlib

from pairspace.report.plots import COLOURS, STYLE, new_figure
from pairspace.runs import evaluate_run

if __name__ == "__main__":
    result = evaluate_run(sys.argv[1]).result
    unseen, seen, best = 100 * result.exact.unseen, 100 * result.exact.seen, result.at(result.best_hm_bias)
    marks = {"Seen": (0, seen.max()), "HM": (100 * best.unseen, 100 * best.seen), "Unseen": (unseen.max(), 0)}
    with matplotlib.rc_context(STYLE | {"font.size": 11}):
        axes = (figure := new_figure(4.8, 3.9)).subplots()
        axes.fill_between(unseen, seen, color=COLOURS[0], alpha=0.15)
        axes.plot(unseen, seen, color=COLOURS[0])
        for name, point in marks.items():
            axes.plot(*point, "o", color=COLOURS[1], clip_on=False, zorder=3)
            axes.annotate(name, point, (7, 7), textcoords="offset points", color=COLOURS[1], weight="bold")
        axes.text(0.4 * unseen.max(), 0.35 * seen.max(), "AUC", color=COLOURS[0], weight="bold", ha="center")
        start, end = ((x * unseen.max(), y * seen.max()) for x, y in ((0.9, 0.75), (1.08, 0.3)))
        axes.annotate("A larger bias", end, start, arrowprops={"arrowstyle": "->", "color": "grey"}, color="grey")
        axes.set(xlabel="Accuracy on unseen photos (%)", ylabel="Accuracy on seen photos (%)")
        axes.set(xlim=(0, 1.25 * unseen.max()), ylim=(0, 1.15 * seen.max()))
        figure.savefig(Path(__file__).with_name("images") / "curve.png", dpi=160)
