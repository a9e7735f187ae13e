import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pairspace import entail
from pairspace.data import read_dataset
from tests.vision_language import save_dual_model

pytestmark = pytest.mark.slow


def test_gradients_are_clipped_without_foreach_kernels_which_mps_lacks(drawn, tmp_path, monkeypatch):
    model = save_dual_model(tmp_path / "model", "clip")
    entail.write_pair_claims(read_dataset(drawn).subset(np.arange(0, 540, 9)), tmp_path / "claims.csv")
    cache = entail.extract_claims(tmp_path / "claims.csv", tmp_path / "cache", backbone=model)
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(clip_grad, name, lambda *_: False)
    norms = []

    def note_norm(optimizer, *_):
        gradients = [weight.grad.flatten() for group in optimizer.param_groups for weight in group["params"]]
        norms.append(torch.cat(gradients).norm().item())

    with register_optimizer_step_pre_hook(note_norm):
        entail.train(cache, tmp_path / "run", epochs=1, instance_weight=1000, device="cpu")
    assert norms and norms == pytest.approx([1.0] * len(norms), abs=1e-4)
