"""Commands that show results."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pairspace.cli import options
from pairspace.cli.help import command

if TYPE_CHECKING:
    from pairspace.report import Report
    from pairspace.runs import Evaluation

allow_leaks = click.option(
    "--allow-leaks", is_flag=True, help="Score photos that the model was trained on too, and say so."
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
@click.option(
    "--biased", is_flag=True, help="For a run on partial labels, add the figures with a bias (the paper's table 12)."
)
@click.option(
    "--data", type=options.CACHE, metavar="DATASET", help="For a file of scores: a data set or cache with its labels."
)
@click.option(
    "--photos", type=options.CACHE, metavar="DATASET", help="Labelled folders, a table or a cache to score the run on."
)
@click.option(
    "--save-scores", type=options.PATH, metavar="FILE", help="Write a run's scores as a .npz, which this command takes."
)
@click.option("--overwrite", is_flag=True, help="Let --save-scores replace a file that it wrote before.")
@options.layout
@options.bias
@options.min_accuracy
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
    naming = {name: choices.pop(name) for name in ("bias", "min_accuracy")}
    saving = choices.pop("save_scores"), choices.pop("overwrite")
    if reading["photos"] or run.is_file() or _is_fitted(run):
        _refuse("is for a run from `train` or `finetune`, and not for --photos or a file", "save_scores")
    if not reading["photos"]:
        _refuse("describes the photos of --photos", "pattern", "column", "images", "missing", *reading)
    if reading["photos"] or _is_fitted(run):
        _echo_accuracy(run, as_json, per_class, **naming, **layout, **reading, **choices)
    else:
        _refuse("is for --photos or a fitted run: the seen/unseen protocol tries every bias", *naming)
        _echo_protocol(run, as_json, per_class, saving, **choices)


def _is_fitted(path: Path) -> bool:
    if path.is_file():  # of scores, which need no torch
        return False
    from pairspace.runs import Run

    return Run(path).is_fitted


def _is_given(name: str) -> bool:
    return click.get_current_context().get_parameter_source(name) != click.core.ParameterSource.DEFAULT


def _refuse(why: str, *names: str) -> None:
    """Fail if the user gave any of these options."""
    for name in names:
        if _is_given(name):
            raise click.ClickException(f"--{name.replace('_', '-')} {why}. Leave it out.")


def _echo_accuracy(
    run: Path, as_json: bool, per_class: bool, photos: Path | None, cache: Path | None, split: str, **choices: Any
) -> None:
    """Print how often a run's first answer is right."""
    from pairspace.report.accuracy import photo_evaluation_text
    from pairspace.runs import evaluate_photos

    why = "is for the seen/unseen protocol, and not for --photos or a fitted run"
    for name in ("topk", "biased", "data"):
        _refuse(why, name)
        del choices[name]
    if photos:
        _refuse(why, "cache")
    every_split = photos and not _is_given("split")
    evaluation = evaluate_photos(run, photos or cache, None if every_split else split, **choices)
    if as_json:
        click.echo(json.dumps(evaluation.as_dict(), allow_nan=False))
    else:
        click.echo(photo_evaluation_text(evaluation, per_class))


def _echo_protocol(
    source: Path, as_json: bool, per_class: bool, saving: tuple[Path | None, bool], biased: bool, **choices: Any
) -> None:
    """Print the seen/unseen figures of a run or of a file of scores."""
    from pairspace.report.tables import evaluation_text, per_class_text, removal_text, worlds_text

    both = choices["world"] == "both"
    if both and biased:
        raise click.ClickException("--biased is for one world at a time. Give --world open or --world closed.")
    if source.is_file() and (choices["cache"] or biased):
        raise click.ClickException("--cache and --biased are for a run. A file's labels come from --data.")
    evaluations = _evaluate_file(source, **choices) if source.is_file() else _evaluate_run(source, **choices)
    first = next(iter(evaluations.values()))
    file, overwrite = saving
    if file:
        first.save_scores(file, overwrite)

    if as_json:
        if first.run and first.mask:
            click.echo(removal_text(first), err=True)
        record = {name: evaluation.as_dict() for name, evaluation in evaluations.items()} if both else first.as_dict()
        click.echo(json.dumps(record, allow_nan=False))
        return
    if both:
        click.echo(worlds_text(list(evaluations.values())))
        columns = {name.replace("_", ", "): evaluation for name, evaluation in evaluations.items()}
    else:
        click.echo(evaluation_text(first, biased))
        columns = {"Accuracy": first}
    if per_class:
        click.echo(f"\n{per_class_text(columns)}")


def _evaluate_file(file: Path, world: str, **choices: Any) -> dict[str, "Evaluation"]:
    from pairspace.report import evaluate_file, evaluate_file_worlds

    for name in ("cache", "device"):  # these are for a run
        del choices[name]
    if world == "both":
        return evaluate_file_worlds(file, **choices)
    return {world: evaluate_file(file, world=world, **choices)}


def _evaluate_run(run: Path, world: str, data: Path | None, **choices: Any) -> dict[str, "Evaluation"]:
    from pairspace.runs import evaluate_run

    if data and run.exists():
        raise click.ClickException("--data is for a file of scores. A run's labels are in its cache: use --cache.")
    if world == "both":
        return evaluate_run(run, **choices).both_worlds()
    return {world: evaluate_run(run, world=world, **choices)}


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
    "--published",
    is_flag=False,
    flag_value="",
    metavar="[FILE]",
    help="In the main table, quote published figures: those that pairspace ships, or your own table's.",
)
@click.option(
    "--name",
    "names",
    multiple=True,
    metavar="OLD=NEW",
    help="In the main table, rename a head, source or data set. Repeatable.",
)
@click.option(
    "--scores",
    nargs=3,
    multiple=True,
    metavar="METHOD DATASET FILE",
    help="In the main table, another program's scores of the test split. Repeat it, or quote a pattern, for seeds.",
)
@click.option(
    "--photos", type=options.CACHE, metavar="DATASET", help="Labelled photos to compare two runs on.  [the test split]"
)
@options.layout
def report(
    sources: tuple[Path, ...],
    out: Path | None,
    names: tuple[str, ...],
    published: str | None,
    layout: dict[str, Any],
    **choices: Any,
) -> None:
    """Report on runs or sweeps, in HTML, Markdown, CSV, LaTeX, PDF and PNG.

    Sources from several data sets give a paper's main table: methods down, data sets across. Two runs from
    `fit` are compared, old against new, on photos that neither learnt from.

    \b
    Example: pairspace report runs/lr --compare lr=2e-4 lr=5e-5
    Example: pairspace report old-model new-model --out changes
    Example: pairspace report runs/zappos runs/mit --out paper --name mine=Ours --scores CSP data/mit 'csp-*.npz'
    """
    from pairspace.data import read_dataset
    from pairspace.features.cache import is_cache
    from pairspace.report import write_report

    if not choices["photos"]:
        _refuse("describes the photos of --photos", "pattern", "column", "images", "missing")
    elif not is_cache(choices["photos"]):
        choices["photos"] = read_dataset(choices["photos"], split=False, one_kind=True, **layout)
    if not all("=" in name for name in names):
        raise click.BadParameter("give it as OLD=NEW.", param_hint="--name")
    if published and Path(published).is_dir():  # a source that follows the flag
        raise click.BadParameter(f"{published} is a folder. Put the runs before it.", param_hint="--published")
    quoted = published or published is not None
    echo_report(write_report(sources, out, names=dict(map(_renaming, names)), published=quoted, **choices))


def _renaming(text: str) -> tuple[str, str]:
    """Split OLD=NEW at the first =, unless that is within a path, as in a sweep's runs/001_lr=0.1."""
    places = [place for place, character in enumerate(text) if character == "="]
    after_folders = [place for place in places if Path(text[:place]).is_dir()]
    place = after_folders[-1] if after_folders else places[0]
    return text[:place], text[place + 1 :]


def echo_report(report: "Report") -> None:
    """Print a report's headline, and where its page is."""
    from pairspace.report.formats import blocks_text

    click.echo(f"{blocks_text(report.headline)}\n\nThe full report: {report.path}")
