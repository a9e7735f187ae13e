"""Whether `entail` notices a wrong relation between two true things, on synthetic photos of two coloured shapes.

python benchmarks/entailment_relations.py. Of a red circle beside a blue square, "red square" has two true nodes.
"""

import json
import tempfile
from pathlib import Path

import click
import numpy as np
from PIL import Image, ImageDraw

from pairspace import entail
from pairspace.data.synthetic import SHAPES
from pairspace.data.tables import write_csv

_COLOURS = ("red", "green", "blue", "yellow", "purple", "black")
_SPLITS = {"train": 150, "val": 40, "test": 100}
_SIDE, _SEEDS = 224, range(3)
_KINDS = {  # which of three drawn colours and shapes a claim names, and the labels of its object, state and tuple
    "true": (0, 0, "EEE"),
    "also true": (1, 1, "EEE"),
    "wrong relation": (0, 1, "EEC"),
    "absent colour": (2, 0, "ECC"),
    "absent shape": (1, 2, "CEC"),
}


def write_claims(folder: Path) -> Path:
    rng, rows = np.random.default_rng(0), []
    for number, split in enumerate(np.repeat([*_SPLITS], [*_SPLITS.values()])):
        colours, shapes = rng.permutation(_COLOURS), rng.permutation([*SHAPES])
        image, turn = Image.new("RGB", (_SIDE, _SIDE), "white"), np.exp(2j * np.pi * rng.random())
        for colour, shape, side in zip(colours, shapes, (1, -1), strict=False):
            upright = SHAPES[shape] * (np.exp(0.25j * np.pi) if shape == "square" else 1)
            points = _SIDE * (0.5 + 0.5j + 0.25 * side * turn + rng.uniform(0.16, 0.23) * upright)
            ImageDraw.Draw(image).polygon([(point.real, point.imag) for point in points], str(colour))
        image.save(folder / f"{number}.png")
        for colour, shape, labels in _KINDS.values():
            names = (element.name for element in entail.pair_elements(colours[colour], shapes[shape]))
            truths = json.dumps(dict(zip(names, labels, strict=True)))
            rows.append((f"{number}.png", split, colours[colour], shapes[shape], labels[-1], truths))
    write_csv(folder / "claims.csv", ("image", "split", "state", "object", "label", "elements"), rows)
    return folder / "claims.csv"


@click.command()
@click.option("--backbone", default="google/siglip-base-patch16-224")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder in which to keep the cache and the runs.")
def main(backbone: str, keep: Path | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        cache = entail.extract_claims(write_claims(folder), folder / "cache", backbone=backbone)
        runs = [entail.train(cache, folder / f"run-{seed}", seed=seed, epochs=100) for seed in _SEEDS]
        verdicts = np.array([entail.evaluate(run.path).verdicts for run in runs]).reshape(len(runs), -1, len(_KINDS), 3)
    click.echo(f"Synthetic shapes, {backbone}. Test claims in percent, mean ± sd over seeds 0, 1 and 2.\n")
    click.echo("| Claim | Judged false | All three elements right |\n|---|--:|--:|")
    for (kind, (*_, labels)), own in zip(_KINDS.items(), verdicts.transpose(2, 0, 1, 3), strict=True):
        shares = (100 * hits.mean(1) for hits in (own.any(2), (own == [*map("ENC".index, labels)]).all(2)))
        click.echo(f"| {kind} | {' | '.join(f'{each.mean():.1f} ± {each.std(ddof=1):.1f}' for each in shares)} |")


if __name__ == "__main__":
    main()
