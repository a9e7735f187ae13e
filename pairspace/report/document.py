"""What a report says, apart from any format. All text is plain: each format does its own escaping."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {
    "best_seen": "Seen",
    "best_unseen": "Unseen",
    "best_hm": "HM",
    "auc": "AUC",
    "closed_auc": "closed-world AUC",
    "seen": "Seen",
    "unseen": "Unseen",
    "hm": "HM",
    "accuracy": "Accuracy",
}


@dataclass(frozen=True)
class Percent:
    """A fraction for each seed, shown times 100 as mean ± sample sd."""

    values: Sequence[Any]
    decimals: int = 1
    best: bool = False  # shown in bold

    @property
    def mean(self) -> float:
        return 100 * float(np.mean(self.values))

    def parts(self) -> dict[str, float | None]:
        """The cell's numbers for a CSV file, by what each adds to its column's title."""
        sd = 100 * float(np.std(self.values, ddof=1)) if len(self.values) > 1 else None
        return {"": self.mean, " sd": sd}

    def __str__(self) -> str:
        return " ± ".join(f"{part:.{self.decimals}f}" for part in self.parts().values() if part is not None)


@dataclass(frozen=True)
class Difference:
    """A difference of fractions and its interval, shown times 100."""

    value: float
    low: float
    high: float

    def parts(self) -> dict[str, float | None]:
        return {"": 100 * self.value, " low": 100 * self.low, " high": 100 * self.high}

    def __str__(self) -> str:
        return "{:+.2f} [{:+.2f}, {:+.2f}]".format(*self.parts().values())


@dataclass(frozen=True)
class Range:
    """An interval of fractions, shown times 100."""

    low: float
    high: float

    def parts(self) -> dict[str, float | None]:
        return {" low": 100 * self.low, " high": 100 * self.high}

    def __str__(self) -> str:
        return "{:.1f} to {:.1f}".format(*self.parts().values())


Cell = str | int | float | Percent | Difference | Range | None


@dataclass(frozen=True)
class Table:
    """Rows of cells under a caption. A row may lack some columns."""

    name: str  # of its files
    caption: str
    rows: list[dict[str, Cell]]  # column title -> cell
    shown: int | None = None  # how many rows a page shows; the CSV file has all
    groups: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # column -> its group, and its title there

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(title for row in self.rows for title in row))

    @property
    def titles(self) -> list[str]:
        """The title of each column, as it is shown under its group."""
        return [self.groups[column][1] if column in self.groups else column for column in self.columns]

    def spans(self) -> list[tuple[str, int]]:
        """Each run of columns with one group, or with none, and its length."""
        groups = [self.groups[column][0] if column in self.groups else "" for column in self.columns]
        return [(group, len(list(columns))) for group, columns in groupby(groups)]

    def is_numeric(self, column: str) -> bool:
        return any(not isinstance(row.get(column), str | None) for row in self.rows[: self.shown])

    def text_rows(self) -> list[list[str]]:
        return self.styled_rows(str, str)

    def styled_rows(self, escape: Callable[[str], str], bold: Callable[[str], str]) -> list[list[str]]:
        """The rows that a page shows, as text in some format."""

        def styled(cell: Cell) -> str:
            text = escape(_text(cell))
            return bold(text) if isinstance(cell, Percent) and cell.best else text

        return [[styled(row.get(column)) for column in self.columns] for row in self.rows[: self.shown]]


@dataclass(frozen=True)
class Plot:
    """A figure under a caption."""

    name: str
    caption: str
    figure: "Figure"


class Thumbnail(NamedTuple):
    """A small photo, with a line of text, and under that any answer of a model."""

    jpeg: bytes
    image: str
    truth: str
    prediction: str = ""
    is_right: bool = False  # the prediction


@dataclass(frozen=True)
class Gallery:
    """Thumbnails under a caption. Only the HTML page shows them."""

    caption: str
    thumbnails: list[Thumbnail]
    large: bool = False


@dataclass(frozen=True)
class Note:
    """A paragraph."""

    text: str
    urgent: bool = False  # the figures near it would mislead without it


Block = Table | Plot | Gallery | Note


@dataclass(frozen=True)
class Section:
    """A titled part of a report. Every report is a list of these."""

    title: str
    blocks: list[Block]


def _text(cell: Cell) -> str:
    if cell is None:
        return "–"
    return f"{cell:,}" if isinstance(cell, int) else " ".join(str(cell).split())
