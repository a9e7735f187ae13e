"""The cells, tables and notes that show evaluations, of runs and of files alike. This needs no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from pairspace.errors import counted
from pairspace.eval.result import PerClass
from pairspace.report.document import TITLES, Cell, Note, Percent, Table
from pairspace.report.formats import blocks_text, table_text, wrap
from pairspace.runs.evaluation import SPLIT_NAMES, Evaluation, caption_of

INTERVAL = "95% paired bootstrap interval, from 1,000 resamples of seeds and images"


def figure_cells(seeds: Sequence[Mapping[str, float]]) -> dict[str, Cell]:
    """A cell for each figure, over the seeds. An AUC under 10 gets a second decimal, as C-GQA's need."""
    cells: dict[str, Cell] = {}
    for name in seeds[0]:
        values = [figures[name] for figures in seeds]
        cells[TITLES[name]] = Percent(values, 2 if name == "auc" and max(values) < 0.1 else 1)
    return cells


def evaluation_cells(seeds: Sequence[Evaluation]) -> dict[str, Cell]:
    """A cell for each headline figure, over the seeds."""
    return figure_cells([evaluation.figures() for evaluation in seeds])


def protocol_text(evaluation: Evaluation) -> str:
    """How the headline figures of an evaluation were computed."""
    labels = evaluation.conditions.labels
    if labels == "partial":
        return "Partial labels, at zero bias"
    if labels == "none":
        return "No seen pairs, at zero bias"
    if evaluation.predictions.criterion == "accuracy":
        return "Pair accuracy, at zero bias"
    return curve_text(evaluation.is_exact)


def curve_text(is_exact: bool) -> str:
    return "Exact curve" if is_exact else "Published protocol"


def evaluation_text(evaluation: Evaluation, biased: bool = False) -> str:
    """One evaluation, for a terminal. `biased` adds the curve's figures for a run on partial labels."""
    is_partial = evaluation.run is not None and evaluation.run.is_partial
    is_by_auc = evaluation.predictions.criterion == "auc"
    figures = {}
    if not is_by_auc:
        figures["at zero bias"] = evaluation.figures()
    if biased or (evaluation.has_curve and not is_partial):
        if not evaluation.is_exact:
            figures["published protocol (best)"] = evaluation.result.published.figures()
        figures["exact curve (best)"] = evaluation.result.exact.figures()
    if evaluation.run and is_by_auc:
        points = {
            f"at validation's bias, {evaluation.bias:.3g}": evaluation.deployed,
            "at zero bias, as `predict`": evaluation.result.at(0.0),
        }
        for name, (_, seen, unseen, hm) in points.items():
            figures[name] = {"seen": seen, "unseen": unseen, "hm": hm}
    rows: list[dict[str, Cell]] = [{"": name, **figure_cells([values])} for name, values in figures.items()]

    ranking = evaluation.ranking
    is_seen = ranking.outcomes.is_seen
    lines = [
        table_text(Table("", f"{evaluation.predictions.title(evaluation.world)}: {caption_of([evaluation])}", rows)),
        f"State accuracy {Percent([ranking.state_accuracy])}, object accuracy {Percent([ranking.object_accuracy])}, "
        f"over {is_seen.sum():,} seen and {counted((~is_seen).sum(), 'unseen image')}.",
    ]
    if biased and is_partial:
        lines.append("The curves use the list of seen pairs, which a model trained on partial labels lacks.")
    if evaluation.run and evaluation.mask:
        lines.append(wrap(removal_text(evaluation)))
    elif evaluation.conditions.mask:  # a file may have candidates of its own, which no threshold explains
        lines.append(_counts_text(evaluation.removed()))
    return "\n".join(lines)


def worlds_text(evaluations: Sequence[Evaluation]) -> str:
    """One table of a run or a file in several worlds and under several masks, for a terminal."""
    rows = []
    for evaluation in evaluations:
        conditions = evaluation.conditions
        row: dict[str, Cell] = {"World": conditions.world, "Mask": conditions.mask or "none"}
        row |= evaluation_cells([evaluation])
        row["State"] = Percent([evaluation.ranking.state_accuracy])
        row["Object"] = Percent([evaluation.ranking.object_accuracy])
        if conditions.mask:
            row |= removal_cells(evaluation)
        rows.append(row)
    first = evaluations[0]
    title = first.predictions.title(*(evaluation.world for evaluation in evaluations))
    caption = (
        f"{title}: {caption_of(evaluations, without=('world', 'mask'))}. "
        f"{protocol_text(first)}, with state and object accuracy, in percent."
    )
    return table_text(Table("", caption, rows))


def per_class_text(evaluations: Mapping[str, Evaluation]) -> str:
    """The accuracy for each state and each object, for a terminal. Each evaluation is a column, by its title."""
    columns = {title: [evaluation.per_class()] for title, evaluation in evaluations.items()}
    return blocks_text(class_tables(columns, "conditions as above"))


def class_tables(
    columns: Mapping[str, Sequence[PerClass]], conditions: str, suffix: str = "", shown: int | None = None
) -> list[Table]:
    """A table of the states and one of the objects, commonest first.

    `columns` maps a title to each seed's accuracies, which are all of the same images.
    """
    first = next(iter(columns.values()))[0]
    tables = []
    for kind, classes in first.items():
        rows = []
        for index, (name, images, _) in sorted(enumerate(classes), key=lambda item: -item[1].images):
            if images:
                row: dict[str, Cell] = {kind.title(): name, "Images": images}
                for title, seeds in columns.items():
                    row[title] = Percent([seed[kind][index].accuracy for seed in seeds])
                rows.append(row)
        caption = f"{kind.title()} accuracy over the images of each {kind}, in percent, with no bias: {conditions}."
        if shown and shown < len(rows):
            caption += f" The {shown} commonest of {len(rows):,}; the CSV file has all."
        tables.append(Table(f"{kind}s{suffix}", caption, rows, shown))
    return tables


def removal_cells(evaluation: Evaluation) -> dict[str, Cell]:
    removed = evaluation.removed()
    return {"Removed": removed["pairs"], "True removed": removed["true_pairs"]}


def removal_text(evaluation: Evaluation, splits: Sequence[str] = ()) -> str:
    """What an evaluation's mask removed. If that is nothing, `splits` are all the splits that this holds for."""
    mask = evaluation.mask
    assert mask is not None
    removed = evaluation.removed()
    if removed["pairs"]:
        return _counts_text(removed)
    where = " and ".join(SPLIT_NAMES[split] for split in splits or [evaluation.split])
    return (
        f"On {where}, the mask {mask} removes nothing: no pair that it could remove scores {mask.threshold:g} or "
        "less, so its figures there equal those with no mask."
    )


def removal_notes(evaluations: Iterable[Evaluation]) -> list[Note]:
    """What each mask removed from each split. In a closed world even the candidates differ by split."""
    by_mask: dict[str, dict[str, Evaluation]] = defaultdict(dict)
    for evaluation in evaluations:
        if evaluation.mask:
            by_mask[str(evaluation.mask)][evaluation.split] = evaluation
    notes = []
    for mask, by_split in by_mask.items():
        idle = [split for split, evaluation in by_split.items() if not evaluation.removed()["pairs"]]
        if idle:
            notes.append(Note(removal_text(by_split[idle[0]], idle), urgent=True))
        for split, evaluation in by_split.items():
            if split not in idle:
                notes.append(Note(f"{mask}, on {SPLIT_NAMES[split]}. {removal_text(evaluation)}"))
    return notes


def _counts_text(removed: Mapping[str, int]) -> str:
    return (
        f"The mask removes {removed['pairs']:,} of {removed['of_pairs']:,} candidate pairs, among them "
        f"{removed['true_pairs']:,} of this split's {counted(removed['of_true_pairs'], 'true pair')} "
        f"({counted(removed['images'], 'image')})."
    )


def capitalised(text: str) -> str:
    """The text with a capital first letter. Unlike `str.capitalize`, this leaves "AUC" as it is."""
    return text[0].upper() + text[1:]
