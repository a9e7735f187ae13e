"""A cache's training and validation images, loaded once and kept on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.heads import Batch
from pairspace.train.plan import Plan


@dataclass(frozen=True, eq=False)
class Examples:
    train: Batch
    val_features: Tensor

    def __len__(self) -> int:
        return len(self.train.features)

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is [..., images]."""
        return Batch(*(column.index_select(0, rows.flatten()).unflatten(0, rows.shape) for column in self.train))


def load_examples(cache: Cache, plan: Plan, device: torch.device) -> Examples:
    train, val = plan.dataset.rows("train"), plan.dataset.rows("val")
    features = torch.from_numpy(cache.features(plan.settings.layers, np.concatenate([train, val]))).to(device)
    states, objects = (torch.from_numpy(labels).long().to(device) for labels in plan.dataset.labels("train"))
    return Examples(Batch(features[: len(train)], states, objects), features[len(train) :])
