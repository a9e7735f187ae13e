"""Commands that make and inspect feasibility scores."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pairspace.cli import options
from pairspace.cli.help import group

if TYPE_CHECKING:
    from pairspace.features.cache import Data


@group()
def feasibility() -> None:
    """Score how feasible each pair is, for any vocabulary."""


@feasibility.command()
@click.argument("data", type=options.CACHE)
@options.layout
@click.option("--out", required=True, type=options.PATH, metavar="CSV", help="The table to write.")
@click.option("--source", default="cosine", metavar="NAME", help="cosine, compcos or language-model.  [cosine]")
@click.option("--vectors", type=options.FILE, help="word2vec, GloVe or fastText vectors, in place of Numberbatch.")
@click.option("--text-model", metavar="NAME", help="A text encoder in place of vectors, or the language model.")
@click.option("--aliases", type=options.FILE, help="A name,alias table of other words for some labels.")
@click.option("--sample", type=click.IntRange(1), metavar="N", help="Score only N listed pairs and N others.")
@options.device
@options.overwrite
def build(data: Path, layout: dict[str, Any], out: Path, overwrite: bool, **choices: Any) -> None:
    """Write a state,object,score table for a data set, a cache or a folder of pair lists.

    \b
    Example: pairspace feasibility build data/ut-zappos --out scores.csv
    """
    from pairspace.feasibility import build_feasibility
    from pairspace.feasibility.table import require_table_place
    from pairspace.report.feasibility import extremes
    from pairspace.report.formats import table_text

    require_table_place(out, overwrite)  # before the work, as well as after it
    scores = build_feasibility(_with_layout(data, layout), **choices)
    scores.save(out, overwrite)
    click.echo(f"{table_text(extremes(scores))}\nWritten to {out}.")


@feasibility.command()
@click.argument("file", type=options.FILE)
@click.option("--top", type=click.IntRange(1), default=5, metavar="N", help="How many from each end.  [5]")
@click.option("--of", metavar="NAME", help="Only the pairs of this state or object.")
def show(file: Path, top: int, of: str | None) -> None:
    """Print the most and the least feasible pairs (the paper's table 6).

    \b
    Example: pairspace feasibility show scores.csv --of sugar
    """
    from pairspace.feasibility import read_feasibility
    from pairspace.report.feasibility import extremes
    from pairspace.report.formats import table_text

    click.echo(table_text(extremes(read_feasibility(file), top, of)))


@feasibility.command()
@click.argument("data", type=options.CACHE)
@options.layout
@click.argument("files", nargs=-1, required=True, type=options.FILE)
@click.option("--out", type=options.PATH, metavar="DIR", help="Write the table and its plot here too.")
def compare(data: Path, layout: dict[str, Any], files: tuple[Path, ...], out: Path | None) -> None:
    """Compare tables by the real pairs they accept and the others they reject (the paper's figure 4).

    \b
    Example: pairspace feasibility compare data/mit-states numberbatch.csv gpt2.csv --out sources
    """
    from pairspace.report.feasibility import compare_sources
    from pairspace.report.formats import table_text

    click.echo(table_text(compare_sources(_with_layout(data, layout), files, out)))
    if out:
        click.echo(f"\nReport, with its plot: {out / 'report.html'}")


def _with_layout(data: Path, layout: dict[str, Any]) -> "Data":
    """The data set if a layout describes it. Otherwise the path, which may also be a cache or pair lists."""
    from pairspace.data import read_dataset

    return read_dataset(data, **layout) if any(layout.values()) else data
