"""A head's scores of held-out photos, always in float32."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.eval import Stream, top_pairs
from pairspace.eval.evaluate import rank
from pairspace.eval.result import Ranking
from pairspace.features import Cache
from pairspace.heads import Head
from pairspace.heads.base import checked_probabilities, pair_scorer, scores_some_pairs
from pairspace.heads.pairs import blocks
from pairspace.runs.calibration import combined
from pairspace.runtime.hardware import memory_limit, true_float32
from pairspace.runtime.seeding import seeded

Labels = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class StoredRows:
    """Features that are too large to hold, and are read a block at a time."""

    cache: Cache
    layers: Sequence[str]
    rows: np.ndarray
    device: torch.device

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, block: slice | np.ndarray) -> Tensor:
        return torch.from_numpy(self.cache.features(self.layers, self.rows[block])).to(self.device)


Features = Tensor | StoredRows


def held_out_features(cache: Cache, layers: Sequence[str], rows: np.ndarray, device: torch.device) -> Features:
    stored = StoredRows(cache, layers, rows, device)
    size = 4 * len(rows) * sum(cache.widths[name] for name in layers)
    return stored if size > memory_limit(device) / 8 else stored[:]


class ProductScores(NamedTuple):
    """The scores of a head for which a pair's is p(state) × p(object), or the logarithm of that."""

    states: np.ndarray  # [images, states] probabilities
    objects: np.ndarray
    logarithms: bool = False

    def rank(
        self, labels: Labels, seen: np.ndarray, worlds: Sequence[np.ndarray | None], topk: int = 1
    ) -> list[Ranking]:
        """A ranking among each of some sets of candidates. None stands for every pair."""
        arrays = self.states, self.objects, *labels, seen
        return [rank(*arrays, candidates, topk, logarithms=self.logarithms) for candidates in worlds]

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray | None, bias: float, topk: int = 1) -> np.ndarray:
        return top_pairs(self.states, self.objects, seen, candidates, bias, topk, logarithms=self.logarithms)

    def blocks(self, wanted: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Some photos at a time, with their scores of the pairs that a [states, objects] bool marks."""
        states, objects = np.nonzero(wanted)
        for rows in blocks(len(self.states), len(states)):
            factors = map(torch.from_numpy, (self.states[rows, states], self.objects[rows, objects]))
            yield rows, combined(*factors, logarithms=self.logarithms)


class PairScores(NamedTuple):
    """The scores of a head that has one for each pair. They are too many to keep, so each question computes them."""

    head: Head
    features: Features

    def rank(
        self, labels: Labels, seen: np.ndarray, worlds: Sequence[np.ndarray | None], topk: int = 1
    ) -> list[Ranking]:
        """A ranking among each of some sets of candidates, from one pass over the photos."""
        states, objects = labels
        wanted = np.logical_or.reduce([np.ones_like(seen) if world is None else world for world in worlds])
        wanted[states, objects] = True
        wanted = self.scored_pairs(wanted)
        streams = [Stream(seen, candidates, topk, _columns(wanted)) for candidates in worlds]
        for rows, scores in self.blocks(wanted):
            for stream in streams:
                stream.update(scores, states[rows], objects[rows])
        return [stream.ranking() for stream in streams]

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray, bias: float, topk: int = 1) -> np.ndarray:
        wanted = self.scored_pairs(candidates)
        stream = Stream(seen, candidates, topk, _columns(wanted))
        return np.concatenate([stream.shortlist(scores).top(bias) for _, scores in self.blocks(wanted)])

    def scored_pairs(self, wanted: np.ndarray) -> np.ndarray:
        """[states, objects] bool: the wanted pairs, or all if the head would score all anyway."""
        return wanted if scores_some_pairs(self.head) else np.ones_like(wanted)

    @torch.no_grad()
    def blocks(self, wanted: np.ndarray) -> Iterator[tuple[slice, Tensor]]:
        """Some photos at a time, with their scores of the pairs that a [states, objects] bool marks."""
        head = self.head.eval()
        pairs = None if wanted.all() else torch.from_numpy(np.flatnonzero(wanted)).to(self.features.device)
        score = pair_scorer(head, pairs)
        width = max(int(wanted.sum()), math.prod(head.task.shape))
        for rows in blocks(len(self.features), width):
            with true_float32(), seeded(head.settings.seed + rows.start, self.features.device):
                scores = score(head.standardise(self.features[rows]))
            yield rows, scores


def _columns(wanted: np.ndarray) -> np.ndarray | None:
    """The state and the object of each wanted pair, or None for all pairs."""
    return None if wanted.all() else np.argwhere(wanted)


Scores = ProductScores | PairScores


def score_images(head: Head, features: Features) -> Scores:
    return probabilities(head, features) if head.factorises else PairScores(head, features)


@torch.no_grad()
def probabilities(head: Head, features: Features) -> ProductScores:
    states = []
    objects = []
    with true_float32(), seeded(head.settings.seed, features.device):
        for rows in blocks(len(features), math.prod(head.task.shape)):
            of_states, of_objects = checked_probabilities(head.eval(), features[rows])
            states.append(of_states)
            objects.append(of_objects)
    return ProductScores(torch.cat(states).cpu().numpy(), torch.cat(objects).cpu().numpy(), head.logarithms)
