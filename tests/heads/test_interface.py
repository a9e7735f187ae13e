"""What a new method needs: layers by name, partners, wanted pairs, logged values and options that only score."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from pairspace import PairspaceError
from pairspace.features import join_caches, write_cache
from pairspace.heads import HEADS, Head, PairHead, option
from pairspace.runs import Predictor, evaluate_run, open_run
from pairspace.runtime.plugins import load_plugin
from pairspace.shapes import joinable, joined_shape, split_layers
from pairspace.train import finetune, sweep, train
from pairspace.train.partners import draw_partners
from tests.helpers import SMALL, small_settings, toy_data

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"epochs": 2, "batch_size": 50, "precision": "float32", "device": "cpu"}


class Watcher(PairHead):
    """A linear head over pairs, which notes what it is given."""

    @dataclass(frozen=True)
    class Options:
        boost: float = option(0.0, scoring=True)

    needs_partners = ("state", "object", "pair")
    batches = None
    wanted = None

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.linear = torch.nn.Linear(int(np.prod(task.shape)), task.states * task.objects)

    def loss(self, batch):
        type(self).batches.append(batch)
        self.log("size", len(batch.states))
        if batch.rows[0] % 2:
            self.log("sometimes", 7.0)
        self.log("undefined", torch.nan)
        return F.cross_entropy(self.linear(batch.features.flatten(1)), batch.states * self.task.objects + batch.objects)

    def scorer(self, pairs):
        type(self).wanted.append(len(pairs))
        return lambda features: self.linear(features.flatten(1))[:, pairs] + self.options.boost * (pairs % 3 == 0)


@pytest.fixture
def watcher(monkeypatch):
    monkeypatch.setitem(HEADS, "watcher", Watcher)
    monkeypatch.setattr(Watcher, "batches", [])
    monkeypatch.setattr(Watcher, "wanted", [])
    return {"head": "watcher", **QUICK}


def steps():
    return [batch for batch in Watcher.batches if len(batch.states) > 8]  # and not the probe's


@pytest.mark.parametrize("seed", range(20))
def test_partners_are_every_photo_that_qualifies_and_no_other(seed):
    states, objects = np.random.default_rng(seed).integers(-1, 3, (2, 9))
    drawn = np.stack([draw_partners(states, objects, ["state", "object", "pair"], number) for number in range(150)])
    for photo in range(9):
        same_state, same_object = states == states[photo], objects == objects[photo]
        twins = set(np.flatnonzero(same_state & same_object)) - {photo}
        by_state = (set(np.flatnonzero(same_state & ~same_object)) or twins) if states[photo] >= 0 else set()
        by_object = (set(np.flatnonzero(same_object & ~same_state)) or twins) if objects[photo] >= 0 else set()
        by_pair = twins if min(states[photo], objects[photo]) >= 0 else set()
        for kind, expected in enumerate((by_state, by_object, by_pair)):
            assert set(drawn[:, kind, photo]) == (expected or {photo})


@pytest.mark.parametrize("settings", [{}, {"window": 150}, {"folds": 2, "fold": 1}])
def test_rows_and_partners_are_the_runs_own_training_photos(cache, watcher, tmp_path, settings):
    from pairspace.runs.provenance import dataset_of

    run = train(cache, tmp_path / "run", standardise=False, **watcher | settings)
    rows = dataset_of(run, cache).rows("train")
    features = torch.from_numpy(cache.features(rows=rows))
    assert run.head().task.photos == len(rows) == len(torch.cat([batch.rows for batch in steps()]).unique())
    for batch in steps():
        for part in (batch, *batch.partners.values()):
            assert part.features.equal(features[part.rows])
            assert part.states.tolist() == cache.dataset.states[rows[part.rows]].tolist()
        assert batch.partners["state"].states.equal(batch.states)
        assert batch.partners["object"].objects.equal(batch.objects)
        assert (batch.partners["pair"].rows != batch.rows).float().mean() > 0.8


def test_fine_tuning_brings_partners_and_named_layers(drawn, tiny_backbone, watcher, tmp_path):
    settings = watcher | {"epochs": 1, "layers": "stage4+stage3.map", "recipe": "paper", "size": 32}
    run = finetune(drawn, tmp_path / "run", **tiny_backbone, **settings)
    labels = torch.from_numpy(run.cache().dataset.labels("train")[0])
    for batch in steps():
        assert batch.partners["state"].states.equal(batch.states) and (labels[batch.rows] == batch.states).all()
        assert (batch.partners["state"].objects != batch.objects).all()
        assert batch.layers["stage3.map"].shape[:3] == (len(batch.states), 2, 2)
    photo = run.cache().dataset.root / run.cache().dataset.images[0]
    cached = Predictor(run).classifier(torch.from_numpy(run.cache().features(run.settings.layers, [0])))
    assert Predictor(run)(photo)[0].pairs[0].probability == pytest.approx(float(cached.max()), abs=1e-2)


@pytest.mark.parametrize("shapes", [[(3,), (5,)], [(2, 3), (2, 1)], [(3,), (4, 2), (2, 2, 5)]])
def test_layers_are_joined_and_split_again(shapes):
    layers = [torch.randn(6, *shape) for shape in shapes]
    joined = torch.cat(joinable(layers), dim=-1)
    assert joined.shape[1:] == joined_shape(shapes)
    assert all(map(torch.equal, split_layers(joined, shapes), layers))


def test_a_vector_beside_tokens_is_standardised_by_channel_and_named(watcher, tmp_path):
    dataset, vectors = toy_data()
    tokens = (np.random.default_rng(0).normal(size=(600, 4, 3)) + np.arange(4)[:, None]).astype(np.float32)
    parts = [write_cache(tmp_path / name, dataset, values, name) for name, values in (("v", vectors), ("t", tokens))]
    cache = join_caches(parts, tmp_path / "both")
    run = train(cache, tmp_path / "run", layers="1_features+2_features", power=1, **watcher)
    batch = steps()[0]
    training = tokens[dataset.rows("train")]
    expected = (training[batch.rows] - training.mean((0, 1))) / training.std((0, 1))
    np.testing.assert_allclose(batch.layers["2_features"], expected, atol=1e-4)
    assert batch.layers["1_features"].shape == (50, 20) and evaluate_run(run).score > 0
    with pytest.raises(PairspaceError, match="reads vectors"):
        train(cache, tmp_path / "kgsp", layers="1_features+2_features")

    features, states, _ = next(iter(DataLoader(cache.split("val", "1_features+2_features"), batch_size=500)))
    assert np.array_equal(features["2_features"], tokens[dataset.rows("val")])
    assert np.array_equal(states, dataset.labels("val")[0])
    assert np.array_equal(parts[0].split("test")[3][0], vectors[dataset.rows("test")[3]])


def test_a_logged_value_is_recorded_and_is_no_part_of_the_loss(cache, watcher, tmp_path):
    entry = train(cache, tmp_path / "run", **watcher | {"batch_size": 60}).history[0]
    assert entry["train/size"] == pytest.approx(60) and entry["train/sometimes"] == pytest.approx(7)
    assert entry["loss"] < 4 and not {"train/undefined", "count/size"} & entry.keys()


def test_the_closed_world_costs_only_its_own_pairs(watcher, tmp_path):
    dataset, features = toy_data(states=tuple("abcdefgh"), objects=tuple("ijklmnop"), images=150)
    cache = write_cache(tmp_path / "cache", dataset, features, "toy")
    closed = int(dataset.closed_world("val").sum())
    assert closed < 64
    during = []
    run = train(cache, tmp_path / "run", select="closed", callback=lambda _: during.extend(Watcher.wanted), **watcher)
    assert set(during) == {closed} and run.validation["auc"] == evaluate_run(run, "val").score
    evaluation = evaluate_run(run, "val", world="closed")
    assert Watcher.wanted[-1] == closed and evaluation.score == run.validation["closed_auc"]


def test_a_built_in_scorer_gives_the_wanted_columns(cache, vectors, tmp_path):
    head = train(cache, tmp_path / "run", **small_settings("tmn", vectors) | {"epochs": 1}).head()
    features, pairs = torch.from_numpy(cache.features()[:5]), torch.tensor([1, 4, 11])
    torch.testing.assert_close(head.scorer(pairs)(features), head.scorer()(features)[:, pairs])


def test_an_option_that_only_scores_is_swept_with_one_training(cache, watcher, tmp_path):
    runs = sweep(cache, tmp_path / "sweep", {"boost": [0, 1, 2], "seed": [0, 1]}, **watcher).runs
    assert len(steps()) == 2 * 2 * 8
    for run in runs[2::3]:
        alone = train(cache, tmp_path / run.path.name, boost=run.settings.boost, seed=run.settings.seed, **watcher)
        assert run.history == alone.history
    assert len({run.history[0]["auc"] for run in runs}) > 2


@pytest.mark.parametrize("grid", [{"seed": [0, 1, 2], "stack": False}, {"lr": [1e-2, 3e-2]}])
def test_a_follower_outlives_its_leader(cache, tmp_path, grid):
    settings = SMALL | {"epochs": 12, "patience": 1, "logarithms": False}
    grid = {"temperature": [1e30, 1], **grid}  # the first has no scores to improve, and stops at once
    runs = sweep(cache, tmp_path / "sweep", grid, stack=grid.pop("stack", True), **settings).runs
    assert {len(run.history) > 2 for run in runs} == {True, False}
    for run in runs:
        alone = train(run.path / "run.json", tmp_path / run.path.name)
        assert [entry["loss"] for entry in run.history] == pytest.approx([e["loss"] for e in alone.history], rel=1e-3)


def test_a_scoring_option_that_the_loss_reads_is_refused(cache, monkeypatch, tmp_path):
    class Liar(Watcher):
        batches = wanted = []  # noqa: RUF012

        def loss(self, batch):
            return (1 + self.options.boost) * super().loss(batch)

    monkeypatch.setitem(HEADS, "liar", Liar)
    with pytest.raises(PairspaceError, match="boost acts only in scoring, but its loss depends"):
        sweep(cache, tmp_path / "sweep", {"boost": [0, 1]}, head="liar", **QUICK)


def test_an_unknown_kind_of_partner_is_named(cache, monkeypatch, tmp_path):
    monkeypatch.setitem(HEADS, "odd", type("Odd", (Head,), {"needs_partners": ("colour",)}))
    with pytest.raises(PairspaceError, match="Give a tuple of some of"):
        train(cache, tmp_path / "run", head="odd")


def test_the_example_with_partners_learns(cache, tmp_path):
    load_plugin(EXAMPLES / "partners.py")
    run = train(cache, tmp_path / "run", head="partners", width=16, **QUICK | {"epochs": 15, "lr": 1e-2})
    validation = open_run(run.path).validation
    del HEADS["partners"]
    assert validation["auc"] > 0.4 and run.history[-1]["train/state_accuracy"] > 0.6


@pytest.mark.cuda
@pytest.mark.parametrize("settings", [{}, {"window": 150}])
def test_partners_and_a_scorer_of_some_pairs_work_on_a_gpu(cache, watcher, tmp_path, settings):
    grid = {"boost": [0, 1]}
    on_cpu = sweep(cache, tmp_path / "cpu", grid, **watcher | settings).runs
    on_gpu = sweep(cache, tmp_path / "gpu", grid, **watcher | settings | {"device": "cuda"}).runs
    assert steps()[-1].partners["state"].features.is_cuda
    for expected, run in zip(on_cpu, on_gpu, strict=True):
        assert run.history[-1]["loss"] == pytest.approx(expected.history[-1]["loss"], rel=0.05)
