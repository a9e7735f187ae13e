"""Putting features of different layers on one scale."""

import torch
from torch import Tensor, nn

_LEAST_SPREAD = 1e-3  # of the mean sd: a channel that is all but dead in training must not be blown up


class Standardise(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.scale = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def fit(self, features: Tensor) -> "Standardise":
        spread, self.mean = torch.std_mean(features, dim=0, correction=0)
        self.scale = 1 / spread.clamp(min=_LEAST_SPREAD * spread.mean().item() or 1.0)
        return self

    def forward(self, features: Tensor) -> Tensor:
        return (features - self.mean).mul_(self.scale)

    def in_place(self, features: Tensor) -> Tensor:
        return features.sub_(self.mean).mul_(self.scale)
