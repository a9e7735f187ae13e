"""A paper's main table: methods down, data sets across."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from pairspace.errors import PairspaceError
from pairspace.report import plots
from pairspace.report.classes import class_tables
from pairspace.report.document import SPLIT_NAMES, Block, Cell, Note, Percent, Plot, Section, Table, figure_cells
from pairspace.report.entries import Entry, entry_of_files, entry_of_runs
from pairspace.report.lineup import Column
from pairspace.report.text import protocol_text

log = logging.getLogger(__name__)

Entries = Mapping[tuple[str, str], Entry]  # by method and data set
_CLASSES = 20
_MARK = "†"


def main_sections(methods: Sequence[str], columns: Mapping[str, Column], split: str) -> list[Section]:
    """The table, for each world that was asked for; then each data set in detail. Any warnings come first."""
    runs = [run for column in columns.values() for own in column.runs.values() for run in own]
    _refuse_unlike(columns, split)
    scorer, protocol = next(iter(columns.values())).scorer, protocol_text(runs[0].labels if runs else "full")
    by_world = {world: _entries(methods, columns, split, world) for world in scorer.worlds}
    if not (shown := by_world[scorer.world]):
        raise PairspaceError(f"Every run failed, as {runs[0].path} did: {runs[0].failure}. Try a lower --lr.")

    common = f"{SPLIT_NAMES[split].capitalize()} split, top-{scorer.topk}"
    blocks: list[Block] = [
        _table("main" + f"-{world}" * place, methods, list(columns), entries, f"{protocol}, in percent. {common}")
        for place, (world, entries) in enumerate(by_world.items())
    ]
    sections = [Section("Main table", blocks), Section("Settings", [_origins_table(shown)])]
    for number, (title, column) in enumerate(columns.items(), 1):
        classes = {f"{method} ": entry.classes for (method, data), entry in shown.items() if data == title}
        conditions = f"{title}, {scorer.world} world, conditions as in the main table"
        tables = class_tables(classes, conditions, f"-{number}", _CLASSES) if classes else []
        curves = {method: entry.curves for (method, data), entry in shown.items() if data == title and entry.curves}
        caption = f"Seen against unseen accuracy as the bias varies, with a line for each seed: {conditions}."
        drawn = [Plot(f"curves-{number}", caption, plots.curves_by_method(curves))] if curves else []
        sections.append(Section(title, [Note(f"Data: {column.dataset.summary()}."), *drawn, *tables]))

    failures = [Note(f"{run.path} failed: {run.failure}.", True) for run in runs if run.status == "failed"]
    for note in failures:
        log.warning(note.text)
    notes: list[Block] = [note for title, column in columns.items() for note in column.scorer.warn(f"{title}, ")]
    notes += dict.fromkeys(note for entries in by_world.values() for entry in entries.values() for note in entry.notes)
    return [Section("Warnings", [*failures, *notes])] * bool(failures or notes) + sections


def _refuse_unlike(columns: Mapping[str, Column], split: str) -> None:
    runs = [run for column in columns.values() for own in column.runs.values() for run in own]
    has_files = any(column.files for column in columns.values())
    if folded := [run for run in runs if run.settings.folds]:
        raise PairspaceError(f"{folded[0].path} is a fold, which never sees the test split. Train without --folds.")
    if len({run.criterion for run in runs} | ({"auc"} if has_files else set())) > 1:
        raise PairspaceError(
            "Full and partial labels are scored in different ways, and cannot share a table. Make a report for each."
        )
    if has_files and split != "test":
        raise PairspaceError("Files of scores are of the test split. Leave out --test none.")
    for title, column in columns.items():
        if not len(column.dataset.rows(split)):
            raise PairspaceError(f"{title} has no {split} images. Leave it out, or give --test none for validation.")


def _entries(methods: Sequence[str], columns: Mapping[str, Column], split: str, world: str) -> Entries:
    entries = {}
    for method in methods:
        for title, column in columns.items():
            if any(run.status == "finished" for run in column.runs.get(method, ())):
                entries[method, title] = entry_of_runs(column.runs[method], column.scorer, split, world)
            elif method in column.files:
                entries[method, title] = entry_of_files(column.files[method], column.dataset, column.scorer, world)
    return entries


def _table(name: str, methods: Sequence[str], titles: Sequence[str], entries: Entries, opening: str) -> Table:
    usual, exceptions = _conditions(entries)
    marked = {method for places in exceptions.values() for method, _ in places}
    rows: list[dict[str, Cell]] = [{"Method": method + f" {_MARK}" * (method in marked)} for method in methods]
    cells, groups = {place: figure_cells(entry.figures) for place, entry in entries.items()}, {}
    for title in titles:
        for figure in next(iter(cells.values())):
            groups[key := f"{title} {figure}"] = title, figure
            column = _with_best([cells.get((method, title), {}).get(figure) for method in methods])
            for row, cell in zip(rows, column, strict=True):
                row[key] = cell

    sentences = [", ".join([opening, *usual])]
    if any(len(entry.figures) > 1 for entry in entries.values()):
        sentences.append("Mean ± sd over seeds")
    if any(isinstance(cell, Percent) and cell.best for row in rows for cell in row.values()):
        sentences.append("The best mean of each column is in bold")
    if exceptions:
        others = (f"{_places_text(places, entries)}: {text}" for text, places in exceptions.items())
        sentences.append(f"{_MARK} Under other conditions. {'. '.join(others)}")
    for ranked_by in dict.fromkeys(entry.ranked_by for entry in entries.values() if entry.rivals > 1):
        chosen = (
            f"{_places_text([place], entries)}, {entry.origin} (of {entry.rivals})"
            for place, entry in entries.items()
            if entry.rivals > 1 and entry.ranked_by == ranked_by
        )
        sentences.append(f"Settings chosen by {ranked_by}: {'; '.join(chosen)}")
    return Table(name, ". ".join(sentences) + ".", rows, groups=groups)


def _with_best(column: Sequence[Cell]) -> list[Cell]:
    """With one number of decimals. Means that print alike are all the best, and one with no rival is not."""
    present = [cell for cell in column if isinstance(cell, Percent)]
    decimals = min((cell.decimals for cell in present), default=1)
    best = max((round(cell.mean, decimals) for cell in present), default=0)
    return [
        replace(cell, decimals=decimals, best=len(present) > 1 and round(cell.mean, decimals) == best)
        if isinstance(cell, Percent)
        else None
        for cell in column
    ]


def _conditions(entries: Entries) -> tuple[list[str], dict[str, list[tuple[str, str]]]]:
    """The commonest value of each condition, and the entries that depart from those, by how they do."""
    every = [entry.conditions for entry in entries.values()]
    usual = {name: Counter(each[name] for each in every).most_common(1)[0][0] for name in every[0]} | {"leaks": ""}
    exceptions = defaultdict(list)
    for place, entry in entries.items():
        if departures := [text for name, text in entry.conditions.items() if text != usual[name]]:
            exceptions[", ".join(departures)].append(place)
    return [text for text in usual.values() if text], exceptions


def _places_text(places: Sequence[tuple[str, str]], entries: Entries) -> str:
    """A method stands alone where all of its entries are meant."""
    texts = (
        method if all(place in places for place in entries if place[0] == method) else f"{method} on {title}"
        for method, title in places
    )
    return " and ".join(dict.fromkeys(texts))


def _origins_table(entries: Entries) -> Table:
    criteria = list(dict.fromkeys(entry.ranked_by for entry in entries.values() if entry.ranked_by))
    rows: list[dict[str, Cell]] = []
    for (method, title), entry in entries.items():
        rivals = [other.settings for (_, data), other in entries.items() if data == title and other.settings]
        own = (f"{name}={text}" for name, text in entry.settings.items() if any(it[name] != text for it in rivals))
        row: dict[str, Cell] = {"Method": method, "Data set": title, "Setting": entry.origin}
        row["Of"] = entry.rivals if entry.validation else None
        for criterion in criteria:  # figures of different worlds never share a column
            row[criterion[0].upper() + criterion[1:]] = entry.validation if entry.ranked_by == criterion else None
        row["Unlike other methods"] = ", ".join(own) or None
        row["Holds for"] = ", ".join(text for name, text in entry.conditions.items() if text and name != "world")
        rows.append(row)
    caption = " Each setting is the best of its method's on that data set, by its mean on validation." * bool(criteria)
    return Table("main-settings", f"Where each entry comes from.{caption}", rows)
