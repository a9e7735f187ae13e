"""Tables and a plot of verdicts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pairspace.entail.claims import LABELS, UNLABELLED, Claim
from pairspace.entail.metrics import Verdicts, trivial_scores
from pairspace.entail.run import Judgement
from pairspace.report.document import Cell, Percent, Plot, Section, Table
from pairspace.report.plots import COLOURS, new_figure, styled
from pairspace.report.writer import require_report_folder, write_sections
from pairspace.storage.files import PathLike

_TITLES = {
    "element_accuracy": "Element accuracy",
    "recall": "Mean recall",
    **{f"recall_{name}": name.capitalize() for name in LABELS},
    "claim_accuracy": "Claim accuracy",
    "structural_accuracy": "Structural",
}
_COLOURS = (COLOURS[0], COLOURS[7], COLOURS[1])


def scores_table(caption: str, seeds: Mapping[str, Sequence[dict[str, Any]]]) -> Table:
    """A row for each way of answering, given its `score` under each seed."""
    rows = []
    for name, scores in seeds.items():
        row: dict[str, Cell] = {"Verdicts": name}
        for key, title in _TITLES.items():
            if scores[0][key] is not None:
                row[title] = Percent([seed[key] for seed in scores], 2)
        rows.append(row)
    return Table("entailment", f"{caption} In percent. A claim's label is that of its falsest element.", rows)


def judgement_table(judgement: Judgement) -> Table:
    """A run's scores, beside those of the answers that need no elements."""
    conditions = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in judgement.conditions().items())
    caption = " ".join([f"Entailment: {conditions}.", *judgement.warnings])
    return scores_table(caption, {name: [scores] for name, scores in judgement.scores().items()})


def claims_tables(claims: Sequence[Claim]) -> list[Table]:
    """What a file of claims holds, and what answers that use no model would score on it."""
    labels = {"Claims": [claim.label for claim in claims], "Nodes": [], "Tuples": []}
    for claim in claims:
        for element, truth in zip(claim.elements, claim.truths, strict=True):
            labels["Nodes" if len(element.words) == 1 else "Tuples"].append(truth)
    titles = [*map(str.capitalize, LABELS), "Unlabelled"]
    rows: list[dict[str, Cell]] = []
    for kind, found in labels.items():
        rows.append({"": kind} | {title: found.count(label) for label, title in enumerate(titles)})
    photos = len({claim.image for claim in claims})
    counts = Table("claims", f"{len(claims):,} claims on {photos:,} photos.", rows)
    trivial = {name: [scores] for name, scores in trivial_scores(claims).items()}
    return [counts, scores_table("With no model.", trivial)]


def write_report(judgement: Judgement, out: PathLike) -> Path:
    """Write a judgement's table and plot in every format, and return the path of the page."""
    folder = Path(out)
    require_report_folder(folder)
    truths = [claim.truths for claim in judgement.claims]
    figure = _labels_by_claim(judgement.claims, {"Predicted": judgement.verdicts, "True": truths})
    plot = Plot("elements", f"Element labels by the claim's true label, {judgement.split} split.", figure)
    sections = [Section("Results", [judgement_table(judgement), plot])]
    return write_sections(folder, f"pairspace entail: {judgement.run.path.name}", sections)


@styled
def _labels_by_claim(claims: Sequence[Claim], panels: Mapping[str, Verdicts]) -> Figure:
    """How elements are labelled under each label of their claim. A panel with no labelled element is left out."""
    tallies = {}
    for title, verdicts in panels.items():
        counts = np.zeros((len(LABELS), UNLABELLED + 1))  # [claim label, element label]
        for claim, element_labels in zip(claims, verdicts, strict=True):
            np.add.at(counts[claim.label], list(element_labels), 1)
        if counts[:, :UNLABELLED].any():
            tallies[title] = counts[:, :UNLABELLED]
    figure = new_figure(3.2 * len(tallies) + 1.2, 3.2)
    row = figure.subplots(1, len(tallies), sharey=True, squeeze=False)[0]
    for axes, (title, tally) in zip(row, tallies.items(), strict=True):
        _stacked_bars(axes, tally)
        axes.set(title=title, xlabel="Claim label", ylabel="Elements (%)", ylim=(0, 100))
        axes.label_outer()
    figure.legend(*row[-1].get_legend_handles_labels(), loc="outside right center", title="Element label")
    return figure


def _stacked_bars(axes: Axes, counts: np.ndarray) -> None:
    """Draw a bar for each label of a claim, divided by its elements' labels. `counts` is [claim, element]."""
    shown = np.flatnonzero(counts.sum(1))
    names = [LABELS[label] for label in shown]
    shares = 100 * counts[shown] / counts[shown].sum(1, keepdims=True)
    for label, (name, colour) in enumerate(zip(LABELS, _COLOURS, strict=True)):
        bars = axes.bar(names, shares[:, label], bottom=shares[:, :label].sum(1), color=colour, label=name)
        texts = [f"{share:.0f}" if share >= 5 else "" for share in shares[:, label]]  # a thinner bar has no room
        axes.bar_label(bars, texts, label_type="center", color="white")
