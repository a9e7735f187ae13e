"""Results for a terminal."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pairspace.report.document import SPLIT_NAMES, Block, Cell, Note, Percent, Table, figure_cells

if TYPE_CHECKING:  # a plain table needs no torch
    from pairspace.eval.result import Ranking, Result
    from pairspace.runs import Evaluation

_WIDTH = 100
_FIGURES = {"full": ("best_seen", "best_unseen", "best_hm", "auc"), "partial": ("seen", "unseen", "hm", "accuracy")}


def blocks_text(blocks: Iterable[Block]) -> str:
    """The tables and notes among the blocks."""
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(table_text(block))
        elif isinstance(block, Note):
            parts.append(_wrap(("NOTE: " if block.urgent else "") + block.text))
    return "\n\n".join(parts)


def table_text(table: Table) -> str:
    grid = [table.titles, *table.styled_rows(str, "*{}".format)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    aligns = [">" if table.is_numeric(column) else "<" for column in table.columns]
    lines = (
        "  ".join(f"{cell:{align}{width}}" for cell, align, width in zip(row, aligns, widths, strict=True)).rstrip()
        for row in grid
    )
    above, start = "", 0
    for group, span in table.spans():
        above = f"{above:<{sum(widths[:start]) + 2 * start - 1}} {group}" if group else above
        start += span
    caption = table.caption + " Here * stands for bold." * (grid[1:] != table.text_rows())
    return "\n".join([_wrap(caption), *[above] * bool(above), *lines])


def evaluation_text(evaluation: Evaluation, biased: bool = False) -> str:
    """`biased` adds the curve's figures for a run on partial labels, which has them only on request."""
    run = evaluation.run
    figures = {"at zero bias": evaluation.figures()} if run.is_partial else {}
    if biased or not run.is_partial:
        figures |= curve_figures(evaluation.result)
    if not run.is_partial:
        bias, seen, unseen, hm = evaluation.deployed
        figures[f"at validation's bias, {bias:.3g}"] = {"seen": seen, "unseen": unseen, "hm": hm}
    caption = f"{run.path}, epoch {run.best_epoch}: {conditions_text([evaluation])}"
    lines = [figures_text(caption, figures, evaluation.ranking)]
    if biased and run.is_partial:
        lines.append("The curves use the list of seen pairs, which a model trained on partial labels lacks.")
    return "\n".join(lines + ([_wrap(removal_text(evaluation))] if evaluation.mask else []))


def worlds_text(results: Iterable[Mapping[str, Any]]) -> str:
    """One table of several evaluations of one run or file, each given by its `as_dict`."""
    rows: list[dict[str, Cell]] = []
    for result in results:
        names = [
            name for name in _FIGURES["full" if result.get("labels", "full") == "full" else "partial"] if name in result
        ]
        removed = result["mask_removed"]
        rows.append(
            {"World": result["world"], "Mask": result["mask"] or "none"}
            | figure_cells([{name: result[name] for name in names}])
            | {kind.title(): Percent([result[f"{kind}_accuracy"]]) for kind in ("state", "object")}
            | ({"Removed": removed["pairs"], "True removed": removed["true_pairs"]} if removed else {})
        )
    source = f"{result['run']}, epoch {result['epoch']}" if "run" in result else result["file"]
    images = f"{SPLIT_NAMES[result['split']]} split" if result["split"] else "the file's own images"
    protocol = protocol_text(result.get("labels", "full"))
    caption = (
        f"{source}: {images}, top-{result['topk']}, backbone {result['backbone'] or 'unknown'}"
        f"{_leak_text(result.get('leaked_images'))}. {protocol}, with state and object accuracy, in percent."
    )
    return table_text(Table("", caption, rows))


def curve_figures(result: Result) -> dict[str, dict[str, float]]:
    return {"published protocol (best)": result.published.figures(), "exact curve (best)": result.exact.figures()}


def figures_text(caption: str, figures: dict[str, dict[str, float]], ranking: Ranking | Result) -> str:
    rows: list[dict[str, Cell]] = [{"": name, **figure_cells([values])} for name, values in figures.items()]
    is_seen = ranking.outcomes.is_seen
    return (
        f"{table_text(Table('', caption, rows))}\n"
        f"State accuracy {Percent([ranking.state_accuracy])}, object accuracy {Percent([ranking.object_accuracy])}, "
        f"over {is_seen.sum():,} seen and {(~is_seen).sum():,} unseen images."
    )


def protocol_text(labels: str) -> str:
    return {"partial": "Partial labels, at zero bias", "none": "No seen pairs, at zero bias"}.get(
        labels, "Published protocol"
    )


def conditions_text(evaluations: Iterable[Evaluation]) -> str:
    """The split, world, mask, k and backbone. A table must show in its rows any that differ."""
    evaluations = list(evaluations)
    leaked = max(each.leaked or 0 for each in evaluations)
    phrases = [
        (
            f"{SPLIT_NAMES[each.split]} split",
            f"{each.world} world",
            f"mask {each.mask}" if each.mask else "no mask",
            f"top-{each.topk}",
            f"backbone {each.predictions.cache.backbone}",
        )
        for each in evaluations
    ]
    columns = zip(("split", "world", "mask", "k", "backbone"), zip(*phrases, strict=True), strict=True)
    text = ", ".join(column[0] if len(set(column)) == 1 else f"{name} as shown" for name, column in columns)
    return text + _leak_text(leaked)


def _leak_text(leaked: int | None) -> str:
    return f", with a LEAK of {leaked:,} photos that were trained on" if leaked else ""


def removal_text(evaluation: Evaluation, splits: Sequence[str] = ()) -> str:
    """What an evaluation's mask removed. If that is nothing, `splits` are all that it holds for."""
    mask, removed = evaluation.mask, evaluation.removed()
    assert mask is not None
    if not removed["pairs"]:
        where = " and ".join(SPLIT_NAMES[split] for split in splits or [evaluation.split])
        return (
            f"On {where}, the mask {mask} removes nothing: no pair that it could remove scores {mask.threshold:g} or "
            "less, so its figures there equal those with no mask."
        )
    return removed_text(removed)


def removal_notes(evaluations: Iterable[Evaluation]) -> list[Note]:
    """What each mask removed from each split. In a closed world even the candidates differ by split."""
    by_mask: dict[str, dict[str, Evaluation]] = defaultdict(dict)
    for each in filter(lambda each: each.mask, evaluations):
        by_mask[str(each.mask)][each.split] = each
    notes = []
    for mask, by_split in by_mask.items():
        idle = [split for split, each in by_split.items() if not each.removed()["pairs"]]
        notes += [Note(removal_text(by_split[idle[0]], idle), urgent=True)] if idle else []
        active = (each for split, each in by_split.items() if split not in idle)
        notes += [Note(f"{mask}, on {SPLIT_NAMES[each.split]}. {removal_text(each)}") for each in active]
    return notes


def removed_text(removed: dict[str, int]) -> str:
    return (
        f"The mask removes {removed['pairs']:,} of {removed['of_pairs']:,} candidate pairs, among them "
        f"{removed['true_pairs']:,} of this split's {removed['of_true_pairs']:,} true pairs "
        f"({removed['images']:,} images)."
    )


def _wrap(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_long_words=False, break_on_hyphens=False)
