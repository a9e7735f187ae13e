"""Figures that are quoted from papers: those that pairspace ships, or a user's table of them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pairspace.data.tables import read_numbers, read_table
from pairspace.errors import PairspaceError, some
from pairspace.feasibility.mask import WORLDS
from pairspace.report.document import Cell, Table
from pairspace.storage.files import PathLike

SHIPPED = Path(__file__).with_name("published.csv")
FIGURE_TITLES = ("Seen", "Unseen", "HM", "AUC")
_TEXTS = {
    "method": ("method", "model"),
    "backbone": ("backbone",),
    "dataset": ("dataset", "benchmark"),
    "world": ("world",),
    "source": ("source",),
}
_FIGURES = {"Seen": ("seen", "s"), "Unseen": ("unseen", "u"), "HM": ("hm", "h"), "AUC": ("auc",)}
_REQUIRED = ("method", "backbone", "dataset", "world")
_NO_FIGURE = ("-", "–", "—", "na", "n/a")


class Quote(NamedTuple):
    """One method's figures on one data set, in one world."""

    method: str
    backbone: str
    dataset: str  # as `dataset_key` gives it
    world: str
    figures: dict[str, float]  # by title, in percent; only those that were given
    source: str


def read_quotes(file: PathLike = SHIPPED) -> list[Quote]:
    path = Path(file)
    remedy = f"Give it the columns {', '.join(_REQUIRED)} and auc, and any of seen, unseen, hm and source."
    table = read_table(path, _TEXTS | _FIGURES, [*_REQUIRED, "AUC"], remedy)
    figures = {}
    for title in FIGURE_TITLES:
        if title in table:
            cells = table[title].map(lambda text: "" if text.lower() in _NO_FIGURE else text.removesuffix("%").strip())
            figures[title] = read_numbers(path, cells)
    quotes: dict[tuple[str, ...], Quote] = {}
    for place, (number, row) in enumerate(table.iterrows()):
        where = f"{path}, row {number}"
        if blank := [name for name in _REQUIRED if not row[name]]:
            raise PairspaceError(f"{where} has no {blank[0]}. Fill it in.")
        world = row["world"].lower().removesuffix("world").strip(" -")
        if world not in WORLDS:
            raise PairspaceError(f"{where}: the world is {row['world']!r}. Give open or closed.")
        given = {title: float(column[place]) for title, column in figures.items() if not math.isnan(column[place])}
        if not all(0 <= value <= 100 for value in given.values()):
            raise PairspaceError(f"{where} has a figure outside 0 to 100. Give each in percent.")
        quote = Quote(row["method"], row["backbone"], dataset_key(row["dataset"]), world, given, row.get("source", ""))
        if quotes.setdefault(quote[:4], quote) != quote:
            raise PairspaceError(f"{where} repeats {quote.method} with other figures. Keep one row, or rename one.")
    return list(quotes.values())


def with_quotes(table: Table, backbones: Sequence[str], quotes: Sequence[Quote]) -> Table:
    """A main table with the backbone of each of its rows, and under them the quoted rows, grouped by backbone.

    Each quote's data set is the title of a group of the table's columns.
    """
    rows: list[dict[str, Cell]] = [
        {"Method": row["Method"], "Backbone": backbone} | row
        for row, backbone in zip(table.rows, backbones, strict=True)
    ]
    keys = {place: key for key, place in table.groups.items()}  # by data set and figure
    quoted: dict[str, dict[str, dict[str, Cell]]] = defaultdict(dict)  # by backbone, and then by method
    for quote in quotes:
        names: dict[str, Cell] = {"Method": f"{quote.method} (quoted)", "Backbone": quote.backbone}
        row = quoted[quote.backbone].setdefault(quote.method, names)
        row |= {keys[quote.dataset, figure]: value for figure, value in quote.figures.items()}
    rows += [row for by_method in quoted.values() for row in by_method.values()]
    caption = (
        f"{table.caption} Quoted rows were not measured here, and are never in bold. They are often the best of "
        "several runs. Compare methods only within a backbone."
    )
    if sources := dict.fromkeys(quote.source for quote in quotes if quote.source):
        caption += f" They were read from: {'; '.join(sources)}."
    return replace(table, caption=caption, rows=rows)


def dataset_key(name: str) -> str:
    """A data set's name without its letter case, spaces and hyphens."""
    return "".join(filter(str.isalnum, name.casefold()))


def require_some(file: PathLike, quotes: Sequence[Quote], titles: Sequence[str], worlds: Sequence[str]) -> None:
    if not quotes:
        where = "pairspace ships" if Path(file) == SHIPPED else f"{file} has"
        raise PairspaceError(
            f"{where} no figures for {some(titles)} in the {' or '.join(worlds)} world. "
            "Give --published a table that names a data set as this report does, or leave it out."
        )
