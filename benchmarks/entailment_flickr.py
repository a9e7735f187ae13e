"""The annotated claims whose photos are at hand, after training on a few Flickr photos.

python benchmarks/entailment_flickr.py FOLDER, which holds amr_annotations.json, esnlive_dev.csv, esnlive_test.csv
and images.zip. No AMR parser is used: a training graph is its sentence's content words, in a chain in which
each word modifies the next.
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
from pairspace.data.tables import write_csv
from pairspace.entail.claims import UNLABELLED
from pairspace.entail.report import scores_table
from pairspace.report.formats import table_text

_FUNCTION_WORDS = "a an the is are was were be being been of in on at to for with by and his her their its there some"
_SEEDS = range(3)


def word_chain(sentence: str) -> str:
    words = [word for word in re.findall("[a-z]+", sentence.lower()) if word not in _FUNCTION_WORDS.split()] or ["it"]
    return " :mod-of ".join(f"(z{place} / {word}" for place, word in enumerate(words)) + ")" * len(words)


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


def resampled_recall(judgements: list, draws: np.ndarray) -> np.ndarray:
    """Mean recall in percent, as a mean over seeds, for each row of [draws, claims] weights."""
    claims = judgements[0].claims
    truths = [np.equal.outer(claim.truths, range(UNLABELLED)) for claim in claims]  # each [elements, labels]
    hits = [
        [
            np.equal(own, claim.truths) @ truth.astype(int)
            for own, claim, truth in zip(each.verdicts, claims, truths, strict=True)
        ]
        for each in judgements
    ]
    return 100 * (draws @ np.mean(hits, axis=0) / (draws @ [truth.sum(0) for truth in truths])).mean(1)


def photo_draws(claims: list) -> np.ndarray:
    """The claims as they are, and then 2,000 resamples of their photos."""
    photos, photo_of = np.unique([claim.image for claim in claims], return_inverse=True)
    counts = np.random.default_rng(0).multinomial(len(photos), np.full(len(photos), 1 / len(photos)), 2000)
    return np.vstack([np.ones(len(claims)), counts[:, photo_of]])


@click.command()
@click.argument("source", type=click.Path(exists=True, path_type=Path))
@click.option("--backbone", default="google/siglip-base-patch16-224")
@click.option("--keep", type=click.Path(path_type=Path), help="A folder in which to keep the cache and the runs.")
def main(source: Path, backbone: str, keep: Path | None) -> None:
    scores, recalls = {}, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch)
        files = write_claims(source, folder)
        cache = entail.extract_claims(files, folder / "cache", images=folder / "images", backbone=backbone)
        draws = photo_draws(cache.claims("test"))
        for control in ("none", "text-only", "shuffled"):
            runs = [entail.train(cache, folder / f"{control}-{seed}", control=control, seed=seed) for seed in _SEEDS]
            judgements = [entail.evaluate(run.path) for run in runs]
            for ways in (each.scores() for each in judgements):
                for way, figures in (ways if control == "none" else {control: ways["elements"]}).items():
                    scores.setdefault(way, []).append(figures)
            recalls[control] = resampled_recall(judgements, draws)
    click.echo(table_text(scores_table(f"The annotated claims, with {backbone}, over seeds 0, 1 and 2.", scores)))
    for control in ("text-only", "shuffled"):
        gain, *resampled = recalls["none"] - recalls[control]
        low, high = np.percentile(resampled, [2.5, 97.5])
        click.echo(
            f"Mean recall over the {control} control: {gain:+.1f}, with a 95% interval of {low:.1f} to {high:.1f}."
        )


if __name__ == "__main__":
    main()
