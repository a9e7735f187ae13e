"""Extracting layers that keep their shape."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones.loading import Backbone, load_backbone
from pairspace.backbones.network import Normalise, plain_network
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.resnet import is_plain_resnet
from pairspace.backbones.stages import patch_grid
from pairspace.extract import extract, neighbors
from pairspace.extract.division import Share, fill_share
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import update_cache
from pairspace.extract.new_photos import embed, recorded_extractors
from tests.extract.test_hub_models import VIT, save_model
from tests.extract.test_job import dataset, draw  # noqa: F401
from tests.helpers import snapshot

PIXELS = torch.randint(256, (3, 64, 96, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
WIDE = Preprocessing(whole=(96, 64))
IMAGES = Normalise(WIDE)(PIXELS).contiguous()


def extracted(model, layers, **options):
    extractor = Extractor(Backbone("net", "net", None, model), WIDE, "cpu", "float32", layers, **options)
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


class Patches(torch.nn.Conv2d):
    def forward_intermediates(self, images):
        return self(images), [self(images)]

    def forward_head(self, final, pre_logits):
        return final.mean((2, 3))


class Counting(Extractor):
    def __init__(self, dtype="float16", gain=1):
        torch.manual_seed(0)
        model = Patches(3, 8, 2, 2).eval().requires_grad_(False)
        model.weight *= gain
        backbone, layers = Backbone("tiny", "tiny", None, model), ["stage1", "stage1.map"]
        super().__init__(backbone, Preprocessing(8, 8), "cpu", "float32", layers, views=1, dtype=dtype)
        self.count = 0

    def run(self, batches):
        self.count += sum(map(len, batches))
        return super().run(batches)


@pytest.mark.parametrize("chunk_rows", [8, 64])  # under a batch, and over one
def test_only_lost_and_changed_rows_are_extracted_again(chunk_rows, dataset, tmp_path, monkeypatch):  # noqa: F811
    def update(**options):
        extractor = Counting()
        cache = update_cache(dataset, tmp_path / "cache", extractor, **options)
        count, (whole,) = extractor.count, extractor.run([[dataset.root / name for name in cache.dataset.images]])
        for layer, values in whole.features.items():
            np.testing.assert_allclose(cache.arrays[layer][...], values, atol=4e-3, strict=True)
        return count

    monkeypatch.setattr("pairspace.features.layout.CHUNK_BYTES", chunk_rows * 4 * 4 * 8 * 2)
    assert update() == 600
    before = snapshot(tmp_path / "cache")
    assert update() == 0 and snapshot(tmp_path / "cache") == before
    (tmp_path / "cache/stage1.map_view1/c.5.0.0.0").write_bytes(b"cut")
    assert update() == chunk_rows
    draw(dataset.root / "300.jpg", 1000)
    (dataset.root / "3.jpg").write_bytes(b"no photo")
    assert update(skip_unreadable=True) in (1, 2)  # and every later row has moved
    with pytest.raises(PairspaceError, match="dtype: float16 there, float32 now"):
        update_cache(dataset, tmp_path / "cache", Counting("float32"))


def test_features_beyond_float16_are_refused(dataset, tmp_path):  # noqa: F811
    with pytest.raises(PairspaceError, match=r"The stage1\S* of .*\.jpg reaches .* --dtype float32"):
        update_cache(dataset, tmp_path / "cache", Counting(gain=1e6))


def test_jobs_and_new_photos_get_the_same_rounded_maps(drawn, tiny_backbone, tmp_path):
    options = tiny_backbone | {"size": "48x32", "layers": "stage3.map", "dtype": "float16", "device": "cpu"}
    cache = extract(drawn, tmp_path / "cache", **options)
    assert cache.shapes["stage3.map"][:2] == (2, 3)
    first = cache.features()
    (cache.path / cache.chunk_file("stage3.map", 1)).unlink()
    fill_share(Share(str(cache.path), cache.identity, [], str(cache.dataset.root), None, False, [1]), "cpu")
    assert np.array_equal(cache.features(), first)
    photos = [cache.dataset.root / name for name in cache.dataset.images[:16]]
    extractors = recorded_extractors(cache.extraction, None, "cpu")
    ours = embed(extractors, photos, ["stage3.map"] * 2, False)[1]
    np.testing.assert_array_equal(ours, cache.features(["stage3.map"] * 2, np.arange(16)), strict=True)
    with pytest.raises(PairspaceError, match="keeps its shape"):
        neighbors(cache, photos)
