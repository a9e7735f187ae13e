from importlib import import_module

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pairspace.heads.noise import Noise
from pairspace.train.batches import FeatureBatches, load_features
from pairspace.train.learner import HeldOut
from pairspace.train.plan import Planner
from pairspace.train.trainer import Trainer
from tests.helpers import SMALL
from tests.train.trainers import new_state, new_trainer, train_epoch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def stack_of(cache, heads, device="cpu", cuda_graph=True):
    return new_trainer(cache, [SMALL | settings for settings in heads], device, cuda_graph)


def trained(cache, heads, device="cpu", cuda_graph=True, epochs=3):
    """Each head's weights and losses."""
    states, trainer = stack_of(cache, heads, device, cuda_graph)
    for _ in range(epochs):
        train_epoch(trainer)
    return [(dict(state.head.state_dict()), [entry["loss"] for entry in state.history]) for state in states]


@pytest.mark.parametrize("device", DEVICES)
def test_a_step_is_stock_pytorchs(cache, device):
    settings = {"dropout": 0, "weight_decay": 0.01}
    (state,), trainer = stack_of(cache, [settings], device)
    features, states, objects = trainer.batches.features.train[:3]
    plain = nn.ModuleList(
        nn.Sequential(
            nn.Linear(20, 24),
            nn.LayerNorm(24),
            nn.ReLU(),
            nn.Identity(),
            nn.Linear(24, 16),
            nn.ReLU(),
            nn.Linear(16, n),
        )
        for n in (4, 3)
    ).to(device)
    for ours, theirs in zip((state.head.states, state.head.objects), plain, strict=True):
        theirs.load_state_dict(ours.state_dict())
    optimiser = torch.optim.Adam(plain.parameters(), SMALL["lr"], weight_decay=0.01)
    for _ in range(3):
        order, total = np.random.default_rng(state.epoch_seeds()[0]).permutation(len(features)), 0
        for rows in torch.from_numpy(order).split(50):
            loss = F.cross_entropy(plain[0](features[rows]), states[rows]) + F.cross_entropy(
                plain[1](features[rows]), objects[rows]
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.item() * len(rows) / len(features)
        train_epoch(trainer)
        assert state.history[-1]["loss"] == pytest.approx(total, rel=1e-4)
    torch.testing.assert_close(list(state.head.parameters()), list(plain.parameters()), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("seeds", [(0, 1, 0, 1), (0, 0, 0, 1), (5, 5, 5, 5)])
def test_stacked_and_separate_training_agree(cache, device, depth, seeds):
    others = [{}, {"lr": 1e-2}, {"weight_decay": 0.1, "dropout": 0.2}, {"lr": 1e-3, "dropout": 0}]
    heads = [{"depth": depth, "seed": seed, **other} for seed, other in zip(seeds, others, strict=True)]
    separate = [trained(cache, [head], device)[0] for head in heads]
    torch.testing.assert_close(trained(cache, heads, device), separate, atol=2e-4, rtol=1e-3)
    assert len({losses[-1] for _, losses in separate}) == 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("count", [1, 2])
def test_half_precision_follows_float32(cache, device, count):
    losses = [
        trained(cache, [{"precision": precision, "seed": seed} for seed in range(count)], device)[-1][1]
        for precision in ("float32", "bfloat16")
    ]
    assert losses[1] != losses[0]
    assert losses[1] == pytest.approx(losses[0], rel=0.02)


def test_a_step_leaves_nothing_on_the_cpu_and_reads_no_value(cache, monkeypatch):
    """The meta device refuses tensors from the CPU, and has no values to read back."""
    meta = torch.device("meta")
    monkeypatch.setattr(Noise, "seed", lambda *_: None)
    monkeypatch.setattr(Noise, "levels", lambda _, shape, device: torch.empty(shape, dtype=torch.int16, device=device))
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(HeldOut, "of", lambda *_: None)  # it reads values, once, before any step
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda *_: None)
    plan = Planner(cache, "paper").plan({"widths": (24, 16), "batch_size": 50, "precision": "float32"})
    states = [new_state(plan, meta) for _ in range(2)]
    trainer = Trainer(states, FeatureBatches(load_features(cache, plan, meta), plan.settings, 2))

    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer.train_epoch(stop)
    assert {weight.device.type for state in states for weight in state.parameters} == {"meta"}


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_cuda_graph_changes_nothing(cache, count, precision):
    heads = [{"seed": seed, "precision": precision} for seed in range(count)]
    torch.testing.assert_close(
        trained(cache, heads, "cuda"), trained(cache, heads, "cuda", cuda_graph=False), atol=0, rtol=0
    )


@pytest.mark.cuda
@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("count", [1, 3])
def test_an_epoch_never_waits_for_the_gpu(cache, count, cuda_graph):
    _, trainer = stack_of(cache, [{"seed": seed} for seed in range(count)], "cuda", cuda_graph)

    def allow_the_losses_to_be_read():
        if trainer.states[0].step == trainer.batches.steps:
            torch.cuda.set_sync_debug_mode("default")

    losses = []
    try:
        for _ in range(3):
            torch.cuda.set_sync_debug_mode("error")
            losses.append(trainer.train_epoch(allow_the_losses_to_be_read))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(last["loss"] < first["loss"] for first, last in zip(losses[0], losses[2], strict=True))
    assert (len(trainer.graphs.captured) == 2) if cuda_graph else (trainer.graphs is None)
