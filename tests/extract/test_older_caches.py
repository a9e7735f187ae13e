"""Where today's features differ from those of a stored cache, it goes on as it began."""

from dataclasses import replace

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract
from pairspace.extract.encoder import PhotoEncoder
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features, recipe_preprocessing
from pairspace.extract.update import update_cache
from pairspace.runs import evaluate_run, open_run
from pairspace.train import finetune, train
from tests.extract.helpers import TINY, VIT, extractor_of, save_model

ON_CPU = {"device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=3, held_out_per_pair=2)
    return read_dataset(root)


def older_caches(dataset, folder, backbone, preprocessing):
    """One that lacks the last photos, and a whole one."""
    extractor = extractor_of(backbone, preprocessing, **ON_CPU, recipe="default")
    fewer = dataset.subset(np.arange(len(dataset) - 3))
    return update_cache(fewer, folder / "fewer", extractor), update_cache(dataset, folder / "whole", extractor)


def test_a_cache_whose_resize_was_rounded_is_updated_with_that_resize(dataset, tiny_backbone, tmp_path):
    backbone, options = load_backbone(*tiny_backbone.values()), {"view": "crop", "size": 32, **ON_CPU, **tiny_backbone}
    rounded = replace(recipe_preprocessing("default", backbone.model.pretrained_cfg, "crop", 32), resize=34)
    rounded = replace(rounded, faithful=False)
    fewer, whole = older_caches(dataset, tmp_path, backbone, rounded)
    updated = extract(dataset, fewer.path, **options)
    assert updated.identity == whole.identity
    np.testing.assert_allclose(updated.features(["all"]), whole.features(["all"]), atol=1e-5)
    assert extract(dataset, fewer.path, overwrite=True, **options).spec.preprocessing.resize == 33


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
    assert (updated.spec.revision, new.spec.revision) == (1, 2)
    assert not np.allclose(new.features(["stage1"]), whole.features(["stage1"]), atol=1e-5)
    for cache in (whole, new):
        _, features = PhotoEncoder(cache.spec, device="cpu")(dataset.root / dataset.images[0], ["stage1"])
        np.testing.assert_allclose(features, cache.features(["stage1"])[:1], atol=1e-5)
    with pytest.raises(PairspaceError, match="revision"):
        evaluate_run(train(whole, tmp_path / "run", epochs=1, depth=1, device="cpu"), cache=new.path)


def test_fine_tuning_that_began_with_a_rounded_resize_is_left_alone(dataset, tiny_backbone, tmp_path, monkeypatch):
    options = {"epochs": 1, "depth": 1, "view": "crop", "size": 32, "warm_start": False, **ON_CPU, **tiny_backbone}
    config = load_backbone(*tiny_backbone.values()).model.pretrained_cfg
    rounded = replace(recipe_preprocessing("default", config, "crop", 32), resize=34)
    with monkeypatch.context() as older:
        older.setattr("pairspace.extract.recipes.recipe_preprocessing", lambda *_: rounded)
        first = finetune(dataset, tmp_path, **options)
    with pytest.raises(PairspaceError, match="holds another run"):
        finetune(dataset, tmp_path, **options)
    assert open_run(tmp_path).record == first.record and first.spec.preprocessing == rounded


def test_features_of_randomly_hidden_patches_are_not_added_to(tmp_path):
    save_model(tmp_path, "vit_mae", **VIT)
    backbone = load_backbone(str(tmp_path))
    spec = describe_features(backbone)
    assert Extractor(spec, "cpu", backbone=backbone).backbone is backbone
    with pytest.raises(PairspaceError, match=r"hid patches at random.*--overwrite"):
        Extractor(replace(spec, revision=1), "cpu", backbone=backbone)


def test_a_cache_without_the_embedding_stands_only_for_the_default_layers(dataset, tmp_path):
    vision = TINY | {"image_size": 32, "patch_size": 8}
    save_model(tmp_path / "clip", "clip", text_config=TINY, vision_config=vision)
    options = {"backbone": str(tmp_path / "clip"), **ON_CPU}
    *stages, embedding = describe_features(load_backbone(options["backbone"])).layers
    older = extract(dataset.subset(np.arange(9)), tmp_path / "older", layers=stages, **options)
    assert embedding == "embedding" and extract(dataset, older.path, **options).spec == older.spec
    extract(dataset, tmp_path / "chosen", layers="stage2", **options)
    with pytest.raises(PairspaceError, match=r"layers: \['stage2'\] there, \['stage2', 'embedding'\] now"):
        extract(dataset, tmp_path / "chosen", layers="stage2+embedding", **options)
