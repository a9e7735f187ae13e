"""Looking at feasibility scores: their extremes, and how well they tell real pairs from others."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from pairspace.errors import PairspaceError, counted, some
from pairspace.feasibility import Feasibility, read_feasibility
from pairspace.feasibility.table import distinct_names
from pairspace.features.cache import Data, read_pairs
from pairspace.report.document import Cell, Percent, Plot, Section, Table
from pairspace.storage.files import PathLike

Shares = tuple[np.ndarray, np.ndarray]


def extremes(feasibility: Feasibility, top: int = 5, of: str | None = None) -> Table:
    """The most and the least feasible pairs, as in the paper's table 6: of all, or of one state or object."""
    vocabulary = feasibility.vocabulary
    scored = ~np.isnan(feasibility.scores)
    if of is not None:
        if of not in vocabulary.states + vocabulary.objects:
            raise PairspaceError(
                f"{of!r} is neither a state nor an object here. Choose from: "
                f"{some(vocabulary.states + vocabulary.objects, 12)}."
            )
        scored &= np.logical_or.outer(np.array(vocabulary.states) == of, np.array(vocabulary.objects) == of)
    pairs = np.flatnonzero(scored)
    ranked = pairs[np.argsort(-feasibility.scores.take(pairs), kind="stable")].tolist()
    rows: list[dict[str, Cell]] = [
        {
            "Most feasible": vocabulary.pair_name(best),
            "Score": f"{feasibility.scores.take(best):.3f}",
            "Least feasible": vocabulary.pair_name(worst),
            "Score ": f"{feasibility.scores.take(worst):.3f}",  # the space keeps the two columns apart
        }
        for best, worst in zip(ranked[:top], ranked[::-1], strict=False)
    ]
    low = np.count_nonzero(feasibility.scores.take(pairs) <= 0)
    return Table(
        "extremes",
        f"{feasibility.name}: {counted(len(pairs), 'pair')} with a score, {low:,} of them at 0 or less.",
        rows,
    )


def compare_sources(data: Data, files: Sequence[PathLike], out: PathLike | None = None) -> Table:
    """How many real pairs each table accepts and how many others it rejects, as in the paper's figure 4.

    With `out`, the table and the figure are written there in every format of a report.
    """
    vocabulary, pairs = read_pairs(data)
    real = pairs.any(axis=0)
    seen = pairs[0]
    rows: list[dict[str, Cell]] = []
    curves = {}
    for source in distinct_names([read_feasibility(file, vocabulary) for file in files]):
        scored = ~np.isnan(source.scores)
        listed = np.sort(source.scores[scored & real])
        unseen = np.sort(source.scores[scored & real & ~seen])
        absent = np.sort(source.scores[scored & ~real])
        if not len(listed) or not len(absent):
            raise PairspaceError(
                f"{source.name} must score both pairs that the data lists and pairs that it does not. "
                "Use a larger vocabulary."
            )
        rows.append(
            {
                "Source": source.name,
                "Scored": int(scored.sum()),
                "Real accepted": Percent([np.mean(listed > 0)]),
                "Unseen accepted": Percent([np.mean(unseen > 0)]) if len(unseen) else None,
                "Others rejected": Percent([np.mean(absent <= 0)]),
                "Unseen AUROC": Percent([_auroc(unseen, absent)]) if len(unseen) else None,
            }
        )
        curves[source.name] = _trade_off(listed, absent)
    caption = (
        f"Feasibility sources, in percent of the pairs that each scores, at threshold 0. "
        f"Real pairs are the {np.sum(real):,} listed for any split, of {seen.size:,}. AUROC is the chance that a "
        "real unseen pair outscores one that is not listed."
    )
    table = Table("sources", caption, rows)
    if out:
        _write(Path(out), table, curves)
    return table


def _trade_off(listed: np.ndarray, absent: np.ndarray) -> Shares:
    """The shares of listed pairs accepted and of others rejected, at rising thresholds and lastly at zero."""
    quantiles = np.quantile(np.concatenate([listed, absent]), np.linspace(0, 1, 400))
    thresholds = np.append(quantiles, 0)
    accepted = 1 - np.searchsorted(listed, thresholds, "right") / len(listed)
    rejected = np.searchsorted(absent, thresholds, "right") / len(absent)
    return accepted, rejected


def _auroc(higher: np.ndarray, lower: np.ndarray) -> float:
    """The chance that a score of `higher` beats one of the sorted `lower`. A tie counts half."""
    beaten = [np.searchsorted(lower, higher, side) for side in ("left", "right")]
    return float(np.mean(beaten) / len(lower))


def _write(folder: Path, table: Table, curves: dict[str, Shares]) -> None:
    from pairspace.report import plots  # these need matplotlib, which is slow to import
    from pairspace.report.writer import require_report_folder, write_sections

    require_report_folder(folder)
    plot = Plot("sources", "Each source as its threshold varies, with a dot at threshold 0.", plots.trade_off(curves))
    write_sections(folder, "pairspace: feasibility sources", [Section("Real pairs against others", [table, plot])])
