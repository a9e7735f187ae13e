import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import transforms

from pairspace import PairspaceError
from pairspace.backbones import convolutions
from pairspace.backbones.loading import Backbone, load_backbone, load_bare_resnet
from pairspace.backbones.network import plain_network, tuned_network
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.resnet import is_plain_resnet
from pairspace.backbones.stages import usual_layers
from pairspace.backbones.winograd import Winograd
from pairspace.extract import extract
from pairspace.extract.extractor import Extractor
from tests.helpers import shared, write_backbone

CPU = torch.device("cpu")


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
        torch.from_numpy(np.concatenate([batch.features[layer] for batch in batches])) for layer in extractor.widths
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
    extractor, threads = Extractor(resnet, Preprocessing(), device, precision), torch.get_num_threads()
    assert extractor.widths == {"stage1": 64, "stage2": 128, "stage3": 256, "stage4": 512}
    assert least_cosine(extractor, photos * (1 if device == "cpu" else 8), 2) >= least
    assert torch.get_num_threads() == threads


def test_half_precision_on_real_photos(resnet):
    import zipfile

    with zipfile.ZipFile(shared("vegnet.zip")) as archive:
        photos = [Image.open(archive.open(name)).convert("RGB") for name in archive.namelist()[::300]]
    assert least_cosine(Extractor(resnet, Preprocessing(), "cpu", "bfloat16"), photos, 3) >= 0.998


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_loop_for_accelerators_keeps_the_order(resnet, photos, monkeypatch):
    monkeypatch.setattr(Extractor, "_on_cores", Extractor._on_accelerator)
    assert least_cosine(Extractor(resnet, Preprocessing(), "cpu", "float32"), photos, 1) >= 0.99999


@torch.no_grad()
def test_winograd_matches_a_direct_convolution():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    for _ in range(40):
        batch, inputs, outputs, height, width = (int(rng.integers(1, top)) for top in (20, 40, 40, 23, 23))
        conv, x = (
            nn.Conv2d(inputs, outputs, 3, padding=1).requires_grad_(False),
            torch.randn(batch, inputs, height, width),
        )
        residual = torch.randn(batch, outputs, height, width)
        torch.testing.assert_close(Winograd(conv)(x), conv(x).relu(), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(
            Winograd(conv)(x, residual.clone()), (conv(x) + residual).relu(), atol=1e-4, rtol=1e-4
        )


@torch.no_grad()
@pytest.mark.parametrize("x86", [True, False])
@pytest.mark.parametrize(
    ("name", "folded"),
    [
        ("resnet18", True),
        ("resnet26", True),
        ("resnext50_32x4d", True),
        ("resnet18d", False),
        ("seresnet18", False),
        ("test_vit", False),
    ],
)
def test_other_backbones_match_timm(name, folded, x86, monkeypatch):
    if not x86:
        monkeypatch.setattr(convolutions, "has_onednn", lambda: False)
    torch.manual_seed(0)
    model, side = timm.create_model(name, num_classes=0).eval(), 160 if name == "test_vit" else 70
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.uniform_(0.2, 0.8)
    height = side if name == "test_vit" else 50
    preprocessing, pixels = (
        Preprocessing(whole=(side, height)),
        torch.randint(256, (2, height, side, 3), dtype=torch.uint8),
    )
    assert is_plain_resnet(model) == folded
    layers = usual_layers(4, ["max", "std", "mean"])
    plain = plain_network(model, preprocessing, layers)(pixels)
    for ours, theirs in zip(
        tuned_network(model, preprocessing, layers, CPU, torch.float32)(pixels), plain, strict=True
    ):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@torch.no_grad()
def test_the_whole_network_follows_the_device(resnet):
    """The meta device refuses any tensor that was left on the CPU."""
    network = tuned_network(resnet.model, Preprocessing(), usual_layers(4), torch.device("meta"), torch.float16)
    stages = network(torch.empty(2, 224, 224, 3, dtype=torch.uint8, device="meta"))
    assert [(stage.device.type, stage.dtype) for stage in stages] == [("meta", torch.float32)] * 4


@pytest.mark.parametrize(("spoil", "message"), [(lambda x: x.flip(1), "cosine"), (lambda x: x * np.nan, "NaN")])
def test_a_fast_path_that_goes_wrong_is_caught(resnet, photos, spoil, message):
    extractor = Extractor(resnet, Preprocessing(), "cpu")
    extractor._network = lambda: lambda pixels: [spoil(stage) for stage in extractor._plain(pixels)]
    with pytest.raises(PairspaceError, match=message):
        list(extractor.run([photos[:1]]))


def test_covariances_are_checked_only_when_they_are_alone(resnet, photos):
    def run(*layers):
        extractor = Extractor(resnet, Preprocessing(), "cpu", layers=layers)
        extractor._network = lambda: lambda pixels: [-(stages := extractor._plain(pixels))[0], *stages[1:]]
        return next(extractor.run([photos[:1]])).features

    assert list(run("stage1.cov", "stage1")) == ["stage1.cov", "stage1"]
    for layers in (["stage1.cov"], ["stage1", "stage1.cov"]):
        with pytest.raises(PairspaceError, match="cosine"):
            run(*layers)


def test_a_failed_check_leaves_nothing_in_the_way_of_its_remedy(drawn, tiny_backbone, tmp_path, monkeypatch):
    arguments = {"dataset": drawn, "out": tmp_path / "cache", "size": 32, "device": "cpu", **tiny_backbone}
    with monkeypatch.context() as patch, pytest.raises(PairspaceError, match="--precision float32"):
        patch.setattr("pairspace.extract.extractor.MIN_COSINE", 2)
        extract(**arguments, precision="bfloat16")
    assert extract(**arguments, precision="float32").extraction["precision"] == "float32"
    with pytest.raises(PairspaceError, match="made in another way"):
        extract(**arguments, precision="bfloat16")


def test_weights_files_in_either_format_hash_alike(tmp_path, resnet):
    state = torchvision.models.resnet18().state_dict()
    torch.save(state, tmp_path / "tv.pth")
    save_file(state, tmp_path / "tv.safetensors")
    first, second = load_backbone(str(tmp_path / "tv.pth")), load_backbone("resnet18", tmp_path / "tv.safetensors")
    assert isinstance(first, Backbone)
    assert torch.equal(first.model.layer4[1].conv2.weight, state["layer4.1.conv2.weight"])
    assert first.weights_hash() == second.weights_hash() != resnet.weights_hash()
    assert (first.name, resnet.name) == ("resnet18 (tv.pth)", "resnet18.a1_in1k")
    with pytest.raises(PairspaceError, match="does not fit resnet34"):
        load_backbone("resnet34", tmp_path / "tv.pth")


def test_weights_that_cannot_be_had_are_an_error(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    with pytest.raises(PairspaceError, match="neither a timm model nor a file"):
        load_backbone("resnet19")
    with pytest.raises(PairspaceError, match="could not be loaded"):
        load_backbone("resnet18.no_such_tag")
    monkeypatch.setattr("timm.models._hub.hf_hub_download", offline)
    with pytest.raises(PairspaceError, match=r"resnet18.tv_in1k could not be loaded: no route\n.*--weights"):
        load_backbone("resnet18.tv_in1k")


@pytest.mark.parametrize("name", ["resnet18", "resnet34", "resnet50"])
def test_a_bare_resnet_is_timms(name, tmp_path):
    file = write_backbone(tmp_path / "w.safetensors", name, zero_init_last=False)["weights"]
    bare, whole = load_bare_resnet("mine", name, file), load_backbone(name, file)
    preprocessing, layers = Preprocessing(whole=(48, 40)), usual_layers(4, ["std"])
    pixels = torch.randint(256, (2, 40, 48, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert bare.weights_hash() == whole.weights_hash()
    with torch.no_grad():
        expected = plain_network(whole.model, preprocessing, layers)(pixels)
        torch.testing.assert_close(plain_network(bare.model, preprocessing, layers)(pixels), expected)
        found = tuned_network(bare.model, preprocessing, layers, CPU, torch.float32)(pixels)
    assert min(torch.cosine_similarity(*pair).min() for pair in zip(found, expected, strict=True)) > 0.99999
    assert load_bare_resnet("mine", f"{name}d", file) is None and load_bare_resnet("mine", "resnet101", file) is None
