"""A cache's training and validation images, loaded once and kept on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.features.layers import count_views
from pairspace.heads import Batch
from pairspace.train.plan import Plan


@dataclass(frozen=True, eq=False)
class Examples:
    train: Batch  # every image's plain view, then every image's first augmented view, and so on
    val_features: Tensor
    views: int = 1  # the plain one included

    def __len__(self) -> int:
        return len(self.train.features) // self.views

    def shuffled(self, seed: int) -> np.ndarray:
        """The rows of an epoch: each image once, in one of its views."""
        rng = np.random.default_rng(seed)
        return rng.permutation(len(self)) + len(self) * rng.integers(self.views, size=len(self))

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is [..., images]."""
        return Batch(*(column.index_select(0, rows.flatten()).unflatten(0, rows.shape) for column in self.train))


def load_examples(cache: Cache, plan: Plan, device: torch.device) -> Examples:
    layers, train = plan.settings.layers, plan.dataset.rows("train")
    views = 1 + (count_views(cache.widths, layers) if plan.settings.augment else 0)
    features = torch.empty(views, len(train), plan.task.width, device=device)
    for view in range(views):
        features[view] = torch.from_numpy(cache.features(layers, train, view))
    states, objects = (
        torch.from_numpy(labels).long().repeat(views).to(device) for labels in plan.dataset.labels("train")
    )
    val_features = torch.from_numpy(cache.features(layers, plan.dataset.rows("val"))).to(device)
    return Examples(Batch(features.flatten(0, 1), states, objects), val_features, views)
