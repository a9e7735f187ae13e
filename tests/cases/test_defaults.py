"""What a head gets when no flag says otherwise. The data is synthetic."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pairspace import PairspaceError
from pairspace.extract import extract
from pairspace.features import open_cache
from pairspace.heads import HEADS, Head, PairHead
from pairspace.runs import evaluate_run
from pairspace.train import finetune, sweep, train
from tests.cases.small_set import features_of, imported, rows_of
from tests.helpers import cli, write_vectors

EXACT = {"precision": "float32", "device": "cpu"}
WEIGHTS = {"of_scores": 1.0, "of_loss": 1.0}


class Linear(PairHead):
    paper = {"epochs": 3, "lr": 1e-2}  # noqa: RUF012

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.states = nn.Linear(task.width, task.states)
        self.objects = nn.Linear(task.width, task.objects)

    def logits(self, features):
        return (self.states(features)[:, :, None] + self.objects(features)[:, None]).flatten(1)

    def scorer(self):
        return lambda features: WEIGHTS["of_scores"] * self.logits(features)

    def loss(self, batch):
        pairs = batch.states * self.task.objects + batch.objects
        return WEIGHTS["of_loss"] * F.cross_entropy(self.logits(batch.features), pairs)


class Raw(Linear):
    tuned = {"standardise": False, "epochs": 2}  # noqa: RUF012


class Staged(Linear):
    """It learns nothing in its first eight epochs."""

    first_counted_epoch = 9

    def loss(self, batch):
        return super().loss(batch) * (self.epochs_done >= 8)


class Normed(Head):
    @dataclass(frozen=True)
    class Options:
        prefix: str = ""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.layers = nn.Sequential(nn.BatchNorm1d(task.width), nn.Linear(task.width, task.states + task.objects))

    def probabilities(self, features):
        return tuple(part.softmax(1) for part in self.layers(features).split([self.task.states, self.task.objects], 1))

    def loss(self, batch):
        states, objects = self.probabilities(batch.features)
        return F.nll_loss(states.log(), batch.states) + F.nll_loss(objects.log(), batch.objects)


@pytest.fixture(autouse=True)
def _own_heads(monkeypatch):
    for head in (Linear, Raw, Staged, Normed):
        monkeypatch.setitem(HEADS, head.__name__.lower(), head)


@pytest.fixture
def usual():
    imported(rows_of(5))
    return open_cache("c.zarr")


def test_the_default_is_the_small_head_with_the_balanced_loss(usual):
    default = train(usual, "default", epochs=1, **EXACT).settings
    assert (default.depth, default.widths, default.balance) == (2, (256,), 0.25)
    assert train(usual, "named", epochs=1, recipe="default", **EXACT).settings == default
    assert train(usual, "quick", epochs=1, recipe="quick", **EXACT).settings.widths == (256,)
    assert train(usual, "partial", epochs=1, partial="half", **EXACT).settings.balance == 0


@pytest.mark.parametrize("recipe", ["paper", "best"])
def test_a_cache_trains_by_the_recipe_that_extracted_it(recipe, drawn, tiny_backbone):
    cache = extract(drawn, "c", recipe=recipe, size=64, device="cpu", **tiny_backbone)
    cli("train", "c", "--out", "unnamed", "--epochs", 1)
    named = train(cache, "named", recipe=recipe, epochs=1)
    assert train(cache, "unnamed", recipe=recipe, epochs=1).settings == named.settings  # or it would be refused
    assert train(cache, "other", recipe="default", epochs=1).record.recipe == "default"
    assert sweep(cache, "s", {"seed": [0]}, epochs=1).runs[0].record.recipe == recipe


def test_every_head_gets_the_input_of_kgsp_and_enough_steps(drawn_cache):
    def input_of(head, out, **settings):
        chosen = train(drawn_cache, out, head=head, **settings, **EXACT).settings
        return chosen.layers, chosen.standardise, chosen.power

    of_kgsp = input_of("kgsp", "kgsp", epochs=1)
    assert len(of_kgsp[0]) > 1
    assert input_of("linear", "linear", epochs=1) == of_kgsp
    vectors = write_vectors(drawn_cache.path.parent / "vectors.txt", drawn_cache.dataset.vocabulary)
    assert input_of("le+", "le", epochs=1, vectors=vectors) == of_kgsp
    assert input_of("linear", "paper", recipe="paper") == (("stage4",), False, 1)
    assert input_of("raw", "raw") == (of_kgsp[0], False, 1)

    steps = -(-len(drawn_cache.dataset.rows("train")) // 256)
    assert train(drawn_cache, "long", head="linear", patience=1, **EXACT).settings.epochs * steps >= 200
    assert len(train(drawn_cache, "raw", head="raw", **EXACT).history) == 2


@pytest.mark.parametrize("head", ["kgsp", "linear"])
def test_a_runs_head_takes_features_as_the_cache_has_them(head):
    rows = rows_of(5)
    imported(rows, features=50 + 20 * features_of(rows))
    run = train("c.zarr", "r", head=head, epochs=30, lr=5e-2, **EXACT)
    dataset = run.cache().dataset
    features = torch.from_numpy(run.cache().features(run.settings.layers, dataset.rows("val")))
    states, _ = run.head().probabilities(features)
    torch.testing.assert_close(states, run.head()(features)[0])
    assert np.mean(states.argmax(1).numpy() == dataset.labels("val")[0]) > 0.8
    if head == "linear":
        assert np.mean(run.head().scorer()(features).argmax(1).numpy() == dataset.true_pairs("val")) > 0.7


def test_a_head_that_no_longer_gives_its_scores_is_refused(usual, monkeypatch):
    run = train(usual, "r", head="linear", epochs=20, **EXACT)
    monkeypatch.setitem(WEIGHTS, "of_scores", -1.0)
    with pytest.raises(PairspaceError, match="no longer gives the scores"):
        evaluate_run(run.path)


@pytest.mark.parametrize("edited", WEIGHTS)
def test_an_edit_that_no_hash_sees_makes_a_sweep_train_again(edited, usual, monkeypatch):
    def trained():
        return sweep(usual, "s", {"seed": [0]}, head="linear", epochs=2, **EXACT).runs[0].path

    first = trained()
    assert trained() == first
    monkeypatch.setitem(WEIGHTS, edited, 2.0)
    assert trained() != first


@pytest.mark.slow
def test_training_goes_on_while_validation_rises(usual):
    slow = {"head": "visprod", "lr": 6e-3, **EXACT}
    run = train(usual, "r", **slow)
    stopped = train(usual, "stopped", epochs=run.settings.epochs, **slow)
    assert len(stopped.history) == run.settings.epochs < len(run.history)
    assert run.validation["auc"] > stopped.validation["auc"] + 0.05


@pytest.mark.parametrize("head", ["kgsp", "linear"])
def test_one_empty_label_changes_no_protocol(head, usual):
    rows = rows_of(5)
    features = features_of(rows)
    next(row for row in rows if row["split"] == "train")["state"] = ""
    imported(rows, "holed.zarr", features)
    settings = {"head": head, "epochs": 60, "lr": 1e-2, **EXACT}
    whole = evaluate_run(train(usual, "whole", **settings)).figures()
    holed = evaluate_run(train("holed.zarr", "holed", **settings)).figures()
    assert holed["auc"] == pytest.approx(whole["auc"], abs=0.1)


def test_compcos_masks_no_pair_by_default_and_shows_a_cutoff_as_a_mask(usual, tmp_path):
    vectors = write_vectors(tmp_path / "vectors.txt", usual.dataset.vocabulary)
    settings = {"head": "compcos", "vectors": vectors, "widths": 16, "embedding": 16, "lr": 3e-3, **EXACT}
    for seed in (1, 2):
        plain = evaluate_run(train(usual, f"r{seed}", seed=seed, epochs=30, **settings))
        assert "no mask" in plain.conditions.caption()
        assert plain.figures()["best_unseen"] > 0
    masked = evaluate_run(train(usual, "cut", cutoff=0.99, epochs=1, **settings))
    assert "CompCos's feasibility" in masked.conditions.caption()


def test_a_first_stage_tries_no_patience_and_is_never_kept(usual):
    run = train(usual, "r", head="staged", patience=5, epochs=30, weight_decay=0, **EXACT)
    assert run.best_epoch > 8
    assert run.validation["auc"] > run.history[0]["auc"]
    with pytest.raises(PairspaceError, match="count from 9"):
        train(usual, "short", head="staged", epochs=8)


@pytest.mark.slow
def test_fine_tuning_goes_on_from_the_stage_of_its_start(drawn, drawn_cache, tiny_backbone):
    start = train(drawn_cache, "start", head="staged", epochs=10, **EXACT)
    tuned = finetune(drawn, "tuned", start=start.path, epochs=1, weights=tiny_backbone["weights"], **EXACT)
    assert tuned.history[0]["loss"] > 0


def test_an_empty_default_and_a_last_batch_of_one_photo(usual):
    photos = len(usual.dataset.rows("train"))
    settings = {"head": "normed", "epochs": 1, "batch_size": photos - 1, **EXACT}
    assert train(usual, "unset", **settings).settings.prefix == ""
    assert train(usual, "set", prefix="a", **settings).settings.prefix == "a"


def test_every_width_that_is_given_is_used(usual):
    assert train(usual, "r", widths=(8, 6, 4), epochs=1).settings.depth == 4
