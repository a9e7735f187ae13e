"""A head's scores of some images, always in float32, in whichever form the head gives them."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.eval import Stream, top_pairs
from pairspace.eval.primitives import rank
from pairspace.eval.result import Ranking
from pairspace.heads import Head
from pairspace.heads.outputs import checked_probabilities
from pairspace.heads.pairs import block_rows
from pairspace.runs.held_out import Features
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded

_ROWS, _VALUES = 1024, 1 << 26  # scored at a time, at most

Labels = tuple[np.ndarray, np.ndarray]


class ProductScores(NamedTuple):
    states: np.ndarray  # [images, states] probabilities
    objects: np.ndarray

    def rank(self, labels: Labels, seen: np.ndarray, candidates: np.ndarray | None, topk: int = 1) -> Ranking:
        return rank(*self, *labels, seen, candidates, topk)

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray | None, bias: float, topk: int = 1) -> np.ndarray:
        return top_pairs(*self, seen, candidates, bias, topk)


class PairScores(NamedTuple):
    """Too many to keep, so computed anew for each question."""

    head: Head
    features: Features

    def rank(self, labels: Labels, seen: np.ndarray, candidates: np.ndarray | None, topk: int = 1) -> Ranking:
        stream = Stream(seen, candidates, topk)
        for rows, scores in self._blocks():
            stream.update(scores, labels[0][rows], labels[1][rows])
        return stream.ranking()

    def top_pairs(self, seen: np.ndarray, candidates: np.ndarray | None, bias: float, topk: int = 1) -> np.ndarray:
        stream = Stream(seen, candidates, topk)
        return np.concatenate([stream.shortlist(scores).top(bias) for _, scores in self._blocks()])

    @torch.no_grad()
    def _blocks(self) -> Iterator[tuple[slice, Tensor]]:
        score, size = self.head.eval().scorer(), min(block_rows(self.head.task), _rows(self.head))
        for start in range(0, len(self.features), size):
            with true_float32(), seeded(self.head.settings.seed + start, self.features.device):
                scores = score(self.head.standardise(self.features[start : start + size]))
            yield slice(start, start + size), scores


Scores = ProductScores | PairScores


def score_images(head: Head, features: Features) -> Scores:
    return probabilities(head, features) if head.factorises else PairScores(head, features)


@torch.no_grad()
def probabilities(head: Head, features: Features) -> ProductScores:
    blocks = (features[start : start + _rows(head)] for start in range(0, len(features), _rows(head)))
    with true_float32(), seeded(head.settings.seed, features.device):
        states, objects = zip(*(checked_probabilities(head.eval(), block) for block in blocks), strict=True)
    return ProductScores(torch.cat(states).cpu().numpy(), torch.cat(objects).cpu().numpy())


def _rows(head: Head) -> int:
    return max(1, min(_ROWS, _VALUES // math.prod(head.task.shape)))
