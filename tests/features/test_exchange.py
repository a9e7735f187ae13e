import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data import write_photo_table
from pairspace.features import export_features, import_features, open_cache, write_cache
from pairspace.report import check
from pairspace.runtime.nearest import Index
from pairspace.train import evaluate_run, predict, train
from tests.helpers import SMALL, cli, toy_data


def test_export_then_import_by_name(cache, tmp_path):
    dataset, features = toy_data()
    export_features(cache, tmp_path / "f.npz")
    with np.load(tmp_path / "f.npz", allow_pickle=False) as arrays:
        assert arrays["state_name"][arrays["state"][9]] == dataset.vocabulary.states[dataset.states[9]]
    torch.save({"features": torch.from_numpy(features), "files": list(dataset.images)}, tmp_path / "f.t7")
    rows = np.random.default_rng(0).permutation(600)[:500]
    for name in ("f.npz", "f.t7"):
        assert (
            import_features(tmp_path / name, dataset.subset(rows), tmp_path / f"{name}.zarr").features()
            == features[rows]
        ).all()
    with pytest.raises(PairspaceError, match=r"no features for 1 images: new\.jpg"):
        import_features(tmp_path / "f.t7", replace(dataset, images=("new.jpg", *dataset.images[1:])), tmp_path / "c")


def test_a_npy_follows_its_table(tmp_path):
    dataset, features = toy_data()
    write_photo_table(dataset, tmp_path / "t.csv")
    np.save(tmp_path / "f.npy", features.astype(float))
    cli("import", tmp_path / "f.npy", tmp_path / "t.csv", "--out", tmp_path / "c", "--backbone", "mine")
    cache = open_cache(tmp_path / "c")
    assert (cache.features() == features).all()
    assert (cache.backbone, cache.dataset.states.tolist()) == ("mine", dataset.states.tolist())
    with pytest.raises(PairspaceError, match="made elsewhere"):
        predict(train(cache, tmp_path / "r", **SMALL), "x.jpg")
    np.save(tmp_path / "f.npy", features[1:])
    assert (
        "600 images"
        in cli("import", tmp_path / "f.npy", tmp_path / "t.csv", "--out", tmp_path / "d", fails=True).stderr
    )


def cosines(queries, features):
    unit = [each / np.linalg.norm(each, axis=1, keepdims=True) for each in (queries, features)]
    return unit[0] @ unit[1].T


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
    run = train(cache, tmp_path, head="knn", neighbors=1 if partial is None else 9, partial=partial)
    evaluation, dataset = evaluate_run(run.path), cache.dataset
    assert len(run.history) == 1
    assert evaluation.ranking.object_accuracy > 0.6
    if partial is None:
        nearest = cosines(*(cache.features(rows=dataset.rows(split)) for split in ("test", "train"))).argmax(axis=1)
        assert (evaluation.predictions.scores("test")[0].argmax(axis=1) == dataset.states[nearest]).all()


def test_a_leaked_path_stops_training_unless_allowed(tmp_path, caplog):
    dataset, features = toy_data()
    cache = write_cache(tmp_path / "c", replace(dataset, images=(*dataset.images[:-1], "0.jpg")), features, "toy")
    with pytest.raises(PairspaceError, match=r"0\.jpg \(train\) = 0\.jpg \(test\).*--allow-leaks"):
        train(cache, tmp_path / "r", **SMALL)
    assert "Problem: Photos that stand in two splits" in cli("check", cache.path, fails=True).stdout
    assert train(cache, tmp_path / "r", **SMALL, allow_leaks=True).settings.allow_leaks
    assert "two splits" in caplog.text


def test_check_finds_gaps_and_near_duplicates(cache, tmp_path, monkeypatch):
    clean = check(cache)
    assert (clean.errors, clean.warnings) == ([], [])
    assert [row["Photos"] for row in clean.tables[0].rows] == [360, 120, 120]
    dataset, features = toy_data()
    features[599] = 2 * features[598 - 120] + 0.01
    kept = np.flatnonzero((dataset.splits > 0) | (dataset.states != 2))
    gappy = write_cache(tmp_path / "c", dataset.subset(kept), features[kept], "toy")
    absent, unphotographed, near = check(gappy).warnings
    assert absent == "States absent from training: 1: old."
    assert unphotographed == "Seen pairs with no training photo: 2: old apple, old dog."
    assert "1 of 240, such as 599.jpg (test) ≈ 478.jpg (val)" in near
    monkeypatch.setitem(sys.modules, "faiss", None)
    assert 'pip install ".[faiss-cpu]"' in check(cache).warnings[0]


def test_a_name_with_two_different_rows_is_an_error(tmp_path, caplog):
    dataset, features = toy_data(images=20)
    np.savez(tmp_path / "f.npz", features=features[[*range(20), 10, 3]], image=[*dataset.images, "10.jpg", "other.jpg"])
    with caplog.at_level("INFO", "pairspace"):
        assert (import_features(tmp_path / "f.npz", dataset, tmp_path / "a").features() == features).all()
    assert "1 rows of" in caplog.text
    np.savez(tmp_path / "f.npz", features=features[[*range(20), 3]], image=[*dataset.images, "10.jpg"])
    with pytest.raises(PairspaceError, match=r"different features for 10\.jpg in rows 10, 20"):
        import_features(tmp_path / "f.npz", dataset, tmp_path / "b")


@pytest.mark.parametrize("spell", [str, str.encode, str.upper, "./{}".format, lambda name: name.removesuffix(".jpg")])
def test_names_and_features_as_other_programs_save_them(tmp_path, spell):
    dataset, features = toy_data(images=20)
    names = np.array([spell(name) for name in dataset.images[::-1]], object)  # as from a pandas column
    arrays = {"features": np.asfortranarray(features[::-1]), "files": names}
    np.savez_compressed(tmp_path / "f.npz", **arrays, unread=np.array([print]))
    torch.save(arrays, tmp_path / "f.t7")
    for name in ("f.npz", "f.t7"):
        assert (import_features(tmp_path / name, dataset, tmp_path / f"{name}.zarr").features() == features).all()


def test_one_id_is_not_lent_to_two_photos(tmp_path):
    dataset, features = toy_data(images=20)
    np.savez(tmp_path / "f.npz", features=features, image=list(map(str, range(20))))
    with pytest.raises(PairspaceError, match=r"1 could be 1\.png or 1\.jpg"):
        import_features(tmp_path / "f.npz", replace(dataset, images=("1.png", *dataset.images[1:])), tmp_path / "c")
