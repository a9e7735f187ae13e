"""Putting features of different layers on one scale."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_LEAST_SPREAD = 1e-3  # of the mean sd: a channel that is all but dead in training must not be blown up
_SMOOTHING = 1e-6  # keeps the gradient of a root finite, for fine-tuning
_ROWS = 2048
_USUAL = 1e-3, 1e3  # mean sizes at which neither the smoothing nor float32's range matters


class Standardise(nn.Module):
    """sign(x) · |x| ** power, and then mean 0 and sd 1. A layer of tiny or huge values is first scaled to size 1."""

    mean: Tensor
    scale: Tensor
    gain: Tensor | None  # only where a layer needs one

    def __init__(self, width: int, power: float = 1.0) -> None:
        super().__init__()
        self.power, self.mean, self.scale = power, nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.register_buffer("gain", None)
        self.register_load_state_dict_pre_hook(_make_room_for_gain)

    def fit(self, features: Tensor, widths: Sequence[int] = ()) -> "Standardise":
        """`widths` are those of the layers that stand side by side in `features`."""
        features = features.flatten(0, -2)  # a map's positions share their statistics
        gains = layer_gains(features, widths)
        self.gain = None if (gains == 1).all() else gains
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
        for block in features.flatten(0, -2).split(_ROWS):
            block.copy_(self(block))

    def _raised(self, features: Tensor) -> Tensor:
        features = features if self.gain is None else features * self.gain
        return features if self.power == 1 else features.abs().add_(_SMOOTHING).pow_(self.power).mul_(features.sign())


def layer_gains(features: Tensor, widths: Sequence[int] = ()) -> Tensor:
    """[width]: what brings each layer to a mean size of 1, or 1 for a layer of a usual size."""
    gains = []
    for layer in features[:: max(1, features.numel() // features.shape[-1] // _ROWS)].split(
        [*widths] or features.shape[-1], dim=-1
    ):
        size = layer.cpu().double().abs().mean().item()
        gains += [1 if _USUAL[0] <= size <= _USUAL[1] or not size else min(1 / size, 1e38)] * layer.shape[-1]
    return features.new_tensor(gains)


def _make_room_for_gain(module: Standardise, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    module.gain = torch.empty_like(module.mean) if f"{prefix}gain" in state else None
