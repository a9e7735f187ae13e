"""Files as versioning tools keep them: behind links, or not yet fetched."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.entail import read_claims
from pairspace.feasibility import read_feasibility
from pairspace.words.vectors import read_vectors
from tests.data.photo_tables import ROWS, make_photos, read, stored_away, write
from tests.helpers import cli


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_photos(tmp_path)


def test_links_keep_the_name_that_was_given(tmp_path, tiny_backbone):
    (tmp_path / "model.safetensors").write_bytes(tiny_backbone["weights"].read_bytes())
    linked, plain = load_backbone("test_resnet", stored_away(tmp_path / "model.safetensors")), tiny_backbone.values()
    assert (linked.name, linked.weights_hash()) == (
        "test_resnet (model.safetensors)",
        load_backbone(*plain).weights_hash(),
    )
    assert (
        load_backbone("test_resnet", (tmp_path / "model.safetensors").resolve()).weights_hash() == linked.weights_hash()
    )

    torch.save({"epoch": 3, "model_state_dict": linked.model.state_dict(), "loss": np.float32(1)}, "c.pt")
    assert load_backbone("test_resnet", "c.pt").weights_hash() == linked.weights_hash()

    np.save("s.npy", {"cup": {"dry": 0.5}})
    assert read_feasibility(stored_away(tmp_path / "s.npy").resolve()).scores.tolist() == [[0.5]]

    stored_away(tmp_path / ROWS[0][0])
    (claim,) = read_claims(write([[*ROWS[0], "test", "e"]], header=("image", "state", "object", "split", "label")))
    assert claim.image == str(tmp_path / ROWS[0][0])


def test_a_mask_is_named_after_its_link(tmp_path, cache):
    write(
        [[cache.dataset.vocabulary.states[0], cache.dataset.vocabulary.objects[0], 1]],
        header=("state", "object", "score"),
    )
    quick = "--epochs", 1, "--widths", 8, "--feasibility", stored_away(tmp_path / "t.csv")
    assert "mask t.csv > 0" in cli("train", cache.path, "--out", "r", *quick).stdout


def test_a_flag_says_how_to_fetch_its_file(tmp_path):
    (tmp_path / "link").symlink_to(".git/annex/objects/a")
    assert "git annex get" in cli("feasibility", "show", "link", fails=True).stderr


def test_an_empty_file_of_vectors_is_called_so(tmp_path):
    (tmp_path / "v").touch()
    with pytest.raises(PairspaceError, match="v is empty"):
        read_vectors(tmp_path / "v", {"a"})


def test_ones_own_weights_may_have_the_name_of_a_runs(tmp_path, tiny_backbone):
    plain = load_backbone(*tiny_backbone.values())
    save_file(plain.model.state_dict(), "backbone.safetensors")
    assert load_backbone("test_resnet", "backbone.safetensors").weights_hash() == plain.weights_hash()
    (tmp_path / "run.json").touch()
    with pytest.raises(PairspaceError, match="its checksum is wrong"):
        load_backbone("test_resnet", "backbone.safetensors")


@pytest.mark.parametrize(
    "reader",
    [
        read,
        read_claims,
        read_feasibility,
        lambda path: read_vectors(path, {"a"}),
        lambda path: load_backbone(None, path),
    ],
)
def test_a_file_that_is_not_fetched_says_how_to_fetch_it(tmp_path, reader):
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (tmp_path / "link").symlink_to(".git/annex/objects/a")
    (tmp_path / "kept.dvc").touch()
    for name, remedy in (("pointer", "git lfs pull"), ("link", "git annex get"), ("kept", "dvc pull")):
        with pytest.raises(PairspaceError, match=f"{name} is .*{remedy}"):
            reader(tmp_path / name)
