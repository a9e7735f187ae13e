"""Which features `fit` reads: of which backbones, which layers, and at which power, and the options that suit them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN, Dataset
from pairspace.features import Cache
from pairspace.features.layers import layer_sets, part_of
from pairspace.fit.cross_validation import Fold, photo_folds, score_folds, specimen_groups
from pairspace.fit.ensemble import FoldScores, weigh
from pairspace.fit.examples import ROOT, Candidate, Examples, readable_layers
from pairspace.heads.members import MEMBERS
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

SAMPLE = 2000  # photos, on which the choice is made where there are more
_SAMPLE_LABELS = 64  # states, and as many objects. Spread over more, it would have too few photos of each
_JUDGES = ["linear", "logistic"]  # the quick members
# For signal in faint directions, for pairs with no look of their own, and for faint signal in much noise.
_CHANGES: list[dict[str, float]] = [{"ridge": 0.003}, {"shrink": 100.0}, {"penalty": 0.02}, {"penalty": 1.0}]
_CLEAR_GAIN = 0.01  # in log loss


class Verdict(NamedTuple):
    """How the quick members did with a candidate, on held-out photos."""

    candidate: Candidate
    loss: float
    figures: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        return {"name": self.candidate.name, "loss": self.loss, **self.figures}


def candidates_of(cache: Cache, every_layer: bool = False) -> list[Candidate]:
    """Each set of layers, of all the backbones together and then of each alone."""
    readable_layers(cache)
    sets = layer_sets(cache.shapes)
    found = []
    for set_name, layers in list(sets.items())[: 1 if every_layer else None]:
        found.append(Candidate(f"{cache.backbone}, {set_name}", tuple(layers)))
        for number, part in enumerate(cache.spec.parts, 1):
            if of_part := tuple(layer for layer in layers if part_of(layer) == number):
                found.append(Candidate(f"{part.backbone}, {set_name}", of_part))
    distinct: dict[tuple[str, ...], Candidate] = {}
    for candidate in found:
        distinct.setdefault(candidate.layers, candidate)
    return list(distinct.values())


def sample_of(dataset: Dataset, rows: np.ndarray, seed: int) -> np.ndarray:
    """Those of the rows on which choices are made. Of a large vocabulary, they have the commonest pairs' labels."""
    if len(rows) <= SAMPLE:
        return rows
    labels = dataset.labels_of(rows)
    pairs, counts = np.unique(labels, axis=0, return_counts=True)
    commonest_first = pairs[np.argsort(-counts, kind="stable")]
    is_kept = np.ones(len(rows), bool)
    for of_photos, of_pairs in zip(labels.T, commonest_first.T, strict=True):
        commonest = list(dict.fromkeys(of_pairs.tolist()))[:_SAMPLE_LABELS]
        is_kept &= np.isin(of_photos, [*commonest, UNKNOWN])
    return np.sort(np.random.default_rng(seed).permutation(rows[is_kept])[:SAMPLE])


def choose_features(
    cache: Cache, rows: np.ndarray, candidates: Sequence[Candidate], seed: int, folds: list[Fold] | None = None
) -> tuple[Candidate, list[Verdict]]:
    """The candidate that cross-validation on these rows prefers, and the verdict on each that was tried.

    The best is then tried with no square root, and with each change to the members' options in turn.
    """
    if folds is None:
        labels = cache.dataset.labels_of(rows)
        folds = photo_folds(labels, specimen_groups(cache, rows, quietly=True), np.random.default_rng(seed))
    judge = _Judge(cache, rows, folds, seed)
    verdicts = []
    with progress("Choosing features", len(candidates) + 1 + len(_CHANGES), "trial") as bar:
        for candidate in candidates:
            verdicts.append(judge(candidate))
            bar.update()
        leader = _best(verdicts).candidate
        if leader.power == ROOT:
            verdicts.append(judge(leader._replace(name=f"{leader.name}, with no square root taken", power=1.0)))
        bar.update()
        best = _best(verdicts)
        for change in _CHANGES:
            changed = judge(best.candidate._replace(options={**best.candidate.options, **change}))
            if changed.loss < best.loss - _CLEAR_GAIN:
                best = changed
            bar.update()
    return best.candidate, verdicts


def _best(verdicts: Sequence[Verdict]) -> Verdict:
    return min(verdicts, key=lambda verdict: verdict.loss)


class _Judge:
    """Cross-validates candidates with the quick members. It keeps what it has computed of the last one's features."""

    def __init__(self, cache: Cache, rows: np.ndarray, folds: list[Fold], seed: int) -> None:
        self.cache = cache
        self.rows = rows
        self.folds = folds
        self.seed = seed
        self.features: object = None
        self.scores: dict[object, list[FoldScores]] = {}  # by a member and its options

    def __call__(self, candidate: Candidate) -> Verdict:
        if self.features != (candidate.layers, candidate.power):
            self.features = candidate.layers, candidate.power
            examples, _ = Examples.load(self.cache, self.rows, candidate)
            self.examples = Examples.of(examples.features, *_renumbered(examples.labels)).narrowed()
            self.scores = {}
        by_member = [self._scores_of(name, candidate.options) for name in _JUDGES]
        scores = [
            first._replace(terms=first.terms | second.terms, offsets=first.offsets | second.offsets)
            for first, second in zip(*by_member, strict=True)
        ]
        ensemble = weigh(_JUDGES, scores, [], self.examples.terms)
        held_out = np.concatenate([fold.held_out for fold in self.folds])
        answers = ensemble.answers(scores, self.examples.terms, self.rows[held_out], held_out)
        return Verdict(candidate, ensemble.loss, answers.figures())

    def _scores_of(self, name: str, options: Mapping[str, float]) -> list[FoldScores]:
        key = name, *map(options.get, MEMBERS[name].reads)
        if key not in self.scores:
            self.scores[key] = score_folds([name], self.folds, replace(self.examples, options=options), self.seed)
        return self.scores[key]


def _renumbered(labels: Tensor) -> tuple[Tensor, tuple[int, int]]:
    """[photos, 2] labels in a vocabulary of only the states and objects that occur, and its shape."""
    columns = []
    for column in labels.T.contiguous():
        present = column[column != UNKNOWN].unique()
        columns.append(torch.searchsorted(present, column).where(column != UNKNOWN, UNKNOWN))
    states, objects = (max(1, int(column.max()) + 1) for column in columns)
    return torch.stack(columns, dim=1), (states, objects)
