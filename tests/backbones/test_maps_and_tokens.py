"""Layers that keep their shape."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones.fast_resnet import is_plain_resnet
from pairspace.backbones.load import Backbone, load_backbone
from pairspace.backbones.network import Normalise, plain_network
from pairspace.backbones.pooling import patch_grid
from pairspace.backbones.preprocessing import Preprocessing
from tests.extract.helpers import VIT, extractor_of, save_model

PIXELS = torch.randint(256, (3, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
WIDE = Preprocessing(whole=(96, 64))
IMAGES = Normalise(WIDE)(PIXELS).contiguous()


def extracted(model, layers):
    extractor = extractor_of(Backbone("net", "net", None, model), WIDE, "cpu", "float32", layers)
    (batch,) = extractor.run([[Image.fromarray(each) for each in PIXELS.numpy()]])
    assert extractor.shapes == {layer: values.shape[1:] for layer, values in batch.features.items()}
    return [torch.from_numpy(values) for values in batch.features.values()]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_the_fast_resnet_gives_the_plain_networks_maps(resnet):
    layers = ["stage1.map", "stage2.map", "stage3.tokens", "stage4.map"]
    ours = extracted(resnet.model, layers)
    assert is_plain_resnet(resnet.model) and [each.shape[1:3] for each in ours] == [
        (16, 24),
        (8, 12),
        (24, 256),
        (2, 3),
    ]
    assert_close(ours, plain_network(resnet.model, WIDE, layers)(PIXELS))
    assert_close(ours[-1], resnet.model.forward_features(IMAGES).permute(0, 2, 3, 1))


@torch.no_grad()
def test_the_maps_of_other_timm_models():
    convnext, vit = (
        timm.create_model("test_convnext").eval(),
        timm.create_model("test_vit", dynamic_img_size=True).eval(),
    )
    assert_close(*extracted(convnext, ["stage4.map"]), convnext.forward_features(IMAGES).permute(0, 2, 3, 1))
    grid, tokens = extracted(vit, ["stage6.map", "stage6.tokens"])
    assert_close(vit.norm(tokens), vit.forward_features(IMAGES)[:, 1:])
    assert_close(grid, vit.forward_intermediates(IMAGES)[1][-1].permute(0, 2, 3, 1))


@torch.no_grad()
def test_the_patches_of_a_transformers_model(tmp_path):
    expected = save_model(tmp_path, "dinov2_with_registers", **VIT, num_register_tokens=4)(IMAGES).last_hidden_state
    ours = extracted(load_backbone(str(tmp_path)).model, ["stage2.tokens", "stage2.map"])
    assert_close(ours, [expected[:, 5:], expected[:, 5:].unflatten(1, (8, 12))])


def test_a_patch_grid_is_right_or_unknown():
    rng, known = np.random.default_rng(0), 0
    for _ in range(300):
        (height, width), side = rng.integers(32, 400, size=2).tolist(), int(rng.choice([4, 8, 14, 16, 32]))
        for grid in ((height // side, width // side), (-(-height // side), -(-width // side))):
            found = patch_grid(grid[0] * grid[1], height, width)
            assert found in (grid, None)
            known += found is not None
    assert known > 570


@pytest.mark.parametrize("layer", ["stage1.map", "stage1.tokens"])
def test_a_backbone_that_gives_only_a_vector_has_neither(layer):
    with pytest.raises(PairspaceError, match="has no layer"):
        extracted(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), [layer])
