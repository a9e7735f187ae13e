"""Commands that train heads."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pairspace.cli import options
from pairspace.cli.help import command, group
from pairspace.runtime.launch import current_launch

if TYPE_CHECKING:
    from pairspace.runs import Sweep

cache_argument = click.argument("cache", type=options.CACHE)
_NOT_FOR_KGSP = ("marginalise", "vectors", "text_model", "aliases")


@command()
@cache_argument
@options.out("RUN")
@options.training
@options.settings()
@options.overwrite
@click.option("--extend", is_flag=True, help="Let the finished run at --out go on to the --epochs that are now given.")
def train(cache: Path, out: Path, **choices: Any) -> None:
    """Train a head, and keep its best epoch on validation.

    A run's run.json in place of CACHE trains that run again.

    \b
    Example: pairspace train caches/ut-zappos.zarr --out runs/kgsp --recipe paper --seed 0
    Example: pairspace train runs/kgsp/run.json --out runs/again
    """
    from pairspace.report.tables import evaluation_text
    from pairspace.runs import evaluate_run
    from pairspace.train import train

    run = train(cache, out, **options.given(choices))
    click.echo(evaluation_text(evaluate_run(run, "val", world=run.settings.world, device=choices["device"])))


@command()
@cache_argument
@options.out("DIR")
@options.training
@options.stack
@options.cluster
@click.option(
    "--halving", is_flag=True, help="At 1/6 and at 1/2 of the epochs, stop all but the best third of the settings."
)
@options.settings(grid=True)
def sweep(cache: Path, out: Path, **choices: Any) -> None:
    """Train a grid of settings and seeds, and rank it on validation.

    Running it again trains only what is unfinished or new.

    \b
    Example: pairspace sweep caches/ut-zappos.zarr --out runs/lr --lr 5e-5,2e-4 --seed 0,1,2
    Example: pairspace sweep caches/ut-zappos.zarr --out runs/wide --halving --lr 3e-4,1e-3,3e-3 --dropout 0.2,0.5
    Example: pairspace sweep caches/ut-zappos.zarr --out runs/choice --depth 2,3 --folds 5
    """
    from pairspace.report.runs import sweep_text
    from pairspace.train import sweep

    choices = options.given(choices)
    grid = {name: choices.pop(name) for name, value in list(choices.items()) if isinstance(value, tuple)}
    ranking, best_runs = sweep_text(sweep(cache, out, grid, **choices), _device_here(choices))
    click.echo(ranking)
    if best_runs:
        click.echo(best_runs, err=True)


@command()
@click.argument("dataset", type=options.PATH)
@options.out("RUN")
@options.together(options.recipe, options.config, options.device, options.backbone, options.view)
@click.option(
    "--strength",
    type=click.Choice(["auto", "gentle", "bold"]),
    help="How far the backbone is moved. With auto, trials on validation choose.  [auto]",
)
@options.together(options.skip_unreadable, options.tensorboard)
@options.layout
@options.settings(finetuning=True)
@options.overwrite
def finetune(dataset: Path, out: Path, layout: dict[str, Any], **choices: Any) -> None:
    """Train the backbone and a head together, from the photos.

    Running it again resumes, from within an epoch. Under torchrun or srun, the ranks divide each batch.

    \b
    Example: pairspace finetune data/ut-zappos --out runs/tuned --size 128x96
    Example: pairspace finetune data/ut-zappos --out runs/top --start runs/kgsp --unfreeze 2
    """
    from pairspace.data import read_dataset
    from pairspace.report.tables import evaluation_text
    from pairspace.runs import evaluate_run
    from pairspace.train import finetune

    photos = read_dataset(dataset, split=False, one_kind=True, **layout)
    run = finetune(photos, out, distributed=True, **options.given(choices))
    if not current_launch().rank:
        click.echo(evaluation_text(evaluate_run(run, "val", world=run.settings.world, device=choices["device"])))


@command()
@click.argument("cache", type=options.CACHE, metavar="DATASET_OR_CACHE")
@options.out("DIR")
@options.together(
    options.config, options.device, options.cuda_graph, options.tensorboard, options.stack, options.cluster
)
@click.option(
    "--once",
    multiple=True,
    callback=options.by_commas,
    metavar="NAME,...",
    help="Heads to train with one seed only, to save time.",
)
@options.settings(several=["head", "seed"], without=["pseudo_labels"])
def baselines(cache: Path, out: Path, head: tuple[str, ...], seed: tuple[str, ...], **choices: Any) -> None:
    """Train the methods that the KG-SP paper compares, over seeds 0, 1 and 2.

    Each has its published settings. --head names the methods to train, which may be your own.
    Given a data set, it first extracts the paper's features.
    From a folder of --vectors, each method takes its own: GloVe, word2vec or fastText.

    \b
    Example: pairspace baselines data/ut-zappos --out runs/table1 --vectors vectors
    Example: pairspace --plugin mine.py baselines caches/ut-zappos.zarr --out runs/ours --head kgsp,mine
    """
    from pairspace.train import baselines

    _show(baselines(cache, out, **_arguments(choices, heads=head, seeds=seed)), choices)


@command()
@click.argument("names", nargs=-1, metavar="[HEAD]...")
def heads(names: tuple[str, ...]) -> None:
    """List the heads, with the options that each takes by --set.

    \b
    Example: pairspace --plugin mine.py heads mine
    """
    from pairspace.report.heads import heads_text

    click.echo(heads_text(names))


@group()
def ablate() -> None:
    """Run one of the paper's ablations, or your own, ending in a table and a plot."""


@ablate.command()
@cache_argument
@options.out("DIR")
@options.training
@options.stack
@options.cluster
@options.settings(several=["depth", "seed"], without=_NOT_FOR_KGSP)
def depth(cache: Path, out: Path, depth: tuple[str, ...], seed: tuple[str, ...], **choices: Any) -> None:
    """KG-SP, or another --head, at depths 1 to 5, over seeds 0, 1 and 2 (the paper's figure 3).

    \b
    Example: pairspace ablate depth caches/ut-zappos.zarr --out runs/depth --seed 0 --patience 5
    """
    from pairspace.train import ablate_depth

    _show(ablate_depth(cache, out, **_arguments(choices, depths=depth, seeds=seed)), choices)


@ablate.command()
@cache_argument
@options.out("DIR")
@options.training
@options.stack
@options.cluster
@options.settings(several=["head", "feasibility", "seed"], without=_NOT_FOR_KGSP)
def masking(cache: Path, out: Path, head: tuple[str, ...], seed: tuple[str, ...], **choices: Any) -> None:
    """Heads without and with each --feasibility, over seeds 0, 1 and 2 (the paper's tables 3 and 7).

    They are VisProd and KG-SP, unless --head names others.

    \b
    Example: pairspace ablate masking caches/ut-zappos.zarr --out runs/masking --feasibility scores.csv
    """
    from pairspace.train import ablate_masking

    _show(ablate_masking(cache, out, **_arguments(choices, heads=head, seeds=seed)), choices)


@ablate.command()
@cache_argument
@options.out("DIR")
@options.training
@options.stack
@options.cluster
@options.settings(several=["seed"], without=["pseudo_labels"])
def pseudo_labels(cache: Path, out: Path, seed: tuple[str, ...], **choices: Any) -> None:
    """Each way of guessing missing labels, over seeds 0, 1 and 2 (the paper's table 5).

    \b
    Example: pairspace ablate pseudo-labels caches/ut-zappos.zarr --out runs/pl --partial half --feasibility scores.csv
    """
    from pairspace.train import ablate_pseudo_labels

    _show(ablate_pseudo_labels(cache, out, **_arguments(choices, seeds=seed)), choices)


@ablate.command("options")
@cache_argument
@options.out("DIR")
@click.option(
    "--row",
    "rows",
    nargs=2,
    multiple=True,
    required=True,
    metavar="NAME SETTINGS",
    help="A row, and what it changes, as a=0 or a=0,b=false. Repeatable.",
)
@click.option("--name", "whole", default="Ours", metavar="NAME", help="The name of the unchanged row.  [Ours]")
@options.training
@options.stack
@options.cluster
@options.settings(several=["seed"])
def ablate_options(
    cache: Path, out: Path, rows: tuple[tuple[str, str], ...], whole: str, seed: tuple[str, ...], **choices: Any
) -> None:
    """A head as it is, and with each --row's change to its options, over seeds 0, 1 and 2.

    \b
    Example: pairspace ablate options caches/ut-zappos.zarr --out runs/parts --row 'Ours without balance' balance=0
    """
    from pairspace.train import ablate_options

    if len(dict(rows)) < len(rows):
        raise click.BadParameter("two rows have one name.", param_hint="--row")
    changes = {name: options.named_settings(text, "--row") for name, text in rows}
    arguments = _arguments(choices, seeds=seed, rows=changes, name=whole)
    _show(ablate_options(cache, out, **arguments), choices)


def _arguments(choices: dict[str, Any], **grid: Any) -> dict[str, Any]:
    """The arguments of an ablation. A head's option may have the name of one of them, as `heads` does."""
    clashing = {name: value for name, value in choices.items() if name in grid}
    return options.given(choices | grid) | ({"options": clashing} if clashing else {})


def _device_here(choices: dict[str, Any]) -> str:
    """With a job array, --device is the jobs'."""
    return "auto" if choices.get("cluster") else choices["device"]


def _show(ablation: "Sweep", choices: dict[str, Any]) -> None:
    from pairspace.cli.results import echo_report
    from pairspace.report import write_report

    echo_report(write_report(ablation, device=_device_here(choices)))
