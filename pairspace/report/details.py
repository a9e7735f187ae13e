"""The section that shows where one setting is right and wrong."""

import io
from collections import Counter
from collections.abc import Sequence

import numpy as np

from pairspace.data import Dataset
from pairspace.data.fingerprints import UnreadablePhoto, fingerprint
from pairspace.extract.images import open_rgb
from pairspace.report import maps, plots
from pairspace.report.classes import class_tables
from pairspace.report.document import Block, Cell, Gallery, Note, Percent, Plot, Section, Table, Thumbnail
from pairspace.report.groups import Setting
from pairspace.report.text import conditions_text
from pairspace.runs import Evaluation

_CONFUSIONS = 15
_CLASSES = 20
_THUMBNAILS = 24
_THUMBNAIL_SIDE = 144


def details_section(setting: Setting, split: str) -> Section:
    evaluations = setting.evaluations(split)
    dataset, seen = evaluations[0].predictions.dataset, setting.runs[0].seen
    truth, conditions, partial = dataset.true_pairs(split), conditions_text(evaluations), setting.first.is_partial
    hits = np.array([each.outcomes.hits(each.bias) for each in evaluations])  # [seeds, images]
    predicted = np.array([each.predicted_pairs() for each in evaluations])
    bias = "zero bias" if partial else "the bias chosen on validation"
    at_bias = f"at {bias}, over seeds {setting.seeds}: {conditions}"

    blocks: list[Block] = []
    if setting.first.criterion != "accuracy":
        curves = {f"seed {each.run.settings.seed}": (each.result, each.deployed) for each in evaluations}
        caption = (
            "Seen against unseen accuracy as the bias varies. Lines are exact, dots are the published protocol's "
            f"samples, and a star marks {bias}: {conditions}."
        )
        blocks.append(Plot("curves", caption, plots.seen_unseen_curves(curves)))
    pairs, image_pair, counts = np.unique(truth, return_inverse=True, return_counts=True)
    accuracy = np.array([np.bincount(image_pair, seed_hits) / counts for seed_hits in hits])  # [seeds, pairs]
    tally = maps.PairAccuracy(dataset.vocabulary, pairs, counts, accuracy.mean(axis=0), seen.take(pairs))
    blocks += [Plot(name, f"{what}, {at_bias}.", figure) for name, what, figure in maps.accuracy_maps(tally)]
    blocks.append(_pairs_table(tally, accuracy, at_bias))
    classes = {"Accuracy": [each.per_class() for each in evaluations]}
    blocks += class_tables(classes, f"seeds {setting.seeds}, {conditions}", shown=_CLASSES)

    wrong = ~hits & (predicted >= 0)
    confusions = Counter(
        zip(np.broadcast_to(truth, hits.shape)[wrong].tolist(), predicted[wrong].tolist(), strict=True)
    )
    if confusions:
        blocks.append(_confusions_table(confusions, tally, len(evaluations), at_bias))
        blocks.append(_gallery(evaluations[0], truth, np.where(wrong[0], predicted[0], -1), confusions))
    return Section(f"In detail: {setting.label}", blocks)


def _pairs_table(tally: maps.PairAccuracy, accuracy: np.ndarray, at_bias: str) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "State": tally.vocabulary.states[tally.states[index]],
            "Object": tally.vocabulary.objects[tally.objects[index]],
            "Kind": "seen" if tally.is_seen[index] else "unseen",
            "Images": int(tally.counts[index]),
            "Accuracy": Percent(accuracy[:, index].tolist()),
        }
        for index in np.argsort(-tally.counts, kind="stable")
    ]
    return Table("pairs", f"Accuracy of the pairs with most images, in percent, {at_bias}.", rows, shown=10)


def _confusions_table(
    confusions: Counter[tuple[int, int]], tally: maps.PairAccuracy, seeds: int, at_bias: str
) -> Table:
    images, name = (dict(zip(tally.pairs.tolist(), tally.counts.tolist(), strict=True)), tally.vocabulary.pair_name)
    rows: list[dict[str, Cell]] = [
        {
            "True pair": name(true),
            "Predicted": name(guess),
            "Images": round(count / seeds, 1) if seeds > 1 else count,
            "% of the true pair": Percent([count / seeds / images[true]]),
        }
        for (true, guess), count in confusions.most_common()
    ]
    return Table("confusions", f"The commonest confusions, {at_bias}.", rows, shown=_CONFUSIONS)


def _gallery(
    evaluation: Evaluation, truth: np.ndarray, mistakes: np.ndarray, confusions: Counter[tuple[int, int]]
) -> Block:
    """`mistakes` is the pair predicted for each image of the split, or −1 where it was right."""
    cache = evaluation.predictions.cache
    by_confusion: dict[tuple[int, int], int] = {}
    dataset, rows = cache.dataset, cache.dataset.rows(evaluation.split)
    for place in np.flatnonzero(mistakes >= 0):
        by_confusion.setdefault((int(truth[place]), int(mistakes[place])), int(rows[place]))
    commonest = [pair for pair, _ in confusions.most_common() if pair in by_confusion][:_THUMBNAILS]
    thumbnails = [
        Thumbnail(jpeg, dataset.images[by_confusion[pair]], *map(dataset.vocabulary.pair_name, pair))
        for pair in commonest
        if (jpeg := thumbnail_of(dataset, by_confusion[pair], cache.fingerprints))
    ]
    if commonest and not thumbnails:
        return Note(f"No thumbnails: the photos that were extracted are not in {dataset.root}.")
    seed = evaluation.run.settings.seed
    absent = (
        f" {len(commonest) - len(thumbnails)} more are missing or changed." if len(thumbnails) < len(commonest) else ""
    )
    return Gallery(f"One mistake of seed {seed} for each of the commonest confusions.{absent}", thumbnails)


def thumbnail_of(dataset: Dataset, row: int, fingerprints: Sequence[str]) -> bytes | None:
    path, jpeg = dataset.root / dataset.images[row], io.BytesIO()
    try:
        if fingerprints[row] not in ("", fingerprint(path)):
            return None
        image = open_rgb(path, _THUMBNAIL_SIDE)
    except UnreadablePhoto:
        return None
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
