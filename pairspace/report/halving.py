"""The settings of a sweep that halving stopped."""

from collections import defaultdict

from pairspace.report.document import TITLES, Cell, Percent, Table
from pairspace.report.groups import distinguishing_values
from pairspace.runs.sweep_folder import Stopped, Sweep


def stopped_table(sweep: Sweep, name: str = "stopped") -> Table:
    values = distinguishing_values([*(each.run for each in sweep.stopped), *sweep.runs])
    settings: dict[tuple[tuple[str, str], ...], list[Stopped]] = defaultdict(list)
    for each, own in zip(sweep.stopped, values, strict=False):
        settings[tuple(own.items())].append(each)
    figure = TITLES[sweep.stopped[0].figure]
    rows: list[dict[str, Cell]] = [
        {
            **dict(own),
            "Stopped after epoch": runs[0].epoch,
            f"Best {figure} by then": Percent([each.best for each in runs]),
        }
        for own, runs in settings.items()
    ]
    winners = dict.fromkeys(", ".join(map("=".join, own.items())) for own in values[len(sweep.stopped) :])
    caption = (
        f"Settings of {sweep.path.resolve().name} that halving stopped, with their validation {figure} in percent. "
        "These figures cannot be compared with those of runs that were trained in full: "
        f"{'; '.join(winners)}."
    )
    return Table(name, caption, rows)
