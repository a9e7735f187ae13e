"""What each step of `fit` gave, and which step to take next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pairspace.errors import counted, some
from pairspace.report import plots
from pairspace.report.document import Block, Cell, Note, Percent, Plot, Table
from pairspace.runs.accuracy import told_apart
from pairspace.runs.estimate import Estimate

_WORTHWHILE = 0.01  # of accuracy, for twice the photos
_LOSS = "The loss is the mean negative log probability of the held-out labels, and the lowest wins."

Trial = Mapping[str, Any]  # its loss and its figures, as a run records them


def method_blocks(estimate: Estimate) -> list[Block]:
    """A table for each choice that was made: of features, of fine-tuning, and of a head."""
    run = estimate.run
    findings = estimate.findings
    states, objects = run.vocabulary.shape
    photos = findings.get("images", len(estimate.answers))  # format 2 has an answer for each
    blocks: list[Block] = [
        Note(
            f"{photos:,} photos of {counted(states, 'state')} and {counted(objects, 'object')}, through "
            f"{run.backbone}, with seed {run.settings.seed}. The chosen head learnt from all of them."
        )
    ]
    steps = [
        ("backbones", "The backbones that were tried, on a sample", findings.get("sampled", {}).get("features")),
        ("features", "The features that were tried", findings.get("features")),
        ("fine-tuning", "Fine-tuning, beside the best frozen features", findings.get("tuning", {}).get("features")),
    ]
    for name, title, trials in steps:
        if trials:
            caption = f"{title}, with two linear heads and {trials[0]['images']:,} held-out photos. {_LOSS}"
            blocks.append(Table(name, caption, _rows(estimate, "Features", {one["name"]: one for one in trials})))
    heads = {" + ".join(trial["members"]): trial for trial in findings["trials"]}
    caption = f"The heads that were tried, in {counted(findings['folds'], 'round')} of cross-validation. {_LOSS}"
    return [*blocks, Table("heads", caption, _rows(estimate, "Head", heads))]


def next_steps(estimate: Estimate) -> list[Block]:
    """The learning curve, and advice that follows from the run's own figures."""
    blocks = _learning_blocks(estimate)
    run = estimate.run
    shares = estimate.answers.class_shares(run.vocabulary)
    recalls = {name: share.value for kind in told_apart(run.vocabulary) for name, share in shares.get(kind, {}).items()}
    if weakest := [name for name in sorted(recalls, key=recalls.__getitem__)[:3] if recalls[name] < 0.9]:
        listing = some(f"{name} ({recalls[name]:.0%})" for name in weakest)
        blocks.append(Note(f"The weakest labels are {listing}. See what they are confused with, and their suspects."))
    tuning = estimate.findings.get("tuning")
    if not estimate.findings["own_cache"]:
        blocks.append(Note("Other features may do better. Given the photos in place of a cache, `fit` tries several."))
    elif run.record.recipe == "quick":
        blocks.append(Note("Fit again with --recipe default, which tries richer layers and a second backbone."))
    elif not tuning:
        blocks.append(Note("With a GPU or some patience, --recipe best also fine-tunes, and keeps that if it wins."))
    elif not tuning["kept"]:
        blocks.append(Note("Fine-tuning did not beat the frozen features. A larger --backbone or --size may."))
    return blocks


def _learning_blocks(estimate: Estimate) -> list[Block]:
    points = estimate.findings.get("learning_curve", [])
    if len(points) < 2:
        return []
    photos = [point["learnt_images"] for point in points]
    curves = {kind: [_accuracy(point, kind) for point in points] for kind in _measured(estimate, points)}
    if not curves or photos[-1] <= photos[-2]:
        return []
    kind, accuracies = next(iter(curves.items()))
    gain = (accuracies[-1] - accuracies[-2]) / np.log2(photos[-1] / photos[-2])
    advice = "More photos like these may add little."
    if gain >= _WORTHWHILE:
        advice = "More labels should help, and `pairspace suggest` picks the photos that teach most."
    caption = "The learning curve: accuracy on the same held-out photos, as the head learns from more of the others."
    note = Note(f"The last doubling of the photos changed {kind} accuracy by {100 * gain:+.1f} points. {advice}")
    return [Plot("learning", caption, plots.against_photos(photos, curves)), note]


def _rows(estimate: Estimate, title: str, trials: Mapping[str, Trial]) -> list[dict[str, Cell]]:
    chosen = min(trials, key=lambda name: trials[name]["loss"])
    rows = []
    for name, trial in trials.items():
        row: dict[str, Cell] = {title: name, "Loss": f"{trial['loss']:.3f}"}
        row |= {f"{kind.title()} accuracy": Percent([_accuracy(trial, kind)]) for kind in _measured(estimate, [trial])}
        rows.append(row | {"Chosen": "yes" if name == chosen else ""})
    return rows


def _measured(estimate: Estimate, trials: Sequence[Trial]) -> list[str]:
    """The kinds of answer that these trials have an accuracy of."""
    kinds = told_apart(estimate.run.vocabulary)
    return [kind for kind in kinds if all(_accuracy(trial, kind) is not None for trial in trials)]


def _accuracy(trial: Trial, kind: str) -> Any:
    return trial["accuracy" if kind == "pair" else f"{kind}_accuracy"]
