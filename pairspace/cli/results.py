"""Commands that show results."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pairspace.cli import options
from pairspace.cli.help import command

if TYPE_CHECKING:
    from pairspace.report import Report
    from pairspace.report.score_files import FileEvaluation
    from pairspace.runs import Evaluation

_ON_REAL_PHOTOS = """\
These figures are on synthetic shapes. To repeat them on UT-Zappos:
  pairspace download ut-zappos --out data/ut-zappos
  pairspace extract data/ut-zappos --out caches/ut-zappos.zarr --recipe paper
  pairspace train caches/ut-zappos.zarr --out runs/kgsp --recipe paper
  pairspace evaluate runs/kgsp
  pairspace ablate depth caches/ut-zappos.zarr --out runs/depth --recipe paper"""

allow_leaks = click.option(
    "--allow-leaks", is_flag=True, help="Score photos that the run was trained on too, and say so."
)


@command()
@click.argument("run", type=options.PATH, metavar="RUN_OR_FILE")
@click.option(
    "--split",
    type=click.Choice(["val", "test"]),
    default="test",
    help="The photos to score.  [test; with --photos, all]",
)
@options.scoring
@allow_leaks
@click.option("--per-class", is_flag=True, help="Add the accuracy for each state and each object, as JSON always does.")
@click.option("--biased", is_flag=True, help="For a run on partial labels, add the figures with a bias (table 12).")
@click.option(
    "--data", type=options.CACHE, metavar="DATASET", help="For a file of scores: a data set or cache with its labels."
)
@click.option(
    "--photos", type=options.CACHE, metavar="DATASET", help="Labelled folders, a table or a cache to score the run on."
)
@options.layout
@options.weights
@options.skip_unreadable
@options.as_json
def evaluate(run: Path, as_json: bool, per_class: bool, layout: dict[str, Any], **choices: Any) -> None:
    """Score a run, or any model's .npz or .npy of scores, by the seen/unseen protocol.

    With --photos, and for a run that `fit` made, it gives the plain accuracy of what `predict` names.
    Text is in percent, and JSON in fractions.

    \b
    Example: pairspace evaluate model --photos new-photos --pattern '{object}/{state}'
    Example: pairspace evaluate runs/kgsp --split test --world closed --json
    Example: pairspace evaluate runs/kgsp --world both --per-class
    Example: pairspace evaluate scores.npy --data data/ut-zappos
    """
    reading = {name: choices.pop(name) for name in ("photos", "weights", "skip_unreadable")}
    if not reading["photos"]:
        _refuse("describes the photos of --photos", "pattern", "column", "images", "missing", *reading)
    if reading["photos"] or _is_fitted(run):
        _by_accuracy(run, as_json, per_class, **layout, **reading, **choices)
    else:
        _by_protocol(run, as_json, per_class, **choices)


def _is_fitted(path: Path) -> bool:
    if path.is_file():  # of scores, which need no torch
        return False
    from pairspace.runs import Run

    return Run(path).is_fitted


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def _refuse(why: str, *names: str) -> None:
    for name in filter(_is_given, names):
        raise click.ClickException(f"--{name.replace('_', '-')} {why}. Leave it out.")


def _by_accuracy(run: Path, as_json: bool, per_class: bool, photos: Path | None, split: str, **choices: Any) -> None:
    from pairspace.report.answer_tables import photo_evaluation_blocks
    from pairspace.report.text import blocks_text
    from pairspace.runs import evaluate_photos

    unread = ("topk", "biased", "data", *["cache"] * bool(photos))
    _refuse("is for the seen/unseen protocol, and not for --photos or a fitted run", *unread)
    *_, cache = map(choices.pop, ("topk", "biased", "data", "cache"))
    result = evaluate_photos(run, photos or cache, split if _is_given("split") or not photos else None, **choices)
    blocks = photo_evaluation_blocks(result, per_class)
    click.echo(json.dumps(result.as_dict(), allow_nan=False) if as_json else blocks_text(blocks))


def _by_protocol(run: Path, as_json: bool, per_class: bool, biased: bool, data: Path | None, **choices: Any) -> None:
    from pairspace.report.classes import class_tables
    from pairspace.report.text import blocks_text, evaluation_text, removal_text, worlds_text

    both = choices["world"] == "both"
    if both:
        del choices["world"]
        if biased:
            raise click.ClickException("--biased is for one world at a time. Give --world open or --world closed.")
    if run.is_file():
        from pairspace.report import evaluate_file, evaluate_file_worlds

        del choices["device"], choices["allow_leaks"]
        if choices.pop("cache") or biased:
            raise click.ClickException("--cache and --biased are for a run. A file's labels come from --data.")
        scored = evaluate_file_worlds(run, data, **choices) if both else {"": evaluate_file(run, data, **choices)}
        results: Mapping[str, Evaluation | FileEvaluation] = scored
        text = "" if both else str(scored[""])
    else:
        from pairspace.runs import evaluate_run

        if data and run.exists():
            raise click.ClickException("--data is for a file of scores. A run's labels are in its cache: use --cache.")
        evaluation = evaluate_run(run, **choices)
        results = evaluation.both_worlds() if both else {"": evaluation}
        text = "" if as_json else evaluation_text(evaluation, biased)
        if as_json and evaluation.mask:
            click.echo(removal_text(evaluation), err=True)

    if as_json:
        records = {name: each.as_dict() for name, each in results.items()}
        click.echo(json.dumps(records if both else records[""], allow_nan=False))
        return
    click.echo(worlds_text(each.as_dict() for each in results.values()) if both else text)
    if per_class:
        columns = {name.replace("_", ", ") or "Accuracy": [each.per_class()] for name, each in results.items()}
        click.echo(f"\n{blocks_text(class_tables(columns, 'conditions as above'))}")


@command()
@click.argument("sources", nargs=-1, type=options.PATH, metavar="RUN_OR_SWEEP...")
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
@click.option("--main-table", is_flag=True, help="Make a paper's main table, even of one data set.")
@click.option(
    "--name", "names", multiple=True, metavar="OLD=NEW", help="In it, rename a head, source or data set. Repeatable."
)
@click.option(
    "--scores",
    nargs=3,
    multiple=True,
    metavar="METHOD DATASET FILE",
    help="In it, another program's scores of the test split. Repeat it, or quote a pattern, for more seeds.",
)
def report(sources: tuple[Path, ...], out: Path | None, names: tuple[str, ...], **choices: Any) -> None:
    """Write an HTML page, with Markdown, CSV, LaTeX, PDF and PNG beside it.

    Sources from several data sets give a paper's main table: methods down, data sets across.

    \b
    Example: pairspace report runs/lr --compare lr=2e-4 lr=5e-5
    Example: pairspace report runs/zappos runs/mit --out paper --name mine=Ours --scores CSP data/mit 'csp-*.npz'
    """
    from pairspace.report import write_report

    if not all("=" in name for name in names):
        raise click.BadParameter("give it as OLD=NEW.", param_hint="--name")
    echo_report(write_report(sources, out, names=dict(map(_renaming, names)), **choices))


def _renaming(text: str) -> tuple[str, str]:
    """It is split at the first =, unless that is within a path, as in a sweep's runs/001_lr=0.1."""
    places = [place for place, character in enumerate(text) if character == "="]
    place = next((place for place in reversed(places) if Path(text[:place]).is_dir()), places[0])
    return text[:place], text[place + 1 :]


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
    from pairspace.report.text import evaluation_text

    evaluation, report = run_demo(out, device)
    click.echo(f"{evaluation_text(evaluation)}\n\n{_ON_REAL_PHOTOS}\n")
    echo_report(report)


def echo_report(report: "Report") -> None:
    from pairspace.report.text import blocks_text

    click.echo(f"{blocks_text(report.headline)}\n\nReport, with its plots: {report.path}")
