"""The command that writes a cache or a run for other programs."""

from pathlib import Path
from typing import Any

import click

from pairspace.cli import options
from pairspace.cli.help import command


@command()
@click.argument("cache", type=options.CACHE, metavar="CACHE_OR_RUN")
@click.option("--out", required=True, type=options.PATH, metavar="FILE", help="A .npz for a cache, a .onnx for a run.")
@click.option("--with-unsure", is_flag=True, expose_value=False, help="Changes nothing: every model has that output.")
@options.naming
@options.weights
@options.overwrite
def export(cache: Path, out: Path, overwrite: bool, **choices: Any) -> None:
    """Write a cache's features as a .npz, or a run as an ONNX model.

    The model holds the preprocessing, backbone, head, calibration and labels, and needs only onnxruntime.

    \b
    Example: pairspace export caches/ut-zappos.zarr --out ut-zappos.npz
    Example: pairspace export runs/kgsp --out model.onnx
    """
    from pairspace.features.cache import is_cache

    choices = options.given(choices)
    wants_model = out.suffix.lower() == ".onnx"
    if not is_cache(cache) and (wants_model or Path(cache, "run.json").exists()):
        from pairspace.export import export_model

        if out.suffix.lower() == ".npz":
            raise click.ClickException(f"{cache} is a run, which is exported as a model. Give --out a .onnx file.")
        export_model(cache, out, overwrite=overwrite, **choices)
    elif wants_model or choices:
        raise click.ClickException(
            f"{cache} is no run, and a model is made of a run. Give one, or give only --out FILE.npz for features."
        )
    else:
        from pairspace.features import export_features

        export_features(cache, out, overwrite)
    click.echo(f"Written to {out}.")
