"""The report on a fitted run, in plain words."""

import logging
from collections.abc import Sequence

import numpy as np

from pairspace.errors import PairspaceError, counted
from pairspace.features import Cache, open_cache
from pairspace.report import plots
from pairspace.report.accuracy import (
    accuracy_table,
    class_accuracy_tables,
    confusions_tables,
    suspects_table,
    unsure_notes,
)
from pairspace.report.details import THUMBNAILS, thumbnail_of
from pairspace.report.document import Block, Cell, Gallery, Note, Percent, Plot, Section, Table
from pairspace.report.fit_steps import method_blocks, next_steps
from pairspace.report.maps import PairAccuracy, accuracy_maps
from pairspace.runs.accuracy import Answers, suspects_of, told_apart
from pairspace.runs.coverage import cut_for
from pairspace.runs.estimate import Estimate
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_RANKS = 3  # as many pairs as `predict` lists
_CONFUSED = 30  # labels in a confusion matrix
_PROMISES = (0.8, 0.9, 0.95, 0.99)


def fitted_sections(estimate: Estimate, cache: PathLike | Cache | None = None) -> list[Section]:
    """The sections on a fitted run's cross-validation. Only the suspect labels need the cache."""
    warnings = estimate.warnings()
    sections = [
        Section("What to expect", [*summary(estimate), *(Note(text, urgent=True) for text in warnings)]),
        Section("Each label", _label_blocks(estimate)),
        Section("Probabilities", _probability_blocks(estimate)),
        Section("Answering only when sure", _coverage_blocks(estimate)),
        Section("Pairs with no photos", _new_pair_blocks(estimate)),
        Section("Suspect labels", _suspect_blocks(estimate, cache)),
        Section("How it was made", method_blocks(estimate)),
        Section("What to try next", next_steps(estimate)),
    ]
    for warning in warnings:
        log.warning(warning)
    return [section for section in sections if section.blocks]


def summary(estimate: Estimate) -> list[Block]:
    """The accuracy to expect of a fitted run."""
    run = estimate.run
    answers = estimate.answers
    caption = (
        f"What to expect on new photos like these {len(answers):,}. Each was named by a model that had learnt "
        "neither from it nor from its group."
    )
    blocks: list[Block] = [accuracy_table("accuracy", caption, answers, run.vocabulary)]
    if not answers.known("pair").any():
        blocks.append(Note("No photo has both labels, so how often the whole pair is right cannot be measured."))
    if estimate.new_pairs and (share := estimate.new_pairs.accuracy()):
        listed = np.mean(estimate.new_pairs.label_ranks < _RANKS)
        text = (
            f"{np.sum(~run.seen):,} of the {run.seen.size:,} pairs had no photos. Expect such a pair to be named "
            f"first for about {share.value:.0%} of its photos, and among the first {_RANKS} for {listed:.0%}."
        )
        blocks.append(Note(text))
    if estimate.findings.get("tuning", {}).get("kept"):
        text = (
            f"Only these of the {estimate.findings['images']:,} photos were kept from fine-tuning. They also chose its "
            "epoch and its layers, so the figures may flatter by a few points."
        )
        blocks.append(Note(text))
    elif len(answers) < estimate.findings.get("images", 0):
        text = (
            f"To save time, only these of the {estimate.findings['images']:,} photos were held out, and searched for "
            "suspect labels. The model learnt from all, and `pairspace check --labels` searches all."
        )
        blocks.append(Note(text))
    if tested := estimate.findings["test_images"]:
        blocks.append(Note(f"The test split of {counted(tested, 'photo')} stayed out. `pairspace evaluate` scores it."))
    return blocks


def _label_blocks(estimate: Estimate) -> list[Block]:
    answers = estimate.answers
    vocabulary = estimate.run.vocabulary
    blocks: list[Block] = [*class_accuracy_tables(answers, vocabulary)]
    known = answers.known("pair")
    if "pair" in told_apart(vocabulary) and known.any():
        truth = np.ravel_multi_index(answers.labels[known].T, vocabulary.shape)
        hits = answers.hits("pair")[None, known]
        tally = PairAccuracy.of(vocabulary, truth, hits, seen=np.ones(vocabulary.shape, bool))
        name, description, figure = accuracy_maps(tally)[0]
        figure.legends.clear()  # every pair here is seen
        blocks.append(Plot(name, f"{description}, in percent.", figure))
    for kind, names, _ in answers.labels_by_kind(vocabulary):
        if kind in told_apart(vocabulary) and answers.known(kind).any():
            blocks.append(_confusion_plot(answers, kind, names))
    return [*blocks, *confusions_tables(answers, vocabulary)]


def _confusion_plot(answers: Answers, kind: str, names: Sequence[str]) -> Plot:
    labels = answers.labels[answers.known(kind), ("state", "object").index(kind)]
    totals = np.bincount(labels, minlength=len(names))
    shown = np.sort(np.argsort(-totals, kind="stable")[:_CONFUSED])
    figure = plots.confusion_matrix(answers.confusions(kind, shown), totals[shown], [names[label] for label in shown])
    caption = f"The confusion matrix of {kind}s: how many photos of each label were given each name."
    if len(shown) < len(names):
        caption += f" It has the {_CONFUSED} commonest of {len(names):,}."
    return Plot(f"confusion-{kind}s", caption, figure)


def _coverage_blocks(estimate: Estimate) -> list[Block]:
    cuts = estimate.cuts()
    if not cuts:
        return []
    rows: list[dict[str, Cell]] = []
    for accuracy in _PROMISES:
        row: dict[str, Cell] = {"--min-accuracy": accuracy, "Least probability": "it cannot promise that"}
        if cut := cut_for(cuts, accuracy):
            row["Least probability"] = round(cut.threshold, 3)
            row |= {"Photos answered": Percent([cut.coverage]), "Right, of those": Percent([cut.accuracy.value])}
        rows.append(row)
    caption = (
        "Coverage against accuracy. The model answers the photos that it is surest of, and leaves the rest to you. The "
        "band is a 95% interval."
    )
    promises = (
        "With --min-accuracy, `predict` and `export` mark a photo as unsure under this probability. Shares are in "
        "percent. A promise needs enough photos that its interval ends at most 2 points under it."
    )
    return [Plot("coverage", caption, plots.coverage(cuts)), Table("min-accuracy", promises, rows)]


def _probability_blocks(estimate: Estimate) -> list[Block]:
    answers = estimate.answers
    error = answers.calibration_error()
    if error is None:
        return []
    caption = (
        "Photos are grouped by the probability of their first answer. On the dotted line, an answer of probability "
        f"80% is right 80% of the time. The average distance from it, the calibration error, is {100 * error:.1f} "
        "points. Bars are 95% intervals."
    )
    plot = Plot("reliability", caption, plots.reliability(answers.reliability()))
    in_doubt = "too close to call or likelier wrong than right, which `predict` marks as unsure"
    return [plot, *unsure_notes(answers, estimate.in_doubt, in_doubt)]


def _new_pair_blocks(estimate: Estimate) -> list[Block]:
    run = estimate.run
    if run.seen.all() or "pair" not in told_apart(run.vocabulary):
        return []
    if not estimate.new_pairs:
        return [Note("It can name a pair that has no photos. How well is unknown: no pair could be held out whole.")]
    caption = (
        "The model can name a pair that has no photos, from its state and its object. To see how well, whole pairs "
        "were held out, and their photos named. Pairs differ widely, so the interval counts each pair as one group."
    )
    blocks: list[Block] = [accuracy_table("new-pairs", caption, estimate.new_pairs, run.vocabulary)]
    rows: list[dict[str, Cell]] = [
        {"--bias": bias, "Photos like yours": Percent([usual]), "Pairs with no photos": Percent([new])}
        for bias, usual, new in estimate.trades()
    ]
    if len(rows) > 1:
        caption = (
            "If you expect such pairs, `predict --bias` favours them, at a cost to the others. Pair accuracy, in "
            "percent. The probabilities are calibrated for no bias."
        )
        blocks.append(Table("bias", caption, rows))
    return blocks


def _suspect_blocks(estimate: Estimate, given_cache: PathLike | Cache | None) -> list[Block]:
    if not len(estimate.answers.suspects()):
        return [Note("Every photo's label was its likeliest one.")]
    try:
        cache = open_cache(estimate.run.find_cache() if given_cache is None else given_cache)
        if cache.identity != estimate.run.record.cache.identity:
            raise PairspaceError(f"{cache.path} is not the cache that the run was made from, or has changed since.")
    except PairspaceError as error:
        if given_cache is not None:
            raise
        text = f"The suspect labels cannot be listed. {error}"
        log.warning(text)
        return [Note(text)]

    suspects = suspects_of(estimate.answers, cache.dataset)
    thumbnails = []
    for suspect in suspects[:THUMBNAILS]:
        likelier = f"{suspect.likelier} ({suspect.likelier_probability:.0%})"
        if thumbnail := thumbnail_of(cache, suspect.row, suspect.label, likelier):
            thumbnails.append(thumbnail)
    blocks: list[Block] = []
    if thumbnails:
        caption = (
            "The likeliest labelling mistakes, with the label and then the likelier one. Correct any, and fit again."
        )
        blocks.append(Gallery(caption, thumbnails))
    if absent := min(len(suspects), THUMBNAILS) - len(thumbnails):
        blocks.append(Note(f"Not shown: {counted(absent, 'photo')}, changed or gone from {cache.dataset.root}."))
    return [*blocks, suspects_table(suspects, THUMBNAILS)]
