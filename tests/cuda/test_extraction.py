"""What extraction must do for a GPU: keep it fed, never wait for it, and survive float16."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pairspace import PairspaceError
from pairspace.backbones.pooling import covariances
from pairspace.data import read_dataset
from pairspace.extract import extract, extractor, images
from pairspace.heads import HEADS, Batch, Task
from pairspace.runtime.nearest import Index
from pairspace.settings import Settings

pytestmark = pytest.mark.cuda


@pytest.fixture(scope="module")
def few(drawn):
    return read_dataset(drawn).subset(np.arange(0, 540, 60))


@pytest.fixture
def overflowing(tiny_backbone, tmp_path):
    weights = load_file(tiny_backbone["weights"])
    weights["bn1.weight"] *= 1e6
    save_file(weights, tmp_path / "large.safetensors")
    return tiny_backbone | {"weights": tmp_path / "large.safetensors", "size": 32, "device": "cuda"}


def test_auto_goes_on_to_a_precision_that_the_backbone_fits(few, overflowing, tmp_path, caplog):
    cache = extract(few.subset(np.arange(8)), tmp_path / "cache", **overflowing)
    assert cache.spec.precision in ("bfloat16", "float32") and "in float16. It goes on in" in caplog.text
    assert len(extract(few, tmp_path / "cache", **overflowing).features()) == 9
    with pytest.raises(PairspaceError, match="Use --precision float32"):
        extract(few, tmp_path / "other", precision="float16", **overflowing)


def test_so_it_does_where_only_a_later_photo_overflows(few, overflowing, tmp_path, monkeypatch):
    monkeypatch.setattr(extractor.Extractor, "settle_precision", lambda *_: None)
    found = extract(few, tmp_path / "cache", **overflowing).features()
    expected = extract(few, tmp_path / "cpu", **overflowing | {"device": "cpu"}, precision="float32").features()
    assert np.linalg.norm(found - expected) < 0.07 * np.linalg.norm(expected)


def test_a_few_photos_are_decoded_on_every_core_and_draw_nothing(few, tiny_backbone, tmp_path, monkeypatch):
    together, load = threading.Barrier(3, timeout=20), images.load_views

    def load_with_two_others(*arguments):
        if threading.current_thread() is not threading.main_thread():
            together.wait()
        return load(*arguments)

    monkeypatch.setattr(extractor, "core_count", lambda: 3)
    before = torch.get_rng_state()
    with (
        mock.patch.object(images, "load_views", load_with_two_others),
        mock.patch.object(together, "wait", wraps=together.wait) as wait,
    ):
        extract(few, tmp_path / "cache", size=32, device="cuda", precision="float16", **tiny_backbone)
    assert wait.call_count == 9 and torch.get_rng_state().equal(before)


def test_covariances_never_wait_for_the_gpu():
    positions = torch.randn(2, 9, 70)
    on_gpu = positions.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = covariances(on_gpu)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(found.cpu(), covariances(positions))


def test_faiss_takes_the_gpu_that_is_asked_for():
    faiss = pytest.importorskip("faiss")
    with mock.patch.multiple(
        faiss, create=True, get_num_gpus=lambda: 2, StandardGpuResources=mock.Mock(), index_cpu_to_gpu=mock.DEFAULT
    ) as mocks:
        for device in ("cpu", "cuda:1"):
            Index(np.eye(2, dtype=np.float32), torch.device(device))
    assert [call.args[1] for call in mocks["index_cpu_to_gpu"].call_args_list] == [1]


def test_aop_makes_no_copy_of_a_matrix_for_each_row():
    task = Task(4, 3, 2, seen=np.ones((3, 2), bool), vectors=np.random.default_rng(0).normal(size=(5, 64)))
    head = HEADS["aop"](task, Settings(head="aop"))
    torch.nn.init.normal_(head.operators)
    states, vectors = torch.arange(200) % 3, torch.randn(200, 64)
    expected = head.act(states, vectors)
    head.cuda().noise.seed([0], torch.device("cuda", 0))
    torch.testing.assert_close(head.act(states.cuda(), vectors.cuda()).cpu(), expected, atol=1e-4, rtol=1e-4)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        head.loss(Batch(torch.randn(200, 4).cuda(), states.cuda(), states.cuda() % 2))
    assert max(sizes) < 200 * 64 * 64 / 10
