"""The annotated claims whose photos are at hand, after training on a few Flickr photos.

python benchmarks/entailment_flickr.py FOLDER, which holds amr_annotations.json, esnlive_dev.csv, esnlive_test.csv
and images.zip. No AMR parser is used: a training graph is its sentence's content words, in a chain.
"""

import csv
import json
import re
import tempfile
import zipfile
from pathlib import Path

import click
import numpy as np

from pairspace import entail
from pairspace.data.readers.tables import write_csv
from pairspace.entail.claims import UNLABELLED
from pairspace.entail.report import scores_table
from pairspace.report.text import table_text

_FUNCTION_WORDS = "a an the is are was were be being been of in on at to for with by and his her their its there some"
_SEEDS = range(3)


def word_chain(sentence: str) -> str:
    words = [word for word in re.findall("[a-z]+", sentence.lower()) if word not in _FUNCTION_WORDS.split()] or ["it"]
    return " :mod ".join(f"(z{place} / {word}" for place, word in enumerate(words)) + ")" * len(words)


def write_claims(source: Path, folder: Path) -> list[Path]:
    """The annotated claims are the test split. Their photos are in no other; of the rest, a fifth validate."""
    with zipfile.ZipFile(source / "images.zip") as archive:
        archive.extractall(folder)
    photos = {path.name for path in (folder / "images").iterdir()}
    annotated = json.loads((source / "amr_annotations.json").read_text())
    annotated = {key: labels for key, labels in annotated.items() if key.partition("#")[0] in photos}
    others = sorted(photos - {key.partition("#")[0] for key in annotated})
    split_of = {photo: "train" if number % 5 else "val" for number, photo in enumerate(others)}
    rows = [
        (row["Flickr30kID"], split_of[row["Flickr30kID"]], row["gold_label"], word_chain(row["hypothesis"]))
        for name in ("esnlive_dev.csv", "esnlive_test.csv")
        for row in csv.DictReader((source / name).read_text(encoding="utf-8").splitlines())
        if row["Flickr30kID"] in split_of
    ]
    write_csv(folder / "claims.csv", ("image", "split", "label", "amr"), rows)
    (folder / "annotated.json").write_text(json.dumps(annotated))
    click.echo(f"{len(rows):,} claims on {len(others)} photos train and validate; {len(annotated)} are tested.")
    return [folder / "claims.csv", folder / "annotated.json"]


def accuracy_interval(judgements: list) -> list[float]:
    """95%, of the mean over seeds, from 2,000 resamples of the claims."""
    claims = judgements[0].claims
    scored = np.array([sum(truth != UNLABELLED for truth in claim.truths) for claim in claims])
    hits = [
        [np.equal(own, claim.truths).sum() for own, claim in zip(each.verdicts, claims, strict=True)]
        for each in judgements
    ]
    draws = np.random.default_rng(0).integers(len(claims), size=(2000, len(claims)))
    return np.percentile(100 * np.mean(hits, axis=0)[draws].sum(1) / scored[draws].sum(1), [2.5, 97.5]).tolist()


@click.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
def main(source: Path) -> None:
    scores = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        cache = entail.extract_claims(write_claims(source, folder), folder / "cache", images=folder / "images")
        for control in ("none", "text-only", "shuffled"):
            runs = [entail.train(cache, folder / f"{control}-{seed}", control=control, seed=seed) for seed in _SEEDS]
            judgements = [entail.evaluate(run.path) for run in runs]
            for ways in (each.scores() for each in judgements):
                for way, figures in (ways if control == "none" else {control: ways["elements"]}).items():
                    scores.setdefault(way, []).append(figures)
            click.echo(
                "Control {}: element accuracy from {:.1f} to {:.1f}".format(control, *accuracy_interval(judgements))
            )
    click.echo(table_text(scores_table("The annotated claims, over seeds 0, 1 and 2.", scores)))


if __name__ == "__main__":
    main()
