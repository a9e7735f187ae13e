"""Fine-tuning's choice of strength, and the photos that it serves: those with no unseen pair, or with no split."""

import json
from dataclasses import replace

import numpy as np
import pytest
import transformers
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import Dataset, Vocabulary, read_dataset, stratified_split, write_photo_table
from pairspace.data.dataset import TEST, TRAIN, VAL
from pairspace.data.stratified import hold_out
from pairspace.extract import extract
from pairspace.fit import fit
from pairspace.report import write_report
from pairspace.runs import evaluate_run, verify
from pairspace.settings import Settings
from pairspace.train import finetune, strength, train
from pairspace.train.photo_batches import PhotoStream
from tests.helpers import cli, flags

SMALL = {"widths": 16, "precision": "float32", "device": "cpu", "size": 32}


@pytest.fixture
def options(tiny_backbone):
    return tiny_backbone | SMALL | {"epochs": 4}


@pytest.mark.slow
@pytest.mark.parametrize("least_steps", [1, 300])
@pytest.mark.parametrize("harmful", ["gentle", "bold"])
def test_the_better_strength_is_kept_as_if_it_had_been_given(
    shapes, options, tmp_path, monkeypatch, harmful, least_steps
):
    monkeypatch.setattr(strength, "_LEAST_TRIAL_STEPS", least_steps)
    candidates = strength.strength_settings

    def with_one_that_diverges(*arguments):
        settings = candidates(*arguments)
        return settings | ({harmful: settings[harmful] | {"relative_lr": 1e30}} if harmful in settings else {})

    monkeypatch.setattr("pairspace.train.start.strength_settings", with_one_that_diverges)
    (better,) = {"gentle", "bold"} - {harmful}
    epochs = []
    chosen = finetune(shapes, tmp_path / "auto", **options, callback=epochs.append)
    given = finetune(shapes, tmp_path / "given", **options, strength=better)
    assert chosen.key == given.key and chosen.history == given.history and chosen.record.start == given.record.start
    assert chosen.record.checksums["backbone.safetensors"] == given.record.checksums["backbone.safetensors"]
    assert chosen.settings.fixed_norms == (better == "gentle")
    assert chosen.record.trials[better] >= 0 and chosen.record.trials[harmful] is None and given.record.trials is None
    assert len(epochs) == (1 + 4 if least_steps == 1 else 4)  # a whole trial is not trained again
    assert {path.name for path in chosen.path.iterdir()} == {path.name for path in given.path.iterdir()}
    assert f"the {harmful} trial diverged" in write_report(chosen).path.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [2, 17])
def test_trials_resume_and_are_not_replaced_by_another_run(shapes, options, tmp_path, interrupt_tuning, stop_at):
    whole = finetune(shapes, tmp_path / "whole", **options)
    steps = interrupt_tuning(stop_at)
    with pytest.raises(KeyboardInterrupt):
        finetune(shapes, tmp_path / "cut", **options)
    with pytest.raises(PairspaceError, match="holds another run"):
        finetune(shapes, tmp_path / "cut", **options, seed=1)
    resumed = finetune(shapes, tmp_path / "cut", **options)
    assert len(steps) == 2 * 4 * 3 + 1
    assert (resumed.record.trials, resumed.history) == (whole.record.trials, whole.history)
    assert finetune(shapes, tmp_path / "cut", **options).record == resumed.record and len(steps) == 25


@pytest.mark.slow
def test_a_bold_run_begins_from_torchvisions_weights_unless_others_are_chosen(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr("pairspace.train.tuning.winner", lambda _: "bold")
    options = SMALL | {"epochs": 1}
    run = finetune(shapes, tmp_path / "run", **options)
    assert run.spec.backbone.startswith(strength.BOLD_BACKBONE) and run.record.trials["bold"] == run.validation["auc"]
    assert finetune(shapes, tmp_path / "run", **options).record == run.record
    assert finetune(shapes, tmp_path / "again", config=run.path / "run.json", device="cpu").key == run.key
    chosen = finetune(shapes, tmp_path / "chosen", **options, strength="bold", backbone="resnet18.a1_in1k")
    assert chosen.spec.backbone.startswith("resnet18.a1_in1k")


def test_the_higher_trial_wins():
    assert strength.winner({"gentle": 0.2, "bold": 0.3}) == strength.winner({"gentle": None, "bold": 0.0}) == "bold"
    assert strength.winner({"gentle": 0.3, "bold": 0.2}) == strength.winner({"gentle": None, "bold": None}) == "gentle"


def test_a_given_rate_leaves_nothing_to_try():
    assert list(strength.strength_settings("auto", "default", {"epochs": "2"})) == ["gentle", "bold"]
    assert strength.strength_settings("bold", "default", {"epochs": "2"})["bold"]["warmup"] == 0.3
    for recipe, given in (("paper", {}), ("default", {"backbone_lr": 1e-4}), ("best", {"warm_start": False})):
        assert strength.strength_settings("auto", recipe, given) == {"gentle": given}
    with pytest.raises(PairspaceError, match="Give one"):
        strength.strength_settings("bold", "default", {"relative_lr": 0.1})
    with pytest.raises(PairspaceError, match="strength"):
        strength.strength_settings("rash", "default", {})


@pytest.mark.slow
@pytest.mark.parametrize("splits", [(TRAIN, VAL, TEST), (TRAIN, TEST), (TRAIN,)])
def test_photos_with_no_unseen_pair_are_selected_by_accuracy(shapes, options, tmp_path, splits):
    dataset = stratified_split(read_dataset(shapes))
    dataset = dataset.with_splits(np.where(np.isin(dataset.splits, splits), dataset.splits, TRAIN).astype(np.int8))
    write_photo_table(dataset, tmp_path / "photos.csv")
    result = cli("finetune", tmp_path / "photos.csv", *flags(out=tmp_path / "run", strength="gentle", **options))
    assert "Accuracy" in result.stdout and "AUC" not in result.stdout
    run = evaluate_run(tmp_path / "run").run
    used = run.cache().dataset
    assert run.criterion == "accuracy" and not run.settings.balance and (run.seen == dataset.seen).all()
    assert run.validation["accuracy"] == max(entry["accuracy"] for entry in run.validations)
    for split in splits[1:]:
        assert np.array_equal(used.splits == split, dataset.splits == split)
    printed = json.loads(cli("evaluate", run.path, "--json").stdout)
    named = evaluate_run(run).predicted_pairs()
    assert printed["accuracy"] == pytest.approx(np.mean(named == used.true_pairs("test"))) and "auc" not in printed
    assert "Pair accuracy" in write_report(run).path.read_text(encoding="utf-8") and not verify(run.path)
    assert len(cli("predict", run.path, used.root / used.images[0]).stdout)


@pytest.mark.slow
def test_no_split_keeps_every_pair_unless_a_curve_is_wanted(shapes, options, tmp_path):
    dataset = read_dataset(shapes)
    unsplit = dataset.with_splits(np.zeros_like(dataset.splits))
    run = finetune(unsplit, tmp_path / "curve", **options | {"epochs": 1}, strength="gentle", select="open")
    assert run.criterion == "auc" and run.seen.sum() < unsplit.seen.sum()


def test_unseen_test_photos_get_a_curve_from_a_run_that_was_selected_by_accuracy(shapes, tiny_backbone, tmp_path):
    dataset = read_dataset(shapes)
    is_unseen = ~dataset.seen[dataset.states, dataset.objects]
    dataset = dataset.with_splits(np.where(is_unseen, TEST, dataset.splits).astype(np.int8))
    cache = extract(dataset, tmp_path / "cache", size=32, device="cpu", **tiny_backbone)
    with pytest.raises(PairspaceError, match="--select accuracy"):
        train(cache, tmp_path / "run")
    run = train(cache, tmp_path / "run", select="accuracy", epochs=2, device="cpu")
    assert not evaluate_run(run, "val").has_curve and evaluate_run(run).bias == 0
    assert "exact curve" in cli("evaluate", run.path).stdout


@pytest.mark.slow
def test_a_fitted_run_lends_its_features_and_not_its_head(shapes, tiny_backbone, tmp_path):
    fitted = fit(shapes, tmp_path / "fitted", size="40x32", layers=["stage3"], device="cpu", **tiny_backbone)
    run = finetune(shapes, tmp_path / "run", start=fitted.path, epochs=1, strength="gentle", device="cpu")
    assert (run.spec.preprocessing, run.settings.layers) == (fitted.spec.preprocessing, ("stage3",))
    assert run.spec.architecture == "test_resnet" and run.record.start and not evaluate_run(run, "val").leaked
    assert finetune(shapes, tmp_path / "again", config=run.path / "run.json", device="cpu").history == run.history


@pytest.mark.slow
def test_a_transformers_frozen_blocks_run_once_for_each_view(shapes, tmp_path, monkeypatch, caplog):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8, "image_size": 32}
    transformers.set_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(tmp_path / "dino")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    processor.save_pretrained(tmp_path / "dino")
    options = SMALL | {"backbone": str(tmp_path / "dino"), "unfreeze": 1, "epochs": 4, "strength": "gentle"}
    options["layers"] = ["stage2", "stage3", "stage4", "stage4.mean"]
    kept = finetune(shapes, tmp_path / "kept", **options)
    assert "every epoch" not in caplog.text
    monkeypatch.setattr("pairspace.train.frozen_stages._MOST_OF_THE_DISK", 0)
    plain = finetune(shapes, tmp_path / "plain", **options)
    assert "computed every epoch" in caplog.text
    losses = [[entry["loss"] for entry in run.history] for run in (kept, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_held_out_photos_leave_groups_whole_and_every_pair_in_training(tmp_path, seed):
    rng = np.random.default_rng(seed)
    photos = 300
    states, objects = rng.integers((4, 4 + 4 * seed), size=(photos, 2), dtype=np.int32).T
    groups = tuple(str(group) if rng.random() < 0.3 else "" for group in rng.integers(40, size=photos))
    for row in range(photos):
        Image.new("RGB", (row + 1, 1)).save(tmp_path / f"{row}.png")
    vocabulary = Vocabulary(tuple("abcd"), tuple(map(str, range(4 + 4 * seed))))
    images = tuple(f"{row}.png" for row in range(photos))
    splits = np.zeros(photos, np.int8)
    dataset = Dataset(tmp_path, vocabulary, images, states, objects, splits, np.empty(0), groups).with_splits(splits)
    held = hold_out(dataset, {VAL: 45, TEST: 30})
    assert (held.seen == dataset.seen).all()
    assert np.bincount(held.splits)[1:] == pytest.approx([45, 30], abs=4)
    assert len({(group, split) for group, split in zip(groups, held.splits, strict=True) if group}) == len(
        {*groups} - {""}
    )
    with pytest.raises(PairspaceError, match="No photo can be held out"):
        hold_out(replace(dataset, groups=("one",) * photos), {VAL: 45})


def test_held_out_photos_are_runs_of_consecutive_shots(tmp_path):
    images = tuple(f"{number}.png" for number in np.random.default_rng(0).permutation(20))
    for width, image in enumerate(images, 1):
        Image.new("RGB", (width, 1)).save(tmp_path / image)
    zeros = np.zeros(20, np.int32)
    dataset = Dataset(tmp_path, Vocabulary(("s",), ("o",)), images, zeros, zeros, zeros.astype(np.int8), np.empty(0))
    held = hold_out(dataset, {VAL: 3, TEST: 2})
    assert {images[row] for row in held.rows("val")} == {"17.png", "18.png", "19.png"}
    assert {images[row] for row in held.rows("test")} == {"0.png", "1.png"}


def test_batches_are_even_and_only_flips_mirror_a_photo(shapes):

    dataset = read_dataset(shapes)
    photos = len(dataset.rows("train"))

    def pixels(flips):
        stream = PhotoStream(dataset, Settings(batch_size=photos - 2, views=1, flips=flips), Preprocessing(36, 32))
        return [stream.decode(step)[0] for step in range(stream.train_steps)]

    assert sorted(map(len, pixels(False))) == [photos // 2, photos - photos // 2]
    plain, flipped = np.concatenate(pixels(False)), np.concatenate(pixels(True))
    is_same = (plain == flipped).all(axis=(1, 2, 3))
    assert 0.25 < is_same.mean() < 0.75 and (plain[~is_same] == flipped[~is_same, :, ::-1]).all()
