"""The section that ranks cross-validated settings."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.eval.curves import FIGURES
from pairspace.report import plots
from pairspace.report.document import Block, Cell, Note, Percent, Plot, Section, Table, figure_cells
from pairspace.report.groups import Scorer, distinguishing_values, setting_label
from pairspace.runs import Run

_PLOTTED = 8


class Folded(NamedTuple):
    """One setting. Its epoch is the best of the curve averaged over all folds, so a noisy curve gains nothing."""

    values: dict[str, str]
    runs: list[Run]
    curves: dict[str, np.ndarray]  # figure, or loss -> [folds, epochs], averaged over seeds

    @property
    def epoch(self) -> int:
        return 1 + int(self.curves["auc"].mean(axis=0).argmax())

    def at_epoch(self, figure: str = "auc") -> np.ndarray:
        return self.curves[figure][:, self.epoch - 1]


def folds_section(runs: Sequence[Run], scorer: Scorer) -> Section:
    if len({run.settings.folds for run in runs}) > 1:
        raise PairspaceError("These runs were not validated on the same folds. Make a report for each sweep.")
    if (scorer.worlds, scorer.topk) != (("open",), 1) or scorer.masking:
        raise PairspaceError(
            "Folds are ranked as they were validated: open world, top-1. Leave out --world and --topk, "
            "and any other mask."
        )
    groups: dict[tuple[Any, ...], dict[tuple[int, int], Run]] = defaultdict(dict)
    for run in runs:
        scorer.cache(run)  # refuses runs of different data sets
        groups[tuple(sorted((run.key | {"seed": None, "fold": None, "code": run.record.get("head_code")}).items()))][
            run.settings.fold, run.settings.seed
        ] = run
    grouped = [[group[place] for place in sorted(group)] for group in groups.values()]
    failed = [run for run in runs if run.status == "failed"]
    named = zip(distinguishing_values([own[0] for own in grouped]), grouped, strict=True)
    ranked = [_folded(values, own) for values, own in named if all(run.status != "failed" for run in own)]
    if not ranked:
        raise PairspaceError(
            f"Every setting has a failed run, as {failed[0].path}: {failed[0].failure}. Try a lower --lr."
        )
    ranked.sort(key=lambda setting: -setting.at_epoch().mean())

    blocks: list[Block] = [_table(ranked)]
    blocks += [
        Note(f"{run.path.name} failed, so its setting is left out: {run.failure}.", urgent=True) for run in failed
    ]
    histories = {_label(setting): [(_mean_history(setting), setting.epoch)] for setting in ranked[:_PLOTTED]}
    caption = f"Learning curves of the best {len(histories)}, averaged over folds, with a dot at the best epoch."
    return Section("Cross-validation", [*blocks, Plot("folds", caption, plots.learning_curves(histories, "auc"))])


def _folded(values: dict[str, str], runs: list[Run]) -> Folded:
    by_fold = [[run for run in runs if run.settings.fold == fold] for fold in range(runs[0].settings.folds or 1)]
    if not all(by_fold):
        raise PairspaceError(f"{runs[0].path} is one of {len(by_fold)} folds. Report on its whole sweep.")
    curves = {
        name: np.array([np.mean([[entry[name] for entry in run.history] for run in own], axis=0) for own in by_fold])
        for name in (*FIGURES, "loss")
    }
    return Folded(values, runs, curves)


def _table(ranked: Sequence[Folded]) -> Table:
    first, folds = ranked[0].runs[0], len(ranked[0].at_epoch())
    rows: list[dict[str, Cell]] = [
        {
            **(setting.values or {"head": _label(setting)}),
            "Seeds": ", ".join(map(str, sorted({run.settings.seed for run in setting.runs}))),
            "Epoch": setting.epoch,
            **figure_cells([{name: setting.at_epoch(name)[fold] for name in FIGURES} for fold in range(folds)]),
            "AUC behind": Percent((ranked[0].at_epoch() - setting.at_epoch()).tolist(), 2) if place else None,
        }
        for place, setting in enumerate(ranked)
    ]
    mask = (
        "mask as shown"
        if {"feasibility", "threshold", "mask_seen"} & set(rows[0])
        else f"mask {first.mask}"
        if first.mask
        else "no mask"
    )
    backbone = "as shown" if "backbone" in rows[0] else first.extraction["backbone"]
    caption = (
        f"Ranked by AUC over {folds} folds of held-out pairs: training and validation images, open world, {mask}, "
        f"top-1, backbone {backbone}. Published protocol, in percent, mean ± sd over folds, at the epoch of the best "
        "mean. The last column is paired, fold by fold. "
        "Folds differ from the data set's own split, and so do their figures."
    )
    return Table("folds", caption, rows)


def _label(setting: Folded) -> str:
    return setting_label(setting.values, setting.runs[0])


def _mean_history(setting: Folded) -> list[dict[str, float]]:
    means = zip(setting.curves["loss"].mean(axis=0), setting.curves["auc"].mean(axis=0), strict=True)
    return [{"epoch": epoch, "loss": loss, "auc": auc} for epoch, (loss, auc) in enumerate(means, 1)]
