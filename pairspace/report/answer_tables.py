"""Tables of how often a model's first answer was right."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pairspace.data.dataset import UNKNOWN, Vocabulary
from pairspace.report.document import Block, Cell, Note, Percent, Range, Table
from pairspace.runs.answers import Answers, Share, told_apart

if TYPE_CHECKING:
    import numpy as np

    from pairspace.runs.photo_evaluation import PhotoEvaluation

_SHOWN = 30
_CONFUSIONS = 15


def label_name(vocabulary: Vocabulary, labels: Sequence[int]) -> str:
    """Of a state and an object, less any that is unknown or is the only one."""
    kinds = zip((vocabulary.states, vocabulary.objects), labels, strict=True)
    return " ".join(names[label] for names, label in kinds if label != UNKNOWN and len(names) > 1)


def accuracy_table(name: str, caption: str, answers: Answers, vocabulary: Vocabulary) -> Table:
    shares = {kind: answers.accuracy(kind) for kind in told_apart(vocabulary)}
    rows = [{"Named rightly": f"the {kind}", **_cells(share)} for kind, share in shares.items() if share]
    return Table(name, f"{caption} In percent, with a 95% interval.", rows)


def each_class_tables(answers: Answers, vocabulary: Vocabulary) -> list[Table]:
    tables = []
    for kind, shares in answers.class_shares(vocabulary).items():
        if kind in told_apart(vocabulary) and shares:
            ordered = sorted(shares.items(), key=lambda item: -item[1].photos)
            cut = f" The {_SHOWN} commonest of {len(shares):,}; JSON and CSV have all." * (len(shares) > _SHOWN)
            caption = f"How often each {kind} was named rightly, in percent, with a 95% interval.{cut}"
            rows = [{kind.title(): name, **_cells(share)} for name, share in ordered]
            tables.append(Table(f"{kind}s", caption, rows, _SHOWN))
    return tables


def confusions_table(answers: Answers, vocabulary: Vocabulary) -> Table:
    labels, wrong = answers.labels.tolist(), answers.contradicted()
    photos = Counter(map(tuple, labels))
    named = answers.named.copy()
    named[answers.labels == UNKNOWN] = UNKNOWN
    counts = Counter(zip(*(map(tuple, each[wrong].tolist()) for each in (answers.labels, named)), strict=True))
    rows: list[dict[str, Cell]] = [
        {
            "Labelled": label_name(vocabulary, label),
            "Named": label_name(vocabulary, guess),
            "Photos": count,
            "% of that label": Percent([count / photos[label]]),
        }
        for (label, guess), count in counts.most_common()
    ]
    return Table("confusions", "The commonest confusions.", rows, _CONFUSIONS)


def unsure_note(answers: Answers, unsure: "np.ndarray", what: str) -> list[Note]:
    among, rest = (answers.accuracy("pair", own) for own in (unsure, ~unsure))
    if not among or not rest:
        return []
    return [
        Note(
            f"{unsure.mean():.1%} of the photos were {what}. It named {among.value:.1%} of those rightly, "
            f"and {rest.value:.1%} of the others."
        )
    ]


def photo_evaluation_blocks(evaluation: "PhotoEvaluation", per_class: bool = False) -> list[Block]:
    answers, vocabulary = evaluation.answers, evaluation.vocabulary
    caption = f"{evaluation.run.path} on {len(answers):,} photos. {evaluation.conditions}"
    blocks: list[Block] = [accuracy_table("accuracy", caption, answers, vocabulary)]
    blocks += unsure_note(answers, evaluation.unsure, "unsure")
    if per_class:
        blocks += each_class_tables(answers, vocabulary)
        blocks += [confusions_table(answers, vocabulary)] if answers.contradicted().any() else []
    return blocks


def _cells(share: Share) -> dict[str, Cell]:
    return {"Accuracy": Percent([share.value]), "Interval": Range(share.low, share.high), "Photos": share.photos}
