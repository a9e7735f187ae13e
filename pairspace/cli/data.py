"""Commands that lead from photos to a cache."""

import json
from pathlib import Path
from typing import Any

import click

from pairspace.cli import options
from pairspace.cli.help import command
from pairspace.runtime.launch import current_launch

_dtype = click.option(
    "--dtype",
    type=click.Choice(["float32", "float16"]),
    help="How features are stored. float16 halves a cache.  [float32]",
)


@command()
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


@command()
@click.argument("dataset", type=options.PATH)
@options.out("CACHE")
@options.layout
@options.recipe
@options.backbone
@options.view
@click.option("--views", default=0, metavar="N", help="Augmented views to store too. Training draws one each epoch.")
@click.option(
    "--layers", metavar="NAME+NAME", help="What to store, such as stage4+stage4.max+stage4.map.  [the recipe's]"
)
@_dtype
@options.device
@click.option(
    "--precision",
    type=click.Choice(["auto", "float32", "bfloat16", "float16"]),
    default="auto",
    help="The number format that the backbone computes in. auto is half precision where the hardware has it.",
)
@click.option("--held-out-only", is_flag=True, help="Leave out the training photos, which zero-shot does not need.")
@options.skip_unreadable
@options.overwrite
@options.cluster
def extract(dataset: Path, out: Path, layout: dict[str, Any], **choices: Any) -> None:
    """Run a frozen backbone over a data set, into a cache.

    DATASET is a benchmark's folder, a table of photos, or folders with --pattern.
    Running it again resumes, repairs, or extracts only what is new.
    Under torchrun or srun, the ranks divide the work.

    \b
    Example: pairspace extract data/ut-zappos --out caches/ut-zappos.zarr --recipe paper
    """
    from pairspace.data import read_dataset
    from pairspace.extract import extract

    cache = extract(read_dataset(dataset, **layout), out, distributed=True, **options.given(choices))
    if not current_launch().rank:
        click.echo(f"{out}: {cache.dataset.summary()}; {cache.backbone} in {cache.spec.as_json()['precision']}")


@command()
@click.argument("dataset", type=options.PATH)
@click.option("--out", required=True, type=options.PATH, metavar="CSV", help="The table to write.")
@options.layout
@click.option("--seed", type=click.IntRange(0), metavar="N", help="Decides the split.  [0]")
@click.option(
    "--unseen",
    type=float,
    metavar="SHARE",
    help="The share of the pairs to hold out whole, for val and test together.  [0.3]",
)
@click.option(
    "--held-out", type=float, metavar="SHARE", help="The share of each other pair's photos to hold out.  [0.3]"
)
@click.option("--stratified", is_flag=True, help="Hold out a share of every pair's photos, and no whole pair.")
@click.option("--keep", type=options.FILE, help="An earlier split, whose photos stay where they are.  [that at --out]")
@click.option("--anew", is_flag=True, help="Draw again, and keep no earlier split.")
@click.option("--no-photos", is_flag=True, help="Do not require the photos' files, as when you will import features.")
@options.overwrite
def split(dataset: Path, out: Path, layout: dict[str, Any], **choices: Any) -> None:
    """Make a seeded split, as a table that other commands take.

    Running it again with --overwrite places new photos, and leaves the old ones in their splits.

    \b
    Example: pairspace split photos --pattern '{object}/{state}' --out photos.csv
    """
    from pairspace.data import read_dataset, write_split
    from pairspace.report.checks import split_tables
    from pairspace.report.formats import blocks_text
    from pairspace.storage.ownership import require_apart

    require_apart(out, [dataset])
    result = write_split(read_dataset(dataset, split=False, **layout), out, **choices)
    click.echo(f"{blocks_text(split_tables(result))}\n\nWritten to {out}.")


@command()
@click.argument("data", type=options.CACHE)
@options.layout
@click.option("--near", type=float, metavar="COSINE", help="In a cache, list the photos whose features are this near.")
@click.option("--labels", is_flag=True, help="In a cache, rank the likely labelling mistakes.")
@options.as_json
def check(data: Path, layout: dict[str, Any], near: float | None, labels: bool, as_json: bool) -> None:
    """Show the counts of a data set or a cache, and look for leaks and gaps.

    It fails if it finds what would stop extraction or training.

    \b
    Example: pairspace check photos.csv
    Example: pairspace check photos.zarr --labels
    """
    from pairspace.report import checks

    if labels:
        from pairspace.fit import check_labels  # it needs torch

        result = check_labels(data, near=near, **layout)
    else:
        result = checks.check(data, near=near, **layout)
    click.echo(json.dumps(result.as_dict()) if as_json else checks.check_text(result))
    if result.errors:
        raise click.ClickException("Mend the problems above before training.")


@command()
@click.argument("caches", nargs=-1, required=True, type=options.CACHE, metavar="CACHE...")
@options.out("CACHE")
@options.overwrite
def join(caches: tuple[Path, ...], out: Path, overwrite: bool) -> None:
    """Put several caches of one data set side by side, for one head to read.

    \b
    Example: pairspace join caches/resnet.zarr caches/dino.zarr --out caches/both.zarr
    """
    from pairspace.features import join_caches

    cache = join_caches(caches, out, overwrite)
    click.echo(f"{out}: {cache.dataset.summary()}; {cache.backbone}")


@command("import")
@click.argument("features", type=options.FILE)
@click.argument("dataset", type=options.PATH)
@options.out("CACHE")
@options.layout
@click.option("--backbone", metavar="NAME", help="What made the features, to label results with.")
@_dtype
@options.overwrite
def import_(features: Path, dataset: Path, out: Path, layout: dict[str, Any], **choices: Any) -> None:
    """Make a cache from features made elsewhere.

    FEATURES is a .npy in the order of a table's rows, or a .npz or torch-saved {features, files}.
    Each photo has a vector, or an array with its channels last.

    \b
    Example: pairspace import resnet18_featurers.t7 data/ut-zappos --out caches/theirs.zarr
    """
    from pairspace.data import read_dataset
    from pairspace.features import import_features

    if features.suffix.lower() == ".npy" and not dataset.is_file():
        raise click.ClickException(f"{features} has no names, so only a table can say which row is which. Give one.")
    cache = import_features(features, read_dataset(dataset, **layout), out, **options.given(choices))
    click.echo(f"{out}: {cache.dataset.summary()}; {cache.backbone}")


@command()
@click.argument("path", type=options.CACHE, metavar="CACHE_OR_RUN")
def verify(path: Path) -> None:
    """Read every byte of a cache, a run or a sweep, and name what is damaged.

    \b
    Example: pairspace verify caches/ut-zappos.zarr
    """
    from pairspace.runs import verify

    problems = verify(path)
    if problems:
        click.echo("\n".join(problems))
        raise click.ClickException(f"{path} is not whole.")
    click.echo(f"{path} is whole.")
