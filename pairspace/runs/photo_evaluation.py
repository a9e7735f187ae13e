"""A run's plain accuracy on labelled photos that need not be of its own data set."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pairspace.data import read_dataset
from pairspace.data.dataset import UNKNOWN, Dataset, Vocabulary
from pairspace.data.labels import ANY, spelling_key
from pairspace.data.leaks import UNRECORDED, Leaks, Overlap, PhotoIndex, group_numbers
from pairspace.errors import PairspaceError, some
from pairspace.extract.encoder import PhotoEncoder
from pairspace.extract.thumbnails import read_thumbnails
from pairspace.extract.update import readable_part
from pairspace.features import Cache, open_cache
from pairspace.features.cache import Data, is_cache
from pairspace.features.layers import split_rows
from pairspace.runs.accuracy import Answers
from pairspace.runs.classifier import Classifier
from pairspace.runs.provenance import LearntPhotos, check_cache, photos_of
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_LAYOUT = ("pattern", "columns", "images", "missing")
_BLOCK = 4096  # photos whose features are held at a time
_NEAR_COPIES = "has learnt from near-copies of"

_Leaks = dict[str, np.ndarray]  # what the run had of some photos, in words, and their rows


@dataclass(frozen=True, eq=False)
class PhotoEvaluation:
    """How often a run named some labelled photos rightly."""

    run: Run
    conditions: str
    vocabulary: Vocabulary  # the run's, and after its names those that it does not know
    answers: Answers
    unsure: np.ndarray  # [photos] bool
    trained_on: list[str]  # the photos that the run had in any way, which are not scored unless that was allowed
    unknown: dict[str, dict[str, int]]  # by kind, each name that the run lacks and its number of photos
    warnings: list[str]
    paths: list[str]  # of the photos that were scored

    def as_dict(self) -> dict[str, Any]:
        return {
            "run": str(self.run.path),
            **self.answers.figures(),
            "unsure_images": int(self.unsure.sum()),
            "accuracy_when_sure": sure.value if (sure := self.answers.accuracy("pair", ~self.unsure)) else None,
            "leaked_images": len(self.trained_on),
            "trained_on": self.trained_on,
            **{f"unknown_{kind}s": names for kind, names in self.unknown.items()},
            **self.answers.per_class(self.vocabulary),
            "warnings": self.warnings,
        }


def evaluate_photos(
    run: PathLike | Run,
    photos: Data | None = None,
    split: str | None = None,
    *,
    allow_leaks: bool = False,
    skip_unreadable: bool = False,
    weights: PathLike | None = None,
    **choices: Any,
) -> PhotoEvaluation:
    """How often the first pair of `predict` is right, on folders, a table or a cache, or on one `split` of them.

    With no `photos` it is the test split of the run's own cache. Unless `allow_leaks`, photos that the run was trained
    or validated on are left out, with their copies, near-copies and groups.
    A label that the run does not know counts as a miss.
    `choices` are the `pattern`, `columns`, `images` and `missing` of `read_dataset`, and those of `Predictor`.
    """
    run = open_run(run)
    layout = {name: choices.pop(name) for name in _LAYOUT if name in choices}
    classifier = Classifier(run, **choices)
    if photos is None:
        if run.record.fit and not run.record.fit["test_images"]:
            raise PairspaceError(
                f"{run.path} learnt from every photo, so it has no test split. Give it new ones with --photos DATASET, "
                f"or read its estimate with `pairspace report {run.path}`."
            )
        photos = run.cache()
        split = split or "test"
    if is_cache(photos):
        found = _from_cache(run, run.cache(open_cache(photos), any_labels=True), split)  # type: ignore[arg-type]
    else:
        dataset = read_dataset(photos, split=False, one_kind=True, **layout)  # type: ignore[arg-type]
        found = _from_files(run, dataset, split, skip_unreadable)
    leaks = _known_leaks(found)
    rows = _rows_to_score(run, found, leaks, allow_leaks)
    warnings = found.warnings

    dataset = found.dataset
    states, unknown_states = _translate(
        run, "state", run.vocabulary.states, dataset.vocabulary.states, dataset.states[rows]
    )
    objects, unknown_objects = _translate(
        run, "object", run.vocabulary.objects, dataset.vocabulary.objects, dataset.objects[rows]
    )
    vocabulary = Vocabulary((*run.vocabulary.states, *unknown_states), (*run.vocabulary.objects, *unknown_objects))
    unknown = {"state": dict(unknown_states.most_common()), "object": dict(unknown_objects.most_common())}
    for kind, counts in unknown.items():
        if counts:
            names = some(f"{name} ({count:,})" for name, count in counts.items())
            warnings.append(f"The run does not know these {kind}s, whose photos count as misses: {names}.")

    # The run's own split has only the leaks that the protocol finds in it, so that both score the same photos.
    is_own_split = found.cache and found.cache.identity == run.record.cache.identity
    learnt = None if is_own_split else LearntPhotos.of(run)
    if found.overlap and not learnt and not is_own_split:
        warnings.append("The run's own cache is gone, so near-copies of its photos cannot be told from new ones.")
    labels = np.stack([states, objects], 1)
    guesses = []
    are_copies = []
    for places, features in _feature_blocks(run, found, rows, weights, str(classifier.device)):
        guesses.append(classifier.top_pairs(torch.from_numpy(features), 1))
        if learnt:
            are_copies.append(learnt.are_repeated(features, _thumbnails(run, found, rows[places]), labels[places]))
    if learnt:
        leaks[_NEAR_COPIES] = np.setdiff1d(rows[np.concatenate(are_copies)], _leaked_rows(leaks))
    scored = np.isin(rows, _rows_to_score(run, found, leaks, allow_leaks))

    pairs = np.concatenate([block.pairs[:, 0] for block in guesses])[scored]
    answers = Answers(
        rows=rows[scored],
        groups=group_numbers(dataset, found.fingerprints)[rows[scored]],
        labels=labels[scored],
        named=np.stack(np.divmod(pairs, len(run.vocabulary.objects)), 1),
        probabilities=np.concatenate([block.probabilities[:, 0] for block in guesses])[scored],
    )
    unsure = np.array([reason is not None for block in guesses for reason in block.reasons])[scored]
    outcome = "They flatter these figures" if allow_leaks else "They are left out; --allow-leaks scores them too"
    warnings += [f"{finding} {outcome}." for finding in _findings(dataset, leaks)]
    warnings += run.code_warnings()
    for warning in warnings:
        log.warning(warning)
    trained_on = [dataset.images[row] for row in _leaked_rows(leaks)]
    conditions = classifier.caption()
    if trained_on:
        conditions += f" Leaked photos that are {'scored' if allow_leaks else 'left out'}: {len(trained_on):,}."
    paths = list(map(str, found.paths(answers.rows)))
    return PhotoEvaluation(run, conditions, vocabulary, answers, unsure, trained_on, unknown, warnings, paths)


class _Photos(NamedTuple):
    """The photos that were asked for, from a cache or from their files."""

    dataset: Dataset
    rows: np.ndarray
    fingerprints: Sequence[str]
    cache: Cache | None
    overlap: Overlap | None  # with the run's own photos, if those are known
    warnings: list[str]

    def paths(self, rows: np.ndarray) -> list[Path]:
        return [self.dataset.root / self.dataset.images[row] for row in rows]


def _from_cache(run: Run, cache: Cache, split: str | None) -> _Photos:
    rows = _rows_of(cache.dataset, split)
    overlap, doubts = check_cache(run, cache, cache.dataset)
    warnings = doubts[1:]  # the first says only that this is another cache
    if not overlap:
        warnings.append(UNRECORDED)
    return _Photos(cache.dataset, rows, cache.fingerprints, cache, overlap, warnings)


def _from_files(run: Run, dataset: Dataset, split: str | None, skip_unreadable: bool) -> _Photos:
    rows = _rows_of(dataset, split)
    readable, fingerprints = readable_part(dataset.subset(rows), skip_unreadable)
    warnings = []
    if unreadable := len(rows) - len(readable):
        warnings.append(f"{unreadable:,} photos cannot be read, and are left out.")
    known = photos_of(run)
    if not known:
        warnings.append(UNRECORDED)
    overlap = known.overlap(PhotoIndex.of(readable, fingerprints)) if known else None
    return _Photos(readable, np.arange(len(readable)), fingerprints, None, overlap, warnings)


def _rows_of(dataset: Dataset, split: str | None) -> np.ndarray:
    rows = dataset.rows(split) if split else np.arange(len(dataset))
    if not len(rows):
        raise PairspaceError(f"None of these photos is in the {split} split. Leave out --split, or choose another.")
    return rows


def _known_leaks(photos: _Photos) -> _Leaks:
    """The leaks that the run's index tells, before any photo is decoded."""
    overlap = photos.overlap
    if not overlap:
        return {}
    kinds = {
        "was trained on": overlap.trained | overlap.copied,
        "was trained on other photos from the groups of": overlap.grouped,
        "had its epoch chosen on": overlap.validated,
    }
    return {kind: photos.rows[marked[photos.rows]] for kind, marked in kinds.items()}


def _leaked_rows(leaks: _Leaks) -> np.ndarray:
    return np.sort(np.concatenate([np.empty(0, int), *leaks.values()]))


def _rows_to_score(run: Run, photos: _Photos, leaks: _Leaks, allow_leaks: bool) -> np.ndarray:
    if allow_leaks:
        return photos.rows
    if not photos.overlap:
        Leaks(run.path, photos.dataset, None).refuse()
    rows = np.setdiff1d(photos.rows, _leaked_rows(leaks))
    if not len(rows):
        findings = " ".join(_findings(photos.dataset, leaks, len(photos.rows)))
        raise PairspaceError(
            f"{findings} The figures would flatter. Score {run.path} on other photos, or pass --allow-leaks."
        )
    return rows


def _findings(dataset: Dataset, leaks: _Leaks, total: int | None = None) -> list[str]:
    """A sentence on each kind of leak. One that has the `total` number of photos says that it has all."""
    findings = []
    for kind, rows in leaks.items():
        if len(rows):
            count = f"all {total:,}" if len(rows) == total else f"{len(rows):,}"
            examples = some([dataset.images[row] for row in rows], 2)
            findings.append(f"The run {kind} {count} of these photos, such as {examples}.")
    return findings


def _feature_blocks(
    run: Run, photos: _Photos, rows: np.ndarray, weights: PathLike | None, device: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield places among the `rows`, and their photos' features."""
    blocks = split_rows(np.arange(len(rows)), _BLOCK)
    if photos.cache:
        for places in blocks:
            yield places, photos.cache.features(run.settings.layers, rows[places])
        return

    encoder = PhotoEncoder(run.spec_at_hand, weights, device, run.settings.layers)
    for places in blocks:
        yield places, encoder(photos.paths(rows[places]), run.settings.layers)[1]


def _thumbnails(run: Run, photos: _Photos, rows: np.ndarray) -> np.ndarray | None:
    if photos.cache:
        return photos.cache.thumbnails(rows)
    preprocessing = run.spec.sources[0].preprocessing
    return read_thumbnails(photos.paths(rows), preprocessing) if preprocessing else None


def _translate(
    run: Run, kind: str, run_names: tuple[str, ...], photo_names: tuple[str, ...], labels: np.ndarray
) -> tuple[np.ndarray, Counter[str]]:
    """Number the photos' states, or their objects, as the run does, and count the names that the run lacks.

    Those names are numbered after the run's own, in the order of the counter.
    """
    run_numbers = {spelling_key(name): number for number, name in enumerate(run_names)}
    run_numbers |= {name: number for number, name in enumerate(run_names)}
    if run_names == (ANY,):  # the run names only the other kind
        run_numbers = dict.fromkeys(photo_names, 0)
    elif photo_names == (ANY,):  # the photos are labelled with only the other kind
        run_numbers.setdefault(ANY, UNKNOWN)
    numbers = {name: run_numbers.get(name, run_numbers.get(spelling_key(name))) for name in photo_names}

    given = [photo_names[label] for label in labels[labels != UNKNOWN].tolist()]
    unknown = Counter(name for name in given if numbers[name] is None)
    if given and unknown.total() == len(given):
        raise PairspaceError(
            f"{run.path} knows none of these {kind}s: {some(unknown)}. Its own are {some(run_names)}. "
            "Check --pattern or --column, and the spelling."
        )
    numbers |= {name: number for number, name in enumerate(unknown, len(run_names))}
    table = [UNKNOWN if numbers[name] is None else numbers[name] for name in photo_names]
    return np.array([*table, UNKNOWN])[labels], unknown  # UNKNOWN is −1, and so picks the last entry
