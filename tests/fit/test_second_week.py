"""Promised accuracy, old against new, what to label next, and why. All photos and features here are synthetic."""

import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.fit import fit
from pairspace.fit.suggest import most_informative
from pairspace.report import explain, writer
from pairspace.runs import Estimate, Predictor, evaluate_photos
from pairspace.runs.classifier import Classifier
from pairspace.runs.heat import CELLS, heat_maps
from pairspace.train import train
from tests.helpers import SMALL, cli, flags, toy_data


@pytest.fixture(scope="module", autouse=True)
def no_drawing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_render", lambda *_: b"")
        yield


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """A cache with 1,500 training photos and 6,000 test photos, of which about two thirds can be named."""
    dataset, features = toy_data(images=7500)
    rng = np.random.default_rng(1)
    dataset = dataset.with_splits(np.repeat(np.int8([0, 2]), [1500, 6000])[rng.permutation(7500)])
    features = features + 2 * rng.normal(size=features.shape).astype(np.float32)
    return write_cache(tmp_path_factory.mktemp("noisy") / "cache", dataset, features, "toy")


@pytest.fixture(scope="module")
def run(noisy):
    return fit(noisy, noisy.path.parent / "run")


def rows_of(file):
    with file.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


@pytest.mark.parametrize("promise", [0.8, 0.9])
def test_a_promised_accuracy_holds_on_new_photos(run, promise):
    tested = json.loads(cli("evaluate", run.path, "--min-accuracy", promise, "--json").stdout)
    assert tested["accuracy"] < promise - 0.05
    assert promise - 0.02 <= tested["accuracy_when_sure"] < promise + 0.1
    features = torch.from_numpy(run.cache().features(run.settings.layers, run.cache().dataset.rows("test")))
    named = Classifier(run, min_accuracy=promise).top_pairs(features, 1)
    assert sum(map(bool, named.reasons)) == tested["unsure_images"]


def test_a_trained_run_promises_by_its_validation_photos(tmp_path):
    cache = write_cache(tmp_path / "cache", *toy_data(images=3000), "toy")
    tested = evaluate_photos(train(cache, tmp_path / "run", **SMALL), min_accuracy=0.9).as_dict()
    assert tested["accuracy"] < 0.85 < 0.88 <= tested["accuracy_when_sure"]


@pytest.mark.parametrize(
    ("choices", "problem"),
    [
        ({"min_accuracy": 0.999}, "cannot promise an accuracy of 0.999"),
        ({"min_accuracy": 95}, "between 0 and 1"),
        ({"min_accuracy": 0.8, "bias": 2}, "no mask or bias"),
    ],
)
def test_a_promise_that_cannot_be_kept_is_refused(run, choices, problem):
    with pytest.raises(PairspaceError, match=problem):
        evaluate_photos(run, **choices)


def test_the_report_has_precision_a_confusion_matrix_and_a_learning_curve(run):
    answers = Estimate(run).answers
    matrix = answers.confusions("state", np.arange(4))
    assert matrix[1, 2] == np.sum((answers.labels[:, 0] == 1) & (answers.named[:, 0] == 2)) > 0
    for row in rows_of(run.path / "report/tables/states.csv"):
        label = run.vocabulary.states.index(row["State"])
        assert float(row["Recall"]) == pytest.approx(100 * matrix[label, label] / matrix[label].sum())
        assert float(row["Precision"]) == pytest.approx(100 * matrix[label, label] / matrix[:, label].sum())
    first, *_, last = Estimate(run).as_dict()["learning_curve"]
    assert first["learnt_images"] < 200 and last["learnt_images"] == 1200
    assert first["accuracy"] < last["accuracy"] == answers.accuracy().value
    assert {"coverage.png", "confusion-states.png", "learning.png"} <= {file.name for file in run.path.glob("*/*/*")}


def test_old_and_new_are_compared_on_photos_that_neither_learnt_from(run, noisy, tmp_path):
    dataset = noisy.dataset
    few = np.union1d(dataset.rows("train")[:60], dataset.rows("test")[:30])  # it learns from some of the test photos
    subset = dataset.subset(few)
    old_cache = write_cache(tmp_path / "c", subset.with_splits(0 * subset.splits), noisy.features(rows=few), "toy")
    old = fit(old_cache, tmp_path / "old")
    printed = cli("report", old.path, run.path, "--out", tmp_path / "r").stdout
    assert "trained on 30 of these" in " ".join(printed.split()) and "new model is better" in printed

    before, after = (evaluate_photos(one, noisy, "test").answers for one in (old, run))
    hits = [before.hits("pair"), after.hits("pair")[np.isin(after.rows, before.rows)]]
    pair = rows_of(tmp_path / "r/tables/change.csv")[0]
    assert float(pair["Change"]) == pytest.approx(100 * (hits[1].mean() - hits[0].mean()))
    assert float(pair["Change low"]) < float(pair["Change"]) < float(pair["Change high"]) < float(pair["Change"]) + 2
    changed = rows_of(tmp_path / "r/tables/changed.csv")
    assert sum(row["Outcome"] == "now wrong" for row in changed) == int(pair["Now wrong"]) == np.sum(hits[0] > hits[1])

    cli("report", run.path, old.path, "--out", tmp_path / "back")
    assert rows_of(tmp_path / "back/tables/worse-states.csv")
    assert "none is left to compare" in cli("report", old.path, old.path, "--out", tmp_path / "x", fails=True).stderr


def test_suggestions_cover_what_is_unexplored_and_pass_over_odd_photos():
    generator = torch.Generator().manual_seed(0)
    centres = 3 * torch.eye(12)
    labelled = torch.cat([centres[:1], -centres[:1]]).repeat(10, 1)
    kinds = torch.tensor([0] * 20 + [1] * 20 + [2] * 20 + [3])  # known, two new clusters, and one odd photo
    candidates = centres[kinds] + 0.1 * torch.randn(61, 12, generator=generator)
    assert sorted(kinds[most_informative(candidates, labelled, np.ones(61), 2)].tolist()) == [1, 2]
    assert kinds[most_informative(candidates, labelled, np.where(kinds == 2, 1, 0.1), 1)].tolist() == [2]
    assert len(set(most_informative(candidates, labelled[:0], np.ones(61), 99))) == 61


def draw(colour, shape, left, top):
    photo = Image.new("RGB", (112, 112), "white")
    getattr(ImageDraw.Draw(photo), shape)((left, top, left + 34, top + 34), fill=colour)
    return photo


@pytest.mark.slow
def test_the_heat_falls_on_the_shape(resnet, tmp_path):
    rng = np.random.default_rng(0)
    for colour in ("red", "blue", "green"):
        for shape in ("ellipse", "rectangle"):
            (folder := tmp_path / "photos" / colour / shape).mkdir(parents=True)
            for number in range(12):
                draw(colour, shape, *rng.integers(4, 74, 2)).save(folder / f"{rng.integers(10**6)}-{number}.png")
    backbone = {"backbone": resnet.architecture, "weights": resnet.weights_file}
    run = fit(tmp_path / "photos", tmp_path / "run", pattern="{state}/{object}", size=112, recipe="quick", **backbone)
    predictor = Predictor(run)
    for left, top in ((8, 8), (70, 10), (40, 68)):
        photo = draw("red", "ellipse", left, top)
        for heat in heat_maps(predictor, photo, run.vocabulary.states.index("red"), 0):
            row, column = (np.array(np.unravel_index(heat.argmax(), heat.shape)) + 0.5) * 112 / CELLS
            assert left - 8 <= column <= left + 42 and top - 8 <= row <= top + 42

    photo.save(tmp_path / "<new>.png")
    cli("predict", run.path, tmp_path / "<new>.png", *flags(explain=tmp_path / "why"))
    page = (tmp_path / "why/report.html").read_text("utf-8")
    assert "Why red" in page and "Why ellipse" in page
    assert page.split("Its nearest training photos")[1].count("\nred ") == 3
    assert "<new>" not in page
    with pytest.raises(PairspaceError, match="at most 200 photos"):
        explain(predictor, [photo] * 201, tmp_path / "many")
