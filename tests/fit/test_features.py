"""`fit` chooses its features, and suits whatever it is given. All photos and features here are synthetic."""

import json
import shutil
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pairspace.data import read_dataset
from pairspace.extract.extractor import Extractor
from pairspace.features import open_cache, write_cache
from pairspace.features.layers import layer_sets
from pairspace.fit import fit, source, suggest
from pairspace.fit.examples import Candidate, Examples, learn_member
from pairspace.fit.feature_choice import choose_features, sample_of
from pairspace.heads import Batch
from pairspace.heads.logistic import regress
from pairspace.heads.standardise import Standardise
from pairspace.report import writer
from pairspace.runs import Predictor, evaluate_photos, open_run, verify
from pairspace.train import finetune, train
from tests.helpers import SMALL, cli, toy_data, write_backbone
from tests.vision_language import save_dinov2

fit_module = import_module("pairspace.fit.fit")


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    monkeypatch.setattr(writer, "_render", lambda *_: b"")


@pytest.fixture
def read(monkeypatch, tmp_path):
    """Two tiny backbones stand in for the recipe's. The list has the backbone of each photo that is read."""
    from pairspace.backbones.load import load_backbone

    first = write_backbone(tmp_path / "tiny.safetensors", zero_init_last=False)
    monkeypatch.setattr(source, "BACKBONES", (None, save_dinov2(tmp_path / "dino")))
    monkeypatch.setattr(source, "load_backbone", lambda name, *_: load_backbone(*([name] if name else first.values())))
    monkeypatch.setenv("PAIRSPACE_HOME", str(tmp_path / "home"))
    photos, run = [], Extractor.run

    def counted(extractor, batches):
        photos.extend(extractor.backbone.name for batch in batches for _ in batch)
        return run(extractor, batches)

    monkeypatch.setattr(Extractor, "run", counted)
    monkeypatch.setattr(Extractor, "settle_precision", lambda *_: None)
    return photos


@pytest.fixture(scope="module")
def shapes(drawn):
    dataset = read_dataset(drawn)
    return dataset.subset(dataset.rows("train")[::4])


def all_training(dataset):
    return dataset.with_splits(np.zeros(len(dataset), np.int8))


@pytest.mark.parametrize(("photos", "width"), [(200, 12), (40, 90)])
def test_the_regression_reaches_the_least_of_its_loss(photos, width):
    generator = torch.Generator().manual_seed(0)
    states, objects = torch.randint(-1, 3, (2, photos), generator=generator)
    features = torch.randn(photos, width, generator=generator) + torch.randn(photos, 1, generator=generator)
    features[:, 0] += states

    def loss(weight, bias):
        logits = F.linear(features, weight, bias).split(3, dim=1)
        pairs = zip(logits, (states, objects), strict=True)
        total = sum(F.cross_entropy(*pair, ignore_index=-1, reduction="sum") for pair in pairs)
        return (total + 0.02 * width * weight.square().sum() / 2) / photos

    slow = [torch.zeros(6, width, requires_grad=True), torch.zeros(6, requires_grad=True)]
    optimizer = torch.optim.Adam(slow, 0.02)
    for _ in range(600):
        optimizer.zero_grad()
        loss(*slow).backward()
        optimizer.step()
    assert float(loss(*regress(Batch(features, states, objects), 3, 3, 0.02))) <= loss(*slow).item() + 2e-3


@pytest.mark.parametrize("kind", ["huge idle column", "every scale", "shared noise", "offset"])
def test_features_that_hold_the_same_signal_do_as_well(tmp_path, kind):
    dataset, features = toy_data(images=2500)
    rng = np.random.default_rng(0)
    shared = 30 * rng.normal(size=(2500, 1))
    changed = {
        "huge idle column": np.column_stack([features, 1e8 * rng.normal(size=2500)]),
        "every scale": features * 10 ** rng.uniform(-6, 6, 20),
        "shared noise": np.column_stack([features + shared, shared]),
        "offset": np.column_stack([features + shared, shared]) + 200,
    }[kind]
    dataset = dataset.with_splits(np.repeat(np.int8([0, 2]), [1000, 1500])[rng.permutation(2500)])
    plain, ours = (
        evaluate_photos(fit(write_cache(tmp_path / f"c{n}", dataset, values, "toy"), tmp_path / str(n)))
        for n, values in enumerate((features, changed))
    )
    assert ours.answers.accuracy().value > plain.answers.accuracy().value - 0.015 > 0.6


@pytest.mark.parametrize("member", ["linear", "logistic", "kernel"])
def test_narrowed_features_are_scored_as_the_wide_ones(member):
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(3, (60, 2), generator=generator)
    features = torch.randn(60, 200, generator=generator)
    features[:, :40] += labels.repeat(1, 20)
    wide = Examples.of(features - features.mean(0), labels, (3, 3))
    narrow = wide.narrowed()
    assert narrow.features.shape == (60, 60)
    scores = [learn_member(member, one[np.arange(40)], 0).scorer()(one.features[40:]) for one in (wide, narrow)]
    assert float((scores[0] - scores[1]).abs().max()) < 0.03 * float(scores[0].std())


def test_of_a_large_vocabulary_the_sample_has_the_commonest_labels(monkeypatch, tmp_path):
    monkeypatch.setattr("pairspace.fit.feature_choice.SAMPLE", 100)
    monkeypatch.setattr("pairspace.fit.feature_choice._SAMPLE_LABELS", 2)
    dataset, features = toy_data()
    is_common = (dataset.states >= 2) & (dataset.objects >= 1)
    rows = np.flatnonzero(is_common | (np.arange(len(dataset)) % 4 == 0))
    sample = sample_of(dataset, rows, 0)
    assert len(sample) == 100 and is_common[sample].all()
    np.testing.assert_array_equal(sample_of(dataset, rows[:100], 0), rows[:100])

    cache = write_cache(tmp_path / "cache", dataset, features, "toy")
    _, verdicts = choose_features(cache, sample, [Candidate("all", tuple(cache.shapes))], 0)
    assert verdicts[0].figures["accuracy"] > 0.7


@pytest.mark.parametrize("labels", ["one pair", "no objects", "no states"])
def test_a_sample_with_little_to_tell_apart_still_chooses(tmp_path, labels):
    dataset, features = toy_data()
    rows = dataset.rows("train")
    if labels == "one pair":
        rows = rows[(dataset.states[rows] == 1) & (dataset.objects[rows] == 1)]
    else:
        rows = rows[:100]
        kind = labels.removeprefix("no ")
        column = getattr(dataset, kind).copy()
        column[rows] = -1
        dataset = replace(dataset, **{kind: column})
    cache = write_cache(tmp_path / "cache", dataset, features, "toy")
    _, verdicts = choose_features(cache, rows, [Candidate("all", tuple(cache.shapes))], 0)
    assert np.isfinite([verdict.loss for verdict in verdicts]).all()


def test_a_channel_that_is_all_but_dead_is_not_blown_up():
    features = torch.randn(500, 5, generator=torch.Generator().manual_seed(0))
    features[:, 0] = 0
    features[0, 0] = 1e-7
    features[:, 1] *= 1e-7
    scale = Standardise(5).fit_in_place(features).scale
    assert scale[0] < 2000 and float(features[:, 1].std()) == pytest.approx(1, abs=0.01)


def test_the_sets_of_layers():
    names = ["1_colours", "1_stage1.cov", "1_stage4.cov", "1_stage2", "1_stage3", "1_stage4", "2_stage6", "2_stage12"]
    assert layer_sets(dict.fromkeys(names, (8,))) == {
        "all layers": names,
        "later layers": ["1_stage3", "1_stage4", "2_stage12"],
        "last layer": ["1_colours", "1_stage4", "2_stage12"],
    }
    assert list(layer_sets({"features": (8,)})) == ["all layers"]


def test_the_best_recipe_leaves_out_layers_that_only_blur(tmp_path):
    from pairspace.features import join_caches

    dataset, features = toy_data()
    noise = np.random.default_rng(0).normal(size=(600, 400)).astype(np.float32)
    parts = [write_cache(tmp_path / name, dataset, values, name) for name, values in (("n", noise), ("f", features))]
    cache = join_caches(parts, tmp_path / "both")
    sets = {"all layers": ["1_features", "2_features"], "noise": ["1_features"], "signal": ["2_features"]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pairspace.train.layer_choice.layer_sets", lambda _: sets)
        assert train(cache, tmp_path / "a", recipe="best", **SMALL).settings.layers == ("2_features",)
        assert len(train(cache, tmp_path / "b", recipe="best", layers="all", **SMALL).settings.layers) == 2


@pytest.mark.slow
def test_two_backbones_are_compared_and_no_photo_is_read_twice(shapes, read, tmp_path):
    old = all_training(shapes.subset(np.arange(0, len(shapes), 2)))
    run = fit(old, tmp_path / "run", size=32, device="cpu")
    trials = run.record.fit["features"]
    assert len(run.spec.parts) == 2 and len(trials) == 10 and len(read) == 2 * len(old)
    assert min(trials, key=lambda trial: trial["loss"])["name"].startswith(run.backbone + ",")
    assert sorted(path.name for path in run.path.iterdir() if "cache" in path.name) == [".cache.lock", "cache"]

    pool = tmp_path / "pool"
    pool.mkdir()
    for image in shapes.images:
        shutil.copy(shapes.root / image, pool / image.replace("/", "-"))
    read.clear()
    printed = cli("suggest", run.path, pool, "--count", 500, "--json", "--device", "cpu")
    suggested = [photo["image"] for photo in json.loads(printed.stdout)]
    assert sorted(suggested) == sorted(str(pool / image.replace("/", "-")) for image in shapes.images[1::2])

    read.clear()
    new = fit(all_training(shapes), tmp_path / "run", size=32, device="cpu", overwrite=True)
    assert len(suggest(fit(old, tmp_path / "other", size=32, device="cpu"), pool, 5, device="cpu")) == 5
    (kept,) = (tmp_path / "home/unlabelled").glob("*.zarr")
    from_cache = Predictor(new, device="cpu")(kept, topk=1)
    assert not read and verify(new.path) == []
    from_files = Predictor(new, device="cpu")(pool, topk=1)
    assert [photo.image for photo in from_cache] == [photo.image for photo in from_files]
    assert np.allclose(
        *([photo.pairs[0].probability for photo in named] for named in (from_cache, from_files)), atol=0.05
    )

    (new.path / "cache/1_stage4/c/0/0").unlink()
    fit(all_training(shapes), new.path, size=32, device="cpu")
    assert verify(new.path) == []
    tuned = finetune(shapes, tmp_path / "tuned", start=new.path, epochs=1, strength="gentle", device="cpu")
    assert tuned.spec.backbone.removesuffix(", fine-tuned") in new.backbone


@pytest.mark.slow
def test_of_many_photos_a_sample_chooses_the_backbones_once(shapes, read, monkeypatch, tmp_path):
    for module in (source, fit_module):
        monkeypatch.setattr(module, "LARGE_SET", 50)
    monkeypatch.setattr("pairspace.fit.feature_choice.SAMPLE", 40)
    run = fit(all_training(shapes), tmp_path / "run", size=32, device="cpu")
    chosen = run.record.fit["sampled"]["backbones"]
    assert [part.backbone for part in run.spec.sources] == chosen
    assert len(read) == 2 * 40 + len(chosen) * (len(shapes) - 40)
    assert not any(layer.endswith(".cov") for layer in open_cache(run.path / "cache").shapes)
    read.clear()
    fit(all_training(shapes), tmp_path / "run", size=32, device="cpu", overwrite=True, seed=1)
    assert not read


@pytest.mark.slow
@pytest.mark.parametrize("wins", [True, False])
def test_the_best_recipe_keeps_fine_tuning_only_if_it_wins(drawn, tiny_backbone, monkeypatch, tmp_path, wins):
    from pairspace.fit import tuning

    def judged(cache, rows, candidates, seed, folds):
        return choose(cache, rows, candidates[1:] if wins else candidates[:1], seed, folds)

    choose = tuning.choose_features
    monkeypatch.setattr(tuning, "choose_features", judged)
    dataset = read_dataset(drawn)
    run = fit(dataset, tmp_path / "run", recipe="best", size=32, device="cpu", **tiny_backbone)
    assert run.record.fit["tuning"]["features"] and run.record.fit["tuning"]["kept"] == wins
    assert ("fine-tuned" in run.backbone) == wins and run.record.fit["folds"] == (1 if wins else 5)
    assert not list(run.path.glob("pairspace-trial*")) and verify(run.path) == []

    moved = open_run(shutil.move(run.path, tmp_path / "moved"))
    on_cache = evaluate_photos(moved, device="cpu").answers
    from_files = evaluate_photos(moved, dataset, "test", device="cpu").answers
    assert (on_cache.named == from_files.named).mean() > 0.95 and on_cache.accuracy("state").value > 0.3
    assert (
        "already holds"
        in cli(
            "fit",
            drawn,
            "--out",
            moved.path,
            "--size",
            32,
            "--backbone",
            tiny_backbone["backbone"],
            "--weights",
            tiny_backbone["weights"],
        ).stderr
    )
