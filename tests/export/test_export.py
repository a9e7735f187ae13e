import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from pairspace import PairspaceError
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data import read_dataset
from pairspace.export import export, export_model
from pairspace.export.pipeline import FILTERS, plain_view
from pairspace.extract import extract
from pairspace.extract.images import load_pixels
from pairspace.features import join_caches
from pairspace.fit import fit
from pairspace.runs import predict
from pairspace.runs.classifier import UNDER_PROMISE
from pairspace.train import train
from tests.helpers import SMALL, cli, small_settings, write_vectors
from tests.vision_language import save_dual_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(drawn_cache, tmp_path_factory):
    return train(drawn_cache, tmp_path_factory.mktemp("run"), **SMALL)


@pytest.fixture(scope="module")
def model(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.onnx"
    cli("export", run.path, "--out", path)
    return path


def photos_of(cache, count=12):
    return [cache.dataset.root / name for name in cache.dataset.images[:: len(cache.dataset) // count]]


def assert_agrees(model, run, photos, **choices):
    session = onnxruntime.InferenceSession(model)
    states, objects = (json.loads(session.get_modelmeta().custom_metadata_map[key]) for key in ("states", "objects"))
    outputs = session.run(None, {"photos": np.stack([np.asarray(photo) for photo in photos])})
    with mock.patch("pairspace.runtime.hardware.has_bfloat16", lambda _: False):  # as the model computes in float32
        predictions = predict(run, photos, len(states) * len(objects), device="cpu", **choices)
    for row, prediction in zip(outputs[0], predictions, strict=True):
        wanted = np.zeros((len(states), len(objects)))
        for guess in prediction.pairs:
            wanted[states.index(guess.state), objects.index(guess.object)] = guess.probability
        assert row == pytest.approx(wanted.ravel(), abs=0.02)
    assert len(set(outputs[0].argmax(1))) > 1
    return outputs, predictions


@pytest.mark.parametrize("interpolation", FILTERS)
def test_resizing_gives_pillows_pixels(interpolation):
    rng, means = np.random.default_rng(0), []
    for case in range(40):
        resize, crop, width, height = rng.integers(16, 48, 4).tolist()
        cropped = Preprocessing(resize, crop, interpolation=interpolation)
        preprocessing = replace(cropped, whole=(width, height)) if case % 2 else cropped
        pixels = rng.integers(64, 192, size=(*rng.integers(5, 200, 2), 3), dtype=np.uint8)
        wanted = load_pixels(Image.fromarray(pixels), preprocessing).astype(int)
        errors = np.abs(plain_view(torch.from_numpy(pixels)[None], preprocessing)[0].numpy() - wanted)
        assert errors.max() <= 2
        means.append(errors.mean())
    assert np.median(means) < 0.01  # Pillow rounds tall photos in another order, and halves may go either way


def test_the_manuals_program_agrees_with_predict_and_loads_no_torch(run, model, drawn_cache, tmp_path):
    (tmp_path / "model.onnx").write_bytes(model.read_bytes())
    program = re.search(r"```python\n(.*?)```", Path("docs/deploying.md").read_text("utf-8"), re.DOTALL)[1]
    with Image.open(photos_of(drawn_cache)[3]) as photo:
        photo.resize((90, 70)).save(tmp_path / "new.jpg")
    guard = "import sys; sys.modules['torch'] = sys.modules['pairspace'] = None\n"
    printed = subprocess.run([sys.executable, "-c", guard + program], cwd=tmp_path, capture_output=True, check=True)
    state, object_, probability, _ = printed.stdout.decode().split()
    best = predict(run, tmp_path / "new.jpg", device="cpu")[0].pairs[0]
    assert (state, object_, float(probability)) == (best.state, best.object, pytest.approx(best.probability, abs=0.02))

    assert_agrees(tmp_path / "model.onnx", run, [*map(Image.open, photos_of(drawn_cache))])
    assert str(Path(export.__file__).parent).encode() not in (tmp_path / "model.onnx").read_bytes()
    assert "--overwrite" in cli("export", run.path, "--out", tmp_path / "model.onnx", fails=True).stderr


def test_the_free_axes_have_plain_names(model):
    session = onnxruntime.InferenceSession(model)
    assert session.get_inputs()[0].shape == ["photos", "height", "width", 3]
    assert session.get_outputs()[0].shape[0] == "photos"


def test_a_head_of_pairs_on_joined_caches_keeps_its_world_and_is_unsure(drawn, drawn_cache, tiny_backbone, tmp_path):
    exact = {"device": "cpu", "precision": "float32", **tiny_backbone}  # so that every CPU has the same limit
    crops = extract(drawn, tmp_path / "crops", size=24, view="crop", dtype="float16", **exact)
    joined = join_caches([extract(drawn, tmp_path / "whole", size=32, **exact), crops], tmp_path / "joined")
    vectors = write_vectors(tmp_path / "vectors.txt", joined.dataset.vocabulary)
    run = train(joined, tmp_path / "run", standardise=True, **small_settings("compcos", vectors))
    model = export_model(run, tmp_path / "model.onnx", world="seen")
    photos = [*map(Image.open, photos_of(drawn_cache))]
    noise = np.random.default_rng(0).integers(256, size=np.shape(photos[0]), dtype=np.uint8)
    (probabilities, unsure), predictions = assert_agrees(model, run, [*photos, Image.fromarray(noise)], world="seen")
    assert not probabilities[:, ~run.seen.ravel()].any()
    assert unsure.tolist() == [each.unsure for each in predictions] and unsure[-1] and not unsure.all()


def test_the_best_recipes_layers_are_exported(drawn, drawn_cache, tiny_backbone, tmp_path):
    exact = {"recipe": "best", "device": "cpu", "precision": "float32"}
    cache = extract(drawn, tmp_path / "cache", size="48x32", **exact, **tiny_backbone)
    run = train(cache, tmp_path / "run", widths=16, epochs=3, **exact)
    assert_agrees(export_model(run, tmp_path / "model.onnx"), run, [*map(Image.open, photos_of(drawn_cache))])


def test_a_model_that_would_differ_is_not_written(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_traced", lambda *_: onnx.load(model))
    with pytest.raises(PairspaceError, match="other probabilities than the run"):
        export_model(run, tmp_path / "model.onnx", bias=run.bias + 0.5)
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_refused(run, cache, drawn_cache, tmp_path):
    model = tmp_path / "model.onnx"
    assert (
        "made elsewhere" in cli("export", train(cache, tmp_path / "a", **SMALL).path, "--out", model, fails=True).stderr
    )
    knn = train(drawn_cache, tmp_path / "knn", head="knn")
    assert "torch operations alone" in cli("export", knn.path, "--out", model, fails=True).stderr
    assert "is no run" in cli("export", cache.path, "--out", model, fails=True).stderr
    assert ".onnx" in cli("export", run.path, "--out", tmp_path / "model.npz", fails=True).stderr
    assert not model.exists()
    model.write_bytes(b"someone's own")
    assert "left alone" in cli("export", run.path, "--out", model, "--overwrite", fails=True).stderr
    assert model.read_bytes() == b"someone's own"


@pytest.mark.parametrize(("kind", "head"), [("clip", "zero-shot"), ("siglip", "csp")])
def test_a_prompt_head_is_exported_with_its_prompts(kind, head, drawn, tmp_path):
    dataset, model = read_dataset(drawn).subset(np.arange(0, 540, 3)), save_dual_model(tmp_path / "dual", kind)
    cache = extract(dataset, tmp_path / "cache", backbone=model, precision="float32")
    run = train(cache, tmp_path / "run", head=head, epochs=1)
    export_model(run.path, tmp_path / "model.onnx")
    assert_agrees(tmp_path / "model.onnx", run, [Image.open(file).resize((32, 32)) for file in photos_of(cache)])


def test_the_file_is_for_onnxruntime_1_18(model):
    stored = onnx.load(model)
    assert (stored.ir_version, {each.domain: each.version for each in stored.opset_import}[""]) == (10, 18)


def test_a_table_of_prompts_counts_towards_the_size(drawn, tmp_path, monkeypatch):
    dataset, model = read_dataset(drawn).subset(np.arange(0, 540, 3)), save_dual_model(tmp_path / "dual", "clip")
    run = train(extract(dataset, tmp_path / "cache", backbone=model), tmp_path / "run", head="zero-shot")
    monkeypatch.setattr(export, "_MOST_BYTES", 200_000)
    with pytest.raises(PairspaceError, match="one ONNX file holds 2"):
        export_model(run, tmp_path / "model.onnx", new_objects=[f"ring {number}" for number in range(900)])
    export_model(run, tmp_path / "model.onnx")


def test_a_promised_accuracy_is_fixed_in_the_file(drawn_cache, tmp_path):
    run = fit(drawn_cache, tmp_path / "run", all_photos=True)
    photos = [*map(Image.open, photos_of(drawn_cache, 60))]
    promise = round((1 + run.record.fit["estimate"]["accuracy"]) / 2, 2)
    cli("export", run.path, "--out", tmp_path / "model.onnx", "--min-accuracy", promise)
    (_, unsure), predictions = assert_agrees(tmp_path / "model.onnx", run, photos, min_accuracy=promise)
    assert np.mean(unsure == [prediction.unsure for prediction in predictions]) > 0.95
    assert UNDER_PROMISE in [prediction.reason for prediction in predictions]
