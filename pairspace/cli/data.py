"""Commands that lead from photos to a cache."""

from pathlib import Path
from typing import Any

import click

from pairspace.cli import options


@click.command()
@click.argument("name", type=click.Choice(["ut-zappos", "mit-states", "cgqa"]))
@options.out("DIR")
@click.option(
    "--archive", "archives", type=options.FILE, multiple=True, help="An archive you already have. Repeatable."
)
def download(name: str, out: Path, archives: tuple[Path, ...]) -> None:
    """Fetch a benchmark, arrange it and check its counts.

    \b
    Example: pairspace download ut-zappos --out data/ut-zappos
    """
    from pairspace import data

    click.echo(f"{out}: {data.download(name, out, archives).summary()}")


@click.command()
@click.argument("dataset", type=options.PATH)
@options.out("CACHE")
@options.recipe
@options.backbone
@options.device
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    help="auto is half precision where the hardware has it.",
)
@options.skip_unreadable
@options.overwrite
def extract(dataset: Path, out: Path, **choices: Any) -> None:
    """Run a frozen backbone over a data set, into a cache.

    Running it again resumes, repairs, or extracts only what is new.

    \b
    Example: pairspace extract data/ut-zappos --out caches/ut-zappos.zarr --recipe paper
    """
    from pairspace.extract import extract

    cache = extract(dataset, out, **choices)
    click.echo(f"{out}: {cache.dataset.summary()}; {cache.backbone} in {cache.extraction['precision']}")
