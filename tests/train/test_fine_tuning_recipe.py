"""The default recipe of fine-tuning: its frozen start, its rates, its crops, and the maps of frozen stages."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.transforms import RandomResizedCrop

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import read_dataset
from pairspace.extract import extract
from pairspace.heads import Task
from pairspace.heads.registry import build_head
from pairspace.report import write_report
from pairspace.runs import evaluate_run
from pairspace.settings import Settings
from pairspace.train import finetune, frozen_stages, photo_batches, train
from pairspace.train.photo_batches import PhotoStream, crop_ranges
from pairspace.train.state import backbone_rates, head_rates
from pairspace.train.trainer import Trainer
from tests.helpers import cli, flags, write_backbone

pytestmark = pytest.mark.slow

SMALL = {"widths": 16, "precision": "float32", "device": "cpu"}
SHORT = SMALL | {"batch_size": 40, "epochs": 2}
GENTLE = SHORT | {"strength": "gentle"}


@pytest.fixture(scope="module", autouse=True)
def _extraction_in_float32():
    """As training is here, so that a start has the same figures frozen and fine-tuned on any CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pairspace.runtime.hardware.has_bfloat16", lambda _: False)
        yield


@pytest.fixture(scope="module")
def frozen(shapes, tiny_backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frozen")
    return train(
        extract(shapes, folder / "cache", size="40x32", device="cpu", **tiny_backbone), folder / "run", **SMALL
    )


def test_the_start_is_what_extract_and_train_give_and_is_kept_if_unbeaten(shapes, tiny_backbone, frozen, tmp_path):
    still = SHORT | {"lr": 1e-12, "relative_lr": 1e-12}
    result = cli("finetune", shapes, *flags(out=tmp_path, size="40x32", **tiny_backbone, **still))
    run = evaluate_run(tmp_path).run
    assert (run.best_epoch, len(run.history)) == (0, 2) and "gave nothing" in result.stderr
    assert "Pass --epochs" not in result.stderr  # which the frozen start would not obey
    assert run.spec.preprocessing == frozen.spec.preprocessing
    torch.testing.assert_close(run.head().state_dict(), frozen.head().state_dict())
    assert run.validation["auc"] == pytest.approx(frozen.validation["auc"]) and run.bias == pytest.approx(
        frozen.bias, abs=1e-4
    )
    evaluation = evaluate_run(run)
    assert evaluation.figures() == pytest.approx(evaluate_run(frozen).figures())
    assert any("gave nothing" in warning for warning in evaluation.warnings())
    page = write_report(run).path.read_text(encoding="utf-8")
    assert "gave nothing" in page and "relative_lr" in page and "backbone_lr" not in page and "crop 224" not in page
    again = finetune(shapes, tmp_path / "again", config=tmp_path / "run.json", device="cpu")
    assert (again.key, again.history) == (run.key, run.history)


def test_harm_to_a_start_that_is_not_kept_is_told(shapes, frozen, tmp_path, caplog):
    run = finetune(shapes, tmp_path, start=frozen.path, recipe="paper", **SHORT | {"epochs": 1}, backbone_lr=0.1)
    assert run.validation["auc"] < frozen.validation["auc"]
    assert "Add --warm-start" in caplog.text and "--fixed-norms" in caplog.text


def test_a_cache_in_place_of_photos_is_named_as_one(frozen, tmp_path):
    with pytest.raises(PairspaceError, match="is a cache of features"):
        finetune(frozen.cache().path, tmp_path)


def test_an_epoch_that_beats_the_start_is_kept(shapes, tiny_backbone, frozen, tmp_path, caplog):
    caplog.set_level(logging.INFO, "pairspace")
    weak = train(frozen.cache(), tmp_path / "weak", **SMALL, epochs=1, lr=1e-9)
    run = finetune(shapes, tmp_path / "r", start=weak.path, **GENTLE | {"epochs": 6}, lr=1e-2, crops="none")
    assert run.record.start["auc"] == pytest.approx(weak.validation["auc"], abs=1e-6)
    assert run.best_epoch and run.validation["auc"] > weak.validation["auc"] and "raised it to" in caplog.text
    assert not any("gave nothing" in warning for warning in evaluate_run(run).warnings())
    before, after = load_file(tiny_backbone["weights"]), load_file(run.own_backbone)
    moved = {name.rsplit(".", 1)[1] for name in after if not torch.equal(before[name], after[name])}
    assert moved == {"weight", "bias"}  # and no statistic of a batch norm


def test_the_kept_weights_are_the_mean_of_an_epoch_even_if_it_was_interrupted(
    shapes, frozen, tmp_path, monkeypatch, interrupt_tuning
):
    options = SMALL | {"start": frozen.path, "warm_start": False, "epochs": 1, "batch_size": 24}
    after_each, train_epoch = [], Trainer.train_epoch

    def noting(self, after_step):
        def note():
            after_each.append(self.states[0].model.backbone.conv1[0].weight.detach().clone())
            after_step()

        return train_epoch(self, note)

    monkeypatch.setattr(Trainer, "train_epoch", noting)
    interrupt_tuning(3)
    with pytest.raises(KeyboardInterrupt):
        finetune(shapes, tmp_path, **options)
    kept = load_file(finetune(shapes, tmp_path, **options).own_backbone)["conv1.0.weight"]
    assert len(after_each) == 3 and not torch.allclose(kept, after_each[-1])
    torch.testing.assert_close(kept, torch.stack(after_each).mean(0), atol=1e-7, rtol=1e-6)


def test_divergence_falls_back_on_the_start(shapes, frozen, tmp_path, caplog):
    run = finetune(shapes, tmp_path, start=frozen.path, **SHORT, relative_lr=1e30)
    assert run.best_epoch == 0 and "stopped early: it diverged" in caplog.text
    assert evaluate_run(run).figures() == pytest.approx(evaluate_run(frozen).figures())
    assert write_report(run).path.exists()


def test_a_start_decides_the_view_and_a_given_rate_is_absolute(shapes, frozen, tmp_path):
    for other in ({"size": 32}, {"view": "crop"}):
        with pytest.raises(PairspaceError, match="--view whole --size 40x32"):
            finetune(shapes, tmp_path, start=frozen.path, **other)
    with pytest.raises(PairspaceError, match="Give one of them"):
        finetune(shapes, tmp_path, start=frozen.path, backbone_lr=1e-3, relative_lr=1e-3)
    run = finetune(shapes, tmp_path, start=frozen.path, size="40x32", **SHORT | {"epochs": 1}, backbone_lr=1e-4)
    assert (run.settings.relative_lr, run.settings.backbone_lr) == (None, 1e-4)


def test_a_relative_rate_follows_the_size_of_each_tensor():
    settings = Settings(relative_lr=0.01, options={"depth": 1})
    head, backbone = build_head(Task(2, 2, 2), settings), torch.nn.Linear(2, 2)
    backbone.weight.data, backbone.bias.data = torch.tensor([[10.0, -10], [10, 10]]), torch.zeros(2)
    weight, bias = backbone_rates(backbone, settings)
    assert (weight.lr, bias.lr, weight.weight_decay) == pytest.approx((0.1, 1e-5, 0))
    assert set(head_rates(head)) == {(Settings.lr, Settings.weight_decay)}


@pytest.mark.parametrize("whole", [None, (64, 32)])
def test_mild_crops_are_shaped_as_the_plain_view_is(whole):
    """The plain view is all of a 300 × 100 photo, or its central square."""
    width, (areas, aspects) = 300 if whole else 100, crop_ranges((300, 100), Preprocessing(whole=whole), "mild")
    torch.manual_seed(0)
    boxes = [RandomResizedCrop.get_params(Image.new("RGB", (300, 100)), areas, aspects) for _ in range(200)]
    heights, widths = np.array(boxes)[:, 2:].T / np.array([[100], [width]])
    assert 0.58 < (heights * widths).min() < 0.65 and 0.9 < (heights * widths).max() < 1.02
    assert (widths / heights).min() > 0.85 and (widths / heights).max() < 1.18
    assert crop_ranges((300, 100), Preprocessing(), "imagenet") == ([0.08, 1], [3 / 4, 4 / 3])


def test_a_picture_has_the_same_pixels_whenever_it_recurs(shapes):
    stream = PhotoStream(read_dataset(shapes), Settings(batch_size=50, epochs=4, views=2), Preprocessing(36, 32))
    known = {}
    for batch in stream.load(range(len(stream)), torch.device("cpu")):
        for picture, pixels in zip(batch.pictures, batch.pixels, strict=True):
            assert torch.equal(known.setdefault(picture, pixels), pixels)
    assert sorted(known) == list(range(len(stream.val_rows) + 2 * len(stream.train_rows)))
    assert len({pixels.numpy().tobytes() for pixels in known.values()}) > 0.95 * len(known)


def count_decoded(monkeypatch):
    opened, plain, load = [], photo_batches.open_rgb, photo_batches.load_pixels
    monkeypatch.setattr(photo_batches, "open_rgb", lambda *given: opened.append(1) or plain(*given))
    monkeypatch.setattr(photo_batches, "load_pixels", lambda *given: opened.append(1) or load(*given))
    return opened


@pytest.mark.parametrize(("name", "size"), [("test_resnet", "40x32"), ("test_convnext", "32"), ("test_vit", "32")])
def test_kept_maps_train_as_the_whole_network_does(shapes, tmp_path, monkeypatch, caplog, name, size):
    options = write_backbone(tmp_path / "w.safetensors", name, **{"zero_init_last": False} if "res" in name else {})
    options |= SHORT | {"size": size, "epochs": 4, "unfreeze": 2, "views": 2, "warm_start": False, "layers": "all"}
    decoded, dataset = count_decoded(monkeypatch), read_dataset(shapes)
    kept = finetune(dataset, tmp_path / "kept", **options)
    train_rows, val_rows = (len(dataset.rows(split)) for split in ("train", "val"))
    assert len(decoded) == 2 * train_rows + val_rows + 40 and "every epoch" not in caplog.text  # 40 are its sample
    monkeypatch.setattr(frozen_stages.shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    plain = finetune(dataset, tmp_path / "plain", **options)
    assert "computed every epoch" in caplog.text
    losses = [[entry["loss"] for entry in run.history] for run in (kept, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert {path.name for path in kept.path.iterdir()} == {path.name for path in plain.path.iterdir()}


def test_a_backbone_that_goes_round_its_frozen_stages_keeps_no_maps(tmp_path, caplog):
    first, second = torch.nn.Linear(3, 3).requires_grad_(False), torch.nn.Linear(3, 3)
    sample = torch.rand(2, 3, generator=torch.Generator().manual_seed(0)) + 1
    assert frozen_stages.KeptMaps.open(lambda x: [second(first(x) + x)], first, sample, 2, tmp_path) is None
    assert "cannot go on" in caplog.text
    frozen_stages.KeptMaps.open(lambda x: [second(first(x))], first, sample, 2, tmp_path).file.close()


@pytest.mark.parametrize("stop_at", [1, 4])
def test_resuming_keeps_the_start_and_fills_the_maps_anew(shapes, frozen, tmp_path, interrupt_tuning, stop_at):
    options = GENTLE | {"start": frozen.path, "unfreeze": 1, "views": 1, "epochs": 5}
    whole = finetune(shapes, tmp_path / "whole", **options)
    steps = interrupt_tuning(stop_at)
    with pytest.raises(KeyboardInterrupt):
        finetune(shapes, tmp_path / "cut", **options)
    resumed = finetune(shapes, tmp_path / "cut", **options)
    assert len(steps) == 5 * 2 + 1 and resumed.record.start == whole.record.start
    assert [entry["loss"] for entry in resumed.history] == pytest.approx([entry["loss"] for entry in whole.history])


@pytest.mark.cuda
def test_the_whole_recipe_on_a_gpu(shapes, tiny_backbone, tmp_path, caplog):
    run = finetune(shapes, tmp_path, **tiny_backbone, size=32, widths=16, epochs=4, unfreeze=1, views=1, device="cuda")
    assert len(run.history) == 4 and "every epoch" not in caplog.text
    assert evaluate_run(run, "val").ranking.state_accuracy == pytest.approx(run.validation["state_accuracy"], abs=0.05)
