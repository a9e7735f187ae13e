"""The section that ranks settings by validation, and compares them."""

from collections.abc import Sequence

from pairspace.report import plots
from pairspace.report.document import SPLIT_NAMES, Block, Cell, Note, Plot, Section, Table, figure_cells
from pairspace.report.groups import Setting, difference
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
            row["Mask"] = str(setting.runs[0].mask or "none")
        if setting.runs:
            row |= figure_cells([evaluation.figures() for evaluation in setting.evaluations(split)])
        rows.append(row)
    spread = ", mean ± sd over seeds" if any(len(setting.runs) > 1 for setting in settings) else ""
    return Table(
        name, f"{title}: {conditions_text(evaluations)}. {protocol_text(evaluations[0])}, in percent{spread}.", rows
    )


def ranking_blocks(settings: Sequence[Setting], test: str) -> list[Block]:
    """`test` says who sees the test split: the validation "winner", "all" or "none"."""
    several = len(settings) > 1
    blocks: list[Block] = [
        figures_table(
            "validation", f"Ranked by validation {settings[0].criterion}" if several else "Validation", settings, "val"
        )
    ]
    if test == "all" or (test == "winner" and not several):
        blocks.append(figures_table("test", "In validation's order" if several else "Test", settings, "test"))
    elif test == "winner":
        blocks.append(figures_table("test", "The setting that validation chose", settings[:1], "test"))
    for setting in settings:
        blocks += [Note(f"{run.path.name} failed: {run.failure}.", urgent=True) for run in setting.failed]
    shown = [(settings, "val"), (settings[: {"all": None, "winner": 1, "none": 0}[test]], "test")]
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
    caption = (
        f"Learning curves{which}: a line for each seed, with a dot at the epoch that was kept. "
        "Validation split, open world, top-1, under each run's own mask."
    )
    histories = {setting.label: [(run.history, run.best_epoch or 1) for run in setting.runs] for setting in shown}
    return Section(
        "Results", [*blocks, Plot("learning", caption, plots.learning_curves(histories, shown[0].runs[0].criterion))]
    )


def differences_table(name: str, pairs: Sequence[tuple[Setting, Setting]], splits: Sequence[str]) -> Table:
    rows: list[dict[str, Cell]] = [
        {"A": first.label, "B": second.label}
        | {
            f"A − B, {SPLIT_NAMES[split]}": difference(first.evaluations(split), second.evaluations(split))
            for split in splits
        }
        for first, second in pairs
    ]
    evaluations = [
        each for pair in pairs for setting in pair for split in splits for each in setting.evaluations(split)
    ]
    caption = (
        f"Differences in {pairs[0][0].criterion} over shared seeds, in points, with a {INTERVAL}: "
        f"{conditions_text(evaluations)}. On validation, a setting that was chosen there is flattered."
    )
    return Table(name, caption, rows)
