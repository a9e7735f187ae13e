"""One figure for a run, a tuned cutoff, leaks in files of scores, and backbones that runs share. All synthetic."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.extract import extract
from pairspace.features import open_cache, write_cache
from pairspace.fit import fit
from pairspace.heads import HEADS
from pairspace.heads.kgsp import KGSP
from pairspace.report import evaluate_file, write_report
from pairspace.runs import evaluate_run, predict, verify
from pairspace.train import finetune, sweep, train
from tests.cases.small_set import features_of, imported, rows_of, write_photos, write_table
from tests.helpers import SMALL, cli, toy_data, train_until_interrupted, write_vectors

HEAD = {"epochs": 3, "widths": 8, "precision": "float32", "device": "cpu"}
TUNING = HEAD | {"epochs": 1, "size": 32, "warm_start": False, "standardise": False}


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    monkeypatch.setattr("pairspace.report.writer._render", lambda *_: b"")


@pytest.mark.parametrize(("recipe", "curve"), [("default", "exact"), ("paper", "published")])
def test_a_run_is_chosen_by_the_validation_auc_that_is_shown(cache, recipe, curve):
    swept = sweep(cache, "s", {"seed": [0]}, recipe=recipe, **SMALL)
    (run,) = swept.runs
    result = evaluate_run(run, "val").result
    assert abs(result.exact.auc - result.published.auc) > 1e-4
    wanted = getattr(result, curve).auc
    assert max(entry["auc"] for entry in run.history) == pytest.approx(wanted)
    assert swept.table()["val_auc"][0] == pytest.approx(wanted)
    assert write_report(swept).headline[0].rows[0]["AUC"].mean == pytest.approx(100 * wanted)
    assert ("published" in cli("evaluate", run.path, "--split", "val").stdout) == (curve == "published")
    record = json.loads(cli("evaluate", run.path, "--split", "val", "--json").stdout)
    assert (record["auc"], record["exact"]["auc"]) == (result.published.auc, result.exact.auc)


def test_folds_show_the_exact_figures(cache):
    swept = sweep(cache, "s", {"seed": [0]}, folds=2, **SMALL | {"epochs": 1})
    table = write_report(swept).headline[0]
    exact = [evaluate_run(run, "val").result.exact.auc for run in swept.runs]
    assert "Exact curve" in table.caption
    assert table.rows[0]["AUC"].mean == pytest.approx(100 * np.mean(exact))


def test_work_that_began_with_the_published_figures_goes_on_with_them(cache, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("pairspace.train.plan.is_benchmark", lambda _: True)
        whole = train(cache, "whole", **SMALL)
        train_until_interrupted(2, cache, "resumed", **SMALL)
        sweep(cache, "s", {"seed": [0]}, **SMALL)
    assert train(cache, "resumed", **SMALL).history == whole.history
    assert train("whole/run.json", "again").history == whole.history
    assert [run.record.exact for run in sweep(cache, "s", {"seed": [1, 0]}, **SMALL).runs] == [False, False]


def test_halving_compares_only_settings_of_one_length(cache):
    settings = {name: value for name, value in SMALL.items() if name not in ("epochs", "lr")}
    halved = sweep(cache, "s", {"epochs": [2, 12], "lr": [1e-7, 1e-2]}, halving=True, **settings)
    assert [(run.settings.epochs, run.settings.lr) for run in halved.runs] == [(2, 1e-2), (12, 1e-2)]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_cutoff_that_suits_one_unseen_pair_is_not_kept(recipe):
    imported(rows_of(5))
    vectors = write_vectors(Path("vectors.txt"), open_cache("c.zarr").dataset.vocabulary)
    grid = {"seed": [1, 2, 3, 4]}
    settings = HEAD | {"head": "compcos", "vectors": vectors, "epochs": 60, "lr": 3e-3, "widths": 32, "embedding": 32}
    for run in sweep("c.zarr", "s", grid, recipe=recipe, **settings).runs:
        evaluation = evaluate_run(run)
        assert "no mask" in evaluation.conditions.caption()
        assert evaluation.figures()["best_unseen"] > 0


class Masking(KGSP):
    """It names a state that no photo has, until validation tells it to rule that out."""

    def __init__(self, task, settings):
        super().__init__(task, settings)
        self.allowed = torch.nn.Buffer(torch.ones(task.states))

    def probabilities(self, features):
        states, objects = super().probabilities(features)
        states = states.clone()
        states[:, 0] = 1
        return states * self.allowed, objects

    def own_mask(self):
        return None if self.allowed.all() else "its own"

    def choose_on_validation(self, validate):
        self.allowed[0] = 0
        validate()


def test_a_mask_that_clearly_gains_is_kept(monkeypatch):
    dataset, features = toy_data(states=tuple("abcdef"), objects=tuple("uvwxyz"), images=1500)
    splits = np.where(dataset.states == 0, 0, dataset.splits).astype(np.int8)
    is_listed = (splits != 0) | dataset.seen[dataset.states, dataset.objects]
    rows = np.flatnonzero(is_listed)
    dataset = replace(
        dataset,
        images=tuple(dataset.images[row] for row in rows),
        states=dataset.states[rows],
        objects=dataset.objects[rows],
        splits=splits[rows],
    )
    monkeypatch.setitem(HEADS, "masking", Masking)
    run = train(write_cache(Path("c"), dataset, features[rows], "toy"), "r", head="masking", **SMALL)
    assert "mask its own" in evaluate_run(run).conditions.caption()


@pytest.mark.parametrize("kind", ["file", "cached file", "features", "group"])
def test_a_file_of_scores_is_not_scored_on_copies_of_training_photos(kind, tiny_backbone):
    rows = rows_of()
    training = [number for number, row in enumerate(rows) if row["split"] == "train"]
    test = [number for number, row in enumerate(rows) if row["split"] == "test"]
    copies = dict(zip(test[:5], training, strict=False))
    features = features_of(rows)
    write_photos(rows)
    for number, row in enumerate(rows):
        original = copies.get(number, number)
        features[number] = features[original]
        if kind == "group":
            row["group"] = f"g{original}"
        elif original != number:
            shutil.copy(rows[original]["image"], row["image"])
    write_table(data := "t.csv", rows)
    if kind == "features":
        imported(rows, data := "c.zarr", features)
    elif kind == "cached file":
        extract("t.csv", data := "c.zarr", size=32, device="cpu", **tiny_backbone)
    imported(rows, "labels.zarr")
    truth = open_cache("labels.zarr").dataset
    named = truth.true_pairs("test")
    named[5:15] = 3  # the copies are right, and so are the last rows
    np.savez("s.npz", scores=np.eye(12)[named], states=truth.labels("test")[0], objects=truth.labels("test")[1])

    record = json.loads(cli("evaluate", "s.npz", "--data", data, "--json").stdout)
    is_right = (named == truth.true_pairs("test"))[5:]
    is_seen = truth.seen.take(truth.true_pairs("test"))[5:]
    assert (record["leaked_images"], record["seen_images"]) == (5, is_seen.sum())
    assert record["exact"]["best_seen"] == pytest.approx(is_right[is_seen].mean())
    assert evaluate_file("s.npz", data, allow_leaks=True).outcomes.is_seen.size == len(test)
    report = write_report([], "out", scores=[("Theirs", data, "s.npz")])
    assert "5 leaked photos left out" in report.headline[0].caption


def test_folds_do_not_judge_the_balance(cache):
    with pytest.raises(PairspaceError, match="cannot judge --balance"):
        sweep(cache, "s", {"balance": [0, 0.5]}, folds=2, **SMALL)


def test_an_edited_head_with_no_probe_is_refused(cache, monkeypatch):
    monkeypatch.setattr("pairspace.train.learner.can_probe", lambda _: False)
    monkeypatch.setitem(HEADS, "masking", Masking)
    run = train(cache, "r", head="masking", **SMALL)
    evaluate_run(run.path)
    monkeypatch.setattr(Masking, "probabilities", lambda self, features: KGSP.probabilities(self, -features))
    with pytest.raises(PairspaceError, match="has changed since"):
        evaluate_run(run.path)


@pytest.fixture
def tuned(tiny_backbone):
    rows = rows_of()
    write_photos(rows)
    write_table("t.csv", rows)
    write_table("swapped.csv", [row | {"split": rows[number ^ 7]["split"]} for number, row in enumerate(rows)])
    return finetune("t.csv", "tuned", **TUNING, **tiny_backbone)


@pytest.mark.parametrize("can_link", [True, False])
def test_runs_outlive_the_fine_tuned_run_that_they_were_trained_on(tuned, tiny_backbone, can_link, monkeypatch):
    def refuse(*_):
        raise OSError

    if not can_link:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    extract("t.csv", "frozen.zarr", size=32, device="cpu", **tiny_backbone)
    cli("join", "frozen.zarr", "tuned/cache", "--out", "joined.zarr")
    runs = [train(cache, f"r{number}", **HEAD).path for number, cache in enumerate(["tuned/cache", "joined.zarr"])]
    answers = [predict(run, "0.png") for run in runs]
    finetune("t.csv", "tuned", overwrite=True, seed=1, **TUNING, **tiny_backbone)
    assert [predict(run, "0.png") for run in runs] == answers
    shutil.rmtree("tuned")
    assert [predict(run, "0.png") for run in runs] == answers
    assert verify("r0") == []

    train("joined.zarr", "r1", overwrite=True, seed=1, allow_leaks=True, **HEAD)
    predict("r1", "0.png")
    train("frozen.zarr", "r0", overwrite=True, **HEAD)
    assert not list(Path("r0").glob("backbone*"))


def test_a_backbone_that_is_copied_away_knows_its_photos(tuned):
    shutil.copy(tuned.own_backbone, "copy.safetensors")
    shutil.rmtree("tuned")
    for table in ("t", "swapped"):
        extract(f"{table}.csv", table, backbone="copy.safetensors", size=32, device="cpu")
    assert evaluate_run(train("t", "r", **HEAD)).leaked == 0
    with pytest.raises(PairspaceError, match="was trained on"):
        train("swapped", "leaky", **HEAD)
    with pytest.raises(PairspaceError, match="was fine-tuned on"):
        fit("t", "model")
    Path("copy.safetensors").unlink()
    with pytest.raises(PairspaceError, match="no longer known"):
        train("swapped", "leaky", **HEAD)


def test_the_cache_that_a_replaced_run_leaves_still_trains(tuned, tiny_backbone):
    extract("t.csv", "frozen.zarr", size=32, device="cpu", **tiny_backbone)
    train("frozen.zarr", "tuned", overwrite=True, **HEAD)
    assert evaluate_run(train("tuned/cache", "r", **HEAD)).leaked == 0
