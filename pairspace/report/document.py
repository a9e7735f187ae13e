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
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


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
        """Of the columns, under their groups."""
        return [self.groups[column][1] if column in self.groups else column for column in self.columns]

    def spans(self) -> list[tuple[str, int]]:
        """Each run of columns with one group, or with none, and its length."""
        runs = groupby(self.groups.get(column, [""])[0] for column in self.columns)
        return [(group, len([*columns])) for group, columns in runs]

    def is_numeric(self, column: str) -> bool:
        return any(not isinstance(row.get(column), str | None) for row in self.rows[: self.shown])

    def text_rows(self) -> list[list[str]]:
        return self.styled_rows(str, str)

    def styled_rows(self, escape: Callable[[str], str], bold: Callable[[str], str]) -> list[list[str]]:
        def styled(cell: Cell) -> str:
            text = escape(_text(cell))
            return bold(text) if isinstance(cell, Percent) and cell.best else text

        return [[styled(row.get(column)) for column in self.columns] for row in self.rows[: self.shown]]


@dataclass(frozen=True)
class Plot:
    name: str
    caption: str
    figure: "Figure"


class Thumbnail(NamedTuple):
    jpeg: bytes
    image: str
    truth: str
    prediction: str


@dataclass(frozen=True)
class Gallery:
    caption: str
    thumbnails: list[Thumbnail]


@dataclass(frozen=True)
class Note:
    text: str
    urgent: bool = False  # the figures near it would mislead without it


Block = Table | Plot | Gallery | Note


@dataclass(frozen=True)
class Section:
    title: str
    blocks: list[Block]


def figure_cells(seeds: Sequence[dict[str, float]]) -> dict[str, Cell]:
    """A cell for each figure. An AUC under 10 gets a second decimal, as C-GQA's need."""
    values = {name: [figures[name] for figures in seeds] for name in seeds[0]}
    return {TITLES[name]: Percent(each, 2 if name == "auc" and max(each) < 0.1 else 1) for name, each in values.items()}


def _text(cell: Cell) -> str:
    if cell is None:
        return "–"
    return f"{cell:,}" if isinstance(cell, int) else " ".join(str(cell).split())
