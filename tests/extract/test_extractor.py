import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from torchvision import transforms
from torchvision.transforms import v2

from pairspace import PairspaceError
from pairspace.backbones.load import Backbone, load_backbone
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import load_views
from pairspace.extract.recipes import recipe_preprocessing
from tests.extract.helpers import TINY, extractor_of
from tests.helpers import shared

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)).resize((320, 240))


def features(backbone, layers=(), **choices):
    preprocessing = recipe_preprocessing("default", backbone.model.pretrained_cfg, **choices)
    (batch,) = extractor_of(backbone, preprocessing, "cpu", "float32", layers, "default").run([[PHOTO]])
    return {name: torch.from_numpy(values) for name, values in batch.features.items()}


@torch.no_grad()
def test_pools_of_the_whole_photo(resnet):
    config, maps = resnet.model.pretrained_cfg, []
    pixels = v2.functional.resize(v2.functional.pil_to_tensor(PHOTO), [64, 96], Image.Resampling.BICUBIC)
    pixels = pixels.permute(1, 2, 0) / 255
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


@pytest.fixture(scope="module")
def photos():
    rng = np.random.default_rng(0)
    coarse = (rng.integers(256, size=(6, 8, 3), dtype=np.uint8) for _ in range(5))
    return [Image.fromarray(pixels).resize((136, 102)) for pixels in coarse]


@torch.no_grad()
def obvious_features(model, photos):
    """torchvision's transforms and an untouched model, with a hook on each stage."""
    paper, stages = Preprocessing(), []
    steps = [transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(paper.mean, paper.std)])
    layers = (model.layer1, model.layer2, model.layer3, model.layer4)
    hooks = [layer.register_forward_hook(lambda _, __, out: stages.append(out.mean((2, 3)))) for layer in layers]
    model(torch.stack([transform(photo) for photo in photos]))
    for hook in hooks:
        hook.remove()
    return stages


def least_cosine(extractor, photos, size):
    batches = list(extractor.run([photos[start : start + size] for start in range(0, len(photos), size)]))
    ours = [
        torch.from_numpy(np.concatenate([batch.features[layer] for batch in batches])) for layer in extractor.shapes
    ]
    obvious = obvious_features(extractor.backbone.model, photos)
    return min(torch.cosine_similarity(a.double(), b.double()).min() for a, b in zip(ours, obvious, strict=True))


@pytest.mark.parametrize(
    ("device", "precision", "least"),
    [
        ("cpu", "float32", 0.99999),
        ("cpu", "bfloat16", 0.998),
        pytest.param("cuda", "float32", 0.99999, marks=pytest.mark.cuda),
        pytest.param("cuda", "auto", 0.998, marks=pytest.mark.cuda),
    ],
)
def test_all_four_stages_match_the_plain_loop(resnet, photos, device, precision, least):
    extractor, threads = extractor_of(resnet, Preprocessing(), device, precision), torch.get_num_threads()
    assert extractor.shapes == {"stage1": (64,), "stage2": (128,), "stage3": (256,), "stage4": (512,)}
    assert least_cosine(extractor, photos * (1 if device == "cpu" else 8), 2) >= least
    assert torch.get_num_threads() == threads


def test_half_precision_on_real_photos(resnet):
    import zipfile

    with zipfile.ZipFile(shared("vegnet.zip")) as archive:
        photos = [Image.open(archive.open(name)).convert("RGB") for name in archive.namelist()[::300]]
    assert least_cosine(extractor_of(resnet, Preprocessing(), "cpu", "bfloat16"), photos, 3) >= 0.998


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_loop_for_accelerators_keeps_the_order(resnet, photos, monkeypatch):
    monkeypatch.setattr(Extractor, "_on_cores", Extractor._on_accelerator)
    assert least_cosine(extractor_of(resnet, Preprocessing(), "cpu", "float32"), photos, 1) >= 0.99999


@pytest.mark.parametrize(("spoil", "message"), [(lambda x: x.flip(1), "cosine"), (lambda x: x * np.nan, "NaN")])
def test_a_fast_path_that_goes_wrong_is_caught(resnet, photos, spoil, message):
    extractor = extractor_of(resnet, Preprocessing(), "cpu")
    extractor._network = lambda: lambda pixels: [spoil(stage) for stage in extractor._plain(pixels)]
    with pytest.raises(PairspaceError, match=message):
        list(extractor.run([photos[:1]]))


def test_covariances_are_checked_only_when_they_are_alone(resnet, photos):
    def run(*layers):
        extractor = extractor_of(resnet, Preprocessing(), "cpu", layers=layers)
        extractor._network = lambda: lambda pixels: [-(stages := extractor._plain(pixels))[0], *stages[1:]]
        return next(extractor.run([photos[:1]])).features

    assert list(run("stage1.cov", "stage1")) == ["stage1.cov", "stage1"]
    for layers in (["stage1.cov"], ["stage1", "stage1.cov"]):
        with pytest.raises(PairspaceError, match="cosine"):
            run(*layers)
