"""The section that ranks settings by validation, and compares them."""

from collections.abc import Sequence

from pairspace.eval.worlds import world_variants
from pairspace.report import plots
from pairspace.report.document import (
    SPLIT_NAMES,
    TITLES,
    Block,
    Cell,
    Note,
    Percent,
    Plot,
    Section,
    Table,
    figure_cells,
)
from pairspace.report.groups import Setting, differences
from pairspace.report.text import conditions_text, protocol_text, removal_notes

INTERVAL = "95% paired bootstrap interval, from 1,000 resamples of seeds and images"
_RIVALS = 3
_PLOTTED = 8


def figures_table(name: str, title: str, settings: Sequence[Setting], split: str) -> Table:
    """A row for each setting, in the order given."""
    evaluations = [evaluation for setting in settings for evaluation in setting.evaluations(split)]
    masks_differ = len({str(evaluation.mask) for evaluation in evaluations}) > 1
    rows = []
    for setting in settings:
        row: dict[str, Cell] = {**(setting.values or {"head": setting.label}), "Seeds": setting.seeds}
        if setting.runs and masks_differ:
            row["Mask"] = str(setting.scorer.mask(setting.first) or "none")
        if setting.runs:
            row |= figure_cells([evaluation.figures() for evaluation in setting.evaluations(split)])
            if split == "val" and setting.ranking_world != setting.scorer.world:
                row[f"Closed-world {setting.criterion}"] = Percent(setting.ranking_scores())
        rows.append(row)
    return Table(name, f"{title}: {conditions_text(evaluations)}. {_method_text(settings)}", rows)


def worlds_tables(settings: Sequence[Setting], split: str) -> list[Table]:
    """Each setting in each world that was asked for, with its mask and without. Nothing if that would be no news."""
    rows: list[dict[str, Cell]] = []
    every, finished = [], [setting for setting in settings if setting.runs]
    for setting in finished:
        scorer = setting.scorer
        for _, world, mask in world_variants(scorer.mask(setting.first), scorer.worlds):
            evaluations = [scorer.evaluate(run, split, mask and scorer.mask(run), world) for run in setting.runs]
            rows.append(
                {**(setting.values or {"head": setting.label}), "Seeds": setting.seeds}
                | {"World": world, "Mask": str(mask or "none")}
                | figure_cells([evaluation.figures() for evaluation in evaluations])
            )
            every += evaluations
    if len(rows) == len(finished):
        return []
    caption = f"Side by side, from the same weights: {conditions_text(every)}. {_method_text(finished)}"
    return [Table(f"worlds-{split}", caption, rows)]


def _method_text(settings: Sequence[Setting]) -> str:
    spread = ", mean ± sd over seeds" if any(len(setting.runs) > 1 for setting in settings) else ""
    closed = [setting.first.settings.select == "closed" for setting in settings]
    chosen = f" Epochs were chosen by closed-world validation AUC{'' if all(closed) else ' where select is closed'}."
    return f"{protocol_text(settings[0].first.labels)}, in percent{spread}.{chosen * any(closed)}"


def ranking_blocks(settings: Sequence[Setting], test: str) -> list[Block]:
    """`test` says who sees the test split: the validation "winner", "all" or "none"."""
    several = len(settings) > 1
    blocks: list[Block] = [
        figures_table("validation", f"Ranked by {settings[0].ranked_by}" if several else "Validation", settings, "val")
    ]
    if test == "all" or (test == "winner" and not several):
        blocks.append(figures_table("test", "In validation's order" if several else "Test", settings, "test"))
    elif test == "winner":
        blocks.append(figures_table("test", "The setting that validation chose", settings[:1], "test"))
    for setting in settings:
        blocks += [Note(f"{run.path.name} failed: {run.failure}.", urgent=True) for run in setting.failed]
    shown = [(settings, "val"), (settings[: {"all": None, "winner": 1, "none": 0}[test]], "test")]
    blocks += [table for some, split in shown for table in worlds_tables(some, split)]
    return [*blocks, *removal_notes(each for some, split in shown for one in some for each in one.evaluations(split))]


def ranking_section(settings: Sequence[Setting], test: str, compared: Sequence[tuple[Setting, Setting]]) -> Section:
    blocks = ranking_blocks(settings, test)
    finished = [setting for setting in settings if setting.runs]
    pairs = compared or [(finished[0], rival) for rival in finished[1 : 1 + _RIVALS]]
    if pairs:
        with_test = test == "all" or (test == "winner" and bool(compared))
        blocks.append(differences_table("differences", pairs, ("val", "test") if with_test else ("val",)))
    shown = finished[:_PLOTTED]
    which = f" of the best {len(shown)} settings" if len(shown) < len(finished) else ""
    for place, figure in enumerate(dict.fromkeys(setting.first.selected_by for setting in shown)):
        own = [setting for setting in shown if setting.first.selected_by == figure]
        world = own[0].first.settings.select
        caption = (
            f"Learning curves{which}: a line for each seed, with a dot at the epoch that was kept. "
            f"Validation split, {world} world, top-1, under each run's own mask."
        )
        histories = {setting.label: [(run.validations, run.best_epoch or 0) for run in setting.runs] for setting in own}
        blocks.append(Plot("learning" + f"-{world}" * place, caption, plots.learning_curves(histories, figure)))
    return Section("Results", blocks)


def differences_table(name: str, pairs: Sequence[tuple[Setting, Setting]], splits: Sequence[str]) -> Table:
    """A row for each figure and pair, from the figure that runs are chosen by."""
    found = [{split: differences(a.evaluations(split), b.evaluations(split)) for split in splits} for a, b in pairs]
    rows: list[dict[str, Cell]] = [
        {"A": first.label, "B": second.label, "Figure": TITLES[figure]}
        | {f"A − B, {SPLIT_NAMES[split]}": by_split[split].get(figure) for split in splits}
        for figure in reversed(pairs[0][0].evaluations("val")[0].figures())
        for (first, second), by_split in zip(pairs, found, strict=True)
    ]
    evaluations = [
        each for pair in pairs for setting in pair for split in splits for each in setting.evaluations(split)
    ]
    caption = (
        f"Differences over shared seeds, in points, with a {INTERVAL}: "
        f"{conditions_text(evaluations)}. On validation, a setting that was chosen there is flattered."
    )
    return Table(name, caption, rows)
