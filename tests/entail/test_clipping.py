from types import SimpleNamespace

import torch
from torch.nn.utils import clip_grad

from pairspace.entail import training
from pairspace.entail.settings import ClaimSettings


def test_training_needs_no_foreach_kernels_which_mps_lacks(monkeypatch):
    for name in ("_has_foreach_support", "_device_has_foreach_support"):
        monkeypatch.setattr(clip_grad, name, lambda *_: False)
    monkeypatch.setattr(training, "_loss", lambda head, *_: 100 * head(torch.ones(2)).sum())
    head, labels = torch.nn.Linear(2, 2), torch.tensor([0, 1])
    head.fit = lambda *_: None
    inputs = SimpleNamespace(
        regions=None, graphs=None, words=None, claims="ab", labels=labels, judge=lambda _: ([[0], [1]], [0, 1])
    )
    training._fit(head, inputs, inputs, ClaimSettings(epochs=1))
    torch.testing.assert_close(torch.cat([weight.grad.flatten() for weight in head.parameters()]).norm().item(), 1.0)
