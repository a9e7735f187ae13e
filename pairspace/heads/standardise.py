"""Putting features of different layers on one scale."""

import torch
from torch import Tensor, nn

_LEAST_SPREAD = 1e-3  # of the mean sd: a channel that is all but dead in training must not be blown up
_SMOOTHING = 1e-6  # keeps the gradient of a root finite, for fine-tuning
_ROWS = 2048


class Standardise(nn.Module):
    """sign(x) · |x| ** power, and then mean 0 and sd 1."""

    mean: Tensor
    scale: Tensor

    def __init__(self, width: int, power: float = 1.0) -> None:
        super().__init__()
        self.power, self.mean, self.scale = power, nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def fit(self, features: Tensor) -> "Standardise":
        sums = torch.zeros(2, features.shape[1], dtype=torch.float64)
        for block in features.split(_ROWS):  # in blocks, since the features may fill half of the memory
            spread, mean = (each.cpu().double() for each in torch.std_mean(self._raised(block), dim=0, correction=0))
            sums += len(block) * torch.stack([mean, spread**2 + mean**2])
        mean, squares = sums / len(features)
        spread = (squares - mean**2).clamp(min=0).sqrt()
        self.mean = mean.to(features)
        self.scale = (1 / spread.clamp(min=_LEAST_SPREAD * spread.mean().item() or 1.0)).to(features)
        return self

    def forward(self, features: Tensor) -> Tensor:
        return (self._raised(features) - self.mean).mul_(self.scale)

    def in_place(self, features: Tensor) -> None:
        for block in features.split(_ROWS):
            block.copy_(self(block))

    def _raised(self, features: Tensor) -> Tensor:
        return features if self.power == 1 else features.sign() * (features.abs() + _SMOOTHING) ** self.power
