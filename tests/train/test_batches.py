"""Training from shuffled chunks, standardising, and averaging weights, each against the obvious way."""

import os
from importlib import import_module

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.features.layers import chunk_file
from pairspace.heads.standardise import Standardise
from pairspace.runs import evaluate_run
from pairspace.train import plan, sweep, train
from pairspace.train.batches import load_features
from tests.helpers import SMALL, toy_cache, toy_data
from tests.train.trainers import new_trainer

CPU = torch.device("cpu")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return toy_cache(tmp_path_factory.mktemp("large") / "cache", images=5000)


@pytest.mark.parametrize("spare_cores", [0, 1])
@pytest.mark.parametrize("window", [1, 700, 10**6])
def test_windows_give_every_row_once_with_its_own_labels(large, monkeypatch, window, spare_cores):
    monkeypatch.setattr("pairspace.train.batches.core_count", lambda: torch.get_num_threads() + spare_cores)
    planned = plan.Planner(large, "paper").plan({"window": window, "batch_size": 64, "standardise": True})
    examples, (dataset, features) = load_features(large, planned, CPU), toy_data(images=5000)
    expected = examples.standardise(torch.from_numpy(features[:3000]))
    row_of, orders = {row.numpy().tobytes(): number for number, row in enumerate(expected)}, []
    for seed in (0, 1):
        batches = [examples.batch(rows[0]) for rows in examples.shuffled([seed], 64)]
        orders.append([row_of[row.numpy().tobytes()] for batch in batches for row in batch.features])
        assert [len(batch.features) for batch in batches] == [64] * 46 + [56]
        assert torch.cat([batch.states for batch in batches]).tolist() == dataset.states[orders[-1]].tolist()
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(3000)) and orders[0] != orders[1]
    assert len(examples.train.features) <= max(window, 64)


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no hints about reading")
def test_the_disk_is_asked_for_the_next_window_before_this_one_is_trained_on(large, monkeypatch):
    monkeypatch.setattr("pairspace.train.batches.core_count", torch.get_num_threads)
    examples = load_features(large, plan.Planner(large, "paper").plan({"window": 1024, "batch_size": 1024}), CPU)
    chunk_of = {(large.path / chunk_file(*large.widths, chunk)).stat().st_ino: chunk for chunk in range(12)}
    asked, asked_by_step = [], []
    monkeypatch.setattr(os, "posix_fadvise", lambda file, *_: asked.append(chunk_of[os.fstat(file).st_ino]))
    for _ in examples.shuffled([0], 1024):
        asked_by_step.append(set(asked))
        asked.clear()
    windows = [set(rows // 256) for rows, _ in examples._windows(np.random.default_rng(0))]
    assert len(windows) == 3 and asked_by_step == [*windows[1:], set()]


@pytest.mark.parametrize("device", DEVICES)
def test_a_cache_larger_than_memory_says_so_and_learns_as_well(large, tmp_path, monkeypatch, caplog, device):
    whole = train(large, tmp_path / "whole", **SMALL | {"device": device})
    monkeypatch.setattr(import_module("pairspace.train.train"), "memory_limit", lambda _: 100_000)
    monkeypatch.setattr(plan, "_WINDOW_BYTES", 80 * 800)
    windowed = train(large, tmp_path / "windowed", **SMALL | {"device": device})
    assert (whole.settings.window, windowed.settings.window) == (None, 800) and "--window 800" in caplog.text
    assert windowed.validation["auc"] == pytest.approx(whole.validation["auc"], abs=0.05)
    with pytest.raises(PairspaceError, match="Leave out --window"):
        train(large, tmp_path / "knn", head="knn", window=100)


@pytest.mark.parametrize("head", ["kgsp", "knn"])
def test_standardising_undoes_any_scale_and_uses_training_rows_alone(cache, tmp_path, head):
    dataset, features = toy_data()
    skewed = write_cache(tmp_path / "skewed", dataset, features * np.geomspace(0.1, 10, 20) + 7, "toy")
    options = (SMALL if head == "kgsp" else {}) | {"head": head, "standardise": True, "power": 1}
    runs = [train(each, tmp_path / str(number), **options) for number, each in enumerate((cache, skewed))]
    assert evaluate_run(runs[0]).figures() == pytest.approx(evaluate_run(runs[1]).figures(), abs=0.01)
    assert evaluate_run(runs[1], "val").score == runs[1].validation["auc"]
    np.testing.assert_allclose(runs[0].load_head().standardise.mean, features[dataset.rows("train")].mean(0), atol=1e-5)


def test_the_mean_of_an_epoch_is_kept_and_training_goes_on_from_its_end(cache, tmp_path):
    (state,), trainer = new_trainer(cache, [SMALL])
    steps = []
    trainer.train_epoch(lambda: steps.append(state.head.states[0].weight.detach().clone()))
    averaged = train(cache, tmp_path / "one", recipe="paper", average=True, **SMALL | {"epochs": 1})
    torch.testing.assert_close(averaged.head().states[0].weight, torch.stack(steps).mean(0))
    runs = sweep(cache, tmp_path / "both", {"average": [False, True]}, recipe="paper", **SMALL).runs
    assert [entry["loss"] for entry in runs[0].history] == [entry["loss"] for entry in runs[1].history]


@pytest.mark.parametrize("device", DEVICES)
def test_the_default_recipe_gives_the_same_stacked_and_alone(cache, tmp_path, device):
    both = [
        sweep(cache, tmp_path / str(stack), {"seed": [0, 1]}, stack=stack, **SMALL | {"device": device})
        for stack in (True, False)
    ]
    for stacked, alone in zip(both[0].runs, both[1].runs, strict=True):
        assert stacked.settings.average and stacked.settings.standardise
        torch.testing.assert_close(stacked.head().state_dict(), alone.head().state_dict(), atol=2e-3, rtol=0)


def test_temperature_softens_probabilities_and_leaves_training_alone(cache, tmp_path):
    sharp, soft = sweep(cache, tmp_path, {"temperature": [1, 2]}, **SMALL | {"epochs": 1}).runs
    first, second = (evaluate_run(run).predictions.scores("test", "open").states for run in (sharp, soft))
    np.testing.assert_allclose(second, first**0.5 / (first**0.5).sum(1, keepdims=True), atol=1e-5)


def test_a_root_keeps_signs_and_a_dead_channel_stays_small():
    features = torch.randn(5000, 3) * torch.tensor([1, 100, 0])
    roots = features.sign() * features.abs().sqrt()
    expected = ((roots - roots.mean(0)) / roots.std(0, correction=0)).nan_to_num()
    torch.testing.assert_close(Standardise(3, 0.5).fit_in_place(fitted := features.clone())(features), fitted)
    torch.testing.assert_close(fitted, expected, atol=2e-3, rtol=0)
