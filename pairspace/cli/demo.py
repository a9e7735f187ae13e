"""The command that runs the whole pipeline on synthetic shapes."""

from pathlib import Path

import click

from pairspace.cli import options
from pairspace.cli.help import command
from pairspace.cli.results import echo_report

_ON_REAL_PHOTOS = """\
These figures are on synthetic shapes. To repeat them on UT-Zappos:
  pairspace download ut-zappos --out data/ut-zappos
  pairspace extract data/ut-zappos --out caches/ut-zappos.zarr --recipe paper
  pairspace train caches/ut-zappos.zarr --out runs/kgsp --recipe paper
  pairspace evaluate runs/kgsp
  pairspace ablate depth caches/ut-zappos.zarr --out runs/depth --recipe paper"""


@command()
@click.option(
    "--out", type=options.PATH, default="pairspace-demo", metavar="DIR", help="The folder to write.  [pairspace-demo]"
)
@options.device
def demo(out: Path, device: str) -> None:
    """Run the whole pipeline on synthetic shapes, with the real ResNet18.

    \b
    Example: pairspace demo
    """
    from pairspace.demo import run_demo
    from pairspace.report.tables import evaluation_text

    evaluation, report = run_demo(out, device)
    click.echo(f"{evaluation_text(evaluation)}\n\n{_ON_REAL_PHOTOS}\n")
    echo_report(report)
