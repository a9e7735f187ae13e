"""Two models on the same labelled photos, from which neither has learnt: what changed from the old to the new."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pairspace.data import Dataset
from pairspace.data.images import UnreadablePhoto
from pairspace.errors import PairspaceError, counted
from pairspace.extract.images import open_rgb
from pairspace.features import Cache
from pairspace.features.cache import Data
from pairspace.report.details import THUMBNAILS, small_jpeg
from pairspace.report.document import Block, Cell, Difference, Gallery, Note, Percent, Section, Table, Thumbnail
from pairspace.runs import PhotoEvaluation, Run, evaluate_photos
from pairspace.runs.accuracy import label_name, told_apart

if TYPE_CHECKING:
    from pandas import DataFrame

_RESAMPLES = 2000
_SHOWN = 20
# By whether the old model was right, and whether the new one is. Two answers may both fit a photo with one label.
_OUTCOMES = {
    (True, True): "still right",
    (True, False): "now wrong",
    (False, True): "now right",
    (False, False): "still wrong",
}


def comparison_sections(old: Run, new: Run, photos: Data | None, choices: Mapping[str, Any]) -> list[Section]:
    """On these `photos`, or else on the test split of the new run or of the old. `choices` are `evaluate_photos`'s."""
    if photos is None:
        cache = _with_test_split(new, old)
        evaluations = [evaluate_photos(run, _as_read_by(run, cache), "test", **choices) for run in (old, new)]
    else:
        evaluations = [evaluate_photos(run, photos, **choices) for run in (old, new)]
    before, after = map(_answers, evaluations)
    table = before.merge(after, on="path", suffixes=("_old", "")).drop_duplicates("path")
    if table.empty:
        raise PairspaceError("One run or the other has learnt from each of these photos. Give new ones with --photos.")
    kinds = told_apart(evaluations[1].vocabulary)

    caption = (
        f"The old model is {old.path}, and the new one {new.path}. Accuracy in percent, on "
        f"{counted(len(table), 'photo')} that neither learnt from. The change has a 95% paired bootstrap interval, in "
        "which a group counts as one."
    )
    rows = [row for kind in kinds if (row := _change_row(table, kind))]
    summary: list[Block] = [Table("change", caption, rows), *map(_verdict, rows[:1])]
    for run, evaluation in zip((old, new), evaluations, strict=True):
        summary += [Note(f"{run.path}: {warning}", urgent=True) for warning in evaluation.warnings]
    worse = [_worse_labels(table, kind) for kind in kinds if kind != "pair"]
    return [Section("Old against new", summary), Section("Labels that got worse", worse), _changed_photos(table)]


def _with_test_split(*runs: Run) -> Cache:
    for run in runs:
        if not run.record.fit or run.record.fit["test_images"]:
            cache = run.cache()
            if len(cache.dataset.rows("test")):
                return cache
    raise PairspaceError(
        "Both runs learnt from all their photos, so none is left to compare them on. Give labelled ones with --photos, "
        "or keep a test split with `pairspace split --stratified`, and fit again."
    )


def _as_read_by(run: Run, cache: Cache) -> Cache | Dataset:
    """The cache if it has the run's features, and else its photos."""
    try:
        return run.cache(cache, any_labels=True)
    except PairspaceError:
        if not any(cache.fingerprints):
            raise
        return replace(cache.dataset, labels_from_rows=False)


def _answers(evaluation: PhotoEvaluation) -> "DataFrame":
    """A row for each photo. A kind's column says whether that was named rightly, or is NaN if it has no such label."""
    import pandas as pd

    answers = evaluation.answers
    vocabulary = evaluation.vocabulary
    columns: dict[str, Any] = {
        "path": evaluation.paths,
        "group": answers.groups,
        "label": [label_name(vocabulary, labels) for labels in answers.labels],
        "named": [label_name(vocabulary, labels) for labels in answers.named],
        "right": ~answers.contradicted(),
    }
    for kind in ("pair", "state", "object"):
        columns[kind] = np.where(answers.known(kind), answers.hits(kind), np.nan)
    for kind, names, labels in answers.labels_by_kind(vocabulary):
        columns[f"{kind}_name"] = [names[label] for label in labels]
    return pd.DataFrame(columns)


def _change_row(table: "DataFrame", kind: str) -> dict[str, Cell]:
    table = table.dropna(subset=[kind, f"{kind}_old"])
    if table.empty:
        return {}
    gains = (table[kind] - table[f"{kind}_old"]).to_numpy()
    groups = np.unique(table["group"], return_inverse=True)[1]
    sums = np.bincount(groups, gains)
    sizes = np.bincount(groups)
    rng = np.random.default_rng(0)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[drawn].sum() / sizes[drawn].sum() for drawn in draws], [0.025, 0.975])
    return {
        "Named rightly": f"the {kind}",
        "Old": Percent([table[f"{kind}_old"].mean()]),
        "New": Percent([table[kind].mean()]),
        "Change": Difference(float(gains.mean()), float(low), float(high)),
        "Now right": int((gains > 0).sum()),
        "Now wrong": int((gains < 0).sum()),
    }


def _verdict(row: Mapping[str, Cell]) -> Note:
    change = row["Change"]
    assert isinstance(change, Difference)
    if change.low > 0 or change.high < 0:
        return Note(f"The new model is {'better' if change.low > 0 else 'worse'}, by more than chance would give.")
    return Note("These photos cannot tell which model is better: the interval of the difference includes zero.")


def _worse_labels(table: "DataFrame", kind: str) -> Block:
    rows: list[tuple[float, dict[str, Cell]]] = []
    for name, photos in table.dropna(subset=[kind, f"{kind}_old"]).groupby(f"{kind}_name"):
        old, new = photos[f"{kind}_old"], photos[kind]
        if lost := max(0, int(old.sum() - new.sum())):
            cells: dict[str, Cell] = {"Old": Percent([old.mean()]), "New": Percent([new.mean()])}
            rows.append((lost, {kind.title(): str(name), "Photos": len(photos), **cells, "Fewer right": lost}))
    if not rows:
        return Note(f"No {kind} got worse.")
    rows.sort(key=lambda item: -item[0])
    caption = f"The {kind}s that are now named rightly less often, in percent. One or two photos may be chance."
    return Table(f"worse-{kind}s", caption, [row for _, row in rows], _SHOWN)


def _changed_photos(table: "DataFrame") -> Section:
    changed = table[table["named"].str.casefold() != table["named_old"].str.casefold()]
    if changed.empty:
        return Section("Photos that changed", [Note("Both models name every photo alike.")])
    outcomes = [_OUTCOMES[rights] for rights in zip(changed["right_old"], changed["right"], strict=True)]
    changed = changed.assign(outcome=outcomes).sort_values(["right_old", "right"], ascending=False, kind="stable")
    blocks: list[Block] = []
    for outcome in ("now wrong", "now right"):
        photos = changed[changed["outcome"] == outcome]
        if pictures := [
            picture for _, photo in photos.head(THUMBNAILS // 2).iterrows() if (picture := _picture(photo))
        ]:
            blocks.append(
                Gallery(f"Of {counted(len(photos), 'photo')} {outcome}: the old answer, and the new.", pictures)
            )
    rows: list[dict[str, Cell]] = [
        {
            "Photo": photo.path,
            "Label": photo.label,
            "Old": photo.named_old,
            "New": photo.named,
            "Outcome": photo.outcome,
        }
        for _, photo in changed.iterrows()
    ]
    caption = f"The {counted(len(rows), 'photo')} whose answer changed. The CSV file has all."
    return Section("Photos that changed", [*blocks, Table("changed", caption, rows, _SHOWN)])


def _picture(photo: Any) -> Thumbnail | None:
    try:
        jpeg = small_jpeg(open_rgb(Path(photo.path), 256))
    except UnreadablePhoto:
        return None
    return Thumbnail(jpeg, photo.path, photo.named_old, photo.named, is_right=bool(photo.right))
