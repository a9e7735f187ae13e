import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from pairspace import PairspaceError
from pairspace.backbones.loading import Backbone, load_backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.shapes import draw_shapes
from pairspace.extract import extract, neighbors
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import load_views
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.features import join_caches
from pairspace.train import evaluate_run, predict, train
from pairspace.train.examples import load_examples
from pairspace.train.plan import Planner
from tests.helpers import SMALL, cli

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((320, 240))
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def features(backbone, layers=(), **choices):
    preprocessing = recipe_preprocessing("default", backbone.model.pretrained_cfg, **choices)
    (batch,) = Extractor(backbone, preprocessing, "cpu", "float32", layers).run([[PHOTO]])
    return {name: torch.from_numpy(values) for name, values in batch.features.items()}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=3, held_out_per_pair=2)
    return root


@pytest.fixture(scope="module")
def tiny(tiny_backbone):
    return tiny_backbone | {"size": "48x32", "device": "cpu", "precision": "float32"}


@torch.no_grad()
def test_pools_of_the_whole_photo(resnet):
    config, maps = resnet.model.pretrained_cfg, []
    pixels = torch.tensor(np.array(PHOTO.resize((96, 64), Image.Resampling.BICUBIC))) / 255
    with resnet.model.layer2.register_forward_hook(lambda _, __, out: maps.append(out)):
        resnet.model(((pixels - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(2, 0, 1)[None])
    expected = {
        "stage2": maps[0].mean((2, 3)),
        "stage2.max": maps[0].amax((2, 3)),
        "stage2.std": maps[0].std((2, 3), correction=0),
    }
    torch.testing.assert_close(
        features(resnet, list(expected), view="whole", size="96x64"), expected, atol=1e-3, rtol=1e-3
    )
    for layer in ("stage5", "stage0", "stage2.token", "stage2.median", "fc"):
        with pytest.raises(PairspaceError, match=r"stage1 to stage4, alone or with .mean, .max, .std, .centre, .grid2"):
            features(resnet, [layer], size=32)


@pytest.mark.parametrize("size", ["0", "12x", "224x224x3", "5000", "-3"])
def test_a_bad_size_is_refused(resnet, size):
    with pytest.raises(PairspaceError, match="256x192"):
        features(resnet, size=size)


@torch.no_grad()
def test_dinov2_gives_its_librarys_features():
    name = "facebook/dinov2-small"
    inputs = transformers.AutoImageProcessor.from_pretrained(name)(PHOTO, return_tensors="pt")
    output = transformers.AutoModel.from_pretrained(name)(**inputs, output_hidden_states=True)
    expected = {
        "stage12": output.pooler_output,
        "stage12.mean": output.last_hidden_state[:, 1:].mean(1),
        "stage6": output.hidden_states[6][:, 1:].mean(1),
        "stage6.token": output.hidden_states[6][:, 0],
    }
    backbone = load_backbone(name)
    for layer, values in features(backbone, list(expected), view="crop").items():
        assert torch.cosine_similarity(values, expected[layer]) > 0.999, layer
    assert torch.cosine_similarity(features(backbone, size="224x168")["stage12"], expected["stage12"]) > 0.5


@torch.no_grad()
@pytest.mark.parametrize(("family", "view"), [("CLIP", "crop"), ("Siglip", "whole")])
def test_clip_and_siglip_from_a_folder_with_random_weights(family, view, tmp_path):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        text_config=TINY, vision_config=TINY | {"image_size": 224, "patch_size": 32}
    )
    model, processor = (
        getattr(transformers, f"{family}Model")(config).eval(),
        getattr(transformers, f"{family}ImageProcessor")(),
    )
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    expected, backbone = (
        model.vision_model(**processor(PHOTO, return_tensors="pt")).pooler_output,
        load_backbone(str(tmp_path)),
    )
    assert torch.cosine_similarity(features(backbone, view=view)["stage2"], expected) > 0.999
    assert features(backbone, size="128x96")["stage2"].shape == (1, 16)


def test_a_timm_transformer_takes_any_size(tmp_path):
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "vit.safetensors")
    backbone = load_backbone("test_vit", tmp_path / "vit.safetensors")
    assert isinstance(backbone, Backbone)
    assert features(backbone, ["stage3.token", "stage6"], size="64x48")["stage3.token"].shape == (1, 64)
    with pytest.raises(PairspaceError, match="cannot read 50 × 50"):
        features(backbone, size=50)


def test_views_are_seeded_by_the_photo():
    whole = Preprocessing(whole=(48, 32))
    views = load_views(PHOTO, whole, 6)
    assert len({view.tobytes() for view in views}) == 7 and {view.shape for view in views} == {(32, 48, 3)}
    assert np.array_equal(load_views(PHOTO.copy(), whole, 2), views[:3])


def test_each_epoch_draws_one_view_of_each_photo(shapes, tiny, tmp_path):
    cache, plain = extract(shapes, tmp_path / "c", views=2, **tiny), extract(shapes, tmp_path / "p", **tiny)
    assert np.array_equal(cache.features(["all"]), plain.features(["all"]))
    plan, rows = Planner(cache, "paper").plan({"augment": True}), cache.dataset.rows("train")
    examples = load_examples(cache, plan, torch.device("cpu"))
    views, images = np.divmod(order := torch.cat([*examples.epoch([0], 7)], dim=1)[0].numpy(), len(rows))
    assert sorted(images) == list(range(len(rows))) and set(views) == {0, 1, 2}
    batch, stored = (
        examples.batch(torch.from_numpy(order)),
        np.stack([cache.features(plan.settings.layers, rows, view) for view in range(3)]),
    )
    assert np.array_equal(batch.features, stored[views, images])
    assert np.array_equal(batch.states, cache.dataset.states[rows[images]])
    assert load_examples(cache, Planner(cache, "paper").plan({}), torch.device("cpu")).views == 1
    with pytest.raises(PairspaceError, match="views: 2 there, 1 now"):
        extract(shapes, tmp_path / "c", views=1, **tiny)


def test_joined_caches_feed_one_head_and_predict(shapes, tiny, cache, tmp_path):
    parts = [
        extract(shapes, tmp_path / "a", **tiny),
        extract(shapes, tmp_path / "b", **tiny | {"size": 32, "view": "crop", "layers": "stage2+stage3"}),
    ]
    joined = join_caches(parts, tmp_path / "both")
    assert np.array_equal(joined.features(), np.hstack([part.features() for part in parts]))
    assert np.array_equal(joined.features(["all"]), np.hstack([part.features(["all"]) for part in parts]))
    run, dataset = train(joined, tmp_path / "run", **SMALL), joined.dataset
    photos = [dataset.root / dataset.images[row] for row in dataset.rows("test")]
    predicted = [f"{each.pairs[0].state} {each.pairs[0].object}" for each in predict(run, photos, device="cpu")]
    assert predicted == [*map(dataset.vocabulary.pair_name, evaluate_run(run, device="cpu").predicted_pairs())]
    assert neighbors(joined, dataset.root / dataset.images[0], device="cpu")[0][1][0].cosine > 0.999
    assert "rows do not match" in cli("join", parts[0].path, cache.path, "--out", tmp_path / "x", fails=True).stderr
    assert (
        "one of the caches"
        in cli("join", parts[0].path, parts[1].path, "--out", parts[0].path, "--overwrite", fails=True).stderr
    )
