from dataclasses import replace

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.data import write_photo_table
from pairspace.features import export_features, import_features, open_cache
from pairspace.runs import predict
from pairspace.train import train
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
