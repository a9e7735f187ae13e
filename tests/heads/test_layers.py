import numpy as np
import pytest
import torch
from torch import nn

from pairspace.heads import Task, layers
from pairspace.heads.noise import Noise
from pairspace.heads.registry import build_head
from pairspace.runtime.hardware import has_onednn
from pairspace.runtime.nearest import Index
from pairspace.settings import Settings

TASK = Task(512, 16, 12)


def outline(classifier):
    return [layer.out_features if isinstance(layer, nn.Linear) else type(layer).__name__ for layer in classifier]


@pytest.mark.parametrize(
    ("depth", "hidden"),
    [
        (1, []),
        (2, [768, "LayerNorm", "ReLU", "Dropout"]),
        (3, [768, "LayerNorm", "ReLU", "Dropout", 1024, "ReLU"]),
        (4, [768, "LayerNorm", "ReLU", "Dropout", 768, "LayerNorm", "ReLU", "Dropout", 1024, "ReLU"]),
    ],
)
def test_kgsp_has_the_papers_layers(depth, hidden):
    head = build_head(TASK, Settings(options={"depth": depth}))
    assert (outline(head.states), outline(head.objects)) == ([*hidden, 16], [*hidden, 12])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("rate", [0, 0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate, device):
    noise, ones = Noise(), torch.ones(501, 399, device=device)
    noise.seed([3], ones.device)
    dropout = layers.Dropout(rate, noise).to(device)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean().item() == pytest.approx(rate, abs=0.005)
    assert first.mean().item() == pytest.approx(1, abs=0.03)
    for a, b in ((first, second), (first[:, 1:], first[:, :-1])):
        assert ((a == 0) & (b == 0)).float().mean().item() == pytest.approx(rate**2, abs=0.005)
    assert dropout.eval()(ones) is ones


@pytest.mark.skipif(not has_onednn(), reason="there is no oneDNN for this CPU")
def test_the_onednn_product_matches_torchs(monkeypatch):
    torch.manual_seed(0)
    layer, x, results = layers.Linear(400, 300), torch.randn(37, 400, requires_grad=True), []
    for slow in (False, True):
        monkeypatch.setattr(layers, "default_products_are_slow", lambda slow=slow: slow)
        y = layer(x)
        assert ("OneDnn" in y.grad_fn.name()) == slow
        results.append([y, *torch.autograd.grad(y.relu_().square().sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_faiss_finds_the_same_neighbours_on_a_gpu():
    if not pytest.importorskip("faiss").get_num_gpus():
        pytest.skip("this faiss has no GPU index: install the faiss-gpu extra")
    features = np.random.default_rng(0).normal(size=(3000, 32)).astype(np.float32)
    index, unit = Index(features, torch.device("cuda:0")), features / np.linalg.norm(features, axis=1, keepdims=True)
    assert index.on_gpu is not None
    np.testing.assert_allclose(index.search(features[:50], 5)[0], np.sort(unit[:50] @ unit.T)[:, :-6:-1], atol=1e-4)


@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
def test_onednn_is_given_no_slices(monkeypatch):
    kernel, given = torch.ops.mkldnn._linear_pointwise, []

    def watched(x, weight, *rest):
        given.extend([x, weight])
        return kernel(x, weight, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    monkeypatch.setattr(layers, "default_products_are_slow", lambda: True)
    whole = torch.randn(12, 10, generator=torch.Generator().manual_seed(0))
    for part in (whole[::2], whole[:, :4], whole[:, :4].T, whole.T):
        torch.testing.assert_close(layers.product(part, part), part @ part.T)
    weight = torch.ones(3, 4, requires_grad=True)
    layers.OneDnnLinear.apply(whole[:, :4], weight, torch.zeros(3)).sum().backward()
    assert len(given) == 12 and all(each.is_contiguous() or each.T.is_contiguous() for each in given)
