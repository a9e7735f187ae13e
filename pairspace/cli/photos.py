"""Commands that answer a question about new photos."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from pairspace.cli import options

_shared = options.together(
    click.argument("photos", nargs=-1, required=True, type=options.PATH, metavar="IMAGE..."),
    options.as_json,
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV."),
    options.weights,
    options.device,
    options.skip_unreadable,
)


@click.command()
@click.argument("run", type=options.PATH)
@_shared
@click.option("--topk", type=click.IntRange(1), default=3, metavar="K", help="Pairs for each photo.  [3]")
def predict(run: Path, photos: tuple[Path, ...], as_json: bool, as_csv: bool, **choices: Any) -> None:
    """Name the state and the object in photos, or in folders of them.

    \b
    Example: pairspace predict runs/kgsp shoe.jpg more-shoes/ --csv
    """
    from pairspace.runs import open_run, predict

    opened = open_run(run)
    caption = (
        f"Open world, {f'mask {opened.mask}' if opened.mask else 'no mask'}, backbone {opened.extraction['backbone']}. "
        f"Pairs are ranked by the head's score, plus {opened.bias:.3g} if unseen."
    )
    _echo(predict(opened, photos, **choices), "pairs", caption, as_json, as_csv)


@click.command()
@click.argument("cache", type=options.CACHE)
@_shared
@click.option("--topk", type=click.IntRange(1), default=5, metavar="K", help="Neighbours for each photo.  [5]")
def neighbors(cache: Path, photos: tuple[Path, ...], as_json: bool, as_csv: bool, **choices: Any) -> None:
    """List the training photos nearest to a photo, with their labels.

    \b
    Example: pairspace neighbors caches/ut-zappos.zarr shoe.jpg
    """
    from pairspace.extract import neighbors

    _echo(neighbors(cache, photos, **choices), "neighbors", "The nearest training photos.", as_json, as_csv)


def _echo(results: Sequence[tuple[str, Sequence[Any]]], key: str, caption: str, as_json: bool, as_csv: bool) -> None:
    """`results` are each photo's name and its ranked named tuples."""
    from pairspace.data.readers.tables import csv_text
    from pairspace.report.document import Table
    from pairspace.report.text import table_text

    rows = [
        {"image": name, "rank": rank, **item._asdict()} for name, items in results for rank, item in enumerate(items, 1)
    ]
    if as_json:
        click.echo(json.dumps([{"image": name, key: [item._asdict() for item in items]} for name, items in results]))
    elif as_csv:
        click.echo(csv_text(list(rows[0]), (list(row.values()) for row in rows)), nl=False)
    else:
        shown = [
            {name.replace("_", " "): _short(value) for name, value in row.items()}
            | {"image": row["image"] * (row["rank"] == 1)}
            for row in rows
        ]
        click.echo(table_text(Table("", caption, shown)))


def _short(value: Any) -> Any:
    return f"{value:.3f}" if isinstance(value, float) else ("no", "yes")[value] if isinstance(value, bool) else value
