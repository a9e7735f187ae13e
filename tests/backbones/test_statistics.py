"""The poolings of the best recipe against their definitions, written the slow and obvious way."""

import itertools

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.backbones.pooling import Stage, map_stage, pool


def random_map(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("channels", "kept"), [(2, 1), (64, 2016), (65, 2048), (768, 2048)])
def test_covariances_are_those_of_the_nearest_channels(channels, kept):
    feature_map = 300 + random_map(channels, 3, 5)
    pairs = [(first, first + apart) for apart in range(1, channels) for first in range(channels - apart)][:kept]
    expected = [[square[pair] for pair in pairs] for square in (np.cov(m.flatten(1), bias=True) for m in feature_map)]
    np.testing.assert_allclose(pool([map_stage(feature_map)], ["stage1.cov"])[0], expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_neither_overflows_nor_rounds_the_statistics(dtype):
    stages, layers = [map_stage(300 * random_map(4, 6, 6))], ["stage1.cov", "colours"]
    pixels = (40 * random_map(6, 6, 3) + 128).byte()
    with torch.autocast("cpu", dtype):
        found = pool(stages, layers, pixels)
    torch.testing.assert_close(found, pool(stages, layers, pixels), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("height", "width", "down", "across"), [(8, 4, (2, 6), (1, 3)), (7, 3, (1, 6), (0, 3)), (1, 1, (0, 1), (0, 1))]
)
def test_the_centre_leaves_out_a_quarter_on_each_side(height, width, down, across):
    feature_map = random_map(5, height, width)
    expected = feature_map[:, :, slice(*down), slice(*across)].mean((2, 3))
    torch.testing.assert_close(pool([map_stage(feature_map)], ["stage1.centre"])[0], expected)


@pytest.mark.parametrize("layer", ["stage1.centre", "stage1.cov"])
def test_a_backbone_that_gives_one_vector_has_neither(layer):
    with pytest.raises(PairspaceError, match=f"no layer '{layer}'"):
        pool([Stage(torch.ones(2, 1, 5))], [layer])


def test_colours_are_shared_between_the_nearest_levels():
    pixels = np.random.default_rng(0).integers(256, size=(2, 9, 6, 3), dtype=np.uint8)
    pixels[0, 0, 0] = 0, 255, 255
    expected = np.zeros((2, 2, 8, 8, 8))
    for photo, row, column in itertools.product(range(2), range(5), range(3)):
        lower, above = np.divmod(pixels[photo, 2 * row, 2 * column] * 7.0, 255)
        distance = np.hypot((row + 0.5) / 5 - 0.5, (column + 0.5) / 3 - 0.5)
        for corner in itertools.product((0, 1), repeat=3):
            share = np.where(corner, above / 255, 1 - above / 255).prod()
            red, green, blue = np.minimum(lower + corner, 7).astype(int)
            expected[photo, :, red, green, blue] += share, share * np.exp(-0.5 * (distance / 0.2) ** 2)
    expected /= expected.sum((2, 3, 4), keepdims=True)
    np.testing.assert_allclose(pool([], ["colours"], torch.from_numpy(pixels))[0], expected.reshape(2, -1), atol=1e-6)
