"""Searching by cosine, and what is built on it."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.features.duplicates import nearest_rows
from pairspace.report import check
from pairspace.runs import evaluate_run
from pairspace.runtime.nearest import Index
from pairspace.train import train
from tests.helpers import SMALL, cli, toy_data


def cosines(queries, features):
    unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (queries, features)]
    return unit[0] @ unit[1].T


@pytest.mark.parametrize("scale", [1, 1e30, 1e-30])
def test_nearest_rows_match_the_highest_of_every_cosine(scale, monkeypatch):
    monkeypatch.setattr("pairspace.features.duplicates._BLOCK", 64)
    queries, among = np.split(toy_data()[1], [150])
    found, rows = nearest_rows(queries * np.float32(scale), among * np.float32(scale))
    assert (rows == cosines(queries, among).argmax(axis=1)).all()
    np.testing.assert_allclose(found, cosines(queries, among).max(axis=1), atol=1e-5)


def test_the_first_of_equal_rows_is_nearest_and_zeros_are_near_nothing(monkeypatch):
    monkeypatch.setattr("pairspace.features.duplicates._BLOCK", 2)
    found, rows = nearest_rows(np.array([[2.0, 0], [0, 0]]), np.array([[0.0, 1], [1, 0], [3, 0]]))
    assert (found.tolist(), rows.tolist()) == ([1, 0], [1, 0])


def test_search_matches_sorting_every_cosine():
    features = toy_data()[1]
    found, rows = Index(features[:50]).search(features[50:], 99)
    np.testing.assert_allclose(found, -np.sort(-cosines(features[50:], features[:50])), atol=1e-5)
    assert (rows[:, 0] == cosines(features[50:], features[:50]).argmax(axis=1)).all()


def test_the_gpu_index_is_used_when_faiss_has_one(monkeypatch):
    import faiss

    monkeypatch.setattr(faiss, "get_num_gpus", lambda: 1)
    monkeypatch.setattr(faiss, "StandardGpuResources", object, raising=False)
    monkeypatch.setattr(
        faiss, "index_cpu_to_gpu", lambda *_: SimpleNamespace(search=lambda *_: "on the GPU"), raising=False
    )
    assert Index(np.eye(3), torch.device("cuda:0")).search(np.eye(3), 1) == "on the GPU"


@pytest.mark.parametrize("partial", [None, "half"])
def test_the_knn_head_votes_without_training(cache, tmp_path, partial):
    run = train(cache, tmp_path, head="knn", neighbors=1 if partial is None else 9, partial=partial, standardise=False)
    evaluation, dataset = evaluate_run(run.path), cache.dataset
    assert len(run.history) == 1
    assert evaluation.ranking.object_accuracy > 0.6
    if partial is None:
        nearest = cosines(*(cache.features(rows=dataset.rows(split)) for split in ("test", "train"))).argmax(axis=1)
        assert (evaluation.predictions.scores("test", "open")[0].argmax(axis=1) == dataset.states[nearest]).all()


def test_a_leaked_path_stops_training_unless_allowed(tmp_path):
    dataset, features = toy_data()
    cache = write_cache(tmp_path / "c", replace(dataset, images=(*dataset.images[:-1], "0.jpg")), features, "toy")
    with pytest.raises(PairspaceError, match=r"0\.jpg \(train\) = 0\.jpg \(test\).*--allow-leaks"):
        train(cache, tmp_path / "r", **SMALL)
    assert "Problem: Photos that stand in two splits" in cli("check", cache.path, fails=True).stdout
    assert train(cache, tmp_path / "r", **SMALL, allow_leaks=True).settings.allow_leaks
    assert evaluate_run(tmp_path / "r").leaked == 1


def test_check_finds_gaps_and_near_duplicates_without_faiss(cache, tmp_path, monkeypatch):
    clean = check(cache)
    assert (clean.errors, clean.warnings) == ([], [])
    assert [row["Photos"] for row in clean.tables[0].rows] == [360, 120, 120]
    dataset, features = toy_data()
    features[599] = 2 * features[598 - 120] + 0.01
    kept = np.flatnonzero((dataset.splits > 0) | (dataset.states != 2))
    gappy = write_cache(tmp_path / "c", dataset.subset(kept), features[kept], "toy")
    absent, unphotographed, near = check(gappy, near=0.98).warnings
    assert absent == "States absent from training: 1: old."
    assert unphotographed == "Seen pairs with no training photo: 2: old apple, old dog."
    assert "1 of 240, such as 599.jpg (test) ≈ 478.jpg (val)" in near
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert check(gappy, near=0.98).warnings[-1] == near
    features[599] = features[478] + 0.01
    assert "599.jpg (test) ≈ 478.jpg (val)" in check(write_cache(tmp_path / "d", dataset, features, "toy")).warnings[-1]
