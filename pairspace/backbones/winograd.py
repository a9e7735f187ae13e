"""3 × 3 convolutions with a quarter of the multiplications, by Winograd's F(4 × 4, 3 × 3).

Each 4 × 4 tile of the output is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ d B)]A, where d is the 6 × 6 tile of input under it.
Summed over input channels, each of the 36 element-wise products becomes one matrix product.
The matrices evaluate and interpolate polynomials at 0, ±1, ±2 and ∞. In float32 the result differs from
a direct convolution's by a few parts in a million; half precision is too coarse for it.
"""

import threading

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.runtime.jit import inlined, kernel

_POINTS = np.array([0.0, 1, -1, 2, -2])
_G = np.vstack([np.vander(_POINTS, 3, increasing=True) / np.array([[4], [-6], [-6], [24], [24]]), [0, 0, 1]])
_TILES_AT_ONCE = 256  # enough rows for efficient products, few enough to stay in the processor's cache
_scratch = threading.local()
_2, _4, _5, _8 = (np.float32(number) for number in (2, 4, 5, 8))  # Python numbers would widen to float64


class Winograd:
    """relu(conv(x) + residual) for stride 1 and padding 1, on one core."""

    def __init__(self, conv: nn.Conv2d) -> None:
        assert conv.bias is not None
        both = torch.from_numpy(np.kron(_G, _G)).float()  # [36, 9]
        weights = both @ conv.weight.permute(2, 3, 1, 0).reshape(9, -1)
        self.weights = weights.view(36, conv.in_channels, conv.out_channels)
        self.bias = conv.bias.numpy()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        images = x.permute(0, 2, 3, 1).contiguous().numpy()  # [batch, height, width, channels], no copy
        batch, height, width, channels = images.shape
        if residual is None:
            out = torch.empty(batch, height, width, len(self.bias)).numpy()
        else:
            out = residual.permute(0, 2, 3, 1).contiguous().numpy()
        tiles_per_image = -(-height // 4) * -(-width // 4)
        step = max(1, _TILES_AT_ONCE // tiles_per_image)
        for start in range(0, batch, step):
            part = slice(start, start + step)
            tiles = len(images[part]) * tiles_per_image
            inputs, products = _buffer("inputs", tiles, channels), _buffer("products", tiles, len(self.bias))
            _transform_input(images[part], inputs.numpy())
            torch.bmm(inputs, self.weights, out=products)
            _transform_output(products.numpy(), self.bias, out[part], residual is not None)
        return torch.from_numpy(out).permute(0, 3, 1, 2)


def _buffer(name: str, tiles: int, channels: int) -> Tensor:
    """[36, tiles, channels] of this thread's own memory. Fresh memory would cost page faults."""
    size = 36 * tiles * channels
    if len(getattr(_scratch, name, ())) < size:
        setattr(_scratch, name, torch.empty(size))
    return getattr(_scratch, name)[:size].view(36, tiles, channels)


@inlined
def _times_bt(source: np.ndarray, target: np.ndarray) -> None:
    """target = Bᵀ source, for [6, n] arrays."""
    for i in range(source.shape[1]):
        target[0, i] = _4 * source[0, i] - _5 * source[2, i] + source[4, i]
    for i in range(source.shape[1]):
        even, odd = source[4, i] - _4 * source[2, i], source[3, i] - _4 * source[1, i]
        target[1, i], target[2, i] = even + odd, even - odd
    for i in range(source.shape[1]):
        even, odd = source[4, i] - source[2, i], _2 * (source[3, i] - source[1, i])
        target[3, i], target[4, i] = even + odd, even - odd
    for i in range(source.shape[1]):
        target[5, i] = _4 * source[1, i] - _5 * source[3, i] + source[5, i]


@inlined
def _times_at(source: np.ndarray, target: np.ndarray) -> None:
    """target = Aᵀ source, from [6, n] to [4, n]."""
    for i in range(source.shape[1]):
        near, far = source[1, i] + source[2, i], source[3, i] + source[4, i]
        target[0, i], target[2, i] = source[0, i] + near + far, near + _4 * far
    for i in range(source.shape[1]):
        near, far = source[1, i] - source[2, i], source[3, i] - source[4, i]
        target[1, i], target[3, i] = near + _2 * far, near + _8 * far + source[5, i]


@inlined
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(target)):  # Numba's slice assignment does not vectorise
        target[i] = source[i]


@kernel
def _transform_input(images: np.ndarray, out: np.ndarray) -> None:
    """out[:, tile, channel] = Bᵀ d B for each zero-padded 6 × 6 tile d, a strip of tiles at a time."""
    batch, height, width, channels = images.shape
    across = (width + 3) // 4
    strip = np.zeros((6, (4 * across + 2) * channels), np.float32)
    mixed = np.empty_like(strip)
    columns = np.empty((6, across * channels), np.float32)
    result = np.empty_like(columns)
    rows, flat = images.reshape(batch, height, width * channels), out.reshape(36, -1)
    start = 0
    for image in range(batch):
        for top in range(-1, height - 1, 4):
            for i in range(6):
                if 0 <= top + i < height:
                    _copy(rows[image, top + i], strip[i, channels : (width + 1) * channels])
                else:
                    strip[i] = 0
            _times_bt(strip, mixed)
            for i in range(6):
                for j in range(6):
                    for tile in range(across):
                        target = columns[j, tile * channels : (tile + 1) * channels]
                        _copy(mixed[i, (4 * tile + j) * channels :], target)
                _times_bt(columns, result)
                for j in range(6):
                    _copy(result[j], flat[6 * i + j, start : start + across * channels])
            start += across * channels


@kernel
def _transform_output(products: np.ndarray, bias: np.ndarray, out: np.ndarray, add: bool) -> None:
    """out = relu(Aᵀ m A + bias), plus what `out` held if `add`, for each 6 × 6 tile m of products."""
    batch, height, width, channels = out.shape
    span = (width + 3) // 4 * channels
    column = np.empty((6, span), np.float32)
    half = np.empty((6, 4, span), np.float32)
    result = np.empty((4, span), np.float32)
    flat = products.reshape(36, -1)
    start = 0
    for image in range(batch):
        for top in range(0, height, 4):
            for i in range(6):
                for j in range(6):
                    _copy(flat[6 * i + j, start:], column[j])
                _times_at(column, half[i])
            for j in range(4):
                for i in range(6):
                    _copy(half[i, j], column[i])
                _times_at(column, result)
                for i in range(min(4, height - top)):
                    for x in range(j, width, 4):
                        values, pixel = result[i, x // 4 * channels :], out[image, top + i, x]
                        for c in range(channels):
                            value = values[c] + bias[c] + (pixel[c] if add else np.float32(0))
                            pixel[c] = np.float32(0) if value < 0 else value
            start += span
