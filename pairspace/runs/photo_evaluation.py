"""A run's plain accuracy on labelled photos that need not be of its own data set."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from pairspace.data import read_dataset
from pairspace.data.dataset import UNKNOWN, Dataset, Vocabulary
from pairspace.data.groups import group_numbers
from pairspace.data.readers.listing import ANY
from pairspace.data.readers.text import name_key
from pairspace.errors import PairspaceError, some
from pairspace.features import Cache, open_cache
from pairspace.features.inspection import Data, is_cache
from pairspace.runs.answers import Answers
from pairspace.runs.known_photos import KnownPhotos, Overlap
from pairspace.runs.naming import Namer
from pairspace.runs.provenance import compare, photos_of
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

_LAYOUT = ("pattern", "columns", "images", "missing")
_BLOCK = 4096  # photos whose features are held at a time


@dataclass(frozen=True, eq=False)
class PhotoEvaluation:
    """How often a run named some labelled photos rightly."""

    run: Run
    conditions: str
    vocabulary: Vocabulary  # the run's, and after its names those that it does not know
    answers: Answers
    unsure: np.ndarray  # [photos] bool
    trained_on: list[str]  # the photos that the run learnt from, which are not scored unless that was allowed
    unknown: dict[str, dict[str, int]]  # by kind, each name that the run lacks and its number of photos
    warnings: list[str]

    def as_dict(self) -> dict[str, Any]:
        return {
            "run": str(self.run.path),
            **self.answers.figures(),
            "unsure_images": int(self.unsure.sum()),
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

    With no `photos` it is the test split of the run's own cache. Photos that the run was trained on are left out,
    unless `allow_leaks`. A label that the run does not know counts as a miss.
    `choices` are the `pattern`, `columns`, `images` and `missing` of `read_dataset`, and those of `Predictor`.
    """
    run, layout = open_run(run), {name: choices.pop(name) for name in _LAYOUT if name in choices}
    namer = Namer(run, **choices)
    if photos is None:
        if run.is_fitted and not run.record["fit"]["test_images"]:
            raise PairspaceError(
                f"{run.path} learnt from every photo, so it has no test split. Give it new ones with --photos DATASET, "
                f"or read its estimate with `pairspace report {run.path}`."
            )
        photos, split = run.cache(), split or "test"
    cache = run.cache(open_cache(photos), any_labels=True) if is_cache(photos) else None  # type: ignore[arg-type]
    dataset = cache.dataset if cache else read_dataset(photos, split=False, one_kind=True, **layout)  # type: ignore[arg-type]
    rows = dataset.rows(split) if split else np.arange(len(dataset))
    if not len(rows):
        raise PairspaceError(f"None of these photos is in the {split} split. Leave out --split, or choose another.")
    if cache:
        fingerprints, (leaks, doubts) = cache.fingerprints, compare(run, cache, dataset)
        overlap, warnings = leaks.overlap, doubts[1:]  # the first says only that it is another cache
    else:
        from pairspace.extract.job import readable_part

        count = len(rows)
        dataset, fingerprints = readable_part(dataset.subset(rows), skip_unreadable)
        rows, known = np.arange(len(dataset)), photos_of(run)
        warnings = [f"{count - len(rows):,} photos cannot be read, and are left out."] * (len(rows) < count)
        overlap = known and known.overlap(KnownPhotos.of(dataset, fingerprints))

    learnt = (overlap.trained | overlap.copied)[rows] if overlap else np.zeros(len(rows), bool)
    trained_on = [dataset.images[row] for row in rows[learnt]]
    if learnt.all() and not allow_leaks:
        raise PairspaceError(
            f"{run.path} was trained on all {len(rows):,} of these photos, such as {some(trained_on, 2)}. "
            "The figures would flatter. Give it other photos, or pass --allow-leaks."
        )
    warnings += _leak_warnings(overlap, rows, trained_on, allow_leaks)
    rows = rows if allow_leaks else rows[~learnt]
    vocabulary, labels, unknown = _in_the_runs_terms(run, dataset, rows)
    warnings += [
        f"The run does not know these {kind}s, whose photos count as misses: "
        f"{some(f'{name} ({count:,})' for name, count in counts.items())}."
        for kind, counts in unknown.items()
        if counts
    ]

    parts = [namer(torch.from_numpy(each), 1) for each in _features(run, dataset, cache, rows, weights, namer)]
    pairs = np.concatenate([part.pairs[:, 0] for part in parts])
    chances = np.concatenate([part.probabilities[:, 0] for part in parts])
    named = np.stack(np.divmod(pairs, len(run.vocabulary.objects)), 1)
    answers = Answers(rows, group_numbers(dataset, fingerprints)[rows], labels, named, chances)
    unsure = np.array([reason is not None for part in parts for reason in part.reasons])
    for warning in (warnings := warnings + run.code_warnings()):
        log.warning(warning)
    return PhotoEvaluation(run, namer.caption(), vocabulary, answers, unsure, trained_on, unknown, warnings)


def _features(
    run: Run, dataset: Dataset, cache: Cache | None, rows: np.ndarray, weights: PathLike | None, namer: Namer
) -> Iterator[np.ndarray]:
    blocks, layers = np.split(rows, range(_BLOCK, len(rows), _BLOCK)), run.settings.layers
    if cache:
        return (cache.features(layers, block) for block in blocks)
    from pairspace.extract.new_photos import embed, recorded_extractors

    extractors = recorded_extractors(run.extraction, weights or run.own_backbone, str(namer.device))
    paths = ([dataset.root / dataset.images[row] for row in block] for block in blocks)
    return (embed(extractors, block, layers, skip_unreadable=False)[1] for block in paths)


def _leak_warnings(overlap: Overlap | None, rows: np.ndarray, trained_on: Sequence[str], allowed: bool) -> list[str]:
    if not overlap:
        return ["The run does not record its photos, and its own cache is gone. It may have trained on these."]
    outcome = "They flatter these figures" if allowed else "They are left out; --allow-leaks scores them too"
    sentences = {
        f"was trained on {len(trained_on):,} of these photos, such as {some(trained_on, 2)}. {outcome}.": trained_on,
        f"was trained on other photos from the groups of {(n := overlap.grouped[rows].sum()):,} of these.": n,
        f"had its epoch chosen on {(n := overlap.validated[rows].sum()):,} of these photos.": n,
    }
    return [f"The run {text}" for text, found in sentences.items() if found]


def _in_the_runs_terms(
    run: Run, dataset: Dataset, rows: np.ndarray
) -> tuple[Vocabulary, np.ndarray, dict[str, dict[str, int]]]:
    """The run's vocabulary with the other names after it, the rows' [photos, 2] labels in it, and those others."""
    vocabulary, columns, unknown = [], [], {}
    for kind in ("state", "object"):
        ours, theirs = (getattr(each.vocabulary, f"{kind}s") for each in (run, dataset))
        labels = getattr(dataset, f"{kind}s")[rows]
        index = {_key(name): place for place, name in enumerate(ours)} | {name: n for n, name in enumerate(ours)}
        if ours == (ANY,):  # a run that names one kind alone
            index = dict.fromkeys(theirs, 0)
        elif theirs == (ANY,):  # photos that are labelled with one kind alone
            index.setdefault(ANY, UNKNOWN)
        found = {name: index.get(name, index.get(_key(name))) for name in theirs}
        counts = Counter(theirs[label] for label in labels[labels != UNKNOWN].tolist() if found[theirs[label]] is None)
        if counts.total() == np.count_nonzero(labels != UNKNOWN) > 0:
            raise PairspaceError(
                f"{run.path} knows none of these {kind}s: {some(counts)}. Its own are {some(ours)}. "
                "Check --pattern or --column, and the spelling."
            )
        found |= {name: len(ours) + place for place, name in enumerate(counts)}
        numbers = [UNKNOWN if found[name] is None else found[name] for name in theirs]
        columns.append(np.array([*numbers, UNKNOWN])[labels])
        vocabulary.append((*ours, *counts))
        unknown[kind] = dict(counts.most_common())
    return Vocabulary(*vocabulary), np.stack(columns, 1), unknown


def _key(name: str) -> str:
    """As the readers take two spellings for one label."""
    return name_key(name).replace(" ", "")
