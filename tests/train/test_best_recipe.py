"""The best recipe: its layers, and the balancing of KG-SP's loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace import PairspaceError
from pairspace.data.folds import fold_dataset
from pairspace.extract import extract
from pairspace.heads import Batch, Task
from pairspace.heads.registry import build_head
from pairspace.runs import predict
from pairspace.settings import Settings
from pairspace.train import finetune, sweep, train
from tests.helpers import SMALL, cli

BEST = {"recipe": "best", "widths": 16, "epochs": 3, "device": "cpu", "precision": "float32"}


@pytest.fixture(scope="module")
def best_cache(shapes, tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("best") / "cache"
    return extract(shapes, folder, recipe="best", size="48x32", device="cpu", precision="float32", **tiny_backbone)


@pytest.mark.parametrize("strength", [0.5, 1])
def test_the_loss_is_that_of_logits_plus_the_log_probability_given_the_other_label(strength):
    counts = torch.tensor([[6, 1, 0], [2, 9, 4]]) * 100_000  # so many that smoothing does not show
    head = build_head(Task(5, 2, 3, counts=counts.numpy()), Settings(options={"depth": 1, "balance": strength}))
    batch = Batch(torch.eye(5), *counts.nonzero().T)
    expected = 0
    for features, state, object_ in zip(*batch, strict=True):
        states, objects = counts[:, object_] / counts[:, object_].sum(), counts[state] / counts[state].sum()
        expected += F.cross_entropy(head.states(features) + strength * states.log(), state)
        expected += F.cross_entropy(head.objects(features) + strength * objects.log(), object_)
    assert head.loss(batch).item() == pytest.approx(expected.item() / 5, abs=5e-3)


@pytest.mark.parametrize(("strength", "first"), [(0, 0.9), (0.5, 0.75), (1, 0.5)])
def test_with_nothing_to_see_the_head_learns_the_frequency_that_is_not_discounted(strength, first):
    head = build_head(
        Task(1, 2, 1, counts=np.array([[900], [100]])), Settings(options={"depth": 1, "balance": strength})
    )
    batch = Batch(torch.zeros(10, 1), torch.tensor([0] * 9 + [1]), torch.zeros(10, dtype=torch.long))
    optimiser = torch.optim.SGD(head.parameters(), lr=2)
    for _ in range(100):
        optimiser.zero_grad()
        head.loss(batch).backward()
        optimiser.step()
    assert head(batch.features)[0][0, 0].item() == pytest.approx(first, abs=1e-3)


def test_a_name_with_no_training_photos_leaves_the_loss_finite():
    head = build_head(Task(2, 2, 2, counts=np.array([[3, 0], [0, 0]])), Settings(options={"depth": 1, "balance": 1}))
    assert head.loss(Batch(torch.eye(2), *torch.zeros(2, 2, dtype=torch.long))).isfinite()


def test_it_reads_every_layer_that_it_stores_and_predicts_from_photos(best_cache, tmp_path, caplog):
    run = train(best_cache, tmp_path, **BEST)
    stages = [f"stage{number}{pool}" for pool in (".cov", ".centre", ".std", "") for number in (1, 2, 3, 4)]
    assert run.settings.layers == ("colours", *stages) and run.settings.balance == 0.25
    assert "lacks the layers" not in caplog.text
    (row,), dataset = best_cache.dataset.rows("test")[:1], best_cache.dataset
    (prediction,) = predict(run, [dataset.root / dataset.images[row]], 1, device="cpu", bias="validation")
    states, _ = run.head()(torch.from_numpy(best_cache.features(run.settings.layers, np.array([row]))))
    best = prediction.pairs[0]
    assert best.state_probability == pytest.approx(states[0, run.vocabulary.states.index(best.state)].item(), abs=1e-3)


def test_a_fold_counts_only_its_own_training_photos(cache, tmp_path):
    run = train(cache, tmp_path, **SMALL | {"folds": 2, "balance": 0.5, "epochs": 1})
    expected = np.zeros(cache.dataset.vocabulary.shape, int)
    np.add.at(expected, fold_dataset(cache.dataset, 2, 0).labels("train"), 1)
    assert (run.head().task.counts == expected).all()


def test_stacked_heads_are_each_balanced_as_they_would_be_alone(cache, tmp_path):
    settings = SMALL | {"epochs": 2}
    runs = sweep(cache, tmp_path / "sweep", {"seed": [0, 1], "balance": [0, 0.5, 1]}, **settings).runs
    assert len({run.history[-1]["loss"] for run in runs}) == 6
    for number, run in enumerate(runs):
        own = {"seed": run.settings.seed, "balance": run.settings.balance}
        alone = train(cache, tmp_path / str(number), **settings | own)
        assert run.history[-1]["loss"] == pytest.approx(alone.history[-1]["loss"], rel=1e-3)


def test_a_cache_without_its_layers_is_warned_of(drawn_cache, tmp_path):
    result = cli("train", drawn_cache.path, "--out", tmp_path, "--recipe", "best", "--epochs", 1, "--widths", 8)
    assert "lacks the layers of `extract --recipe best`" in result.stderr


def test_partial_labels_cannot_be_balanced(best_cache, tmp_path):
    with pytest.raises(PairspaceError, match="Pass --balance 0"):
        train(best_cache, tmp_path, partial="half", balance=0.25, **BEST)
    assert train(best_cache, tmp_path, partial="half", **BEST).is_partial


@pytest.mark.slow
def test_fine_tuning_from_kept_maps_still_has_the_colours(shapes, best_cache, tmp_path):
    start = train(best_cache, tmp_path / "start", **BEST)
    still = BEST | {"lr": 1e-12, "relative_lr": 1e-12, "unfreeze": 1, "views": 1, "crops": "none"}
    tuned = finetune(shapes, tmp_path / "tuned", start=start.path, **still)
    assert tuned.settings.layers == start.settings.layers
    assert [entry["auc"] for entry in tuned.history] == pytest.approx([start.validation["auc"]] * 3, abs=1e-3)
