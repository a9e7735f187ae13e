"""Loading backbones, and their fast paths against the plain ones."""

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch import nn

from pairspace import PairspaceError
from pairspace.backbones import fast_resnet
from pairspace.backbones.fast_resnet import is_plain_resnet
from pairspace.backbones.load import Backbone, load_backbone
from pairspace.backbones.network import plain_network, tuned_network
from pairspace.backbones.pooling import usual_layers
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.backbones.winograd import Winograd

CPU = torch.device("cpu")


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
        monkeypatch.setattr(fast_resnet, "has_onednn", lambda: False)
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
