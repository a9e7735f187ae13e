"""The report on a fitted run, in plain words."""

import logging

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
from pairspace.report.maps import PairAccuracy, accuracy_maps
from pairspace.runs.accuracy import suspects_of, told_apart
from pairspace.runs.estimate import Estimate
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_RANKS = 3  # as many pairs as `predict` lists


def fitted_sections(estimate: Estimate, cache: PathLike | Cache | None = None) -> list[Section]:
    """The sections on a fitted run's cross-validation. Only the suspect labels need the cache."""
    warnings = estimate.warnings()
    sections = [
        Section("What to expect", [*summary(estimate), *(Note(text, urgent=True) for text in warnings)]),
        Section("Each label", _label_blocks(estimate)),
        Section("Probabilities", _probability_blocks(estimate)),
        Section("Pairs with no photos", _new_pair_blocks(estimate)),
        Section("Suspect labels", _suspect_blocks(estimate, cache)),
        Section("How it was made", _method_blocks(estimate)),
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
    if len(answers) < estimate.findings.get("images", 0):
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
    return [*blocks, *confusions_tables(answers, vocabulary)]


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


def _method_blocks(estimate: Estimate) -> list[Block]:
    run = estimate.run
    rows = []
    for trial in estimate.findings["trials"]:
        row: dict[str, Cell] = {"Head": " + ".join(trial["members"]), "Loss": round(trial["loss"], 3)}
        for kind in told_apart(run.vocabulary):
            accuracy = trial["accuracy" if kind == "pair" else f"{kind}_accuracy"]
            if accuracy is not None:
                row[f"{kind.title()} accuracy"] = Percent([accuracy])
        row["Chosen"] = "yes" if set(trial["members"]) == set(estimate.findings["members"]) else ""
        rows.append(row)
    states, objects = run.vocabulary.shape
    note = Note(
        f"{len(estimate.answers):,} photos of {counted(states, 'state')} and {counted(objects, 'object')}, "
        "through the backbone "
        f"{run.spec.backbone}, with seed {run.settings.seed}. The chosen head then learnt from all of them."
    )
    caption = (
        f"The heads that were tried, in {counted(estimate.findings['folds'], 'round')} of cross-validation. "
        "The loss is the mean negative log probability of the held-out labels, and the lowest wins."
    )
    return [note, Table("heads", caption, rows)]
