"""Commands that show results."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pairspace.cli import options

if TYPE_CHECKING:
    from pairspace.report import Report

_ON_REAL_PHOTOS = """\
These figures are on synthetic shapes. To repeat them on UT-Zappos:
  pairspace download ut-zappos --out data/ut-zappos
  pairspace extract data/ut-zappos --out caches/ut-zappos.zarr --recipe paper
  pairspace train caches/ut-zappos.zarr --out runs/kgsp --recipe paper
  pairspace evaluate runs/kgsp
  pairspace ablate depth caches/ut-zappos.zarr --out runs/depth --recipe paper"""

allow_leaks = click.option(
    "--allow-leaks", is_flag=True, help="Score photos of --cache that the run was trained on, and say so."
)


@click.command()
@click.argument("run", type=options.PATH, metavar="RUN_OR_FILE")
@click.option("--split", type=click.Choice(["val", "test"]), default="test", help="[test]")
@options.scoring
@allow_leaks
@click.option("--feasibility", metavar="FILE", help="Scores that mask pairs, in place of the run's own; or none.")
@click.option("--threshold", type=float, metavar="X", help="Mask pairs that score this or less.  [0]")
@click.option("--mask-seen/--no-mask-seen", default=None, help="Let the mask remove seen pairs too.")
@click.option("--biased", is_flag=True, help="For a run on partial labels, add the figures with a bias (table 12).")
@click.option(
    "--data", type=options.CACHE, metavar="DATASET", help="For a file of scores: a data set or cache with its labels."
)
@options.as_json
def evaluate(run: Path, as_json: bool, biased: bool, data: Path | None, **choices: Any) -> None:
    """Score a run, or any model's .npz or .npy of scores, by the seen/unseen protocol.

    Text is in percent, and JSON in fractions.

    \b
    Example: pairspace evaluate runs/kgsp --split test --world closed --json
    Example: pairspace evaluate scores.npy --data data/ut-zappos
    """
    if run.is_file():
        from pairspace.report import evaluate_file

        del choices["device"], choices["allow_leaks"]
        if choices.pop("cache") or biased:
            raise click.ClickException("--cache and --biased are for a run. A file's labels come from --data.")
        scored = evaluate_file(run, data, **choices)
        click.echo(json.dumps(scored.as_dict(), allow_nan=False) if as_json else str(scored))
        return
    if data and run.exists():
        raise click.ClickException("--data is for a file of scores. A run's labels are in its cache: use --cache.")

    from pairspace.report.text import evaluation_text, removal_text
    from pairspace.runs import evaluate_run

    evaluation = evaluate_run(run, **choices)
    click.echo(json.dumps(evaluation.as_dict(), allow_nan=False) if as_json else evaluation_text(evaluation, biased))
    if as_json and evaluation.mask:
        click.echo(removal_text(evaluation), err=True)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=options.PATH, metavar="RUN_OR_SWEEP...")
@click.option("--out", type=options.PATH, metavar="DIR", help="The folder to write.  [report, in the first source]")
@options.scoring
@allow_leaks
@click.option(
    "--test",
    type=click.Choice(["winner", "all", "none"]),
    help="Which settings see the test split.  [validation's winner]",
)
@click.option(
    "--compare", nargs=2, multiple=True, metavar="A B", help="Two settings, such as depth=3 depth=1. Repeatable."
)
def report(sources: tuple[Path, ...], out: Path | None, **choices: Any) -> None:
    """Write an HTML page, with Markdown, CSV, LaTeX, PDF and PNG beside it.

    \b
    Example: pairspace report runs/lr --compare lr=2e-4 lr=5e-5
    """
    from pairspace.report import write_report

    echo_report(write_report(sources, out, **choices))


@click.command()
@click.option("--out", type=options.PATH, default="pairspace-demo", metavar="DIR", help="[pairspace-demo]")
@options.device
def demo(out: Path, device: str) -> None:
    """Run the whole pipeline on synthetic shapes, with the real ResNet18.

    \b
    Example: pairspace demo
    """
    from pairspace.demo import run_demo
    from pairspace.report.text import evaluation_text

    evaluation, report = run_demo(out, device)
    click.echo(f"{evaluation_text(evaluation)}\n\n{_ON_REAL_PHOTOS}\n")
    echo_report(report)


def echo_report(report: "Report") -> None:
    from pairspace.report.text import blocks_text

    click.echo(f"{blocks_text(report.headline)}\n\nReport, with its plots: {report.path}")
