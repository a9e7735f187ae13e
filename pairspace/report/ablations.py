"""The section for each kind of ablation."""

from collections.abc import Callable, Sequence

import numpy as np

from pairspace.feasibility import Mask
from pairspace.heads import find_head
from pairspace.heads.registry import unread_settings
from pairspace.report import plots
from pairspace.report.document import SPLIT_NAMES, Block, Cell, Note, Plot, Section, Table, figure_cells
from pairspace.report.groups import Scorer, Setting, difference, group_runs
from pairspace.report.ranking import INTERVAL, figures_table
from pairspace.report.text import conditions_text, protocol_text, removal_notes
from pairspace.runs import Evaluation, Sweep
from pairspace.runs.sweep_folder import ablation_masks, read_ablation
from pairspace.settings import FILE_SETTINGS, STRATEGIES, show_setting
from pairspace.train.ablations import scan_thresholds

_HEAD_NAMES = {
    "tmn": "TMN",
    "aop": "AoP",
    "le+": "LE+",
    "visprod": "VisProd",
    "symnet": "SymNet",
    "compcos": "CompCos",
    "cge": "CGE",
    "kgsp": "KG-SP",
}
_SPREAD = "Mean ± sd, with a small dot for each seed"


def depth_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = group_runs(ablation.runs, scorer)
    return _one_setting("depth", "Layers in each classifier", ranked, sorted(ranked, key=_depth), splits)


def pseudo_labels_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked = group_runs(ablation.runs, scorer)
    in_order = sorted(ranked, key=lambda setting: STRATEGIES.index(setting.first.settings.pseudo_labels))
    return _one_setting("pseudo_labels", "Pseudo-labels", ranked, in_order, splits)


def baselines_section(table: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    ranked, order = group_runs(table.runs, scorer), [run.path for run in table.runs]
    methods = sorted(ranked, key=lambda setting: order.index(setting.first.path))
    for method in methods:
        settings = method.first.settings
        additions = {
            " (closed world)": settings.train_world == "closed",
            ", marginalised": settings.marginalise,
            " + pseudo-labels": settings.pseudo_labels != "none",
            " + entropy": settings.entropy > 0,
        }
        method.values = {"Method": _head_name(method) + "".join(text for text, used in additions.items() if used)}
    blocks: list[Block] = [figures_table(f"baselines-{split}", "Methods", methods, split) for split in splits]
    finished = [method for method in methods if method.runs]
    blocks.append(_training_table(finished, read_ablation(table.path).get("given", [])))
    scores = {SPLIT_NAMES[split]: {each.values["Method"]: each.scores(split) for each in finished} for split in splits}
    conditions = conditions_text(evaluation for split in splits for evaluation in ranked[0].evaluations(split))
    figure = plots.against_setting(scores, "", ranked[0].criterion, ordered=False)
    return Section("Baselines", [*blocks, Plot("baselines", f"{_SPREAD}: {conditions}.", figure)])


def _training_table(methods: Sequence[Setting], given: Sequence[str]) -> Table:
    """Shows a reader whether a low figure may be one of too little training, or of other settings."""
    rows: list[dict[str, Cell]] = []
    for method in methods:
        settings = method.first.settings
        names = [name for name in given if name not in {*FILE_SETTINGS, *unread_settings(find_head(settings.head))}]
        rows.append(
            {
                "Method": method.values["Method"],
                "Epoch kept": ", ".join(str(run.best_epoch) for run in method.runs),
                "Epochs run": ", ".join(str(len(run.history)) for run in method.runs),
                "Of": settings.epochs,
                "Given": ", ".join(f"{name}={show_setting(getattr(settings, name))}" for name in names) or None,
            }
        )
    return Table("baselines-training", "How each method was trained. Settings that were not given are its own.", rows)


def _one_setting(
    name: str, title: str, ranked: Sequence[Setting], settings: Sequence[Setting], splits: Sequence[str]
) -> Section:
    """Tables and a plot of the figures against the values of one setting."""
    for setting in settings:
        setting.values = {name: str(getattr(setting.first.settings, name))}
    stem, best, finished = name.replace("_", "-"), ranked[0], [setting for setting in settings if setting.runs]
    blocks: list[Block] = [figures_table(f"{stem}-{split}", title, settings, split) for split in splits]
    blocks.append(Note(f"Validation {best.criterion} is best at {best.label}."))
    scores = {SPLIT_NAMES[split]: {each.values[name]: each.scores(split) for each in finished} for split in splits}
    conditions = conditions_text(evaluation for split in splits for evaluation in best.evaluations(split))
    figure = plots.against_setting(scores, title, best.criterion, ordered=name == "depth")
    blocks.append(Plot(stem, f"{_SPREAD}: {conditions}.", figure))
    return Section(f"Ablation: {stem}", blocks)


def masking_section(ablation: Sweep, scorer: Scorer, splits: Sequence[str]) -> Section:
    heads = sorted((each for each in group_runs(ablation.runs, scorer) if each.runs), key=_depth)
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
            scan.scores[_head_name(head)] = scores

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
            gain = difference(evaluations, head.evaluations(split)) if removed["pairs"] else "removes nothing"
        rows.append(
            {
                "Head": _head_name(head),
                "Mask": f"{mask}{' (tuned)' if origin == 'tuned' else ''}" if mask else "none",
                "Removed": removed["pairs"],
                "True removed": removed["true_pairs"],
                **figure_cells([evaluation.figures() for evaluation in evaluations]),
                f"{head.criterion} gain": gain,
            }
        )
        every += evaluations
    seeds = " and ".join(dict.fromkeys(head.seeds for head, _, _ in variants))
    caption = (
        f"Feasibility masks: {conditions_text(every)}. {protocol_text(every[0])}, in percent, "
        f"mean ± sd over seeds {seeds}. "
        f"Removed counts pairs, of {removed['of_pairs']:,} candidates and {removed['of_true_pairs']:,} true pairs. "
        f"The gain over no mask has a {INTERVAL}. Thresholds are tuned on validation"
        + (", which flatters them here." if split == "val" else ".")
    )
    return Table(f"masking-{split}", caption, rows)


def _depth(setting: Setting) -> int:
    return setting.first.settings.depth


def _head_name(setting: Setting) -> str:
    return _HEAD_NAMES[setting.first.settings.head]
