"""Tables of how often a model's first answer was right."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from pairspace.data.dataset import UNKNOWN, Vocabulary
from pairspace.errors import counted
from pairspace.report.document import Block, Cell, Note, Percent, Range, Table
from pairspace.report.formats import blocks_text
from pairspace.runs.accuracy import Answers, Share, Suspect, label_name, told_apart
from pairspace.runs.photo_evaluation import PhotoEvaluation

_CLASSES = 30
_CONFUSIONS = 15


def photo_evaluation_text(evaluation: PhotoEvaluation, per_class: bool = False) -> str:
    """A run's accuracy on some photos, for a terminal."""
    answers = evaluation.answers
    caption = f"{evaluation.run.path} on {counted(len(answers), 'photo')}. {evaluation.conditions}"
    blocks: list[Block] = [accuracy_table("accuracy", caption, answers, evaluation.vocabulary)]
    blocks += unsure_notes(answers, evaluation.unsure, "unsure")
    if per_class:
        blocks += class_accuracy_tables(answers, evaluation.vocabulary)
        blocks += confusions_tables(answers, evaluation.vocabulary)
    return blocks_text(blocks)


def accuracy_table(name: str, caption: str, answers: Answers, vocabulary: Vocabulary) -> Table:
    """How often the pair, the state and the object were right, beside the yardsticks of each."""
    rows = []
    for kind in told_apart(vocabulary):
        share = answers.accuracy(kind)
        yardsticks = answers.yardsticks(kind)
        if share and yardsticks:
            row: dict[str, Cell] = {"Named rightly": f"the {kind}", **_share_cells(share)}
            row["Mean over labels"] = Percent([yardsticks.balanced])
            row["Always the commonest"] = Percent([yardsticks.commonest])
            rows.append(row)
    caption += (
        " In percent, with a 95% interval. Beside it are the mean of each label's accuracy, and the accuracy of "
        "always naming the commonest label."
    )
    return Table(name, caption, rows)


def class_accuracy_tables(answers: Answers, vocabulary: Vocabulary) -> list[Table]:
    """The recall and the precision of each state, and of each object. The commonest come first."""
    tables = []
    precisions = answers.precisions(vocabulary)
    for kind, shares in answers.class_shares(vocabulary).items():
        if kind in told_apart(vocabulary) and shares:
            ordered = sorted(shares.items(), key=lambda item: -item[1].photos)
            rows = []
            for name, share in ordered:
                precision = precisions[kind][name]
                row: dict[str, Cell] = {kind.title(): name, **_share_cells(share, "Recall")}
                rows.append(row | {"Precision": None if precision is None else Percent([precision])})
            caption = (
                f"Each {kind}, in percent. Its recall is how often its photos were named rightly, with a 95% interval. "
                "Its precision is how often that name was right when it was given."
            )
            if len(rows) > _CLASSES:
                caption += f" The {_CLASSES} commonest of {len(rows):,}; JSON and CSV have all."
            tables.append(Table(f"{kind}s", caption, rows, _CLASSES))
    return tables


def confusions_tables(answers: Answers, vocabulary: Vocabulary) -> list[Table]:
    """A table of the commonest mistakes, or none if there were no mistakes."""
    wrong = answers.contradicted()
    if not wrong.any():
        return []
    photos = Counter(map(tuple, answers.labels.tolist()))
    named = np.where(answers.labels == UNKNOWN, UNKNOWN, answers.named)  # only what the labels can contradict
    mistakes = zip(answers.labels[wrong].tolist(), named[wrong].tolist(), strict=True)
    counts = Counter((tuple(label), tuple(guess)) for label, guess in mistakes)
    rows: list[dict[str, Cell]] = [
        {
            "Labelled": label_name(vocabulary, label),
            "Named": label_name(vocabulary, guess),
            "Photos": count,
            "% of that label": Percent([count / photos[label]]),
        }
        for (label, guess), count in counts.most_common()
    ]
    return [Table("confusions", "The commonest confusions.", rows, _CONFUSIONS)]


def unsure_notes(answers: Answers, unsure: np.ndarray, description: str) -> list[Note]:
    """A note on the unsure photos, which compares them with any others. There is none if no photo is unsure."""
    among_unsure = answers.accuracy("pair", unsure)
    if not among_unsure:
        return []
    text = f"{unsure.mean():.1%} of the photos were {description}. It named {among_unsure.value:.1%} of those rightly"
    if among_others := answers.accuracy("pair", ~unsure):
        text += f", and {among_others.value:.1%} of the others"
    return [Note(f"{text}.")]


def suspects_table(suspects: Sequence[Suspect], shown: int) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "Photo": suspect.image,
            "Label": suspect.label,
            "Label, %": Percent([suspect.label_probability]),
            "Likelier": suspect.likelier,
            "Likelier, %": Percent([suspect.likelier_probability]),
        }
        for suspect in suspects
    ]
    caption = (
        f"Photos whose label is not the likeliest one: {len(rows):,}. The likeliest labelling mistakes come first, "
        "and further down most are the model's own. Each was named by a model that had not learnt from it."
    )
    return Table("suspects", caption, rows, shown)


def _share_cells(share: Share, title: str = "Accuracy") -> dict[str, Cell]:
    return {title: Percent([share.value]), "Interval": Range(share.low, share.high), "Photos": share.photos}
