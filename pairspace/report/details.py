"""The sections on one setting: where it is right and wrong, and how it was made."""

import io
from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from pairspace.data.images import UnreadablePhoto, fingerprint
from pairspace.errors import counted
from pairspace.extract.images import open_rgb
from pairspace.features import Cache
from pairspace.options import show_setting
from pairspace.report import plots
from pairspace.report.document import Block, Cell, Gallery, Note, Percent, Plot, Section, Table, Thumbnail
from pairspace.report.maps import PairAccuracy, accuracy_maps
from pairspace.report.tables import class_tables
from pairspace.runs.comparison import Setting
from pairspace.runs.evaluation import caption_of
from pairspace.runs.run import Run
from pairspace.runs.titles import trials_text, used_settings
from pairspace.settings import FILE_SETTINGS, FINETUNE_SETTINGS

THUMBNAILS = 24
_THUMBNAIL_SIDE = 144
_CONFUSIONS = 15
_CLASSES = 20
_PAIRS = 10

Confusions = Counter[tuple[int, int]]  # (true pair, predicted pair) -> images, summed over seeds


def details_section(setting: Setting, split: str) -> Section:
    """A setting's curves, its accuracy by pair and by class, and its mistakes."""
    run = setting.first
    evaluations = setting.evaluations(split)
    truth = evaluations[0].true_pairs()  # [images]
    hits = np.array([evaluation.outcomes.hits(evaluation.bias) for evaluation in evaluations])  # [seeds, images]
    conditions = caption_of(evaluations)
    bias = "the bias chosen on validation" if run.criterion == "auc" else "zero bias"
    at_bias = (
        f"at {bias}, over {'seeds' if len(setting.runs + setting.failed) > 1 else 'seed'} {setting.seeds}: {conditions}"
    )

    blocks: list[Block] = []
    if evaluations[0].has_curve:
        curves = {}
        for seed_run, evaluation in zip(setting.runs, evaluations, strict=True):
            curves[f"seed {seed_run.settings.seed}"] = evaluation.result, evaluation.deployed
        caption = (
            "Seen against unseen accuracy as the bias varies. Lines are exact, dots are the published protocol's "
            f"samples, and a star marks {bias}: {conditions}."
        )
        blocks.append(Plot("curves", caption, plots.seen_unseen_curves(curves)))
    tally = PairAccuracy.of(run.vocabulary, truth, hits, run.seen)
    blocks += [Plot(name, f"{description}, {at_bias}.", figure) for name, description, figure in accuracy_maps(tally)]
    blocks.append(_pairs_table(tally, at_bias))
    classes = {"Accuracy": [evaluation.per_class() for evaluation in evaluations]}
    blocks += class_tables(classes, f"seeds {setting.seeds}, {conditions}", shown=_CLASSES)

    predicted = np.array([evaluation.predicted_pairs() for evaluation in evaluations])
    mistakes = np.where(hits, -1, predicted)  # [seeds, images]: the wrong pair, or −1
    seeds, images = np.nonzero(mistakes >= 0)
    confusions = Counter(zip(truth[images].tolist(), mistakes[seeds, images].tolist(), strict=True))
    if confusions:
        blocks.append(_confusions_table(confusions, tally, at_bias))
        blocks.append(_gallery(setting, split, truth, mistakes[0], confusions))
    return Section(f"In detail: {setting.label}", blocks)


def _pairs_table(tally: PairAccuracy, at_bias: str) -> Table:
    rows: list[dict[str, Cell]] = [
        {
            "State": tally.vocabulary.states[tally.states[index]],
            "Object": tally.vocabulary.objects[tally.objects[index]],
            "Kind": "seen" if tally.is_seen[index] else "unseen",
            "Images": int(tally.counts[index]),
            "Accuracy": Percent(tally.by_seed[:, index].tolist()),
        }
        for index in np.argsort(-tally.counts, kind="stable")
    ]
    return Table("pairs", f"Accuracy of the pairs with most images, in percent, {at_bias}.", rows, _PAIRS)


def _confusions_table(confusions: Confusions, tally: PairAccuracy, at_bias: str) -> Table:
    seeds = len(tally.by_seed)
    images = dict(zip(tally.pairs.tolist(), tally.counts.tolist(), strict=True))
    rows: list[dict[str, Cell]] = [
        {
            "True pair": tally.vocabulary.pair_name(true),
            "Predicted": tally.vocabulary.pair_name(guess),
            "Images": round(count / seeds, 1) if seeds > 1 else count,
            "% of the true pair": Percent([count / seeds / images[true]]),
        }
        for (true, guess), count in confusions.most_common()
    ]
    return Table("confusions", f"The commonest confusions, {at_bias}.", rows, _CONFUSIONS)


def _gallery(setting: Setting, split: str, truth: np.ndarray, mistakes: np.ndarray, confusions: Confusions) -> Block:
    """A photo for each of the commonest confusions, from the first seed's `mistakes`."""
    predictions = setting.scorer.predictions(setting.first)
    cache = predictions.cache
    rows = predictions.dataset.rows(split)
    examples: dict[tuple[int, int], int] = {}  # a confusion -> the row of its first photo
    for image in np.flatnonzero(mistakes >= 0):
        examples.setdefault((int(truth[image]), int(mistakes[image])), int(rows[image]))
    commonest = [confusion for confusion, _ in confusions.most_common() if confusion in examples][:THUMBNAILS]
    pair_name = cache.dataset.vocabulary.pair_name
    thumbnails = []
    for true, guess in commonest:
        if thumbnail := thumbnail_of(cache, examples[true, guess], pair_name(true), pair_name(guess)):
            thumbnails.append(thumbnail)
    if commonest and not thumbnails:
        return Note(f"No thumbnails: the photos that were extracted are not in {cache.dataset.root}.")
    caption = f"One mistake of seed {setting.first.settings.seed} for each of the commonest confusions."
    if absent := len(commonest) - len(thumbnails):
        caption += f" {absent} more are missing or changed."
    return Gallery(caption, thumbnails)


def thumbnail_of(cache: Cache, row: int, truth: str, prediction: str = "") -> Thumbnail | None:
    """The thumbnail of a cache's photo, or None if its file is gone or has changed since it was extracted."""
    name = cache.dataset.images[row]
    path = cache.dataset.root / name
    try:
        if cache.fingerprints[row] not in ("", fingerprint(path)):
            return None
        image = open_rgb(path, _THUMBNAIL_SIDE)
    except UnreadablePhoto:
        return None
    return Thumbnail(small_jpeg(image), name, truth, prediction)


def small_jpeg(photo: Image.Image, side: int = _THUMBNAIL_SIDE) -> bytes:
    small = photo.copy()
    small.thumbnail((side, side))
    jpeg = io.BytesIO()
    small.save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()


def provenance_section(setting: Setting) -> Section:
    """The data, settings, features and software that made a setting's runs."""
    run = setting.first
    settings = _shown_settings(run) | {"seed": setting.seeds}
    settings["epochs kept"] = ", ".join(str(seed_run.best_epoch) for seed_run in setting.runs)
    if run.record.trials:
        settings["strengths tried"] = trials_text(run.record.trials, run.selected_by)
    features = {"cache": run.record.cache.identity[:16]}
    features |= {name: _plain(value) for name, value in run.spec.as_json().items() if name != "weights_file"}
    software = run.record.environment | run.record.versions
    rows: list[dict[str, Cell]] = []
    for part, values in (("Settings", settings), ("Features", features), ("Trained with", software)):
        rows += [{"Part": part, "Name": name, "Value": value} for name, value in values.items()]

    cache = setting.scorer.cache(run)
    data = f"Data: {cache.dataset.summary()}."
    if cache.skipped:
        data += f" It is without {counted(len(cache.skipped), 'unreadable photo')}."
    return Section("Provenance", [Note(data), Table("provenance", f"How {setting.label} was made.", rows)])


def _shown_settings(run: Run) -> dict[str, str]:
    """The settings that had an effect on a run, with files by their names alone."""
    shown = {}
    for name, value in used_settings(run).items():
        if run.record.finetuned or name not in FINETUNE_SETTINGS:
            text = show_setting(value)
            shown[name] = Path(text).name if name in FILE_SETTINGS else text
    if run.settings.relative_lr:
        del shown["backbone_lr"]  # which it replaces
    if plugin := run.record.plugin:
        shown["plugin"] = Path(plugin).name
    return shown


def _plain(value: object) -> str:
    """A part of a cache's record, on one line."""
    if isinstance(value, dict):
        unused = ("resize", "crop") if value.get("whole") else ("whole",)  # of a preprocessing
        return ", ".join(f"{key} {show_setting(item)}" for key, item in value.items() if key not in unused)
    if isinstance(value, list):
        return "; ".join(map(_plain, value))
    return str(value)
