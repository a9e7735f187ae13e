from dataclasses import replace

import pytest
import timm
import torch

from pairspace import PairspaceError
from pairspace.backbones.load import Backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import describe_features, recipe_preprocessing
from tests.extract.helpers import extractor_of


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "vit_base_patch16_224", "convnext_tiny", "resnet18.tv_in1k"])
def test_a_crop_is_resized_as_timm_resizes_it(name):
    config = timm.get_pretrained_cfg(name).to_dict()
    for size in (None, 100, 288, 448):
        theirs = timm.data.create_transform(size or config["input_size"], crop_pct=config["crop_pct"]).transforms[0]
        assert recipe_preprocessing("default", config, "crop", size).resize == theirs.size


def test_caches_of_whole_photos_keep_their_record_and_so_their_identity():
    assert recipe_preprocessing("default", timm.get_pretrained_cfg("resnet18.a1_in1k").to_dict()).resize == 236


def test_any_backbone_with_random_features_is_refused():
    class Random(torch.nn.Module):
        def forward(self, images):
            return torch.rand(len(images), 4)

    with pytest.raises(PairspaceError, match="random features, even in evaluation"):
        extractor_of(Backbone("random", "random", None, Random()), Preprocessing(whole=(16, 16)), "cpu")


@pytest.mark.parametrize("size", ["0", "12x", "224x224x3", "5000", "-3"])
def test_a_bad_size_is_refused(resnet, size):
    with pytest.raises(PairspaceError, match="256x192"):
        describe_features(resnet, size=size)


def test_a_recipe_and_a_backbone_make_a_spec(resnet):
    spec = describe_features(resnet, size=32, views=2)
    assert spec.layers == (*(f"stage{n}.std" for n in range(1, 5)), *(f"stage{n}" for n in range(1, 5)))
    assert (spec.preprocessing.size, spec.views, spec.precision) == ((32, 32), 2, None)
    assert Extractor(spec, "cpu", "float32", backbone=resnet).spec == replace(spec, precision="float32")
    given = describe_features(resnet, layers="stage2+stage2", preprocessing=Preprocessing(40, 32))
    assert (given.layers, given.preprocessing) == (("stage2",), Preprocessing(40, 32))
