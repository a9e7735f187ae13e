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
from pairspace.heads.base import checked_probabilities
from pairspace.heads.pairs import blocks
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
    """The scores of a head for which a pair's is p(state) × p(object)."""

    states: np.ndarray  # [images, states] probabilities
    objects: np.ndarray

    def rank(self, labels: Labels, seen: np.ndarray, candidates: np.ndarray | None, topk: int = 1) -> Ranking:
        return rank(self.states, self.objects, *labels, seen, candidates, topk)

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray | None, bias: float, topk: int = 1) -> np.ndarray:
        return top_pairs(self.states, self.objects, seen, candidates, bias, topk)


class PairScores(NamedTuple):
    """The scores of a head that has one for each pair. They are too many to keep, so each question computes them."""

    head: Head
    features: Features

    def rank(self, labels: Labels, seen: np.ndarray, candidates: np.ndarray | None, topk: int = 1) -> Ranking:
        states, objects = labels
        stream = Stream(seen, candidates, topk)
        for rows, scores in self._blocks():
            stream.update(scores, states[rows], objects[rows])
        return stream.ranking()

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray | None, bias: float, topk: int = 1) -> np.ndarray:
        stream = Stream(seen, candidates, topk)
        return np.concatenate([stream.shortlist(scores).top(bias) for _, scores in self._blocks()])

    @torch.no_grad()
    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        head = self.head.eval()
        score = head.scorer()
        width = max(head.task.states * head.task.objects, math.prod(head.task.shape))
        for rows in blocks(len(self.features), width):
            with true_float32(), seeded(head.settings.seed + rows.start, self.features.device):
                scores = score(head.standardise(self.features[rows]))
            yield rows, scores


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
    return ProductScores(torch.cat(states).cpu().numpy(), torch.cat(objects).cpu().numpy())
