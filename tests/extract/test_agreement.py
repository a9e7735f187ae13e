"""A backbone gives its own library's features, or is refused."""

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones import hub_models
from pairspace.backbones.load import load_backbone
from pairspace.backbones.processors import measured_config, stated_config
from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract, recipes
from pairspace.extract.encoder import PhotoEncoder
from tests.extract.helpers import VIT, save_model

EXACT = {"device": "cpu", "precision": "float32"}
SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "blue first": transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=SQUARE),
    "scaled twice": transformers.EfficientNetImageProcessor(size=SQUARE),
    "offset": transformers.EfficientNetImageProcessor(size=SQUARE, rescale_offset=True, rescale_factor=1 / 127.5),
    "enlarged": transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE),
}
OBLONG = transformers.ViTImageProcessor(size={"height": 32, "width": 16})


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=1, held_out_per_pair=1)
    return read_dataset(root).subset(np.arange(6))


@torch.no_grad()
@pytest.mark.parametrize("kind", PROCESSORS)
def test_what_a_processor_does_beyond_its_usual_settings_is_done(kind, dataset, tmp_path):
    model = save_model(tmp_path / "model", "vit", PROCESSORS[kind], **VIT, initializer_range=0.1)
    photos = [Image.open(dataset.root / image).convert("RGB") for image in dataset.images]
    expected = model(**PROCESSORS[kind](photos, return_tensors="pt")).pooler_output
    cache = extract(dataset, tmp_path / "cache", backbone=str(tmp_path / "model"), view="crop", **EXACT)
    np.testing.assert_allclose(cache.features(["stage2"]), expected, atol=0.02)
    np.testing.assert_allclose(PhotoEncoder(cache.spec, device="cpu")(photos, ["stage2"])[1], expected, atol=0.02)


@torch.no_grad()
def test_a_size_that_is_not_square_is_kept(dataset, tmp_path):
    model = save_model(tmp_path / "model", "vit", OBLONG, **VIT, initializer_range=0.1)
    photos = [Image.open(dataset.root / image).convert("RGB") for image in dataset.images]
    expected = model(**OBLONG(photos, return_tensors="pt"), interpolate_pos_encoding=True).pooler_output
    cache = extract(dataset, tmp_path / "cache", backbone=str(tmp_path / "model"), **EXACT)
    np.testing.assert_allclose(cache.features(["stage2"]), expected, atol=0.02)


@pytest.mark.parametrize("family", ["ViT", "Bit", "CLIP", "Siglip", "Siglip2", "ConvNext", "DeiT", "MobileNetV2"])
def test_an_ordinary_processor_keeps_its_stated_values(family):
    """A cache's identity hashes them."""
    processor = getattr(transformers, f"{family}ImageProcessor")()
    if family == "ConvNext":
        processor.size.shortest_edge = 224
    assert measured_config(processor, stated_config(processor)) == stated_config(processor)


@pytest.mark.parametrize("view", ["whole", "crop"])
@pytest.mark.parametrize("kind", ["blue first", "scaled twice", "enlarged", "oblong"])
def test_a_stored_cache_keeps_its_pixels(kind, view, dataset, tmp_path, monkeypatch):
    save_model(tmp_path / "model", "vit", PROCESSORS.get(kind, OBLONG), **VIT)
    options = {"backbone": str(tmp_path / "model"), "view": view, **EXACT}
    with monkeypatch.context() as earlier:
        earlier.setattr(hub_models, "measured_config", lambda _, stated: stated)
        earlier.setattr(recipes, "require_agreement", lambda *_: None)
        whole = extract(dataset, tmp_path / "whole", **options)
        extract(dataset.subset(np.arange(3)), tmp_path / "fewer", **options)
    updated = extract(dataset, tmp_path / "fewer", **options)
    assert updated.identity == whole.identity and "bgr" not in whole.record["extraction"]["preprocessing"]
    np.testing.assert_allclose(updated.features(["all"]), whole.features(["all"]), atol=1e-5)


def test_other_pixels_are_refused_but_not_for_stored_work(dataset, tmp_path, monkeypatch):
    save_model(tmp_path / "model", "vit", **VIT)
    options = {"backbone": str(tmp_path / "model"), **EXACT}
    stored = extract(dataset.subset(np.arange(3)), tmp_path / "stored", **options)
    usual = hub_models.processed

    def mirrored(processor, photo):
        return usual(processor, photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT))

    monkeypatch.setattr(hub_models, "processed", mirrored)
    with pytest.raises(PairspaceError, match="its pixels would differ from its library's"):
        extract(dataset, tmp_path / "new", **options)
    assert len(extract(dataset, stored.path, **options).dataset) == len(dataset)
    monkeypatch.setattr(hub_models, "measured_config", None)  # predicting neither measures nor checks
    PhotoEncoder(stored.spec, device="cpu")(dataset.root / dataset.images[0], ["stage2"])


def test_another_last_stage_is_refused(tiny_backbone, monkeypatch):
    backbone = load_backbone(*tiny_backbone.values())
    usual = timm.models.ResNet.forward_features
    monkeypatch.setattr(timm.models.ResNet, "forward_features", lambda model, images: 1.01 * usual(model, images))
    with pytest.raises(PairspaceError, match="its last stage would not be the feature that its library gives"):
        recipes.describe_features(backbone)
