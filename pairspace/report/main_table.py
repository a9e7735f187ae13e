"""A paper's main table: methods down, data sets across."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.errors import PairspaceError, counted, some
from pairspace.eval.curves import Curve
from pairspace.eval.result import PerClass
from pairspace.options import show_setting
from pairspace.report import plots
from pairspace.report.document import TITLES, Block, Cell, Note, Percent, Plot, Section, Table
from pairspace.report.lineup import Column
from pairspace.report.quoted import SHIPPED, Quote, dataset_key, read_quotes, require_some, with_quotes
from pairspace.report.tables import capitalised, class_tables, figure_cells, protocol_text
from pairspace.runs.comparison import rank_settings, require_one_criterion, require_some_finished
from pairspace.runs.evaluation import SPLIT_NAMES, Evaluation, leak_phrase
from pairspace.runs.file_predictions import evaluate_file
from pairspace.runs.run import Run
from pairspace.runs.titles import footing_phrases, setting_label, users_options
from pairspace.settings import FIELDS, FILE_SETTINGS
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

MAIN_TABLE = "Main table"  # the title of its section
_CLASSES = 20
_MARK = "†"
_SAID_ELSEWHERE = ("head", "seed", "threshold", "mask_seen", *FILE_SETTINGS)
_SAID_IF_UNEQUAL = ("input", "epoch")  # the conditions that a caption leaves out where a data set's entries share them


@dataclass
class Entry:
    """One method's figures on one data set, from runs or from files of scores."""

    origin: str  # the setting, or the files
    protocol: str = ""  # how its figures were computed, which is alike within a data set
    figures: list[dict[str, float]] = field(default_factory=list)  # for each seed
    classes: list[PerClass] = field(default_factory=list)
    curves: list[Curve] = field(default_factory=list)  # exact
    conditions: dict[str, str] = field(default_factory=dict)  # in words; entries are comparable where these are equal
    notes: list[Note] = field(default_factory=list)
    # Only runs have the rest.
    rivals: int = 1  # how many settings validation chose it from
    validation: Percent | None = None
    ranked_by: str | None = None
    settings: dict[str, str] = field(default_factory=dict)  # those that every head has
    costs: dict[str, Cell] = field(default_factory=dict)  # its parameters and its training time, by title

    def add_seed(self, evaluation: Evaluation) -> None:
        """Keep what the report shows of an evaluation, and not its scores, which may be large."""
        self.protocol = protocol_text(evaluation)
        self.figures.append(evaluation.figures())
        self.classes.append(evaluation.per_class())
        if evaluation.has_curve:
            self.curves.append(evaluation.result.exact)


Place = tuple[str, str]  # a method, and the title of a data set
Entries = Mapping[Place, Entry]


def main_sections(
    methods: Sequence[str], columns: Mapping[str, Column], split: str, published: PathLike | None = None
) -> list[Section]:
    """The table, for each world that was asked for, and then each data set in detail. Any warnings come first.

    `published` is a table of figures to quote under those that were measured.
    """
    runs = []
    for column in columns.values():
        for method_runs in column.runs.values():
            runs += method_runs
    _require_comparable(runs, columns, split)
    scorer = next(iter(columns.values())).scorer  # all have the same worlds and k
    quotes = _quotes(published, runs, columns, split) if published else []
    by_world = {world: _entries(methods, columns, split, world) for world in scorer.worlds}
    shown = by_world[scorer.world]
    if not shown:
        require_some_finished(runs)

    opening = f"{_protocols_text(shown)}, in percent. {SPLIT_NAMES[split].capitalize()} split, top-{scorer.topk}"
    tables = {}
    for world, entries in by_world.items():
        name = "main" if world == scorer.world else f"main-{world}"
        tables[world] = _main_table(name, methods, list(columns), entries, opening)
        if quotes:
            backbones = [_backbones_text(method, entries) for method in methods]
            tables[world] = with_quotes(tables[world], backbones, [quote for quote in quotes if quote.world == world])
    blocks: list[Block] = [*tables.values()]
    if len(tables) > 1:
        blocks.append(_side_by_side(tables, methods, shown))
    sections = [Section(MAIN_TABLE, blocks), Section("Settings", [_origins_table(shown)])]
    for number, (title, column) in enumerate(columns.items(), 1):
        sections.append(_data_set_section(number, title, column, shown))
    if notes := _warning_notes(runs, columns, list(by_world.values())):
        sections.insert(0, Section("Warnings", notes))
    return sections


def _require_comparable(runs: Sequence[Run], columns: Mapping[str, Column], split: str) -> None:
    for run in runs:
        if run.settings.folds:
            raise PairspaceError(f"{run.path} is a fold, which never sees the test split. Train without --folds.")
    has_files = any(column.files for column in columns.values())
    criteria = {run.criterion for run in runs}
    if has_files:
        criteria.add("auc")
    require_one_criterion(criteria)
    if has_files and split != "test":
        raise PairspaceError("Files of scores are of the test split. Leave out --test none.")
    for title, column in columns.items():
        if not len(column.dataset.rows(split)):
            raise PairspaceError(f"{title} has no {split} images. Leave it out, or give --test none for validation.")


def _quotes(file: PathLike, runs: Sequence[Run], columns: Mapping[str, Column], split: str) -> list[Quote]:
    """The file's quotes of these data sets and worlds, each under the title of its column."""
    scorer = next(iter(columns.values())).scorer
    if split != "test" or scorer.topk != 1 or any(run.criterion != "auc" for run in runs):
        raise PairspaceError(
            "Published figures are of full labels, at top-1 on the test split, unlike these. Leave out --published."
        )
    titles = {}
    for title, column in columns.items():
        benchmark = recognise(column.dataset)
        if benchmark:
            titles[dataset_key(benchmark.name)] = title
        if Path(file) != SHIPPED:  # whose figures are of the official splits, whatever a data set is called
            titles[dataset_key(title)] = title
    every_quote = read_quotes(file)
    quotes = [quote for quote in every_quote if quote.dataset in titles and quote.world in scorer.worlds]
    require_some(file, quotes, list(columns), scorer.worlds)
    others = sorted({quote.dataset for quote in every_quote} - set(titles))
    if others and Path(file) != SHIPPED:
        log.warning(f"The rows of {file} for {some(others)} are left out, since this report has {some(columns)}.")
    return [quote._replace(dataset=titles[quote.dataset]) for quote in quotes]


def _backbones_text(method: str, entries: Entries) -> str:
    phrases = [entry.conditions["backbone"] for (name, _), entry in entries.items() if name == method]
    return " or ".join(dict.fromkeys(phrase.removeprefix("backbone ") for phrase in phrases))


def _side_by_side(tables: Mapping[str, Table], methods: Sequence[str], entries: Entries) -> Table:
    """The last two figures of each world's table in one, with what each method cost."""
    rows: dict[tuple[Cell, Cell], dict[str, Cell]] = {}  # by method and backbone
    groups = {}
    for title in dict.fromkeys(title for title, _ in tables["open"].groups.values()):
        for world, table in tables.items():
            keys = [key for key, (of_title, _) in table.groups.items() if of_title == title][-2:]
            for place, row in enumerate(table.rows):
                name = tables["open"].rows[place]["Method"] if place < len(methods) else row["Method"]
                names = {"Method": name, **{key: row[key] for key in ["Backbone"] if key in row}}
                joined = rows.setdefault((name, row.get("Backbone")), names)
                for key in keys:
                    groups[f"{key}, {world}"] = f"{title}, {world}", table.groups[key][1]
                    joined[f"{key}, {world}"] = row.get(key)
        for method, row in zip(methods, rows.values(), strict=False):
            for cost, cell in entries[method, title].costs.items() if (method, title) in entries else ():
                groups[f"{title} {cost}"] = title, cost
                row[f"{title} {cost}"] = cell
    first, *others = rows.values()
    quoted = others[len(methods) - 1 :]
    backbones = [row["Backbone"] for row in quoted]
    others[len(methods) - 1 :] = sorted(quoted, key=lambda row: backbones.index(row["Backbone"]))
    ordered = {key: first.get(key) for key in (*(key for key in first if key not in groups), *groups)}
    caption = (
        "Both worlds side by side, under the conditions of the tables above. Validation chose the setting and the "
        "epoch for each world. Parameters are those that were learnt. Seconds are the mean time of a seed's epochs, on "
        "whatever trained it, and a sweep's runs share that."
    )
    return Table("main-worlds", caption, [ordered, *others], groups=groups)


def _entries(methods: Sequence[str], columns: Mapping[str, Column], split: str, world: str) -> Entries:
    entries = {}
    for method in methods:
        for title, column in columns.items():
            if any(run.status == "finished" for run in column.runs.get(method, ())):
                entries[method, title] = _entry_of_runs(column, method, split, world)
            elif method in column.files:
                entries[method, title] = _entry_of_files(column, method, world)
    return entries


def _entry_of_runs(column: Column, method: str, split: str, world: str) -> Entry:
    """The entry of the method's setting that is best on validation. No other is scored on `split`."""
    best = rank_settings(column.runs[method], column.scorer, column.stopped.get(method, ()), world)[0]
    run = best.first
    entry = Entry(
        origin=setting_label(best.values | users_options(run), run),
        rivals=column.settings_tried(method),
        validation=Percent(best.ranking_scores()),
        ranked_by=f"{best.ranking_world}-world validation {TITLES[run.criterion]}",
        settings={name: show_setting(getattr(run.settings, name)) for name in FIELDS if name not in _SAID_ELSEWHERE},
    )
    evaluations = best.evaluations(split, world)
    for evaluation in evaluations:
        entry.add_seed(evaluation)
    if run.settings.partial:
        labels = f"partial labels ({Path(run.settings.partial).name})"
    else:
        labels = "no labels" if run.labels == "none" else f"{run.labels} labels"
    entry.conditions = _stated([evaluations[0].conditions.phrases()])
    entry.conditions["labels"] = labels
    entry.conditions["seeds"] = _seeds_phrase(len(best.runs), len(best.failed))
    entry.conditions["leaks"] = leak_phrase(evaluations)
    entry.conditions |= footing_phrases(run)
    seconds = [seed.record.seconds for seed in best.runs if seed.record.seconds is not None]
    entry.costs = {
        "Parameters": run.record.parameters,
        "Seconds": round(float(np.mean(seconds)), 1) if seconds else None,
    }
    return entry


def _entry_of_files(column: Column, method: str, world: str) -> Entry:
    """The entry of a method's files of scores. Each is a seed, and copies of one count once."""
    scorer = column.scorer
    entry = Entry("")
    thresholds: dict[Path, np.ndarray] = {}  # of the files that count
    phrases = []
    for file in column.files[method]:
        evaluation = evaluate_file(
            file,
            column.cache or column.dataset,
            world=world,
            topk=scorer.topk,
            exact=scorer.exact,
            allow_leaks=scorer.allow_leaks,
            **scorer.masking,
        )
        if any(np.array_equal(evaluation.outcomes.thresholds, other, equal_nan=True) for other in thresholds.values()):
            continue
        thresholds[file] = evaluation.outcomes.thresholds
        entry.add_seed(evaluation)
        entry.notes += [Note(f"{file}, {world} world: {text}", urgent=True) for text in evaluation.warnings()]
        phrases.append(evaluation.conditions.phrases())
    entry.origin = f"scores from {', '.join(file.name for file in thresholds)}"
    entry.conditions = _stated(phrases) | {"labels": "full labels", "seeds": _seeds_phrase(len(phrases))}
    entry.conditions["leaks"] = leak_phrase([evaluation])  # alike in every file
    return entry


def _stated(phrases: Sequence[dict[str, str]]) -> dict[str, str]:
    """The conditions in which entries may differ, given each seed's phrases."""
    stated = {}
    for name in ("world", "mask", "backbone"):
        stated[name] = " or ".join(dict.fromkeys(seed[name] for seed in phrases))
    return stated


def _seeds_phrase(finished: int, failed: int = 0) -> str:
    phrase = counted(finished, "seed")
    return f"{phrase} and {failed} that failed" if failed else phrase


def _protocols_text(entries: Entries) -> str:
    """How the figures were computed, by data set if those differ."""
    titles: dict[str, dict[str, None]] = defaultdict(dict)  # by protocol
    for (_, title), entry in entries.items():
        titles[entry.protocol][title] = None
    if len(titles) == 1:
        return next(iter(titles))
    return capitalised("; ".join(f"{protocol.lower()} on {' and '.join(on)}" for protocol, on in titles.items()))


def _main_table(name: str, methods: Sequence[str], titles: Sequence[str], entries: Entries, opening: str) -> Table:
    usual, exceptions = _usual_conditions(entries)
    shared = [text for text in next(iter(usual.values())) if all(text in texts for texts in usual.values())]
    marked = {method for places in exceptions.values() for method, _ in places}
    rows: list[dict[str, Cell]] = [
        {"Method": f"{method} {_MARK}" if method in marked else method} for method in methods
    ]
    cells = {place: figure_cells(entry.figures) for place, entry in entries.items()}
    figures = list(next(iter(cells.values())))
    groups = {}
    for title in titles:
        for figure in figures:
            key = f"{title} {figure}"
            groups[key] = title, figure
            column = _with_best([cells.get((method, title), {}).get(figure) for method in methods])
            for row, cell in zip(rows, column, strict=True):
                row[key] = cell

    sentences = [", ".join([opening, *shared])]
    for title, texts in usual.items():
        if own := [text for text in texts if text not in shared]:
            sentences.append(f"On {title}: {', '.join(own)}")
    if any(len(entry.figures) > 1 for entry in entries.values()):
        sentences.append("Mean ± sd over seeds")
    if any(isinstance(cell, Percent) and cell.best for row in rows for cell in row.values()):
        sentences.append("The best mean of each column is in bold")
    if exceptions:
        sentences.append(f"{_MARK} Under other conditions")
        sentences += [f"{_places_text(places, entries)}: {text}" for text, places in exceptions.items()]
    choices = defaultdict(list)  # by the figure that chose them
    for place, entry in entries.items():
        if entry.rivals > 1:
            choices[entry.ranked_by].append(f"{_places_text([place], entries)}, {entry.origin} (of {entry.rivals})")
    sentences += [f"Settings chosen by {figure}: {'; '.join(chosen)}" for figure, chosen in choices.items()]
    return Table(name, ". ".join(sentences) + ".", rows, groups=groups)


def _with_best(column: Sequence[Cell]) -> list[Cell]:
    """Give a column one number of decimals, and mark all its means that print as the best. A lone mean is not best."""
    present = [cell for cell in column if isinstance(cell, Percent)]
    decimals = min((cell.decimals for cell in present), default=1)
    best = max((round(cell.mean, decimals) for cell in present), default=0)
    marked: list[Cell] = []
    for cell in column:
        if isinstance(cell, Percent):
            is_best = len(present) > 1 and round(cell.mean, decimals) == best
            cell = replace(cell, decimals=decimals, best=is_best)
        marked.append(cell)
    return marked


def _usual_conditions(entries: Entries) -> tuple[dict[str, list[str]], dict[str, list[Place]]]:
    """Each data set's commonest conditions, and the entries that depart from their data set's, by how they do."""
    counts: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))  # by data set and condition
    for (_, title), entry in entries.items():
        for name, text in entry.conditions.items():
            counts[title][name][text] += 1
    usual = {}
    stated = {}
    for title, conditions in counts.items():
        usual[title] = {name: texts.most_common(1)[0][0] for name, texts in conditions.items()}
        usual[title]["leaks"] = ""  # a leak is marked, even if every entry has it
        unsaid = [name for name in _SAID_IF_UNEQUAL if len(conditions.get(name, ())) == 1]
        stated[title] = [text for name, text in usual[title].items() if text and name not in unsaid]
    exceptions = defaultdict(list)
    for (method, title), entry in entries.items():
        if departures := [text for name, text in entry.conditions.items() if text != usual[title][name]]:
            exceptions[", ".join(departures)].append((method, title))
    return stated, exceptions


def _places_text(places: Sequence[Place], entries: Entries) -> str:
    """Some entries in words. A method stands alone where all of its entries are meant."""
    texts = []
    for method, title in places:
        is_whole_row = all(place in places for place in entries if place[0] == method)
        texts.append(method if is_whole_row else f"{method} on {title}")
    return " and ".join(dict.fromkeys(texts))


def _origins_table(entries: Entries) -> Table:
    criteria = list(dict.fromkeys(entry.ranked_by for entry in entries.values() if entry.ranked_by))
    rows = []
    for (method, title), entry in entries.items():
        row: dict[str, Cell] = {"Method": method, "Data set": title, "Setting": entry.origin}
        row["Of"] = entry.rivals if entry.validation else None
        row |= entry.costs
        for criterion in criteria:  # figures of different worlds never share a column
            row[capitalised(criterion)] = entry.validation if entry.ranked_by == criterion else None
        others = [other.settings for other in _column_entries(entries, title).values() if other.settings]
        unlike = [name for name, text in entry.settings.items() if any(other[name] != text for other in others)]
        row["Unlike other methods"] = ", ".join(f"{name}={entry.settings[name]}" for name in unlike) or None
        unsaid = ("world", *_SAID_IF_UNEQUAL)
        row["Holds for"] = ", ".join(text for name, text in entry.conditions.items() if text and name not in unsaid)
        rows.append(row)
    caption = "Where each entry comes from."
    if criteria:
        caption += " Each setting is the best of its method's on that data set, by its mean on validation."
    return Table("main-settings", caption, rows)


def _column_entries(entries: Entries, title: str) -> dict[str, Entry]:
    """The entries of one data set, by method."""
    return {method: entry for (method, data_set), entry in entries.items() if data_set == title}


def _data_set_section(number: int, title: str, column: Column, entries: Entries) -> Section:
    by_method = _column_entries(entries, title)
    conditions = f"{title}, {column.scorer.world} world, conditions as in the main table"
    blocks: list[Block] = [Note(f"Data: {column.dataset.summary()}.")]
    if curves := {method: entry.curves for method, entry in by_method.items() if entry.curves}:
        caption = f"Seen against unseen accuracy as the bias varies, with a line for each seed: {conditions}."
        blocks.append(Plot(f"curves-{number}", caption, plots.curves_by_method(curves)))
    # The space keeps a method that is called "Images" apart from the column of that name.
    if classes := {f"{method} ": entry.classes for method, entry in by_method.items()}:
        blocks += class_tables(classes, conditions, f"-{number}", _CLASSES)
    return Section(title, blocks)


def _warning_notes(runs: Sequence[Run], columns: Mapping[str, Column], worlds: Sequence[Entries]) -> list[Block]:
    warnings = [f"{run.path} failed: {run.failure}." for run in runs if run.status == "failed"]
    for title, column in columns.items():
        beaten = [method for method in column.stopped if method not in column.runs]
        warnings += [
            f"Halving stopped every setting of {method} on {title}, so it has no figures." for method in beaten
        ]
    for warning in warnings:
        log.warning(warning)
    for title, column in columns.items():
        warnings += column.scorer.warn(f"{title}, ")
    of_files = []  # these were logged as each file was scored
    for entries in worlds:
        for entry in entries.values():
            of_files += entry.notes
    return [*(Note(warning, urgent=True) for warning in warnings), *dict.fromkeys(of_files)]
