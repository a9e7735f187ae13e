"""Element verdicts on claims made from a data set's labels: python benchmarks/entailment.py DATASET"""

import json
import tempfile
from pathlib import Path

import click
import numpy as np

from pairspace import entail
from pairspace.entail.report import scores_table
from pairspace.report.formats import table_text

CONTROLS = {"text_only": {"control": "text-only"}, "shuffled": {"control": "shuffled"}}
LOSSES_OFF = {f"no {name} loss": {f"{name}_weight": 0} for name in ("claim", "instance", "structural")}


@click.command()
@click.argument("dataset", type=click.Path(exists=True))
@click.option("--out", type=click.Path(path_type=Path), help="Keep the cache and the runs here, and resume from them.")
@click.option("--seeds", default=1, type=click.IntRange(1), show_default=True)
@click.option("--epochs", default=3, type=click.IntRange(1), show_default=True, help="Each shows a photo four times.")
@click.option("--size", default="160", show_default=True, help="UT-Zappos's photos are only 136 × 102.")
@click.option("--by-frequency", is_flag=True, help="Draw wrong words as often as they are right, which is harder.")
@click.option("--split", default="test", type=click.Choice(["val", "test"]), show_default=True)
def main(dataset: str, out: Path | None, seeds: int, epochs: int, size: str, by_frequency: bool, split: str) -> None:
    """Prints a table, and then a JSON line of mean recalls as fractions."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, scores = out or Path(scratch), {}
        entail.write_pair_claims(dataset, folder / "claims.csv", by_frequency=by_frequency, overwrite=True)
        cache = entail.extract_claims(folder / "claims.csv", folder / "cache", size=size)
        for name, settings in ({"elements": {}} | CONTROLS | LOSSES_OFF).items():
            for seed in range(seeds):
                run = entail.train(
                    cache, folder / f"{name.replace(' ', '-')}-{seed}", seed=seed, epochs=epochs, **settings
                )
                ways = entail.evaluate(run.path, split).scores()
                for way, figures in ({name: ways["elements"]} if settings else ways).items():
                    scores.setdefault(way, []).append(figures)
    click.echo(table_text(scores_table(f"{split.capitalize()} split, over {seeds} seeds from 0.", scores)))
    recalls = {name: float(np.mean([each["recall"] for each in own])) for name, own in scores.items()}
    click.echo(
        json.dumps(
            {
                "recall": recalls["elements"],
                **{name: recalls[name] for name in CONTROLS},
                "split": split,
                "seeds": seeds,
            }
        )
    )


if __name__ == "__main__":
    main()
