"""Where today's features differ from the first release's, its caches go on as they began."""

from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import timm

from pairspace import PairspaceError
from pairspace.backbones.loading import load_backbone
from pairspace.data import read_dataset
from pairspace.data.shapes import draw_shapes
from pairspace.extract import extract
from pairspace.extract.extractor import Extractor
from pairspace.extract.job import update_cache
from pairspace.extract.new_photos import embed, recorded_extractors
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.train import evaluate_run, finetune, train
from tests.extract.test_hub_models import VIT, save_model

ON_CPU = {"device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=3, held_out_per_pair=2)
    return read_dataset(root)


def older_caches(dataset, folder, backbone, preprocessing):
    """One that lacks the last photos, and a whole one."""
    extractor = Extractor(backbone, preprocessing, **ON_CPU, pools=["std"])
    fewer = dataset.subset(np.arange(len(dataset) - 3))
    return update_cache(fewer, folder / "fewer", extractor), update_cache(dataset, folder / "whole", extractor)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_224", "convnext_tiny", "resnet18.tv_in1k"])
def test_a_crop_is_resized_as_timm_resizes_it(name):
    config = timm.get_pretrained_cfg(name).to_dict()
    for size in (None, 100, 288, 448):
        theirs = timm.data.create_transform(size or config["input_size"], crop_pct=config["crop_pct"]).transforms[0]
        assert recipe_preprocessing("default", config, "crop", size).resize == theirs.size


def test_caches_of_whole_photos_keep_their_record_and_so_their_identity():
    assert recipe_preprocessing("default", timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()).resize == 236


def test_a_cache_whose_resize_was_rounded_is_updated_with_that_resize(dataset, tiny_backbone, tmp_path):
    backbone, options = load_backbone(*tiny_backbone.values()), {"view": "crop", "size": 32, **ON_CPU, **tiny_backbone}
    rounded = replace(recipe_preprocessing("default", backbone.model.pretrained_cfg, "crop", 32), resize=34)
    fewer, whole = older_caches(dataset, tmp_path, backbone, rounded)
    updated = extract(dataset, fewer.path, **options)
    assert updated.identity == whole.identity
    np.testing.assert_allclose(updated.features(["all"]), whole.features(["all"]), atol=1e-5)
    assert extract(dataset, fewer.path, overwrite=True, **options).extraction["preprocessing"]["resize"] == 33


def test_a_cache_that_pooled_a_token_is_updated_in_that_way(dataset, tmp_path):
    save_model(tmp_path / "deit", "deit", **VIT)
    backbone = load_backbone(str(tmp_path / "deit"))
    earlier = replace(backbone, model=backbone.model.first_revision())
    fewer, whole = older_caches(
        dataset, tmp_path, earlier, recipe_preprocessing("default", earlier.model.pretrained_cfg)
    )
    updated = extract(dataset, fewer.path, backbone=backbone.name, **ON_CPU)
    np.testing.assert_allclose(updated.features(["all"]), whole.features(["all"]), atol=1e-5)
    new = extract(dataset, tmp_path / "new", backbone=backbone.name, **ON_CPU)
    assert "revision" not in updated.extraction and new.extraction["revision"] == 2
    assert not np.allclose(new.features(["stage1"]), whole.features(["stage1"]), atol=1e-5)
    for cache in (whole, new):
        extractors = recorded_extractors(cache.extraction, None, "cpu")
        _, features = embed(extractors, dataset.root / dataset.images[0], ["stage1"], False)
        np.testing.assert_allclose(features, cache.features(["stage1"])[:1], atol=1e-5)
    with pytest.raises(PairspaceError, match="revision"):
        evaluate_run(train(whole, tmp_path / "run", epochs=1, depth=1, device="cpu"), cache=new.path)


def test_fine_tuning_that_began_with_a_rounded_resize_is_the_same_run(dataset, tiny_backbone, tmp_path, monkeypatch):
    job = import_module("pairspace.train.finetune.planning")
    options = {"epochs": 1, "depth": 1, "view": "crop", "warm_start": False, **ON_CPU, **tiny_backbone}
    config = {"input_size": (3, 34, 34), "crop_pct": 0.95, "mean": [0.5] * 3, "std": [0.5] * 3}  # 35.8 pixels
    backbone = load_backbone(*tiny_backbone.values())
    backbone.model.pretrained_cfg = config
    with monkeypatch.context() as older:
        rounded = replace(recipe_preprocessing("default", config, "crop"), resize=36)
        older.setattr(job, "recipe_preprocessing", lambda *_: rounded)
        first = finetune(dataset, tmp_path, **options)
    monkeypatch.setattr(job, "load_backbone", lambda *_: backbone)
    assert finetune(dataset, tmp_path, **options).record == first.record


def test_features_of_randomly_hidden_patches_are_not_added_to(tmp_path):
    save_model(tmp_path, "vit_mae", **VIT)
    backbone = load_backbone(str(tmp_path))
    extractor = Extractor(backbone, recipe_preprocessing("default", backbone.model.pretrained_cfg), "cpu")
    assert extractor.continuing(extractor.record()) is extractor
    with pytest.raises(PairspaceError, match=r"hid patches at random.*--overwrite"):
        extractor.continuing({key: value for key, value in extractor.record().items() if key != "revision"})
