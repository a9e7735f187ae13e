"""The section for each kind of ablation, and for the table of baselines."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pairspace.data.benchmarks import recognise
from pairspace.errors import PairspaceError, counted, look_up
from pairspace.feasibility import Mask
from pairspace.feasibility.mask import oracle_mask
from pairspace.options import show_setting
from pairspace.report import plots
from pairspace.report.document import Block, Cell, Difference, Note, Plot, Section, Table
from pairspace.report.quoted import FIGURE_TITLES, dataset_key, read_quotes
from pairspace.report.runs import criterion_title, evaluations_of, figures_table, ranked_by, worlds_tables
from pairspace.report.tables import (
    INTERVAL,
    capitalised,
    evaluation_cells,
    figure_cells,
    protocol_text,
    removal_cells,
    removal_notes,
)
from pairspace.runs.comparison import Setting, differences, paired_differences, rank_settings
from pairspace.runs.evaluation import SPLIT_NAMES, caption_of
from pairspace.runs.scorer import Scorer, ThresholdScan, scan_thresholds
from pairspace.runs.sweep import Sweep, ablation_masks, read_ablation
from pairspace.runs.titles import FOOTING, head_title, method_title, used_settings, users_options
from pairspace.settings import FILE_SETTINGS, STRATEGIES
from pairspace.train import published

_TABLE_1 = ("ResNet18, frozen", "KG-SP, table 1")  # the backbone and the source of its quoted figures


def ablation_sections(sweeps: Sequence[Sweep], scorer: Scorer, splits: Sequence[str]) -> list[Section]:
    """A section for each of the sweeps that is an ablation."""
    by_kind: dict[str, Sweep] = {}
    for sweep in sweeps:
        kind = read_ablation(sweep.path).get("kind")
        if kind and by_kind.setdefault(kind, sweep) is not sweep:
            raise PairspaceError(
                f"{by_kind[kind].path} and {sweep.path} are both {kind} ablations. Make a report for each."
            )
    builders: dict[str, Callable[[Sweep, Scorer, Sequence[str]], Section]] = {
        "baselines": _baselines_section,
        "depth": _depth_section,
        "masking": _masking_section,
        "options": _options_section,
        "pseudo-labels": _pseudo_labels_section,
    }
    return [look_up(builders, kind, "ablation")(sweep, scorer, splits) for kind, sweep in by_kind.items()]


def _depth_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = rank_settings(ablation.runs, scorer)
    arms = sorted(ranked, key=lambda setting: setting.first.settings.depth)
    title = "Layers in each classifier" if ranked[0].first.settings.head == "kgsp" else "Depth"
    return _one_setting_section("depth", title, ranked, arms, splits)


def _pseudo_labels_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = rank_settings(ablation.runs, scorer)
    arms = sorted(ranked, key=lambda setting: STRATEGIES.index(setting.first.settings.pseudo_labels))
    return _one_setting_section("pseudo_labels", "Pseudo-labels", ranked, arms, splits)


def _options_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    """The whole method, and under it a named row for each change to its options."""
    ranked = rank_settings(ablation.runs, scorer)
    arms = _in_sweep_order(ranked, ablation)
    changes = read_ablation(ablation.path)["rows"]  # by name
    for arm, (name, change) in zip(arms, changes, strict=True):
        arm.values = {"Method": name, "Change": change}
    whole = arms[0]
    blocks: list[Block] = []
    for split in splits:
        table = figures_table(f"options-{split}", "Ablation", arms, split)
        for row, arm in zip(table.rows[1:], arms[1:], strict=True):
            intervals = differences(arm, whole, split)
            row[f"{criterion_title(arm)} change"] = Difference(*intervals[arm.first.criterion]) if intervals else None
        blocks.append(replace(table, caption=f"{table.caption} The change from the first row has a {INTERVAL}."))
        blocks += worlds_tables(f"options-worlds-{split}", arms, split)
    finished = {arm.values["Method"]: arm for arm in arms if arm.runs}
    for name, arm in list(finished.items())[1:]:
        if arm.first.history == whole.first.history:
            blocks.append(Note(f"{name} trained just as the first row did. Check that the head reads it.", urgent=True))
    blocks.append(_arms_plot("options", "", ranked[0], finished, splits))
    return Section("Ablation: options", blocks)


def _one_setting_section(
    name: str, title: str, ranked: Sequence[Setting], arms: Sequence[Setting], splits: Sequence[str]
) -> Section:
    """The figures against the values of one setting. `arms` are the `ranked` settings, in the order to show."""
    for arm in arms:
        arm.values = {name: str(getattr(arm.first.settings, name))}
    stem = name.replace("_", "-")
    best, *rivals = ranked
    head = head_title(best.first.settings.head)
    finished = [arm for arm in arms if arm.runs]

    blocks = _figures_tables(stem, f"{title}, {head}", arms, splits)
    rows: list[dict[str, Cell]] = [
        {**arm.values, "Learning rate": f"{arm.first.settings.lr:g}", **_epochs_cells(arm)} for arm in finished
    ]
    blocks.append(Table(f"{stem}-training", "How each was trained, with a number of epochs for each seed.", rows))
    blocks.append(Note(f"{capitalised(ranked_by(best))} is best at {best.label}."))
    worst_seed = min(best.ranking_scores())
    if close := [rival.label for rival in rivals if rival.runs and max(rival.ranking_scores()) >= worst_seed]:
        blocks.append(Note(f"That may be luck, since a seed of {' or of '.join(close)} did as well as one of its own."))
    if len(finished) > 1 and all(arm.first.history == best.first.history for arm in finished):
        blocks.append(Note(f"Every value of {name} trained alike. Check that {head} reads it.", urgent=True))
    blocks.append(_arms_plot(stem, title, best, {arm.values[name]: arm for arm in finished}, splits))
    return Section(f"Ablation: {stem}", blocks)


def _figures_tables(stem: str, title: str, arms: Sequence[Setting], splits: Sequence[str]) -> list[Block]:
    blocks: list[Block] = [figures_table(f"{stem}-{split}", title, arms, split) for split in splits]
    for split in splits:
        blocks += worlds_tables(f"{stem}-worlds-{split}", arms, split)
    return blocks


def _arms_plot(stem: str, axis: str, best: Setting, arms: dict[str, Setting], splits: Sequence[str]) -> Plot:
    """Each arm's score on each split. `arms` are by their labels on the axis."""
    scores = {}
    for split in splits:
        scores[SPLIT_NAMES[split]] = {label: arm.scores(split) for label, arm in arms.items()}
    figure = plots.against_setting(scores, axis, criterion_title(best), ordered=stem == "depth")
    conditions = caption_of(evaluations_of([best], splits))
    return Plot(stem, f"Mean ± sd, with a small dot for each seed: {conditions}.", figure)


def _epochs_cells(setting: Setting) -> dict[str, Cell]:
    return {
        "Epoch kept": ", ".join(str(run.best_epoch) for run in setting.runs),
        "Epochs run": ", ".join(str(len(run.history)) for run in setting.runs),
        "Of": setting.first.settings.epochs,
    }


def _in_sweep_order(settings: Sequence[Setting], sweep: Sweep) -> list[Setting]:
    order = [run.path for run in sweep.runs]
    return sorted(settings, key=lambda setting: order.index(setting.first.path))


def _baselines_section(sweep: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = rank_settings(sweep.runs, scorer)
    methods = _in_sweep_order(ranked, sweep)
    for method in methods:
        method.values = {"Method": method_title(method.first), **_footing_cells(method)}
    finished = [method for method in methods if method.runs]
    blocks = _figures_tables("baselines", "Methods", methods, splits)
    if "test" in splits:
        blocks += _published_blocks(finished, scorer)
    blocks.append(_training_table(finished, read_ablation(sweep.path).get("given", [])))
    by_title = {method.values["Method"]: method for method in finished}
    blocks.append(_arms_plot("baselines", "", ranked[0], by_title, splits))
    return Section("Baselines", blocks)


def _footing_cells(method: Setting) -> dict[str, str]:
    """The parts of a method's input and of its choice of epoch that are not the same in all the methods."""
    return {name: value for name, value in method.values.items() if name in FOOTING}


def _training_table(methods: Sequence[Setting], given: Sequence[str]) -> Table:
    """How each method was trained, which shows whether a low figure may come of too little training."""
    rows = []
    for method in methods:
        values = used_settings(method.first)
        names = [name for name in given if name in values and name not in FILE_SETTINGS]
        row: dict[str, Cell] = {**method.values, **_epochs_cells(method)}
        row["Given"] = ", ".join(f"{name}={show_setting(values[name])}" for name in names) or None
        if options := users_options(method.first):
            row["Own options"] = ", ".join(f"{name}={text}" for name, text in options.items())
        rows.append(row)
    return Table("baselines-training", "How each method was trained. Settings that were not given are its own.", rows)


def _published_blocks(methods: Sequence[Setting], scorer: Scorer) -> list[Block]:
    """Our figures beside those of the paper's table 1, if they are of a benchmark and scored as the paper's are."""
    first = methods[0].first
    dataset = scorer.cache(first).dataset
    benchmark = recognise(dataset)
    if not benchmark or first.is_partial or scorer.world != "open" or scorer.topk != 1:
        return []
    table_1 = {
        quote.method: quote.figures
        for quote in read_quotes()
        if (quote.dataset, quote.backbone, quote.source) == (dataset_key(benchmark.name), *_TABLE_1)
    }
    rows = []
    departures = []
    for method in methods:
        title = method_title(method.first)
        row: dict[str, Cell] = {"Method": title, **evaluation_cells(method.evaluations("test"))}
        row["Best seed"] = figure_cells([{"auc": max(method.scores("test"))}])["AUC"]
        for name in FIGURE_TITLES:
            row[f"Published {name}"] = table_1[title][name] if title in table_1 else None
        rows.append(row)
        if title in table_1:
            unlike = published.unlike_method(method.first.settings, dataset)
            # On UT-Zappos that mask removes nothing.
            if title == "KG-SP" and benchmark.name != "ut-zappos" and not scorer.mask(method.first):
                unlike.append("no ConceptNet mask")
            if unlike:
                departures.append(f"{title}: {', '.join(unlike)}.")

    groups = {name: ("pairspace", name) for name in (*FIGURE_TITLES, "Best seed")}
    groups |= {f"Published {name}": ("Published", name) for name in FIGURE_TITLES}
    caption = (
        f"Beside table 1 of the paper, on {benchmark.name}: test split, open world, top-1, in percent. "
        "Ours are mean ± sd over seeds. The published figures are the best of several runs, so the AUC of our best "
        "seed is shown too. It was picked on test, and is no fair estimate."
    )
    blocks: list[Block] = [Table("baselines-published", caption, rows, groups=groups)]
    if warning := published.unlike_features(first.spec):
        blocks.append(Note(warning, urgent=True))
    if departures:
        blocks.append(Note(f"Unlike the paper. {' '.join(departures)}"))
    return blocks


class _Variant(NamedTuple):
    """A row of the masking table."""

    head: Setting
    mask: Mask | None
    label: str  # of the mask


def _masking_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    heads = [head for head in _in_sweep_order(rank_settings(ablation.runs, scorer), ablation) if head.runs]
    sources = ablation_masks(ablation)
    variants = []
    scans: dict[str, dict[str, ThresholdScan]] = defaultdict(dict)  # by source, then by head
    for head in heads:
        variants.append(_Variant(head, None, "none"))
        for source in sources:
            scan = scan_thresholds(head.runs, source, scorer)
            scans[source.feasibility.name][head_title(head.first.settings.head)] = scan
            tuned = scan.masks[scan.best]
            variants.append(_Variant(head, source, str(source)))
            variants.append(_Variant(head, tuned, f"{tuned} (tuned)"))
        variants.append(_Variant(head, oracle_mask(scorer.cache(head.first).dataset), "pairs that occur (oracle)"))

    run = heads[0].first
    blocks: list[Block] = [_masking_table(variants, split) for split in splits]
    for source in sources:
        first_note, *other_notes = removal_notes(scorer.evaluate(run, split, source) for split in splits)
        if first_note.urgent:  # the mask removes nothing; otherwise the tables say it all
            scores = source.feasibility.scores
            span = f" Its scores run from {np.nanmin(scores):.3g} to {np.nanmax(scores):.3g}."
            blocks += [Note(first_note.text + span, urgent=True), *other_notes]
    if scans:
        criterion = criterion_title(heads[0])
        caption = (
            f"{criterion} against the threshold, mean ± sd over seeds, with a star at the tuned threshold, and "
            f"below it the share of all pairs removed: validation split, {scorer.world} world, top-{scorer.topk}, "
            f"backbone {run.spec.backbone}."
        )
        blocks.append(Plot("masking", caption, plots.against_threshold(scans, criterion)))
    return Section("Ablation: masking", blocks)


def _masking_table(variants: Sequence[_Variant], split: str) -> Table:
    rows = []
    evaluations = []
    for head, mask, label in variants:
        seeds = head.evaluations_under(mask, split)
        gain: Cell = None
        if mask and seeds[0].removed()["pairs"]:
            intervals = paired_differences(seeds, head.evaluations_under(None, split))
            gain = Difference(*intervals[head.first.criterion])
        elif mask:
            gain = "removes nothing"
        row: dict[str, Cell] = {"Head": head_title(head.first.settings.head), **_footing_cells(head), "Mask": label}
        row |= removal_cells(seeds[0])
        row |= evaluation_cells(seeds)
        row[f"{criterion_title(head)} gain"] = gain
        rows.append(row)
        evaluations += seeds
    totals = evaluations[0].removed()
    seed_lists = " and ".join(dict.fromkeys(variant.head.seeds for variant in variants))
    caption = (
        f"Feasibility masks: {caption_of(evaluations)}. {protocol_text(evaluations[0])}, "
        f"in percent, mean ± sd over seeds {seed_lists}. "
        f"Removed counts pairs, of {totals['of_pairs']:,} candidates and "
        f"{counted(totals['of_true_pairs'], 'true pair')}. "
        "The oracle keeps just the pairs that occur in any split, and shows what perfect knowledge would give. "
        f"The gain over no mask has a {INTERVAL}. Thresholds are tuned on validation"
    )
    caption += ", which flatters them here." if split == "val" else "."
    return Table(f"masking-{split}", caption, rows)
