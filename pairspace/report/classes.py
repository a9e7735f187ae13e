"""Tables of the accuracy for each state and each object."""

from collections.abc import Mapping, Sequence

from pairspace.eval.classes import PerClass
from pairspace.report.document import Cell, Percent, Table


def class_tables(
    columns: Mapping[str, Sequence[PerClass]], conditions: str, suffix: str = "", shown: int | None = None
) -> list[Table]:
    """`columns` maps a title to each seed's accuracies, all of the same images. The commonest classes come first."""
    tables = []
    for kind, classes in next(iter(columns.values()))[0].items():
        rows: list[dict[str, Cell]] = [
            {
                kind.title(): own.name,
                "Images": own.images,
                **{title: Percent([seed[kind][index].accuracy for seed in seeds]) for title, seeds in columns.items()},
            }
            for index, own in sorted(enumerate(classes), key=lambda item: -item[1].images)
            if own.images
        ]
        cut = f" The {shown} commonest of {len(rows):,}; the CSV file has all." if shown and shown < len(rows) else ""
        caption = f"{kind.title()} accuracy over the images of each {kind}, in percent, with no bias: {conditions}."
        tables.append(Table(f"{kind}s{suffix}", caption + cut, rows, shown))
    return tables
