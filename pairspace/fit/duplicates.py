"""Held-out photos that look almost the same as one that their round learnt from. They flatter an estimate."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pairspace.features import Cache
from pairspace.features.inspection import vector_layers
from pairspace.fit.rounds import Round
from pairspace.heads.standardise import layer_gains

_PHOTOS = 500  # of each round


def nearest_cosines(cache: Cache, rows: np.ndarray, rounds: Sequence[Round]) -> torch.Tensor:
    """For the rounds' held-out photos, one round after another. Most of a large round are left as NaN."""
    features = torch.from_numpy(cache.features(vector_layers(cache), rows))
    features, parts = F.normalize(features.mul_(layer_gains(features)), out=features), []
    for learnt, held_out in rounds:
        cosines, step = torch.full((len(held_out),), torch.nan), -(-len(held_out) // _PHOTOS)
        cosines[::step] = (features[held_out[::step]] @ features.T)[:, learnt].amax(1)
        parts.append(cosines)
    return torch.cat(parts)
