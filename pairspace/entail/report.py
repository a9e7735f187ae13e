"""Tables and a plot of verdicts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from pairspace.entail.claims import LABELS, UNLABELLED, Claim
from pairspace.entail.metrics import Verdicts, trivial_scores
from pairspace.entail.run import Judgement
from pairspace.report.document import Cell, Percent, Plot, Section, Table
from pairspace.report.plots import COLOURS, STYLE, new_figure
from pairspace.report.writer import require_report_folder, write_files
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
    rows: list[dict[str, Cell]] = [
        {"Verdicts": name}
        | {title: Percent([each[key] for each in own], 2) for key, title in _TITLES.items() if own[0][key] is not None}
        for name, own in seeds.items()
    ]
    return Table("entailment", f"{caption} In percent. A claim's label is that of its falsest element.", rows)


def judgement_table(judgement: Judgement) -> Table:
    caption = ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in judgement.conditions().items())
    caption = " ".join([f"Entailment: {caption}.", *judgement.warnings])
    return scores_table(caption, {name: [own] for name, own in judgement.scores().items()})


def claims_tables(claims: Sequence[Claim]) -> list[Table]:
    """What a file of claims holds, and what answers that use no model would score on it."""
    labels = {"Claims": [claim.label for claim in claims], "Nodes": [], "Tuples": []}
    for claim in claims:
        for element, truth in zip(claim.elements, claim.truths, strict=True):
            labels["Nodes" if len(element.words) == 1 else "Tuples"].append(truth)
    titles = [*map(str.capitalize, LABELS), "Unlabelled"]
    rows: list[dict[str, Cell]] = [
        {"": kind} | {title: own.count(label) for label, title in enumerate(titles)} for kind, own in labels.items()
    ]
    counts = Table("claims", f"{len(claims):,} claims on {len({claim.image for claim in claims}):,} photos.", rows)
    return [counts, scores_table("With no model.", {name: [own] for name, own in trivial_scores(claims).items()})]


def write_report(judgement: Judgement, out: PathLike) -> Path:
    folder, claims = Path(out), judgement.claims
    require_report_folder(folder)
    with matplotlib.rc_context(STYLE):
        figure = _labels_by_claim(claims, {"Predicted": judgement.verdicts, "True": [claim.truths for claim in claims]})
        plot = Plot("elements", f"Element labels by the claim's true label, {judgement.split} split.", figure)
        write_files(
            folder,
            f"pairspace entail: {judgement.run.path.name}",
            [Section("Results", [judgement_table(judgement), plot])],
        )
    return folder / "report.html"


def _labels_by_claim(claims: Sequence[Claim], panels: Mapping[str, Verdicts]) -> Figure:
    counts = {title: np.zeros((len(LABELS), UNLABELLED + 1)) for title in panels}  # [claim label, element label]
    for title, verdicts in panels.items():
        for claim, own in zip(claims, verdicts, strict=True):
            np.add.at(counts[title][claim.label], list(own), 1)
    counts = {title: each[:, :UNLABELLED] for title, each in counts.items() if each[:, :UNLABELLED].any()}
    figure = new_figure(3.2 * len(counts) + 1.2, 3.2)
    for axes, (title, each) in zip(
        figure.subplots(1, len(counts), sharey=True, squeeze=False)[0], counts.items(), strict=True
    ):
        shown = np.flatnonzero(each.sum(1))
        shares = 100 * each[shown] / each[shown].sum(1, keepdims=True)
        for label, (name, colour) in enumerate(zip(LABELS, _COLOURS, strict=True)):
            bars = axes.bar(
                [LABELS[row] for row in shown],
                shares[:, label],
                bottom=shares[:, :label].sum(1),
                color=colour,
                label=name,
            )
            axes.bar_label(
                bars,
                [f"{share:.0f}" * bool(share >= 5) for share in shares[:, label]],
                label_type="center",
                color="white",
            )
        axes.set(title=title, xlabel="Claim label", ylabel="Elements (%)", ylim=(0, 100))
        axes.label_outer()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title="Element label")
    return figure
