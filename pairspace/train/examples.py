"""A cache's training and validation images, loaded once and kept on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError
from pairspace.heads import Batch, Head
from pairspace.train.plan import Plan

_PREDICTION_ROWS = 1024


@dataclass(frozen=True, eq=False)
class Examples:
    train: Batch
    val_features: Tensor

    def __len__(self) -> int:
        return len(self.train.features)

    def batch(self, rows: Tensor) -> Batch:
        """`rows` is [..., images]."""
        return Batch(*(column.index_select(0, rows.flatten()).unflatten(0, rows.shape) for column in self.train))


def load_examples(plan: Plan, device: torch.device) -> Examples:
    dataset = plan.cache.dataset
    train, val = dataset.rows("train"), dataset.rows("val")
    features = torch.from_numpy(plan.cache.features(plan.settings.layers, np.concatenate([train, val]))).to(device)
    states, objects = (
        torch.from_numpy(labels[train]).long().to(device) for labels in (dataset.states, dataset.objects)
    )
    return Examples(Batch(features[: len(train)], states, objects), features[len(train) :])


def require_trainable(dataset: Dataset) -> None:
    if not len(dataset.rows("train")):
        raise PairspaceError("The data set has no training images. Mark some as train, and extract again.")
    require_both_kinds(dataset, "val")


def require_both_kinds(dataset: Dataset, split: str) -> None:
    rows = dataset.rows(split)
    is_seen = dataset.seen[dataset.states[rows], dataset.objects[rows]]
    for kind, absent in (("seen", not is_seen.any()), ("unseen", is_seen.all())):
        if absent:
            raise PairspaceError(
                f"The {split} split has no {kind} images among its {len(rows):,}, so there is no seen/unseen "
                "curve. Give it images both of training pairs and of other pairs, and extract again."
            )


@torch.no_grad()
def predict_probabilities(head: Head, features: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """[images, states] and [images, objects], always in float32."""
    head.eval()
    states, objects = zip(*map(head.probabilities, features.split(_PREDICTION_ROWS)), strict=True)
    return torch.cat(states).cpu().numpy(), torch.cat(objects).cpu().numpy()
