"""The section for each kind of ablation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pairspace.feasibility import Mask
from pairspace.feasibility.mask import oracle_mask
from pairspace.report import plots
from pairspace.report.document import SPLIT_NAMES, Block, Cell, Note, Plot, Section, Table, figure_cells
from pairspace.report.groups import Scorer, Setting, differences, group_runs, head_title, method_title, read_settings_of
from pairspace.report.published import beside_the_paper
from pairspace.report.ranking import INTERVAL, figures_table, worlds_tables
from pairspace.report.text import conditions_text, protocol_text, removal_notes
from pairspace.runs import Evaluation, Sweep
from pairspace.runs.sweep_folder import ablation_masks, read_ablation
from pairspace.settings import FILE_SETTINGS, KNOWN, STRATEGIES, show_setting
from pairspace.train.ablations import scan_thresholds

_MASK_LABELS = {None: "none", "given": "{}", "tuned": "{} (tuned)", "oracle": "pairs that occur (oracle)"}
_SPREAD = "Mean ± sd, with a small dot for each seed"


def depth_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = group_runs(ablation.runs, scorer)
    title = "Layers in each classifier" if ranked[0].first.settings.head == "kgsp" else "Depth"
    return _one_setting("depth", title, ranked, sorted(ranked, key=_depth), splits)


def pseudo_labels_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = group_runs(ablation.runs, scorer)
    in_order = sorted(ranked, key=lambda setting: STRATEGIES.index(setting.first.settings.pseudo_labels))
    return _one_setting("pseudo_labels", "Pseudo-labels", ranked, in_order, splits)


def baselines_section(table: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = group_runs(table.runs, scorer)
    methods = _in_order(ranked, table)
    for method in methods:
        method.values = {"Method": method_title(method.first)}
    blocks: list[Block] = [figures_table(f"baselines-{split}", "Methods", methods, split) for split in splits]
    blocks += _worlds_tables("baselines", methods, splits)
    finished = [method for method in methods if method.runs]
    blocks += beside_the_paper(finished) if "test" in splits else []
    blocks.append(_training_table(finished, read_ablation(table.path).get("given", [])))
    scores = {SPLIT_NAMES[split]: {each.values["Method"]: each.scores(split) for each in finished} for split in splits}
    conditions = conditions_text(evaluation for split in splits for evaluation in ranked[0].evaluations(split))
    figure = plots.against_setting(scores, "", ranked[0].criterion, ordered=False)
    return Section("Baselines", [*blocks, Plot("baselines", f"{_SPREAD}: {conditions}.", figure)])


def _training_table(methods: Sequence[Setting], given: Sequence[str]) -> Table:
    """Shows a reader whether a low figure may be one of too little training, or of other settings."""
    rows: list[dict[str, Cell]] = []
    for method in methods:
        settings, values = method.first.settings, read_settings_of(method.first)
        names = [name for name in given if name in values and name not in FILE_SETTINGS]
        own = ", ".join(f"{name}={show_setting(value)}" for name, value in values.items() if name not in KNOWN)
        rows.append(
            dict[str, Cell](Method=method.values["Method"])
            | _epochs_cells(method)
            | {"Given": ", ".join(f"{name}={show_setting(getattr(settings, name))}" for name in names) or None}
            | ({"Own options": own} if own else {})
        )
    return Table("baselines-training", "How each method was trained. Settings that were not given are its own.", rows)


def _one_setting(
    name: str, title: str, ranked: Sequence[Setting], settings: Sequence[Setting], splits: Sequence[str]
) -> Section:
    """Tables and a plot of the figures against the values of one setting."""
    for setting in settings:
        setting.values = {name: str(getattr(setting.first.settings, name))}
    stem, best, finished = name.replace("_", "-"), ranked[0], [setting for setting in settings if setting.runs]
    head = head_title(best.first.settings.head)
    blocks: list[Block] = [figures_table(f"{stem}-{split}", f"{title}, {head}", settings, split) for split in splits]
    blocks += _worlds_tables(stem, settings, splits)
    blocks += [_arms_table(f"{stem}-training", finished)]
    blocks.append(Note(f"{best.ranked_by[0].upper()}{best.ranked_by[1:]} is best at {best.label}."))
    if close := [
        each.label for each in ranked[1:] if each.runs and max(each.ranking_scores()) >= min(best.ranking_scores())
    ]:
        blocks.append(Note(f"That may be luck, since a seed of {' or of '.join(close)} did as well as one of its own."))
    if len(finished) > 1 and all(each.first.history == best.first.history for each in finished):
        blocks.append(Note(f"Every value of {name} trained alike. Check that {head} reads it.", urgent=True))
    scores = {SPLIT_NAMES[split]: {each.values[name]: each.scores(split) for each in finished} for split in splits}
    conditions = conditions_text(evaluation for split in splits for evaluation in best.evaluations(split))
    figure = plots.against_setting(scores, title, best.criterion, ordered=name == "depth")
    blocks.append(Plot(stem, f"{_SPREAD}: {conditions}.", figure))
    return Section(f"Ablation: {stem}", blocks)


def _arms_table(name: str, arms: Sequence[Setting]) -> Table:
    rows: list[dict[str, Cell]] = [
        {**arm.values, "Learning rate": f"{arm.first.settings.lr:g}", **_epochs_cells(arm)} for arm in arms
    ]
    return Table(name, "How each was trained, with a number of epochs for each seed.", rows)


def _epochs_cells(setting: Setting) -> dict[str, Cell]:
    return {
        "Epoch kept": ", ".join(str(run.best_epoch) for run in setting.runs),
        "Epochs run": ", ".join(str(len(run.history)) for run in setting.runs),
        "Of": setting.first.settings.epochs,
    }


def masking_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    heads = [each for each in _in_order(group_runs(ablation.runs, scorer), ablation) if each.runs]
    sources = ablation_masks(ablation)
    variants: list[tuple[Setting, Mask | None, str | None]] = []
    scans: dict[str, plots.Scan] = {}
    for head in heads:
        variants.append((head, None, None))
        predictions = [scorer.predictions(run) for run in head.runs]
        for source in sources:
            masks, scores = scan_thresholds(predictions, source, scorer.world, scorer.topk)
            best = int(np.argmax(scores.mean(axis=1)))  # of equals, the one that removes least
            variants += [(head, source, "given"), (head, masks[best], "tuned")]
            removed = [np.mean(~mask.kept(head.runs[0].seen)) for mask in masks]
            scan = scans.setdefault(
                source.feasibility.name, plots.Scan([mask.threshold for mask in masks], removed, {})
            )
            scan.scores[head_title(head.first.settings.head)] = scores
        variants.append((head, oracle_mask(scorer.cache(head.first).dataset), "oracle"))

    blocks: list[Block] = [_masking_table(variants, split) for split in splits]
    for source in sources:
        notes = removal_notes(scorer.evaluate(heads[0].runs[0], split, source) for split in splits)
        if notes[0].urgent:  # or else the tables say it all
            scores = source.feasibility.scores
            span = f" Its scores run from {np.nanmin(scores):.3g} to {np.nanmax(scores):.3g}."
            blocks += [Note(notes[0].text + span, urgent=True), *notes[1:]]
    if scans:
        caption = (
            f"{heads[0].criterion} against the threshold, mean ± sd over seeds, with a star at the tuned "
            f"threshold, and below it the share of all pairs removed: validation split, "
            f"{scorer.world} world, top-{scorer.topk}, "
            f"backbone {heads[0].runs[0].extraction['backbone']}."
        )
        blocks.append(Plot("masking", caption, plots.against_threshold(scans, heads[0].criterion)))
    return Section("Ablation: masking", blocks)


SECTIONS: dict[str, Callable[[Sweep, Scorer, Sequence[str]], Section]] = {
    "baselines": baselines_section,
    "depth": depth_section,
    "masking": masking_section,
    "pseudo-labels": pseudo_labels_section,
}


def _masking_table(variants: Sequence[tuple[Setting, Mask | None, str | None]], split: str) -> Table:
    rows: list[dict[str, Cell]] = []
    every: list[Evaluation] = []
    for head, mask, origin in variants:
        evaluations = [head.scorer.evaluate(run, split, mask) for run in head.runs]
        removed = evaluations[0].removed()
        gain: Cell = None
        if mask:
            unmasked = [head.scorer.evaluate(run, split, None) for run in head.runs]
            gain = differences(evaluations, unmasked)[head.first.criterion] if removed["pairs"] else "removes nothing"
        rows.append(
            {
                "Head": head_title(head.first.settings.head),
                "Mask": _MASK_LABELS[origin].format(mask),
                "Removed": removed["pairs"],
                "True removed": removed["true_pairs"],
                **figure_cells([evaluation.figures() for evaluation in evaluations]),
                f"{head.criterion} gain": gain,
            }
        )
        every += evaluations
    seeds = " and ".join(dict.fromkeys(head.seeds for head, _, _ in variants))
    caption = (
        f"Feasibility masks: {conditions_text(every)}. {protocol_text(every[0].run.labels)}, in percent, "
        f"mean ± sd over seeds {seeds}. "
        f"Removed counts pairs, of {removed['of_pairs']:,} candidates and {removed['of_true_pairs']:,} true pairs. "
        "The oracle keeps just the pairs that occur in any split, and shows what perfect knowledge would give. "
        f"The gain over no mask has a {INTERVAL}. Thresholds are tuned on validation"
        + (", which flatters them here." if split == "val" else ".")
    )
    return Table(f"masking-{split}", caption, rows)


def _depth(setting: Setting) -> int:
    return setting.first.settings.depth


def _in_order(settings: Sequence[Setting], sweep: Sweep) -> list[Setting]:
    order = [run.path for run in sweep.runs]
    return sorted(settings, key=lambda setting: order.index(setting.first.path))


def _worlds_tables(stem: str, settings: Sequence[Setting], splits: Sequence[str]) -> list[Table]:
    tables = (table for split in splits for table in worlds_tables(settings, split))
    return [replace(table, name=f"{stem}-{table.name}") for table in tables]
