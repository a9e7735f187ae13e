"""Held-out photos that are much like one that their round learnt from. They flatter an estimate.

Shots of one specimen from several sides need not be close in features. But each then looks most like the shot that
was taken next, which a camera gives the next name.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.features import Cache
from pairspace.features.inspection import vector_layers
from pairspace.fit.rounds import Round
from pairspace.heads.standardise import layer_gains

_PHOTOS = 500  # of each round
_BESIDE = 3  # places to either side, by name


def nearest_learnt(cache: Cache, rows: np.ndarray, labels: Tensor, rounds: Sequence[Round]) -> dict[str, Tensor]:
    """For the rounds' held-out photos, one round after another. Most of a large round are left as NaN.

    cosine: with the nearest photo that was learnt from.
    beside: 1 if that has the same labels and stands beside it by name.
    by_chance: how likely that is at most, if names say nothing.
    """
    features = torch.from_numpy(cache.features(vector_layers(cache), rows))
    features, parts = F.normalize(features.mul_(layer_gains(features)), out=features), []
    _, kinds, counts = labels.unique(dim=0, return_inverse=True, return_counts=True)
    order = sorted(range(len(rows)), key=lambda place: cache.dataset.images[rows[place]])
    places = torch.tensor(order)[kinds[order].argsort(stable=True)].argsort()
    for learnt, held_out in rounds:
        found, step = torch.full((3, len(held_out)), torch.nan), -(-len(held_out) // _PHOTOS)
        own = torch.from_numpy(held_out[::step])
        cosines, nearest = (features[own] @ features.T)[:, learnt].max(1)
        nearest = torch.from_numpy(learnt)[nearest]
        alike = kinds[own] == kinds[nearest]
        by_chance = alike * (2 * _BESIDE / (counts[kinds[own]] - 1)).clamp(max=1)
        found[:, ::step] = torch.stack([cosines, alike & ((places[own] - places[nearest]).abs() <= _BESIDE), by_chance])
        parts.append(found)
    return dict(zip(("nearest.cosine", "nearest.beside", "nearest.by_chance"), torch.cat(parts, 1), strict=True))
