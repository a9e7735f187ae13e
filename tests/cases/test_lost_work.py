"""What works stays whole until its replacement is complete, and what is damaged is mended or named."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pairspace import PairspaceError, entail
from pairspace.data.splits import split_dataset
from pairspace.features import open_cache
from pairspace.fit import fit
from pairspace.runs import evaluate_run, open_run, predict, verify, writer
from pairspace.train import finetune, train
from tests.cases import small_set
from tests.cases.small_set import imported, rows_of, write_photos, write_table
from tests.data.profiles import cmyk_profile, grey_profile, rgb_profile
from tests.helpers import DAMAGE, cli, flags, snapshot, unlocked

HEAD = {"head": "kgsp", "epochs": 3, "widths": 8, "precision": "float32", "device": "cpu"}
TUNING = HEAD | {"epochs": 1, "size": 32, "warm_start": False, "standardise": False}
MANUAL = Path(__file__).parents[2] / "docs/deploying.md"


@pytest.fixture(autouse=True)
def _no_drawing(monkeypatch):
    monkeypatch.setattr("pairspace.report.writer._render", lambda *_: b"")  # it takes most of the time of `fit`


@pytest.fixture
def rows():
    rows = rows_of()
    write_photos(rows)
    write_table("t.csv", rows)
    return rows


@pytest.fixture
def fit_photos(rows, tiny_backbone):
    return lambda **options: fit("t.csv", "model", size=32, device="cpu", **tiny_backbone, **options)


def files_of(folder):
    return unlocked(snapshot(Path(folder)))


def leftovers():
    return list(Path().rglob("*pairspace-*"))


def test_a_fit_that_fails_leaves_the_working_model(rows, fit_photos, caplog):
    caplog.set_level("INFO")
    fit_photos()
    before = files_of("model")
    answer = predict("model", "0.png")
    Image.open("0.png").resize((200, 200)).save("new.jpg")
    whole = Path("new.jpg").read_bytes()
    Path("new.jpg").write_bytes(whole[: len(whole) // 2])
    write_table("t.csv", [*rows, rows[-3] | {"image": "new.jpg", "split": "train"}])
    with pytest.raises(PairspaceError, match=r"new\.jpg"):
        fit_photos(overwrite=True)
    assert before.items() <= files_of("model").items()
    assert verify("model") == [] and predict("model", "0.png") == answer

    Path("new.jpg").write_bytes(whole)
    caplog.clear()
    run = fit_photos(overwrite=True)
    assert "Extracting 1 photo with" in caplog.text
    assert len(run.cache().dataset) == len(rows) + 1 and run.cache().path == Path("model/cache").resolve()
    assert verify("model") == [] and not leftovers()


def test_a_run_that_diverges_replaces_none():
    imported(rows_of())
    train("c.zarr", "run", **HEAD)
    before = files_of("run")
    with pytest.raises(PairspaceError, match=r"diverged.*The run in run is kept"):
        train("c.zarr", "run", overwrite=True, lr=1e30, **HEAD)
    assert files_of("run") == before


def test_fine_tuning_replaces_a_run_only_if_it_does_not_diverge(rows, tiny_backbone):
    finetune("t.csv", "run", **TUNING, **tiny_backbone)
    before = files_of("run")
    with pytest.raises(PairspaceError, match=r"diverged.*is kept"):
        finetune("t.csv", "run", overwrite=True, lr=1e30, **TUNING | {"warm_start": True}, **tiny_backbone)
    assert files_of("run") == before

    replaced = finetune("t.csv", "run", overwrite=True, seed=1, **TUNING, **tiny_backbone)
    Path("run").rename("replaced")
    fresh = finetune("t.csv", "run", seed=1, **TUNING, **tiny_backbone)
    assert (replaced.record.cache, replaced.record.checksums) == (fresh.record.cache, fresh.record.checksums)
    assert verify("replaced") == [] and not leftovers()


@pytest.mark.slow
def test_a_run_on_claims_that_diverges_replaces_none(rows):
    from tests.vision_language import save_dual_model

    entail.write_pair_claims("t.csv", "claims.csv")
    cache = entail.extract_claims("claims.csv", "claims", backbone=save_dual_model(Path("clip").resolve(), "clip"))
    entail.train(cache, "run", epochs=1, device="cpu")
    before = files_of("run")
    with pytest.raises(PairspaceError, match=r"diverged.*is kept"):
        entail.train(cache, "run", epochs=2, lr=1e30, device="cpu", overwrite=True)
    assert files_of("run") == before
    assert entail.train(cache, "run", epochs=1, seed=1, device="cpu", overwrite=True).settings.seed == 1


def test_a_stopped_replacement_leaves_the_old_run_and_resumes(monkeypatch):
    imported(rows_of())
    figures = evaluate_run(train("c.zarr", "run", **HEAD)).figures()
    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    epochs = []

    def stop_once(epoch):
        epochs.append(epoch.number)
        if epochs == [1, 2]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("c.zarr", "run", seed=1, overwrite=True, callback=stop_once, **HEAD)
    assert evaluate_run("run").figures() == figures
    with pytest.raises(PairspaceError, match="--overwrite"):
        train("c.zarr", "run", seed=1, **HEAD)
    resumed = train("c.zarr", "run", seed=1, overwrite=True, callback=stop_once, **HEAD)
    assert epochs == [1, 2, 2, 3]
    assert resumed.record.checksums == train("c.zarr", "fresh", seed=1, **HEAD).record.checksums


@pytest.mark.slow
def test_a_whole_run_is_there_at_every_move_of_a_file(rows, fit_photos, monkeypatch):
    fit_photos()
    write_table("t.csv", rows[1:])
    photos_then = []

    def looking_first(move):
        def look_and_move(*arguments, **options):
            assert verify("model") == []
            photos_then.append(len(open_run("model").cache().dataset))
            return move(*arguments, **options)

        return look_and_move

    monkeypatch.setattr(Path, "replace", looking_first(Path.replace))
    monkeypatch.setattr(Path, "rename", looking_first(Path.rename))
    fit_photos(overwrite=True)
    assert photos_then == sorted(photos_then, reverse=True) and set(photos_then) == {len(rows), len(rows) - 1}


def test_a_run_that_is_replaced_while_in_use_says_so():
    imported(rows_of())
    opened = train("c.zarr", "run", **HEAD)
    train("c.zarr", "run", seed=1, overwrite=True, **HEAD)
    with pytest.raises(PairspaceError, match="replaced while it was in use"):
        opened.head()


def test_a_runs_cache_stays_unless_a_new_one_replaces_it(rows, fit_photos):
    fit_photos()
    figures = evaluate_run(train("model/cache", "other", **HEAD)).figures()
    imported(rows)
    fit("c.zarr", "model", overwrite=True)
    train("c.zarr", "model", overwrite=True, **HEAD)
    assert evaluate_run("other").figures() == figures

    write_table("t.csv", rows[1:])
    fit_photos(overwrite=True)
    assert len(open_cache("model/cache").dataset) == len(rows) - 1


def test_a_cache_that_no_run_made_is_not_replaced(fit_photos, extract):
    extract("t.csv", "--out", "c.zarr")
    train("c.zarr", "model", **HEAD)
    shutil.copytree("c.zarr", "model/cache")
    with pytest.raises(PairspaceError, match="left alone"):
        fit_photos(overwrite=True)


def test_fit_repairs_its_cache(fit_photos):
    run = fit_photos()
    features = run.cache().features(["all"])
    for damage in (
        lambda: DAMAGE["cut"](Path("model/cache/stage4/c/0/0"), 0),
        lambda: Path("model/cache/zarr.json").unlink(),
        lambda: shutil.rmtree("model/cache"),
    ):
        damage()
        assert verify("model")
        assert fit_photos().record == run.record
        assert verify("model") == [] and np.array_equal(run.cache().features(["all"]), features)


def test_fit_refuses_photos_that_its_backbone_was_fine_tuned_on(rows, tiny_backbone):
    finetune("t.csv", "tuned", **TUNING, **tiny_backbone)
    used = sum(row["split"] != "test" for row in rows)
    for source, options in (("t.csv", {"backbone": "tuned", "size": 32}), ("tuned/cache", {})):
        with pytest.raises(PairspaceError, match=f"fine-tuned on {used} of these {used} photos"):
            fit(source, "model", **options)
    assert not Path("model/run.json").exists()

    others = [row | {"image": f"other-{row['image']}"} for row in rows]
    write_photos(others)
    write_table("others.csv", others)
    assert fit("others.csv", "model", backbone="tuned", size=32).spec.backbone.endswith("fine-tuned")


def test_a_run_that_kept_its_frozen_start_is_not_called_fine_tuned(rows, extract):
    extract("t.csv", "--out", "c.zarr", "--precision", "float32")
    frozen = train("c.zarr", "frozen", **HEAD)
    still = {"lr": 1e-12, "relative_lr": 1e-12, "fixed_norms": True, "warm_start": True}
    run = finetune("t.csv", "run", start="frozen", epochs=1, precision="float32", device="cpu", **still)
    assert run.best_epoch == 0 and run.spec.backbone == frozen.spec.backbone
    assert run.spec.weights_sha256 == frozen.spec.weights_sha256
    assert "fine-tuned" not in cli("evaluate", "run").stdout


def test_the_best_recipe_takes_a_small_size(rows, extract):
    extract("t.csv", "--out", "c.zarr", "--recipe", "best")
    layers = open_cache("c.zarr").shapes
    assert "stage3.cov" in layers and "stage4.cov" not in layers
    train("c.zarr", "run", recipe="best", epochs=1, widths=8)
    assert "At 32 × 32 pixels" in extract("t.csv", "--out", "d.zarr", "--layers", "stage4.cov", fails=True).stderr


@pytest.mark.parametrize(
    ("error", "of_a_gpu"), [(MemoryError(), False), (torch.OutOfMemoryError("CUDA out of memory."), True)]
)
def test_another_device_is_advised_only_if_a_gpu_is_full(error, of_a_gpu, monkeypatch):
    def run_out(*_, **__):
        raise error

    imported(rows_of())
    monkeypatch.setattr("pairspace.fit.examples.Examples.load", run_out)
    message = cli("fit", "c.zarr", "--out", "model", fails=True).stderr
    assert "--recipe quick" in message and ("--device" in message) == of_a_gpu


@pytest.fixture(scope="module")
def trained(drawn_cache, tmp_path_factory):
    return train(drawn_cache, tmp_path_factory.mktemp("run"), **HEAD | {"widths": 24, "lr": 3e-3, "batch_size": 50})


@pytest.fixture
def export(trained, monkeypatch):
    """The command, with a stand-in for the slow tracing."""
    monkeypatch.setattr("pairspace.export.export._serialised", lambda _: b"model")
    return lambda *more, **outcome: cli("export", trained.path, "--out", "m.onnx", *more, **outcome)


@pytest.mark.parametrize("more", [(), ("--overwrite",)])
def test_a_file_that_appears_while_export_works_is_left_alone(export, more, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: Path("m.onnx").write_text("mine"))
    assert "left alone" in export(*more, fails=True).stderr
    assert Path("m.onnx").read_text() == "mine" and not leftovers()


@pytest.mark.parametrize("more", [(), ("--overwrite",)])
def test_a_file_that_appears_while_split_works_is_left_alone(more, monkeypatch):
    def draw(*arguments, **options):
        Path("s.csv").write_text("mine")
        return split_dataset(*arguments, **options)

    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    monkeypatch.setattr("pairspace.data.split_table.split_dataset", draw)
    assert "left alone" in cli("split", "t.csv", "--out", "s.csv", "--anew", *more, fails=True).stderr
    assert Path("s.csv").read_text() == "mine"


@pytest.mark.parametrize("can_be_nameless", [True, False] if hasattr(os, "O_TMPFILE") else [False])
def test_a_killed_export_leaves_nothing_or_is_cleared_away(export, can_be_nameless, monkeypatch):
    if not can_be_nameless:
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)

    def die(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as killed:
        killed.setattr(os, "fsync", die)
        killed.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process tidies nothing
        export(fails=True)
    assert bool(list(Path().iterdir())) != can_be_nameless
    export()
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


@pytest.mark.slow
def test_the_manuals_program_agrees_with_predict_on_cut_outs_and_deep_photos(trained, drawn_cache, capsys, monkeypatch):
    monkeypatch.setattr("pairspace.runtime.hardware.has_bfloat16", lambda _: False)  # as the model is in float32
    cli("export", trained.path, "--out", "model.onnx")
    program = re.search(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)[1]
    for name in drawn_cache.dataset.images[::150]:
        photo = Image.open(drawn_cache.dataset.root / name).resize((96, 96))  # a larger JPEG is shrunk as it is read
        grey = np.asarray(photo.convert("L"))
        is_kept = grey < np.median(grey)
        cut_out = np.dstack([np.asarray(photo), np.full_like(grey, 255)]) * is_kept[..., None]
        deep = Image.fromarray(grey.astype(np.uint16) * 257)
        for image, options in (
            (Image.fromarray(cut_out), {"format": "PNG"}),
            (deep, {"format": "PNG"}),
            (deep, {"format": "TIFF", "tiffinfo": {262: 0}}),
            (Image.fromarray(grey / np.float32(255)), {"format": "TIFF"}),
            (photo, {"format": "JPEG", "icc_profile": rgb_profile("prophoto")}),
            (photo, {"format": "JPEG", "icc_profile": b"broken"}),
            (Image.fromarray(cut_out), {"format": "PNG", "icc_profile": rgb_profile("prophoto")}),
            (deep, {"format": "PNG", "icc_profile": grey_profile(1.0)}),
            (photo.convert("CMYK"), {"format": "JPEG", "icc_profile": cmyk_profile()}),
        ):
            image.save("new.jpg", **options)
            exec(program, {})
            state, object_, probability, doubt = capsys.readouterr().out.split()
            (prediction,) = predict(trained, "new.jpg", device="cpu")
            best = prediction.pairs[0]
            assert (state, object_, doubt == "unsure") == (best.state, best.object, prediction.unsure)
            assert float(probability) == pytest.approx(best.probability, abs=0.01)


def test_a_photo_that_is_skipped_is_named_and_the_others_count_as_extracted(extract, tiny_backbone):
    rows = small_set.rows_of()
    small_set.write_photos(rows)
    small_set.write_table("t.csv", rows)
    Path("1.png").write_bytes(Path("1.png").read_bytes()[:200])
    assert "nothing to extract" not in extract("t.csv", "--out", "c.zarr", "--skip-unreadable").stderr
    fitted = cli("fit", "t.csv", "--out", "model", "--skip-unreadable", *flags(size=32, **tiny_backbone))
    assert "1.png" in fitted.stderr
