"""Whether a photo is unlike those that a run was made from."""

from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from pairspace.heads.standardise import Standardise

MOST_PHOTOS = 2048  # that describe a data set
_DIRECTIONS = 64
_OWN_SHARE = 0.03  # of a data set's own new photos that count as unlike it


class Novelty(nn.Module):
    """How far a photo's features lie off the few directions along which the training photos vary most."""

    directions: Tensor  # [width, directions], orthonormal
    limit: Tensor

    def __init__(self, width: int, directions: int) -> None:
        super().__init__()
        self.standardise = Standardise(width, power=0.5)
        self.directions, self.limit = nn.Buffer(torch.zeros(width, directions)), nn.Buffer(torch.zeros(()))

    @classmethod
    def of(cls, features: Tensor, held_out: Tensor) -> Self:
        """From the [photos, ..., width] features of training photos. Other photos of the data set set the limit."""
        features = pooled(features)
        novelty = cls(features.shape[1], min(_DIRECTIONS, len(features) // 2, features.shape[1] // 2))
        standard = novelty.standardise.fit(features)(features)
        novelty.directions = _main_directions(standard, novelty.directions.shape[1])
        novelty.limit = novelty(held_out).quantile(1 - _OWN_SHARE, interpolation="higher")
        return novelty

    @classmethod
    def stored(cls, tensors: Mapping[str, Tensor]) -> Self:
        novelty = cls(*tensors["novelty.directions"].shape)
        nn.ModuleDict({"novelty": novelty}).load_state_dict(
            {name: tensor for name, tensor in tensors.items() if name.startswith("novelty.")}
        )
        return novelty

    def tensors(self) -> dict[str, Tensor]:
        return self.state_dict(prefix="novelty.")

    def forward(self, features: Tensor) -> Tensor:
        """[photos]: above `limit` for a photo that is unlike the training photos."""
        standard = self.standardise(pooled(features))
        return (standard - standard @ self.directions @ self.directions.T).square().mean(1)


def pooled(features: Tensor) -> Tensor:
    """[photos, ..., width] -> [photos, width]."""
    return features.flatten(1, -2).mean(1) if features.ndim > 2 else features


def _main_directions(features: Tensor, count: int) -> Tensor:
    """By subspace iteration, which is far quicker than a whole decomposition."""
    directions = torch.randn(features.shape[1], count, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        directions = torch.linalg.qr(features.T @ (features @ directions)).Q
    return directions
