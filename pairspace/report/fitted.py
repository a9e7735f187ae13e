"""The report on a fitted run, in plain words."""

import logging
from pathlib import Path

import matplotlib
import numpy as np

from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.report import maps, plots
from pairspace.report.answer_tables import (
    accuracy_table,
    confusions_table,
    each_class_tables,
    unsure_note,
)
from pairspace.report.details import thumbnail_of
from pairspace.report.document import Block, Cell, Gallery, Note, Percent, Plot, Section, Table, Thumbnail
from pairspace.report.suspects import suspects_of, suspects_table
from pairspace.report.writer import write_files
from pairspace.runs.answers import told_apart
from pairspace.runs.estimate import Estimate
from pairspace.runs.folder import find_cache
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_THUMBNAILS = 24
_RANKS = 3  # as many pairs as `predict` lists


def write_fitted_report(estimate: Estimate, folder: Path, cache: PathLike | Cache | None = None) -> list[Section]:
    """Only the suspect labels need the cache."""
    with matplotlib.rc_context(plots.STYLE):
        sections = [
            Section("What to expect", [*summary(estimate), *(Note(text, True) for text in estimate.warnings())]),
            Section("Each label", _each_label(estimate)),
            Section("Probabilities", _probabilities(estimate)),
            Section("Pairs with no photos", _new_pairs(estimate)),
            Section("Suspect labels", _suspects(estimate, cache)),
            Section("How it was made", _making(estimate)),
        ]
        sections = [section for section in sections if section.blocks]
        write_files(folder, f"pairspace model: {estimate.run.path.resolve().name}", sections)
    for warning in estimate.warnings():
        log.warning(warning)
    return sections


def summary(estimate: Estimate) -> list[Block]:
    run, answers, tested = estimate.run, estimate.answers, estimate.record["test_images"]
    caption = (
        f"What to expect on new photos like these {len(answers):,}. Each was named by a model that had learnt "
        "neither from it nor from its group."
    )
    blocks: list[Block] = [accuracy_table("accuracy", caption, answers, run.vocabulary)]
    if not answers.known("pair").any():
        blocks.append(Note("No photo has both labels, so how often the whole pair is right cannot be measured."))
    if estimate.new_pairs and (share := estimate.new_pairs.accuracy()):
        blocks.append(
            Note(
                f"{np.sum(~run.seen):,} of the {run.seen.size:,} pairs had no photos. Expect such a pair to be named "
                f"first for about {share.value:.0%} of its photos, and among the first {_RANKS} for "
                f"{np.mean(estimate.new_pairs.label_ranks < _RANKS):.0%}."
            )
        )
    if tested:
        blocks.append(Note(f"The {tested:,} photos of the test split stayed out. `pairspace evaluate` scores them."))
    return blocks


def _each_label(estimate: Estimate) -> list[Block]:
    answers, vocabulary = estimate.answers, estimate.run.vocabulary
    blocks: list[Block] = [*each_class_tables(answers, vocabulary)]
    if "pair" in told_apart(vocabulary) and (known := answers.known("pair")).any():
        truth = np.ravel_multi_index(answers.labels[known].T, vocabulary.shape)
        pairs, places, counts = np.unique(truth, return_inverse=True, return_counts=True)
        accuracy = np.bincount(places, answers.hits("pair")[known]) / counts
        name, what, figure = maps.accuracy_maps(maps.PairAccuracy(vocabulary, pairs, counts, accuracy, counts > 0))[0]
        figure.legends.clear()  # every pair here is seen
        blocks.append(Plot(name, f"{what}, in percent.", figure))
    return blocks + ([confusions_table(answers, vocabulary)] if answers.contradicted().any() else [])


def _probabilities(estimate: Estimate) -> list[Block]:
    answers = estimate.answers
    if (error := answers.calibration_error()) is None:
        return []
    caption = (
        "Photos are grouped by the probability of their first answer. On the dotted line, an answer of probability "
        f"80% is right 80% of the time. The average distance from it, the calibration error, is {100 * error:.1f} "
        "points. Bars are 95% intervals."
    )
    plot = Plot("reliability", caption, plots.reliability(answers.reliability()))
    return [plot, *unsure_note(answers, estimate.too_close, "too close to call, which `predict` marks as unsure")]


def _new_pairs(estimate: Estimate) -> list[Block]:
    run, answers = estimate.run, estimate.new_pairs
    if run.seen.all() or "pair" not in told_apart(run.vocabulary):
        return []
    if not answers:
        return [Note("It can name a pair that has no photos. How well is unknown: no pair could be held out whole.")]
    caption = (
        "The model can name a pair that has no photos, from its state and its object. To see how well, whole pairs "
        "were held out, and their photos named. Pairs differ widely, so the interval counts each pair as one group."
    )
    blocks: list[Block] = [accuracy_table("new-pairs", caption, answers, run.vocabulary)]
    rows: list[dict[str, Cell]] = [
        {"--bias": bias, "Photos like yours": Percent([usual]), "Pairs with no photos": Percent([new])}
        for bias, usual, new in estimate.trades()
    ]
    caption = (
        "If you expect such pairs, `predict --bias` favours them, at a cost to the others. Pair accuracy, in percent. "
        "The probabilities are calibrated for no bias."
    )
    return blocks + ([Table("bias", caption, rows)] if len(rows) > 1 else [])


def _suspects(estimate: Estimate, given: PathLike | Cache | None) -> list[Block]:
    if not len(estimate.answers.suspects()):
        return [Note("Every photo's label was its likeliest one.")]
    try:
        cache = open_cache(find_cache(estimate.run) if given is None else given)
        if cache.identity != estimate.run.record["cache"]["identity"]:
            raise PairspaceError(f"{cache.path} is not the cache that the run was made from, or has changed since.")
    except PairspaceError as error:
        if given is not None:
            raise
        log.warning(text := f"The suspect labels cannot be listed. {error}")
        return [Note(text)]
    suspects = suspects_of(estimate.answers, cache.dataset)
    thumbnails = [
        Thumbnail(jpeg, each.image, each.label, f"{each.likelier} ({each.likelier_probability:.0%})")
        for each in suspects[:_THUMBNAILS]
        if (jpeg := thumbnail_of(cache.dataset, each.row, cache.fingerprints))
    ]
    absent = min(len(suspects), _THUMBNAILS) - len(thumbnails)
    caption = "The likeliest labelling mistakes, with the label and then the likelier one. Correct any, and fit again."
    blocks: list[Block] = [Gallery(caption, thumbnails)] if thumbnails else []
    if absent:
        blocks.append(Note(f"{absent} photos are not shown: they are not in {cache.dataset.root}, or have changed."))
    return [*blocks, suspects_table(suspects, _THUMBNAILS)]


def _making(estimate: Estimate) -> list[Block]:
    run, record = estimate.run, estimate.record
    rows: list[dict[str, Cell]] = [
        {"Head": " + ".join(trial["members"]), "Loss": round(trial["loss"], 3)}
        | {
            f"{kind.title()} accuracy": Percent([value])
            for kind in told_apart(run.vocabulary)
            if (value := trial[f"{kind}_accuracy".removeprefix("pair_")]) is not None
        }
        | {"Chosen": "yes" * (set(trial["members"]) == set(record["members"]))}
        for trial in record["trials"]
    ]
    states, objects = run.vocabulary.shape
    note = Note(
        f"{len(estimate.answers):,} photos of {states:,} states and {objects:,} objects, through the backbone "
        f"{run.extraction['backbone']}, with seed {run.settings.seed}. The chosen head then learnt from all of them."
    )
    caption = (
        f"The heads that were tried, in {record['folds']} rounds of cross-validation. The loss is the mean negative "
        "log probability of the held-out labels, and the lowest wins."
    )
    return [note, Table("heads", caption, rows)]
