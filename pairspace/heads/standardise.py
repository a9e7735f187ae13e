"""Putting features of different layers on one scale."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pairspace.shapes import Shape, are_mixed, joined_widths, split_layers

_LEAST_SPREAD = 1e-3  # of the median sd: a channel that is all but dead in training must not be blown up
_ROUNDING = 1e-6  # of a channel's mean: a smaller sd is no more than float32's rounding
_SMOOTHING = 1e-6  # keeps the gradient of a root finite, for fine-tuning
_ROWS = 2048  # in a block of the statistics, and in the sample from which a layer's size is judged
_SAMPLED_VALUES = 1 << 26  # at most, in that sample
_CACHED_VALUES = 1 << 18  # so many stay in a CPU's cache through the several passes
_SMALLEST_USUAL, _LARGEST_USUAL = 1e-3, 1e3  # mean sizes at which neither the smoothing nor float32's range matters


class Standardise(nn.Module):
    """sign(x) · |x| ** power, and then mean 0 and sd 1. A layer of tiny or huge values is first scaled to size 1."""

    mean: Tensor
    scale: Tensor
    gain: Tensor | None  # only where a layer needs one

    def __init__(self, width: int, power: float = 1.0) -> None:
        super().__init__()
        self.power = power
        self.mean = nn.Buffer(torch.zeros(width))
        self.scale = nn.Buffer(torch.ones(width))
        self.register_buffer("gain", None)
        self.register_load_state_dict_pre_hook(_make_room_for_gain)

    def fit_in_place(self, features: Tensor, shapes: Sequence[Shape] = ()) -> "Standardise":
        """Take the statistics of training features, and standardise those in place.

        Layers of these `shapes` are joined in them.
        """
        features = features.flatten(0, -2)  # a map's positions share their statistics
        gains = layer_gains(features, shapes)
        self.gain = None if (gains == 1).all() else gains
        for block in _cached_blocks(features):
            block.copy_(self._signed_power(block))

        total = torch.zeros(features.shape[1], dtype=torch.float64)
        total_of_squares = torch.zeros_like(total)
        for block in features.split(_ROWS):  # in blocks, since the features may fill half of the memory
            block_std, block_mean = torch.std_mean(block, dim=0, correction=0)
            block_std = block_std.cpu().double()
            block_mean = block_mean.cpu().double()
            total += len(block) * block_mean
            total_of_squares += len(block) * (block_std**2 + block_mean**2)
        if are_mixed(shapes):
            _share_among_positions(total, shapes)
            _share_among_positions(total_of_squares, shapes)
        mean = total / len(features)
        std = (total_of_squares / len(features) - mean**2).clamp(min=0).sqrt()

        self.mean = mean.to(features)
        self.scale = (1 / _floored(std, mean, features)).to(features)
        for block in _cached_blocks(features):
            block.sub_(self.mean).mul_(self.scale)
        return self

    def forward(self, features: Tensor) -> Tensor:
        return (self._signed_power(features) - self.mean).mul_(self.scale)

    def in_place(self, features: Tensor) -> None:
        """Standardise features that are too large to copy."""
        for block in _cached_blocks(features.flatten(0, -2)):
            block.copy_(self(block))

    def _signed_power(self, features: Tensor) -> Tensor:
        if self.gain is not None:
            features = features * self.gain
        if self.power == 1:
            return features
        return features.abs().add_(_SMOOTHING).pow_(self.power).mul_(features.sign())


def _floored(std: Tensor, mean: Tensor, features: Tensor) -> Tensor:
    """Each channel's sd, with a floor under those that are the same in most photos. The others may have any scale."""
    varies = std > _ROUNDING * mean.abs()
    if not varies.any():
        return torch.ones_like(std)
    floor = _LEAST_SPREAD * std[varies].median()
    (faint,) = (varies & (std < floor)).nonzero(as_tuple=True)
    sample = features[:: max(1, len(features) // _ROWS), faint.to(features.device)].cpu()
    keeps_own = torch.zeros_like(varies)
    keeps_own[faint] = (sample != sample.median(0).values).float().mean(0) > 0.5
    return torch.where(keeps_own, std, std.clamp(min=floor).maximum(_ROUNDING * mean.abs()))


def _cached_blocks(features: Tensor) -> tuple[Tensor, ...]:
    return features.split(max(1, _CACHED_VALUES // features.shape[1]) if features.is_cpu else _ROWS)


def _share_among_positions(sums: Tensor, shapes: Sequence[Shape]) -> None:
    """Give every position of a flattened layer the mean of all its positions, channel by channel."""
    for layer in split_layers(sums, shapes):
        layer[...] = layer.reshape(-1, layer.shape[-1]).mean(0)


def layer_gains(features: Tensor, shapes: Sequence[Shape] = ()) -> Tensor:
    """[width]: the factor that brings each layer to a mean size of 1, or 1 for a layer of a usual size."""
    rows = features.numel() // features.shape[-1]
    sample = features[:: max(1, rows // _ROWS, features.numel() // _SAMPLED_VALUES)]
    layer_widths = joined_widths(shapes) or [features.shape[-1]]
    gains = []
    for layer in sample.split(layer_widths, dim=-1):
        sizes = layer.cpu().double().abs().flatten(0, -2).mean(0)  # [channels]
        size = sizes.mean().item()
        if size > _LARGEST_USUAL:  # a few huge channels must not make the others tiny
            size = sizes[sizes > 0].median().item()
        is_usual = size == 0 or _SMALLEST_USUAL <= size <= _LARGEST_USUAL
        gain = 1.0 if is_usual else min(1 / size, 1e38)  # within float32's range
        gains += [gain] * layer.shape[-1]
    return features.new_tensor(gains)


def _make_room_for_gain(module: Standardise, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give the module a buffer for the gain if the state that is about to be loaded has one."""
    module.gain = torch.empty_like(module.mean) if f"{prefix}gain" in state else None
