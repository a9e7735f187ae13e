"""Weights as people have them: within checkpoints, under prefixes, in shards, and beside their config.json."""

import json
import logging
import shutil
from argparse import Namespace
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract
from pairspace.extract.encoder import PhotoEncoder
from pairspace.runs import predict
from pairspace.train import finetune, train
from tests.extract.helpers import VIT, save_model
from tests.helpers import RunsCode

EXACT = {"device": "cpu", "precision": "float32"}


def weights(seed, name="test_resnet", **options):
    torch.manual_seed(seed)
    return timm.create_model(name, zero_init_last=False, **options).state_dict()


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def assert_loaded(backbone, state):
    loaded = backbone.model.state_dict()
    torch.testing.assert_close(loaded, {name: state[name].to(loaded[name].dtype) for name in loaded}, rtol=0, atol=0)


class Settings(dict):
    pass


WANTED, OTHER = weights(0), weights(1)
HEAD = {"projector.0.weight": torch.zeros(4, 4), "fc.2.weight": torch.zeros(3, 3)}
CHECKPOINTS = {
    "lightning": {"epoch": 9, "state_dict": under("model.", WANTED) | {"loss.weight": torch.ones(3)}},
    "compiled in parallel": under("module._orig_mod.", WANTED),
    "compiled in part": {name.replace("layer1.", "layer1._orig_mod."): value for name, value in WANTED.items()},
    "teacher": {"teacher": under("backbone.", WANTED) | HEAD},
    "another head": {"net": WANTED | HEAD, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
    "timm's average": {"state_dict": OTHER, "state_dict_ema": WANTED, "args": Namespace(lr=1)},
    "torchvision's average": {"model": OTHER, "model_ema": under("module.", WANTED) | {"n_averaged": torch.tensor(3)}},
    "lightning's average": {"state_dict": under("net.", OTHER) | under("net_ema.module.", WANTED)},
    "no average yet": {"model": WANTED, "model_ema": None},
    "the usual key": {"best": OTHER, "model_state_dict": WANTED},
    "twins": {"online": WANTED, "target": dict(WANTED)},
    "a list": [WANTED, 9],
    "a dict of its own": Settings(weights=WANTED),
    "half": {name: value.half() if value.is_floating_point() else value for name, value in WANTED.items()},
    "parameters": {name: torch.nn.Parameter(value, requires_grad=False) for name, value in WANTED.items()},
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_network_is_found_in_a_checkpoint(kind, tmp_path):
    torch.save(CHECKPOINTS[kind], tmp_path / "file.ckpt")
    assert_loaded(
        load_backbone("test_resnet", tmp_path / "file.ckpt"), CHECKPOINTS["half"] if kind == "half" else WANTED
    )


@pytest.mark.parametrize(("zipped", "protocol"), [(True, 2), (True, 5), (False, 2)])
def test_settings_and_callbacks_are_neither_run_nor_in_the_way(zipped, protocol, tmp_path):
    loop = []
    loop.append(loop)
    settings = Settings(loss=torch.nn.CrossEntropyLoss(), norm=torch.nn.LayerNorm, out=Path("a"), tags={"b"}, loop=loop)
    callbacks = {Settings: RunsCode(tmp_path / "sprung"), "scores": defaultdict(list, a=deque([np.float32(1)]))}
    more = [np.random.default_rng(0), torch.device("cpu"), torch.float16, torch.ones(2, dtype=torch.complex64)]
    checkpoint = {"hyper_parameters": settings, "callbacks": callbacks, "state_dict": under("model.", WANTED)}
    checkpoint["more"] = more if zipped else more[:-1]
    torch.save(checkpoint, tmp_path / "file", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_loaded(load_backbone("test_resnet", tmp_path / "file"), WANTED)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"student": OTHER, "teacher": WANTED}, "different weights for this network under student, teacher"),
        ({"teacher": {"trunk.0.weight": torch.ones(1)}}, "does not fit.*tensors are under teacher.trunk"),
        (under("model.", WANTED | {"layer1.1.conv1.weight": torch.ones(1)}), "layer1.1.conv1.weight are"),
        (WANTED | {"register_tokens": torch.ones(1)}, "register_tokens are"),
        (WANTED | {"conv1.0.weight": WANTED["conv1.0.weight"].to(torch.int8)}, "conv1.0.weight are"),
        (torch.nn.Linear(2, 2), r"pickled object.*model\.state_dict"),
    ],
)
def test_weights_that_are_in_doubt_are_refused(checkpoint, message, tmp_path):
    torch.save(checkpoint, tmp_path / "file.pth")
    with pytest.raises(PairspaceError, match=message):
        load_backbone("test_resnet", tmp_path / "file.pth")


def test_a_head_that_goes_with_its_classifier_is_passed_over(tmp_path):
    state = timm.create_model("efficientvit_m0").state_dict()  # head.bn comes before head.linear
    torch.save(state, tmp_path / "file.pth")
    assert_loaded(load_backbone("efficientvit_m0", tmp_path / "file.pth"), state)


def test_a_checkpoint_is_refused_wherever_it_is_cut(tmp_path):
    torch.save(WANTED, tmp_path / "file.pth")
    content = (tmp_path / "file.pth").read_bytes()
    for length in np.random.default_rng(0).integers(len(content), size=20):
        (tmp_path / "file.pth").write_bytes(content[:length])
        with pytest.raises(PairspaceError, match=r"file\.pth cannot be read"):
            load_backbone("test_resnet", tmp_path / "file.pth")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=1, held_out_per_pair=2)
    return read_dataset(root)


def test_the_average_is_named_and_a_stored_cache_keeps_the_last_weights(dataset, tmp_path, caplog):
    options = {"backbone": "test_resnet", "weights": tmp_path / "file.pth", "size": 32, **EXACT}
    torch.save({"state_dict": OTHER}, options["weights"])
    whole = extract(dataset, tmp_path / "whole", **options)
    extract(dataset.subset(np.arange(9)), tmp_path / "fewer", **options)
    torch.save(CHECKPOINTS["timm's average"], options["weights"])
    assert extract(dataset, tmp_path / "fewer", **options).identity == whole.identity
    assert_loaded(PhotoEncoder(whole.spec, device="cpu").extractors[1].backbone, OTHER)
    with caplog.at_level(logging.INFO, "pairspace"):
        assert extract(dataset, tmp_path / "fewer", overwrite=True, **options).identity != whole.identity
    assert "under state_dict_ema in file.pth, and not those under state_dict" in caplog.text


def timm_folder(folder, flat=False):
    """Its colours, size and pooling are not the architecture's usual ones."""
    settings = {"input_size": [3, 48, 48], "crop_pct": 1.0, "mean": [0.2, 0.3, 0.4], "std": [0.3, 0.2, 0.1]}
    settings["classifier"] = "fc"
    config = {"architecture": "test_resnet", "num_classes": 1000}
    config |= settings if flat else {"pretrained_cfg": settings, "model_args": {"global_pool": "max"}}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(WANTED, folder / "model.safetensors")
    return folder


@torch.no_grad()
@pytest.mark.parametrize(
    ("backbone", "file"),
    [
        ("model", None),
        ("local-dir:model", None),
        ("flat", None),
        ("model/model.safetensors", None),
        ("test_resnet", "model/model.safetensors"),
        ("test_resnet.r160_in1k", "model"),
        (None, "model/model.safetensors"),
    ],
)
def test_weights_go_with_their_config(backbone, file, dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = timm_folder(Path("flat"), flat=True) if backbone == "flat" else timm_folder(Path("model"))
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(transform(Image.open(dataset.root / dataset.images[0]).convert("RGB"))[None])
    cache = extract(dataset.subset(np.arange(2)), "cache", backbone=backbone, weights=file, view="crop", **EXACT)
    np.testing.assert_allclose(
        cache.features(["stage4"])[:1], expected, atol=5e-3, rtol=1e-3
    )  # a resize rounds otherwise


def test_runs_on_a_timm_folder_need_only_its_weights(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    timm_folder(Path("model"))
    photo = dataset.root / dataset.images[0]
    cache = extract(dataset, tmp_path / "cache", backbone="./model", **EXACT)
    run = train(cache, tmp_path / "run", epochs=1, depth=1, device="cpu")
    tuned = finetune(dataset, tmp_path / "tuned", backbone="./model", epochs=1, depth=1, warm_start=False, **EXACT)
    before = predict(run, photo)[0].pairs
    monkeypatch.chdir(dataset.root)
    assert predict(run, photo)[0].pairs == before

    moved = shutil.move(tmp_path / "model/model.safetensors", tmp_path / "moved.safetensors")
    shutil.rmtree(tmp_path / "model")
    assert predict(run, photo, weights=moved)[0].pairs == before
    assert extract(dataset, tmp_path / "again", backbone=str(tuned.path)).spec.preprocessing == cache.spec.preprocessing


def test_a_cache_that_was_made_without_the_config_goes_on_without_it(dataset, tmp_path):
    folder = timm_folder(tmp_path / "model")
    options = {"backbone": "test_resnet", "weights": folder / "model.safetensors", "size": 32, **EXACT}
    (folder / "config.json").rename(folder / "hidden")
    whole = extract(dataset, tmp_path / "whole", **options)
    extract(dataset.subset(np.arange(9)), tmp_path / "fewer", **options)
    (folder / "hidden").rename(folder / "config.json")
    updated = extract(dataset, tmp_path / "fewer", **options)
    np.testing.assert_allclose(updated.features(["all"]), whole.features(["all"]), atol=1e-5)
    _, features = PhotoEncoder(whole.spec, device="cpu")(dataset.root / dataset.images[0], ["stage4"])
    np.testing.assert_allclose(features, whole.features(["stage4"])[:1], atol=1e-5)


def test_a_folder_of_shards(tmp_path):
    folder = timm_folder(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    shard_of = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(WANTED)}
    for shard in set(shard_of.values()):
        save_file(
            under("timm_model.", {name: WANTED[name] for name in WANTED if shard_of[name] == shard}), folder / shard
        )
    with pytest.raises(PairspaceError, match="several files of weights: part-0"):
        load_backbone(str(folder))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_loaded(load_backbone(str(folder)), WANTED)
    (folder / "config.json").unlink()
    with pytest.raises(PairspaceError, match=r"has no config\.json"):
        load_backbone(str(folder))


def test_a_trainers_checkpoint_needs_its_processor(tmp_path):
    save_model(tmp_path / "base", "dinov2", **VIT)
    tuned = transformers.Dinov2ForImageClassification(transformers.Dinov2Config(**VIT))
    tuned.save_pretrained(tmp_path / "checkpoint-90")
    torch.save({"state_dict": under("model.", tuned.state_dict())}, tmp_path / "lightning.ckpt")
    with pytest.raises(PairspaceError, match=r"checkpoint-90 has no preprocessor_config\.json"):
        load_backbone(str(tmp_path / "checkpoint-90"))
    expected = under("tower.", tuned.dinov2.state_dict())
    for file in ("checkpoint-90/model.safetensors", "lightning.ckpt"):
        assert_loaded(load_backbone(str(tmp_path / "base"), tmp_path / file), expected)

    transformers.ViTImageProcessor(size=32, image_mean=[0.1] * 3).save_pretrained(tmp_path / "checkpoint-90")
    for name in (None, str(tmp_path / "base")):
        backbone = load_backbone(name, tmp_path / "checkpoint-90/model.safetensors")
        assert backbone.model.pretrained_cfg["mean"] == [0.1] * 3
