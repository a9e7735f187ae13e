"""Which features `fit` reads: of which backbones, which layers, and whether under a square root."""

import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.features.layers import ALL_LAYERS, layer_sets, part_of
from pairspace.fit.cross_validation import Fold, photo_folds, score_folds, specimen_groups
from pairspace.fit.ensemble import weigh
from pairspace.fit.examples import Examples, readable_layers
from pairspace.heads.layers import product
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

SAMPLE = 2000  # photos, on which the choice is made where there are more
ROOT = 0.5
_JUDGES = ["linear", "logistic"]  # the quick members
_JITTER = 1e-5  # of a photo's squared length


class Candidate(NamedTuple):
    """Some features that `fit` might read."""

    name: str
    layers: tuple[str, ...]
    power: float = ROOT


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
    assert found[0].name.endswith(ALL_LAYERS)
    return list(distinct.values())


def sample_of(rows: np.ndarray, seed: int) -> np.ndarray:
    return np.sort(np.random.default_rng(seed).permutation(rows)[:SAMPLE])


def choose_features(
    cache: Cache, rows: np.ndarray, candidates: Sequence[Candidate], seed: int, folds: list[Fold] | None = None
) -> tuple[Candidate, list[Verdict]]:
    """The candidate that cross-validation on these rows prefers, and the verdict on each that was tried.

    A square root suits features that are never negative. Others are tried without it too.
    """
    if len(candidates) == 1 and not _are_signed(cache, rows, candidates[0]):
        return candidates[0], []
    if folds is None:
        labels = np.stack([cache.dataset.states[rows], cache.dataset.objects[rows]], axis=1)
        groups = specimen_groups(cache, rows, quietly=True)
        folds = photo_folds(labels, groups, np.random.default_rng(seed))
    verdicts = []
    with progress("Choosing features", len(candidates), "set") as bar:
        for candidate in candidates:
            verdicts.append(_judge(cache, rows, candidate, folds, seed))
            bar.update()
    best = min(verdicts, key=lambda verdict: verdict.loss).candidate
    if best.power == ROOT and _are_signed(cache, rows, best):
        verdicts.append(_judge(cache, rows, Candidate(f"{best.name}, with no root", best.layers, 1.0), folds, seed))
    return min(verdicts, key=lambda verdict: verdict.loss).candidate, verdicts


def _are_signed(cache: Cache, rows: np.ndarray, candidate: Candidate) -> bool:
    return bool((cache.features(candidate.layers, rows[:: -(-len(rows) // 64)]) < 0).any())


def _judge(cache: Cache, rows: np.ndarray, candidate: Candidate, folds: list[Fold], seed: int) -> Verdict:
    examples, _ = Examples.load(cache, candidate.layers, rows, candidate.power)
    examples = Examples.of(_narrowed(examples.features), examples.labels, examples.shape)
    scores = score_folds(_JUDGES, folds, examples, seed)
    ensemble = weigh(_JUDGES, scores, [], examples.terms)
    held_out = np.concatenate([fold.held_out for fold in folds])
    answers = ensemble.answers(scores, examples.terms, rows[held_out], held_out)
    return Verdict(candidate, ensemble.loss, answers.figures())


def _narrowed(features: Tensor) -> Tensor:
    """Features with no more columns than photos. They are the same points, turned, and so linear heads score alike."""
    photos, width = features.shape
    if width <= photos:
        return features
    gram = product(features, features).double()
    gram.diagonal().add_(_JITTER * width)
    return torch.linalg.cholesky(gram).float() * math.sqrt(photos / width)
