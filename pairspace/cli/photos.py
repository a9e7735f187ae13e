"""Commands that learn from your own photos, and answer questions about new ones."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from pairspace.cli import options
from pairspace.cli.help import command

_shared = options.together(
    options.as_json,
    click.option("--csv", "as_csv", is_flag=True, help="Print CSV."),
    options.weights,
    options.device,
    options.skip_unreadable,
)


@command()
@click.argument("dataset", type=options.CACHE)
@options.out("RUN")
@options.layout
@click.option(
    "--recipe",
    metavar="NAME",
    help="quick reads ResNet18, default tries DINOv2 too, and best also fine-tunes.  [default, or that at --out]",
)
@click.option("--backbone", metavar="NAME", help="A timm or transformers model, or a fine-tuned run.  [the recipe's]")
@options.weights
@click.option("--size", metavar="WxH", help="What the backbone is given, such as 224 or 256x192.  [its own]")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Decides the folds and every draw.  [0]")
@click.option("--all-photos", is_flag=True, help="Learn from the data set's own test split too.")
@options.device
@options.skip_unreadable
@options.overwrite
@options.as_json
def fit(dataset: Path, out: Path, layout: dict[str, Any], as_json: bool, **choices: Any) -> None:
    """Make a model from your labelled photos, and say how good it is.

    DATASET is folders with --pattern, a table of photos, or a cache. Running it again resumes.

    \b
    Example: pairspace fit photos --pattern '{object}/{state}' --out model
    """
    from pairspace.fit import fit
    from pairspace.report.fitted import summary
    from pairspace.report.formats import blocks_text
    from pairspace.report.writer import PAGE
    from pairspace.runs import Estimate
    from pairspace.storage.ownership import REPORT_FOLDER

    estimate = Estimate(fit(dataset, out, **layout, **choices))
    page = out / REPORT_FOLDER / PAGE
    if as_json:
        click.echo(json.dumps(estimate.as_dict() | {"report": str(page)}, allow_nan=False))
    else:
        click.echo(f"{blocks_text(summary(estimate))}\n\nReport, with each label and the suspect ones: {page}")


@command()
@click.argument("run", type=options.PATH)
@click.argument("photos", nargs=-1, required=True, type=options.CACHE, metavar="PHOTO...")
@_shared
@click.option("--topk", type=click.IntRange(1), default=3, metavar="K", help="Pairs for each photo.  [3]")
@options.naming
@click.option(
    "--new-state",
    "new_states",
    multiple=True,
    metavar="NAME",
    help="A state with no photos, for a zero-shot, csp or coop run. Repeatable.",
)
@click.option("--new-object", "new_objects", multiple=True, metavar="NAME", help="A further object, likewise.")
@click.option(
    "--explain",
    "page",
    type=options.PATH,
    metavar="DIR",
    help="Write a page with heat maps of each answer, and the nearest training photos.",
)
def predict(
    run: Path,
    photos: tuple[Path, ...],
    as_json: bool,
    as_csv: bool,
    topk: int,
    skip_unreadable: bool,
    page: Path | None,
    **choices: Any,
) -> None:
    """Name the state and the object in photos, or in folders, tables or caches of them.

    Each pair has a probability. A photo is unsure if it is unlike the training photos, too close to call, or likelier
    named wrongly than rightly. One that cannot be read gets a row with the reason, and makes the exit status 1.

    \b
    Example: pairspace predict runs/kgsp shoe.jpg more-shoes/ --csv
    """
    from pairspace.extract.encoder import Unread
    from pairspace.runs import Predictor
    from pairspace.runs.prediction import Prediction

    predictor = Predictor(run, **options.given(choices))

    def echo(predictions: Sequence[Prediction | Unread]) -> None:
        results = []
        for prediction in predictions:
            if isinstance(prediction, Unread):
                prediction = Prediction(prediction.image, [], f"cannot be read: {prediction.reason}")
            results.append(prediction.as_dict())
        _echo(results, "pairs", predictor.classifier.caption(), as_json, as_csv)

    if page:
        from pairspace.report import explain

        click.echo(f"The answers are explained in {explain(predictor, photos, page, skip_unreadable=True)}.", err=True)
    echo_answers(lambda: predictor(photos, topk, skip_unreadable), echo)


@command()
@click.argument("run", type=options.PATH)
@click.argument("photos", type=options.CACHE, metavar="FOLDER")
@click.option("--count", type=click.IntRange(1), default=50, metavar="N", help="How many photos to list.  [50]")
@click.option(
    "--cache", type=options.PATH, metavar="CACHE", help="Where to keep their features.  [in pairspace's home folder]"
)
@_shared
def suggest(run: Path, photos: Path, as_json: bool, as_csv: bool, **choices: Any) -> None:
    """List the photos of a folder that are most worth labelling, the most useful first.

    Their features are kept, so that no later command reads them again. FOLDER may also be such a cache.

    \b
    Example: pairspace suggest model unlabelled --count 100 --csv
    """
    from pairspace.data.tables import csv_text
    from pairspace.fit import suggest
    from pairspace.report.document import Table
    from pairspace.report.formats import table_text

    suggestions = suggest(run, photos, **choices)
    # These are not called state and object, so that a table of guesses is never read as one of labels.
    rows = [
        {"image": image, "likely_state": state, "likely_object": object_, "probability": probability}
        for image, state, object_, probability in suggestions
    ]
    if as_json:
        click.echo(json.dumps(rows))
    elif as_csv:
        click.echo(csv_text(list(rows[0]), (list(row.values()) for row in rows)), nl=False)
    else:
        click.echo(table_text(Table("", "The photos to label next.", [_cells(row) for row in rows])))


@command()
@click.argument("cache", type=options.CACHE, metavar="CACHE_OR_RUN")
@click.argument("photos", nargs=-1, type=options.PATH, metavar="[PHOTO]...")
@click.option("--text", "phrases", multiple=True, metavar="PHRASE", help="In place of a photo. Repeatable.")
@_shared
@click.option("--topk", type=click.IntRange(1), default=5, metavar="K", help="Neighbours for each photo.  [5]")
def neighbors(
    cache: Path, photos: tuple[Path, ...], phrases: tuple[str, ...], as_json: bool, as_csv: bool, **choices: Any
) -> None:
    """List the photos nearest to a photo or to a phrase, with their labels.

    A photo is compared with the training photos. A phrase is compared with all, and needs a cache from CLIP or SigLIP.

    \b
    Example: pairspace neighbors caches/ut-zappos.zarr shoe.jpg
    Example: pairspace neighbors caches/siglip.zarr --text 'red rain boots'
    """
    from pairspace.extract import neighbors, neighbors_of_text
    from pairspace.extract.encoder import Unread
    from pairspace.runs.record import MANIFEST
    from pairspace.runs.run import open_run

    if bool(photos) == bool(phrases):
        raise click.UsageError("Give either photos or --text PHRASE.")
    searched: Any = cache
    if Path(cache, MANIFEST).is_file():
        run = open_run(cache)
        searched = run.cache()
        choices["weights"] = choices["weights"] or run.own_backbone
    subject = "image" if photos else "text"
    caption = "The nearest training photos." if photos else "The nearest photos, of every split."

    def echo(found: Sequence[Any]) -> None:
        results = []
        for entry in found:
            if isinstance(entry, Unread):
                results.append({subject: entry.image, "neighbors": [], "error": f"cannot be read: {entry.reason}"})
            else:
                name, nearest = entry
                results.append({subject: name, "neighbors": [neighbor._asdict() for neighbor in nearest]})
        _echo(results, "neighbors", caption, as_json, as_csv)

    if photos:
        echo_answers(lambda: neighbors(searched, photos, **choices), echo)
    else:
        echo(neighbors_of_text(searched, phrases, choices["topk"], device=choices["device"]))


def echo_answers(ask: Callable[[], Sequence[Any]], echo: Callable[[Sequence[Any]], None]) -> None:
    """Print an answer for every photo. Any that cannot be read are among the answers, and then fail the command."""
    from pairspace.extract.encoder import UnreadPhotos

    try:
        answers = ask()
    except UnreadPhotos as error:
        echo(error.results)
        raise
    echo(answers)


def _echo(results: Sequence[dict[str, Any]], key: str, caption: str, as_json: bool, as_csv: bool) -> None:
    """Print results that each begin with the name of a photo or a phrase, and have ranked items under `key`."""
    from pairspace.data.tables import csv_text
    from pairspace.report.document import Table
    from pairspace.report.formats import table_text

    if as_json:
        click.echo(json.dumps(results))
        return
    rows = []
    for result in results:
        subject = next(iter(result))
        about_subject = {name: value for name, value in result.items() if name != key}
        ranked = [{"rank": rank} | item for rank, item in enumerate(result[key], 1)]
        for item in ranked or [{}]:  # an unreadable photo has a row too
            rows.append({subject: result[subject]} | item | about_subject)
    widest_first = sorted(rows, key=len, reverse=True)
    columns = list(dict.fromkeys(name for row in widest_first for name in row))
    rows = [{name: row.get(name, "") for name in columns} for row in rows]
    if as_csv:
        click.echo(csv_text(columns, (list(row.values()) for row in rows)), nl=False)
    else:
        click.echo(table_text(Table("", caption, [_cells(row) for row in rows])))


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    """A row as a terminal shows it. What is said of the photo as a whole stands on its first row alone."""
    cells = {name.replace("_", " "): _cell(value) for name, value in row.items() if name != "reason"}
    is_first = row.get("rank") in (1, "", None)
    if "reason" in row:
        cells["unsure"] = (row["reason"] or "no") if is_first else ""
    if not is_first:
        cells[next(iter(row))] = ""
    return cells


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3f}"
    return value
