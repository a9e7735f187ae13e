"""Apple's MPS lacks some kernels. Here the CPU is made to lack them too."""

import pytest
import torch
import torch.nn.functional as F

from pairspace.backbones.pooling import Stage, by_position, pool


@pytest.mark.parametrize("side", [2, 3, 4])
def test_a_grid_has_the_regions_of_adaptive_pooling_without_calling_it(side, monkeypatch):
    torch.manual_seed(0)
    maps = [torch.randn(2, 5, rows, rows) for rows in range(1, 15)]
    expected = [by_position(F.adaptive_avg_pool2d(each, side)).flatten(1) for each in maps]
    monkeypatch.delattr(F, "adaptive_avg_pool2d")
    ours = [pool([Stage(by_position(each))], [f"stage1.grid{side}"])[0] for each in maps]
    torch.testing.assert_close(ours, expected)
