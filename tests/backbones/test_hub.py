"""Models from the hub: their revisions, the hub's refusals, and the names of their weights."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import transformers
from safetensors.torch import load_file

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.backbones.weights import weights_hash
from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract
from pairspace.runs import predict
from pairspace.train import finetune, train
from tests.vision_language import save_dinov2, save_dual_model

FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=2, held_out_per_pair=2)
    return read_dataset(root)


@pytest.mark.parametrize("changes", [{}, {"use_swiglu_ffn": True}])
def test_the_hash_is_that_of_the_published_file(changes, tmp_path):
    published = load_file(Path(save_dinov2(tmp_path, **changes), "model.safetensors"))
    expected = weights_hash({f"tower.{name}": tensor for name, tensor in published.items()})
    assert load_backbone(str(tmp_path)).weights_hash() == expected


def test_a_run_keeps_to_its_commit_when_main_moves(photos, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--maker--tiny"
    for seed, commit in enumerate((FIRST, SECOND)):
        save_dinov2(repository / "snapshots" / commit, seed)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(FIRST)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cache = extract(photos, tmp_path / "cache", backbone="maker/tiny")
    run, photo = train(cache, tmp_path / "run", epochs=1, widths=4), photos.root / photos.images[0]
    before = predict(run, photo)

    (repository / "refs/main").write_text(SECOND)
    assert cache.spec.commit == FIRST and predict(run, photo)[0].pairs == before[0].pairs
    with pytest.raises(PairspaceError, match=f"maker/tiny@{FIRST}"):
        extract(photos, tmp_path / "cache", backbone="maker/tiny")
    assert extract(photos, tmp_path / "cache", backbone=f"maker/tiny@{FIRST}").identity == cache.identity
    shutil.rmtree(repository / "snapshots" / FIRST)
    with pytest.raises(PairspaceError, match="does not have the weights"):
        predict(run, photo)


def test_a_gated_model_says_how_to_get_access_and_nothing_is_converted(monkeypatch):
    def refuse(*_, **__):
        assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"
        answer = ConnectionError("401 Client Error")
        answer.response = SimpleNamespace(status_code=401)
        raise OSError("You are trying to access a gated repo.") from answer

    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    with mock.patch.object(transformers.AutoModel, "from_pretrained", refuse), mock.patch("timm.create_model", refuse):
        for name in ("maker/gated", "resnet18"):
            with pytest.raises(PairspaceError, match=r"gated or private.*HF_TOKEN"):
                load_backbone(name)


def test_an_open_clip_model_is_named_as_one():
    with pytest.raises(PairspaceError, match=r"open_clip.*google/siglip"):
        load_backbone("timm/ViT-B-16-SigLIP")


@pytest.mark.parametrize("kind", ["dinov2", "siglip"])
def test_unfreeze_counts_a_transformers_blocks(kind, photos, tmp_path, caplog):
    model = save_dinov2(tmp_path / "model") if kind == "dinov2" else save_dual_model(tmp_path / "model", kind)
    options = {"backbone": model, "widths": 4, "warm_start": False, "standardise": False, "device": "cpu"}
    run = finetune(photos, tmp_path / "run", unfreeze=1, epochs=3, **options)
    before, after = (load_backbone(name).model.state_dict() for name in (model, str(run.path)))
    moved = {name for name in before if not before[name].equal(after[name])}
    assert any(".1." in name for name in moved) and not any(".0." in name or "embeddings" in name for name in moved)
    with pytest.raises(PairspaceError, match="has 2 stages"):
        finetune(photos, tmp_path / "other", unfreeze=3, epochs=1, **options)
