"""The command line. Commands import the library only when they run, so that --help is instant."""

import logging
from pathlib import Path

import click

from pairspace import __version__
from pairspace.cli import data, demo, entail, export, feasibility, photos, results, training
from pairspace.cli.group import Commands
from pairspace.cli.options import FILE
from pairspace.runtime.launch import current_launch
from pairspace.runtime.plugins import load_plugin


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__)
@click.option(
    "--plugin", "plugins", type=FILE, multiple=True, help="A Python file to import first, which adds heads. Repeatable."
)
def main(plugins: tuple[Path, ...]) -> None:
    """Name the state and the object in a photo, even for pairs never seen in training.

    Extract features once, then train and compare light heads in minutes. Start with `pairspace demo`, or for
    a model of your own photos with `pairspace fit`.
    """
    for plugin in plugins:
        load_plugin(plugin)
    command = click.get_current_context().invoked_subcommand
    if current_launch().rank and command in ("extract", "finetune"):
        logging.getLogger("pairspace").setLevel(logging.ERROR)  # these ranks work together, and rank 0 speaks for all


main.add_section("First steps", demo.demo, photos.fit)
main.add_section("Data", data.download, data.split, data.check, feasibility.feasibility)
main.add_section("Features", data.extract, data.join, data.import_)
main.add_section(
    "Training", training.train, training.sweep, training.ablate, training.baselines, training.finetune, training.heads
)
main.add_section("Results", results.evaluate, results.report, photos.predict, photos.suggest, photos.neighbors)
main.add_section("Caches and runs", export.export, data.verify)
main.add_section("Claims", entail.entail)
