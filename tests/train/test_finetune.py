"""A ResNet of a few channels on 32-pixel images keeps these quick."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import read_dataset
from pairspace.extract import extract, recipes
from pairspace.report import write_report
from pairspace.runs import evaluate_run
from pairspace.settings import Settings
from pairspace.train import finetune, train
from pairspace.train.photo_batches import PhotoStream
from tests.helpers import cli

pytestmark = pytest.mark.slow

QUICK = {"widths": 16, "batch_size": 20, "epochs": 2, "lr": 1e-3, "precision": "float32", "device": "cpu"}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def small_images(monkeypatch):
    monkeypatch.setattr(recipes, "recipe_preprocessing", lambda *_: Preprocessing(36, 32))
    monkeypatch.setattr(recipes, "check_backbone", lambda _: None)


@pytest.fixture(scope="module")
def backbone(tiny_backbone):
    return tiny_backbone


def changed(run, backbone):
    """The top-level parts of the backbone in which any weight or statistic moved."""
    before, after = load_file(backbone["weights"]), load_file(run.path / "backbone.safetensors")
    return {name.split(".")[0] for name in after if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("device", DEVICES)
def test_a_fine_tuned_run_evaluates_and_lends_its_backbone(shapes, backbone, tmp_path, device):
    run = finetune(shapes, tmp_path / "r", **backbone, **QUICK | {"device": device}, warm_start=False)
    assert changed(run, backbone) == {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"}
    evaluation = evaluate_run(run, "val")
    assert evaluation.conditions.backbone == "test_resnet (tiny.safetensors), fine-tuned"
    assert evaluation.ranking.state_accuracy == pytest.approx(run.validation["state_accuracy"], abs=0.03)
    again = extract(shapes, tmp_path / "c", backbone=str(run.path), device=device, precision=QUICK["precision"])
    np.testing.assert_allclose(again.features(), run.cache().features(), atol=1e-5)
    assert evaluate_run(shutil.move(run.path, tmp_path / "moved"), "val").figures() == evaluation.figures()


def test_starting_from_a_frozen_run_with_the_last_stages_unfrozen(shapes, backbone, tmp_path):
    frozen = train(extract(shapes, tmp_path / "c", **backbone, device="cpu"), tmp_path / "f", **QUICK | {"depth": 2})
    options = {"start": frozen.path, "unfreeze": 2, "epochs": 1, "lr": 1e-9, "device": "cpu", "warm_start": False}
    runs = [finetune(shapes, tmp_path / f"r{seed}", **options, seed=seed) for seed in (0, 1)]
    assert changed(runs[0], backbone) == {"layer3", "layer4"}
    torch.testing.assert_close(runs[0].head().state_dict(), frozen.head().state_dict())
    ranked = next(block for block in write_report([frozen, *runs]).headline if block.name == "validation")
    assert sorted(row["Seed numbers"] for row in ranked.rows) == ["0", "0, 1"]
    assert [*ranked.rows[0]][:3] == [
        "backbone",
        "source",
        "Seed numbers",
    ]  # and none of the fine-tuning recipe's settings
    other = finetune(shapes, tmp_path / "other", **options | {"unfreeze": 1})
    ranked = next(block for block in write_report([frozen, runs[0], other]).headline if block.name == "validation")
    assert {row["unfreeze"] for row in ranked.rows} == {"–", "1", "2"}
    text = (write_report(runs, main_table=True).path.parent / "report.md").read_text("utf-8")
    assert "fine-tuned" in text and "fine-tuned, fine-tuned" not in text
    for change, message in (
        ({"depth": 3}, "differ in depth"),
        ({"partial": "half"}, "saw both"),
        ({"unfreeze": 5}, "4 stages"),
    ):
        with pytest.raises(PairspaceError, match=message):
            finetune(shapes, tmp_path / "bad", **options | change)


@pytest.mark.parametrize("stop_at", [3, 5, 7])
def test_resuming_within_an_epoch_gives_the_uninterrupted_result(shapes, backbone, tmp_path, interrupt_tuning, stop_at):
    options = backbone | QUICK | {"partial": "half", "pseudo_labels": "gumbel", "strength": "gentle"}
    whole = finetune(shapes, tmp_path / "whole", **options)
    steps = interrupt_tuning(stop_at)
    with pytest.raises(KeyboardInterrupt):
        finetune(shapes, tmp_path / "cut", **options)
    resumed = finetune(shapes, tmp_path / "cut", **options)
    finetune(shapes, tmp_path / "cut", **options)
    assert len(steps) == 2 * 4 + 1
    assert (resumed.history, resumed.record.checksums) == (whole.history, whole.record.checksums)
    assert resumed.spec.weights_sha256 == whole.spec.weights_sha256


def test_each_epoch_has_every_image_once_under_new_crops(shapes):
    dataset = read_dataset(shapes)
    stream = PhotoStream(dataset, Settings(batch_size=50, epochs=2), Preprocessing(36, 32))
    assert (stream.train_steps, stream.val_steps) == (2, 1)
    batches = list(stream.load(range(6), torch.device("cpu")))
    for start in (0, 3):
        pairs = torch.cat([6 * batches[index].states + batches[index].objects for index in (start, start + 1)])
        assert sorted(pairs.tolist()) == sorted(dataset.true_pairs("train"))
    assert torch.equal(batches[2].pixels, batches[5].pixels)
    sums = [{int(image.sum()) for index in epoch for image in batches[index].pixels} for epoch in ((0, 1), (3, 4))]
    assert len(sums[0] & sums[1]) < 20


def test_an_unreadable_photo_is_named_or_skipped(shapes, backbone, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    photo = root / "images/red_circle/train-0.jpg"
    photo.write_bytes(photo.read_bytes()[:700])
    flags = ("--backbone", backbone["backbone"], "--weights", backbone["weights"], "--epochs", 1, "--widths", 8)
    assert "train-0.jpg cannot be read" in cli("finetune", root, "--out", tmp_path / "r", *flags, fails=True).stderr
    printed = cli("finetune", root, "--out", tmp_path / "r", *flags, "--skip-unreadable").stdout
    assert "validation split" in " ".join(printed.split())
    assert list(evaluate_run(tmp_path / "r").predictions.cache.skipped) == ["red_circle/train-0.jpg"]


def test_a_start_that_saw_what_is_now_held_out_is_refused(shapes, backbone, tmp_path):
    cache, dataset = extract(shapes, tmp_path / "c", **backbone, device="cpu"), read_dataset(shapes)
    frozen, halved = (train(cache, tmp_path / str(hide), **QUICK, partial=hide).path for hide in (None, "half"))
    with pytest.raises(PairspaceError, match="trained on 1 of the photos that are now held out"):
        finetune(replace(dataset, splits=np.int8([2, *dataset.splits[1:]])), tmp_path / "r", start=frozen)
    with pytest.raises(PairspaceError, match="which labels are hidden"):
        finetune(dataset, tmp_path / "r", start=halved, partial="half", partial_seed=1)
    with pytest.raises(PairspaceError, match="differ in folds"):
        finetune(dataset, tmp_path / "r", start=train(cache, tmp_path / "fold", **QUICK, folds=2).path)


def test_a_run_that_is_replaced_lends_no_stale_backbone(shapes, backbone, tmp_path):
    tuned = finetune(shapes, tmp_path / "r", **backbone, **QUICK | {"epochs": 1})
    train(extract(shapes, tmp_path / "c", **backbone), tuned.path, overwrite=True, **QUICK)
    assert not (tuned.path / "backbone.safetensors").exists()
