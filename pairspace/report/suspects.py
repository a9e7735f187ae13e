"""Photos whose labels a model that had not learnt from them finds hardest to believe."""

from typing import NamedTuple

from pairspace.data import Dataset
from pairspace.report.answer_tables import label_name
from pairspace.report.document import Cell, Percent, Table
from pairspace.runs.answers import FoldAnswers


class Suspect(NamedTuple):
    image: str
    label: str
    label_probability: float
    likelier: str
    likelier_probability: float
    row: int  # in the data set


def suspects_of(answers: FoldAnswers, dataset: Dataset) -> list[Suspect]:
    """Likeliest mistake first."""
    return [
        Suspect(
            dataset.images[answers.rows[place]],
            label_name(dataset.vocabulary, answers.labels[place]),
            float(answers.label_probabilities[place]),
            label_name(dataset.vocabulary, answers.named[place]),
            float(answers.probabilities[place]),
            int(answers.rows[place]),
        )
        for place in answers.suspects()
    ]


def suspects_table(suspects: list[Suspect], shown: int) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "Photo": each.image,
            "Label": each.label,
            "Label, %": Percent([each.label_probability]),
            "Likelier": each.likelier,
            "Likelier, %": Percent([each.likelier_probability]),
        }
        for each in suspects
    ]
    caption = (
        f"Photos whose label is not the likeliest one: {len(rows):,}. The likeliest labelling mistakes come first, "
        "and further down most are the model's own. Each was named by a model that had not learnt from it."
    )
    return Table("suspects", caption, rows, shown)
