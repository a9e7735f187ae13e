"""The features of a split that is to be scored: on the device, or read a block at a time if they are too large."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pairspace.features import Cache
from pairspace.runtime.hardware import memory_limit


@dataclass(frozen=True, eq=False)
class StoredRows:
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
    stored, size = StoredRows(cache, layers, rows, device), 4 * len(rows) * sum(cache.widths[name] for name in layers)
    return stored if size > memory_limit(device) / 8 else stored[:]
