"""The sections that rank the settings of some runs on validation, and compare them."""

from collections import defaultdict
from collections.abc import Container, Sequence

from pairspace.eval.curves import FIGURES
from pairspace.feasibility.mask import world_variants
from pairspace.report import plots
from pairspace.report.document import TITLES, Block, Cell, Difference, Note, Percent, Plot, Section, Table
from pairspace.report.formats import blocks_text
from pairspace.report.tables import (
    INTERVAL,
    capitalised,
    curve_text,
    evaluation_cells,
    figure_cells,
    protocol_text,
    removal_notes,
)
from pairspace.runs.comparison import (
    FoldedSetting,
    Setting,
    differences,
    rank_folded_settings,
    rank_settings,
    selected_in_closed_world,
)
from pairspace.runs.evaluation import SPLIT_NAMES, Evaluation, caption_of, mask_phrase
from pairspace.runs.run import Run
from pairspace.runs.scorer import Scorer
from pairspace.runs.sweep import Stopped, Sweep
from pairspace.runs.titles import distinguishing_values, setting_label

_RIVALS = 3  # the best setting is compared with this many others
_PLOTTED = 8


def sweep_text(sweep: Sweep, device: str = "auto") -> tuple[str, str]:
    """A sweep's ranking on validation, for stdout, and the paths of its best runs, for stderr.

    The second is empty for cross-validation, whose runs are not for use. Reasons for doubt are logged.
    """
    scorer = Scorer("closed" if selected_in_closed_world(sweep.runs) else "open", device=device)
    blocks: list[Block] = [stopped_table(sweep)] if sweep.stopped else []
    best_runs = ""
    if sweep.runs[0].settings.folds:
        blocks += folds_section(sweep.runs, scorer).blocks
    else:
        scorer.choose_figures(sweep.runs)
        ranked = rank_settings(sweep.runs, scorer, [stopped.run for stopped in sweep.stopped])
        blocks += _ranking_blocks(ranked, "none")
        best_runs = "\nThe best setting's runs:\n" + "\n".join(f"  {run.path}" for run in ranked[0].runs)
    scorer.warn()
    return blocks_text(blocks), best_runs


def ranking_section(
    ranked: Sequence[Setting], test: str, compared: Sequence[tuple[Setting, Setting]], plotted: Container[str]
) -> Section:
    """The ranking, with differences and learning curves. `test` says who sees the test split: winner, all or none.

    `plotted` names the plots that the report has already. A swept number with one of its own gets no second.
    """
    blocks = _ranking_blocks(ranked, test)
    finished = [setting for setting in ranked if setting.runs]
    pairs = compared or [(finished[0], rival) for rival in finished[1 : 1 + _RIVALS]]
    if pairs:
        with_test = test == "all" or (test == "winner" and bool(compared))
        blocks.append(_differences_table(pairs, ("val", "test") if with_test else ("val",)))
    blocks += _number_plots(finished, plotted)
    blocks += _learning_plots(finished)
    return Section("Results", blocks)


def _ranking_blocks(ranked: Sequence[Setting], test: str) -> list[Block]:
    several = len(ranked) > 1
    title = f"Ranked by {ranked_by(ranked[0])}" if several else ""
    blocks: list[Block] = [figures_table("validation", title, ranked, "val")]
    shown = {"val": ranked}
    if test != "none":
        shown["test"] = ranked if test == "all" else ranked[:1]
        title = "In validation's order" if test == "all" else "The setting that validation chose"
        blocks.append(figures_table("test", title if several else "", shown["test"], "test"))
    for setting in ranked:
        blocks += [Note(f"{run.path.name} failed: {run.failure}.", urgent=True) for run in setting.failed]
    evaluations = []
    for split, settings in shown.items():
        blocks += worlds_tables(f"worlds-{split}", settings, split)
        evaluations += evaluations_of(settings, [split])
    return [*blocks, *removal_notes(evaluations)]


def evaluations_of(settings: Sequence[Setting], splits: Sequence[str]) -> list[Evaluation]:
    """The evaluation of every seed of some settings on some splits."""
    evaluations = []
    for setting in settings:
        for split in splits:
            evaluations += setting.evaluations(split)
    return evaluations


def criterion_title(setting: Setting) -> str:
    """The title of the figure that a setting's runs are chosen by."""
    return TITLES[setting.first.criterion]


def ranked_by(setting: Setting) -> str:
    """The figure that ranks a setting, with its world if that is not the world shown."""
    figure = f"validation {criterion_title(setting)}"
    return figure if setting.ranking_world == setting.scorer.world else f"closed-world {figure}"


def figures_table(name: str, title: str, settings: Sequence[Setting], split: str) -> Table:
    """The figures of each setting on one split, in the order given."""
    evaluations = evaluations_of(settings, [split])
    masks_differ = len({evaluation.conditions.mask for evaluation in evaluations}) > 1
    rows = []
    for setting in settings:
        row = _setting_cells(setting)
        if setting.runs:
            if masks_differ:
                row["Mask"] = str(setting.scorer.mask(setting.first) or "none")
            row |= evaluation_cells(setting.evaluations(split))
            if split == "val" and setting.ranking_world != setting.scorer.world:
                row[f"Closed-world {criterion_title(setting)}"] = Percent(setting.ranking_scores())
        rows.append(row)
    conditions = f"{title}: {caption_of(evaluations)}" if title else capitalised(caption_of(evaluations))
    return Table(name, f"{conditions}. {_method_text(settings, evaluations[0])}", rows)


def worlds_tables(name: str, settings: Sequence[Setting], split: str) -> list[Table]:
    """A table of each setting in each world, with its mask and without, or none if that would be no news."""
    finished = [setting for setting in settings if setting.runs]
    rows = []
    evaluations = []
    for setting in finished:
        for _, world, mask in world_variants(setting.scorer.mask(setting.first), setting.scorer.worlds):
            seeds = setting.evaluations(split, world) if mask else setting.evaluations_under(None, split, world)
            row = _setting_cells(setting) | {"World": world, "Mask": str(mask or "none")}
            rows.append(row | evaluation_cells(seeds))
            evaluations += seeds
    if len(rows) == len(finished):
        return []
    method = _method_text(finished, evaluations[0])
    caption = f"Side by side, from the same runs: {caption_of(evaluations)}. {method}"
    return [Table(name, caption, rows)]


def _setting_cells(setting: Setting) -> dict[str, Cell]:
    return {**(setting.values or {"head": setting.label}), "Seed numbers": setting.seeds}


def _method_text(settings: Sequence[Setting], evaluation: Evaluation) -> str:
    text = f"{protocol_text(evaluation)}, in percent"
    if any(len(setting.runs) > 1 for setting in settings):
        text += ", mean ± sd over seeds"
    closed = [setting.first.settings.select == "closed" for setting in settings]
    if all(closed):
        text += ". Epochs were chosen by closed-world validation AUC"
    elif any(closed):
        text += ". Epochs were chosen by closed-world validation AUC where select is closed"
    return text + "."


def _differences_table(pairs: Sequence[tuple[Setting, Setting]], splits: Sequence[str]) -> Table:
    """A row for each figure and each pair of settings, beginning with the figure that runs are chosen by."""
    intervals = [{split: differences(first, second, split) for split in splits} for first, second in pairs]
    rows = []
    for figure in reversed(pairs[0][0].evaluations("val")[0].figures()):
        for (first, second), by_split in zip(pairs, intervals, strict=True):
            row: dict[str, Cell] = {"A": first.label, "B": second.label, "Figure": TITLES[figure]}
            for split, by_figure in by_split.items():
                row[f"A − B, {SPLIT_NAMES[split]}"] = Difference(*by_figure[figure]) if by_figure else None
            rows.append(row)
    evaluations = evaluations_of([setting for pair in pairs for setting in pair], splits)
    caption = (
        f"Differences over shared seeds, in points, with a {INTERVAL}: "
        f"{caption_of(evaluations)}. On validation, a setting that was chosen there is flattered."
    )
    return Table("differences", caption, rows)


def _number_plots(finished: Sequence[Setting], plotted: Container[str]) -> list[Plot]:
    """For each number that was swept, the validation figure against it, with all else as in the best setting."""
    best = finished[0]
    drawn = []
    for name in best.values:
        others = {other: value for other, value in best.values.items() if other != name}
        line = [setting for setting in finished if others.items() <= setting.values.items()]
        numbers = [setting.first.settings.as_dict().get(name) for setting in line]
        if name in plotted or len(line) < 2 or not all(type(number) in (int, float) for number in numbers):
            continue
        line.sort(key=lambda setting: getattr(setting.first.settings, name))
        scores = {setting.values[name]: setting.ranking_scores() for setting in line}
        figure = plots.against_setting({"validation": scores}, name, criterion_title(best), ordered=True)
        held = f", with {setting_label(others, best.first)}" if others else ""
        conditions = caption_of(best.evaluations("val", best.ranking_world))
        caption = f"{criterion_title(best)} against {name}{held}. Mean ± sd, and a dot for each seed: {conditions}."
        drawn.append(Plot(f"against-{name.replace('_', '-')}", caption, figure))
    return drawn


def _learning_plots(finished: Sequence[Setting]) -> list[Plot]:
    """The learning curves of the best settings, with a plot for each figure that chose epochs."""
    by_figure = defaultdict(list)
    for setting in finished[:_PLOTTED]:
        by_figure[setting.first.selected_by, setting.first.record.exact].append(setting)
    which = f" of the best {_PLOTTED} settings" if len(finished) > _PLOTTED else ""
    drawn: list[Plot] = []
    for (figure, is_exact), settings in by_figure.items():
        world = settings[0].first.settings.world
        caption = (
            f"Learning curves{which}: a line for each seed, with a dot at the epoch that was kept. "
            f"Validation split, {world} world, top-1, under each run's own mask."
        )
        if settings[0].first.criterion == "auc":
            caption += f" {curve_text(is_exact)}."
        histories = {}
        for setting in settings:
            histories[setting.label] = [(run.validations, run.best_epoch or 0) for run in setting.runs]
        name = f"learning-{world}" if drawn else "learning"
        if any(plot.name == name for plot in drawn):
            name += "-exact" if is_exact else "-published"
        drawn.append(Plot(name, caption, plots.learning_curves(histories, figure)))
    return drawn


def folds_section(runs: Sequence[Run], scorer: Scorer) -> Section:
    """The ranking of cross-validated settings, with their learning curves."""
    ranked = rank_folded_settings(runs, scorer)
    blocks: list[Block] = [_folds_table(ranked)]
    for run in runs:
        if run.status == "failed":
            blocks.append(Note(f"{run.path.name} failed, so its setting is left out: {run.failure}.", urgent=True))
    histories = {setting.label: [(_mean_history(setting), setting.epoch)] for setting in ranked[:_PLOTTED]}
    which = f" of the best {_PLOTTED} settings" if len(ranked) > _PLOTTED else ""
    caption = f"Learning curves{which}, averaged over folds, with a dot at the best epoch."
    blocks.append(Plot("folds", caption, plots.learning_curves(histories, "auc")))
    return Section("Cross-validation", blocks)


def _folds_table(ranked: Sequence[FoldedSetting]) -> Table:
    best = ranked[0]
    folds = len(best.at_epoch())
    rows = []
    for setting in ranked:
        row: dict[str, Cell] = {**(setting.values or {"head": setting.label})}
        row["Seed numbers"] = ", ".join(map(str, sorted({run.settings.seed for run in setting.runs})))
        row["Epoch"] = setting.epoch
        row |= figure_cells([{name: setting.at_epoch(name)[fold] for name in FIGURES} for fold in range(folds)])
        row["AUC behind"] = None if setting is best else Percent((best.at_epoch() - setting.at_epoch()).tolist(), 2)
        rows.append(row)
    run = best.runs[0]
    masks_differ = best.values.keys() & {"feasibility", "threshold", "mask_seen"}
    mask = "mask as shown" if masks_differ else mask_phrase(run.mask)
    backbone = "as shown" if "backbone" in best.values else run.spec.backbone
    caption = (
        f"Ranked by AUC over {folds} folds of held-out pairs: training and validation images, open world, {mask}, "
        f"top-1, backbone {backbone}. {curve_text(run.record.exact)}, in percent, mean ± sd over folds, "
        "at the epoch of the best mean. The last column is paired, fold by fold. "
        "Folds differ from the data set's own split, and so do their figures."
    )
    return Table("folds", caption, rows)


def _mean_history(setting: FoldedSetting) -> plots.History:
    means = zip(setting.curves["loss"].mean(axis=0), setting.curves["auc"].mean(axis=0), strict=True)
    return [{"epoch": epoch, "loss": loss, "auc": auc} for epoch, (loss, auc) in enumerate(means, 1)]


def stopped_table(sweep: Sweep, name: str = "stopped") -> Table:
    """The settings of a sweep that halving stopped."""
    shown = distinguishing_values([stopped.run for stopped in sweep.stopped] + sweep.runs)
    by_setting: dict[tuple[tuple[str, str], ...], list[Stopped]] = defaultdict(list)
    for stopped, values in zip(sweep.stopped, shown, strict=False):
        by_setting[tuple(values.items())].append(stopped)
    figure = TITLES[sweep.stopped[0].figure]
    rows: list[dict[str, Cell]] = [
        {
            **dict(setting),
            "Stopped after epoch": seeds[0].epoch,
            f"Best {figure} by then": Percent([stopped.best for stopped in seeds]),
        }
        for setting, seeds in by_setting.items()
    ]
    survivors = [", ".join(map("=".join, values.items())) for values in shown[len(sweep.stopped) :]]
    caption = (
        f"Settings of {sweep.path.resolve().name} that halving stopped, with their validation {figure} in percent. "
        "These figures cannot be compared with those of runs that were trained in full: "
        f"{'; '.join(dict.fromkeys(survivors))}."
    )
    return Table(name, caption, rows)
