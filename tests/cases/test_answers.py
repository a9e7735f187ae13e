"""What `predict` and its kin say of new photos: every file has a row, and probabilities mean what they say."""

import csv
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.fit import fit
from pairspace.heads import HEADS
from pairspace.runs import Estimate, Predictor, evaluate_photos, evaluate_run, predict
from pairspace.runtime.seeding import random_states
from pairspace.train import train
from tests.cases.small_set import imported, rows_of, words, write_table
from tests.helpers import cli

SETTINGS = {"widths": 16, "depth": 2, "epochs": 6, "lr": 1e-2, "batch_size": 32, "precision": "float32"}


@pytest.fixture(scope="module")
def run(drawn_cache, tmp_path_factory):
    return train(drawn_cache, tmp_path_factory.mktemp("answers") / "run", **SETTINGS)


@pytest.fixture(scope="module")
def photos(drawn_cache):
    dataset = drawn_cache.dataset
    return [dataset.root / dataset.images[row] for row in dataset.rows("test")]


@pytest.fixture
def cut(photos):
    Path("cut.png").write_bytes(photos[0].read_bytes()[:100])
    return Path("cut.png")


def test_an_unreadable_photo_has_a_row_and_costs_the_others_nothing(run, photos, cut):
    given = [photos[0], cut, photos[1], "gone.png"]
    whole = json.loads(cli("predict", run.path, *photos[:2], "--json").stdout)
    printed = json.loads(cli("predict", run.path, *given, "--json", fails=True).stdout)
    assert [row["image"] for row in printed] == list(map(str, given))
    for found, wanted in zip(printed[::2], whole, strict=True):
        assert found["pairs"][0] == pytest.approx(wanted["pairs"][0], abs=1e-3)
    assert not printed[1]["pairs"] and printed[1]["unsure"] and "missing" in printed[3]["reason"]

    bad, good = csv.DictReader(
        cli("predict", run.path, cut, photos[0], "--csv", "--topk", 1, fails=True).stdout.splitlines()
    )
    assert (bad["state"], good["state"]) == ("", whole[0]["pairs"][0]["state"]) and "cannot be read" in bad["reason"]
    assert "cannot be read" in cli("predict", run.path, cut, fails=True).stdout
    assert len(json.loads(cli("predict", run.path, *given, "--json", "--skip-unreadable").stdout)) == 2
    with pytest.raises(PairspaceError, match=r"cut\.png") as raised:
        predict(run, given)
    assert [result.image for result in raised.value.results] == list(map(str, given))


@pytest.mark.parametrize("other_columns", [{}, {"state": "", "note": "a, b"}])
def test_a_table_stands_for_its_photos(run, photos, other_columns):
    Path("new").mkdir()
    names = [Path(shutil.copy(photo, f"new/{number}.png")).name for number, photo in enumerate(photos[:3])]
    write_table("new/list.csv", [{"image": name, **other_columns} for name in names])
    from_table = predict(run, "new/list.csv")
    assert [Path(each.image).name for each in from_table] == names
    assert [each.pairs for each in from_table] == [each.pairs for each in predict(run, photos[:3])]
    write_table("prices.csv", [{"item": "cup", "price": 3}])
    assert "no header with the columns image" in words(cli("predict", run.path, "prices.csv", fails=True).stderr)


def test_neighbors_takes_a_run_for_its_cache(drawn_cache, photos, cut):
    pytest.importorskip("faiss")
    model = fit(drawn_cache, "model")
    wanted = json.loads(cli("neighbors", drawn_cache.path, photos[0], "--json").stdout)
    assert json.loads(cli("neighbors", model.path, photos[0], "--json").stdout) == wanted
    bad, good = csv.DictReader(
        cli("neighbors", model.path, cut, photos[0], "--csv", "--topk", 1, fails=True).stdout.splitlines()
    )
    assert bad["error"] and good["neighbor"] == wanted[0]["neighbors"][0]["neighbor"]


def test_the_first_pair_is_the_likeliest_unless_validations_bias_is_asked_for(run, photos, drawn_cache):
    features = torch.from_numpy(drawn_cache.features(run.settings.layers, drawn_cache.dataset.rows("test")))
    with torch.no_grad():
        states, objects = run.head()(features)
    likeliest = (states.argmax(1) * objects.shape[1] + objects.argmax(1)).tolist()
    biased = evaluate_run(run).predicted_pairs().tolist()
    assert biased != likeliest
    for flags, wanted in (([], likeliest), (["--bias", "validation"], biased)):
        answers = evaluate_photos(run, split="test", bias=flags[-1] if flags else None).answers
        assert np.ravel_multi_index(answers.named.T, run.vocabulary.shape).tolist() == wanted
        printed = cli("evaluate", run.path, "--photos", drawn_cache.path, "--split", "test", "--json", *flags)
        assert json.loads(printed.stdout)["accuracy"] == answers.accuracy().value
    assert (
        "Give a finite number, or validation" in cli("predict", run.path, photos[0], "--bias", "x", fails=True).stderr
    )


@pytest.mark.parametrize("choices", [{}, {"bias": 0.5}, {"world": "seen"}])
def test_a_label_is_as_probable_as_its_pairs_together(run, photos, choices):
    for prediction in predict(run, photos[::10], run.seen.size, **choices):
        first = prediction.pairs[0]
        of_state = sum(guess.probability for guess in prediction.pairs if guess.state == first.state)
        of_object = sum(guess.probability for guess in prediction.pairs if guess.object == first.object)
        assert (first.state_probability, first.object_probability) == pytest.approx((of_state, of_object), abs=1e-4)


def test_a_pair_that_is_likelier_wrong_than_right_is_unsure():
    rows = rows_of(5)
    imported(rows, features=np.random.default_rng(0).normal(size=(len(rows), 16)))
    model = fit("c.zarr", "model")
    tested = evaluate_photos(model)
    assert tested.answers.probabilities.max() < 0.5 and tested.unsure.all()
    assert "100.0% of the photos were" in Path("model/report/report.md").read_text("utf-8")


def test_the_headline_stands_beside_the_commonest_label_and_the_mean_over_labels():
    rows = [
        {"image": f"{number}.png", "state": "wet" if number % 20 else "dry", "object": "cup", "split": "train"}
        for number in range(400)
    ]
    rows[1]["split"] = "val"
    imported(rows, features=np.random.default_rng(0).normal(size=(len(rows), 4)))
    printed = cli("fit", "c.zarr", "--out", "model").stdout
    figures = Estimate("model").as_dict()
    by_state = [state["accuracy"] for state in figures["per_state"]]
    assert figures["commonest_accuracy"] == figures["commonest_state_accuracy"] == 0.95
    assert figures["balanced_accuracy"] == pytest.approx(np.mean(by_state)) and np.mean(by_state) < 0.6
    assert f"{100 * np.mean(by_state):.1f} 95.0" in words(printed)


def test_prediction_leaves_the_random_generators_alone(run, photos):
    predictor = Predictor(run)
    wanted = predictor(photos[0])
    before = random_states()
    with mock.patch.object(random, "seed") as seed, ThreadPoolExecutor(4) as pool:
        assert all(found == wanted for found in pool.map(predictor, photos[:1] * 24))
    assert not seed.called
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda photo: predict(run, photo), photos[:4]))
    assert random_states() == before


class Jittery(HEADS["kgsp"]):
    def probabilities(self, features):
        return super().probabilities(features + torch.randn_like(features))


def test_a_head_that_draws_as_it_scores_is_repeatable_on_threads(drawn_cache, photos, monkeypatch):
    monkeypatch.setitem(HEADS, "jittery", Jittery)
    predictor = Predictor(train(drawn_cache, "run", **SETTINGS | {"head": "jittery", "epochs": 1}))
    wanted = predictor(photos[0])
    before = random_states()
    with ThreadPoolExecutor(4) as pool:
        assert all(found == wanted for found in pool.map(predictor, photos[:1] * 24))
    assert random_states() == before
