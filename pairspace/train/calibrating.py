"""What a trained run keeps so that its predictions have a calibrated probability, and can be unsure."""

import logging
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.features.cache import CHUNK_ROWS
from pairspace.heads import Head
from pairspace.runs.calibration import all_scores, blocks
from pairspace.runs.novelty import MOST_PHOTOS, Novelty, pooled
from pairspace.runs.score_curve import ScoreSample
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded
from pairspace.train.plan import Plan

log = logging.getLogger(__name__)

_PHOTOS, _SCORES, _VALUES = 1000, 1 << 27, 1 << 25  # of validation, at most
_CHUNKS = 128  # of training photos that are read, at most


def calibration_of(head: Head, plan: Plan, device: torch.device) -> dict[str, Tensor]:
    """Nothing if the cache can no longer be read, which must not cost the trained weights."""
    dataset = plan.dataset
    try:
        rows, features, novelty = _reference(plan.origin.path, plan.origin.identity, plan.settings.layers, dataset)
    except PairspaceError as error:
        log.warning(f"The run's probabilities are not calibrated. {error}")
        return {}
    truth, seen = dataset.states[rows] * len(dataset.vocabulary.objects) + dataset.objects[rows], dataset.seen.ravel()
    candidates = plan.mask.kept(dataset.seen).ravel() if plan.mask else np.ones_like(seen)
    samples = []
    with torch.no_grad(), true_float32(), seeded(plan.settings.seed, device):
        for block in blocks(len(rows), len(seen)):
            scores = all_scores(head.eval(), features[block].to(device)).cpu().numpy()
            samples.append(ScoreSample.of(scores, truth[block], seen, candidates))
    possible = torch.from_numpy(candidates[truth])  # a photo whose pair is masked says nothing of the others
    columns = (torch.cat(column)[possible | ~possible.any()] for column in zip(*samples, strict=True))
    return ScoreSample(*columns).tensors() | novelty.tensors()


@lru_cache(maxsize=1)  # the runs of a sweep share it
def _reference(
    path: Path | str, identity: str, layers: tuple[str, ...], dataset: Dataset
) -> tuple[np.ndarray, Tensor, Novelty]:
    """Some validation rows and their features, and what the training photos are like."""
    cache = open_cache(path)
    if cache.dataset.images != dataset.images:
        raise PairspaceError(f"The cache {path} has changed since training began.")
    width = sum(cache.widths[layer] for layer in layers)
    rows = _spread(dataset.rows("val"), max(32, min(_PHOTOS, _SCORES // dataset.seen.size, _VALUES // width)))
    features = torch.from_numpy(cache.features(layers, rows))
    return rows, features, Novelty.of(_training_sample(cache, layers, dataset.rows("train")), features)


def _training_sample(cache: Cache, layers: tuple[str, ...], rows: np.ndarray) -> Tensor:
    """Pooled, and from few chunks, since a cache may be far larger than memory."""
    chunks = rows // min(cache.layouts[layer].chunk_rows for layer in layers)
    rows = _spread(rows[np.isin(chunks, _spread(np.unique(chunks), _CHUNKS))], MOST_PHOTOS)
    parts = np.array_split(rows, -(-len(rows) // CHUNK_ROWS))
    return torch.cat([pooled(torch.from_numpy(cache.features(layers, part))) for part in parts])


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).astype(int)]
