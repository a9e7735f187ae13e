"""Each command with --device cuda, beside the same on the CPU. They take few steps, so that a simulated GPU can too."""

import gc
import json
from unittest import mock

import numpy as np
import pytest
import torch

from pairspace.data import read_dataset
from pairspace.data.synthetic import draw_shapes
from pairspace.extract import extract
from pairspace.features import open_cache
from pairspace.heads import HEADS
from pairspace.runs import Predictor, evaluate_run, open_run, open_sweep
from pairspace.train import sweep, train
from pairspace.words.text_encoder import TextEncoder
from tests.helpers import cli, flags, small_settings, write_vectors
from tests.vision_language import save_dinov2, save_dual_model

pytestmark = pytest.mark.cuda
ON_GPU = ("--device", "cuda")
FEW_STEPS = ("--epochs", 2, "--widths", 16)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=2, held_out_per_pair=2)
    return root


@pytest.fixture(scope="module")
def photo(photos):
    dataset = read_dataset(photos)
    return dataset.root / dataset.images[0]


@pytest.fixture(scope="module")
def gpu_cache(photos, tiny_backbone, tmp_path_factory):
    return extract(photos, tmp_path_factory.mktemp("gpu") / "cache", size=32, device="cuda", **tiny_backbone)


@pytest.fixture(scope="module")
def siglip_cache(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip")
    return extract(photos, folder / "cache", backbone=save_dual_model(folder / "model", "siglip"), device="cuda")


def printed(*arguments):
    return json.loads(cli(*arguments, "--json").stdout)


def require_same_predictions(run, photo):
    """The GPU's backbone is in float16, so a probability may differ a little."""
    found = {}
    for device in ("cuda", "cpu"):
        (prediction,) = printed("predict", run, photo, "--topk", 99, "--device", device)
        found[device] = {(pair["state"], pair["object"]): pair["probability"] for pair in prediction["pairs"]}
    assert found["cuda"] == pytest.approx(found["cpu"], abs=0.03)


@pytest.mark.parametrize("recipe", ["default", "quick", "best", "paper"])
def test_the_main_job_under_each_recipe(recipe, photos, photo, tiny_backbone, tmp_path):
    options = flags(size=64, recipe=recipe, **tiny_backbone)
    cli("extract", photos, "--out", tmp_path / "gpu", *options, *ON_GPU)
    cli("extract", photos, "--out", tmp_path / "cpu", *options, "--device", "cpu", "--precision", "float32")
    on_gpu, on_cpu = (open_cache(tmp_path / name).features(["all"]) for name in ("gpu", "cpu"))
    assert open_cache(tmp_path / "gpu").spec.precision == "float16"
    assert np.linalg.norm(on_gpu - on_cpu) < 0.02 * np.linalg.norm(on_cpu)

    cli(
        "train", tmp_path / "gpu", "--out", tmp_path / "run", "--recipe", recipe, "--epochs", 3, "--widths", 16, *ON_GPU
    )
    run = open_run(tmp_path / "run")
    record = printed("evaluate", run.path, "--split", "val", *ON_GPU)
    assert (record["exact"] if run.record.exact else record)["auc"] == pytest.approx(run.validation["auc"])
    require_same_predictions(run.path, photo)


def test_both_ablations(gpu_cache, photos, tmp_path):
    options = (*FEW_STEPS, "--seed", "0,1", *ON_GPU)
    cli("ablate", "depth", gpu_cache.path, "--out", tmp_path / "depth", "--depth", "1,2", "--lr", 0.01, *options)
    scores = photos / "feasibility.csv"
    shown = cli("ablate", "masking", gpu_cache.path, "--out", tmp_path / "masking", "--feasibility", scores, *options)
    assert "oracle" in shown.stdout
    for name in ("depth", "masking"):
        assert [run.status for run in open_sweep(tmp_path / name).runs] == ["finished"] * 4


@pytest.mark.parametrize("name", HEADS)
def test_each_head_scores_on_the_gpu_as_on_the_cpu(name, gpu_cache, siglip_cache, photo, tmp_path):
    settings = {"head": name}
    if not HEADS[name].uses_text:
        settings = small_settings(name, write_vectors(tmp_path / "words.txt", gpu_cache.dataset.vocabulary))
        settings["standardise"] = True
    if HEADS[name].learns:
        settings |= {"epochs": 3, "batch_size": 64}  # a step to warm up, one to capture, and one to replay
    cache = siglip_cache if HEADS[name].uses_text else gpu_cache
    run = train(cache, tmp_path / "run", **settings | {"device": "cuda", "precision": "auto"})
    on_gpu, on_cpu = (evaluate_run(run, device=device).predicted_pairs() for device in ("cuda", "cpu"))
    assert np.mean(on_gpu == on_cpu) > 0.9
    require_same_predictions(run.path, photo)


def test_fit_predict_and_export(photos, photo, tiny_backbone, tmp_path):
    fitted = printed("fit", photos, "--out", tmp_path / "model", *flags(size=32, **tiny_backbone), *ON_GPU)
    assert fitted["images"] > 0 and printed("evaluate", tmp_path / "model", *ON_GPU)["images"] > 0
    require_same_predictions(tmp_path / "model", photo)
    (nearest,) = printed("neighbors", tmp_path / "model/cache", photo, "--topk", 1, *ON_GPU)
    assert nearest["neighbors"][0]["cosine"] == pytest.approx(1, abs=1e-3)
    cli("export", tmp_path / "model", "--out", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").stat().st_size > 10_000


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_finetune(recipe, photos, photo, tmp_path):
    backbone = save_dinov2(tmp_path / "dino")
    options = ("--backbone", backbone, "--recipe", recipe, "--size", 16, "--precision", "float32", *FEW_STEPS)
    cli("finetune", photos, "--out", tmp_path / "run", "--no-warm-start", "--no-standardise", *options, *ON_GPU)
    run = open_run(tmp_path / "run")
    assert len(run.history) == 2 and run.spec.precision == "float32"
    require_same_predictions(run.path, photo)


def test_exporting_a_zero_shot_run_embeds_no_prompt_again(siglip_cache, tmp_path):
    run = train(siglip_cache, tmp_path / "run", head="zero-shot", templates="{object} of {state}", device="cuda")
    with mock.patch.object(TextEncoder, "_run", side_effect=AssertionError("a prompt was embedded")):
        cli("export", run.path, "--out", tmp_path / "model.onnx")


def test_a_kept_predictor_checks_its_backbone_once(gpu_cache, photo, tmp_path):
    predictor = Predictor(train(gpu_cache, tmp_path, epochs=1, widths=4, device="cuda"), device="cuda")
    first = predictor(photo)
    with mock.patch("pairspace.extract.extractor.plain_network", side_effect=AssertionError("checked again")):
        assert predictor(photo)[0].pairs == first[0].pairs


def test_memory_is_level_over_a_sweep(cache, tmp_path):
    """With no collection of cycles, which would hide that something still refers to an earlier fold."""
    held = []

    def count_features(_):
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and each.is_cuda]
        held.append(sum(len(each) > 100 for each in tensors if each.ndim == 2))

    gc.collect()
    gc.disable()
    try:
        sweep(cache, tmp_path, folds=3, epochs=1, widths=4, batch_size=999, device="cuda", callback=count_features)
    finally:
        gc.enable()
    assert held[0] > 0 and held == held[:1] * 3


@pytest.mark.filterwarnings("error:.*register_generator_state")
def test_a_graph_needs_no_deprecated_call(cache, tmp_path, monkeypatch):
    if torch.__version__ < "2.14":
        pytest.skip("this torch needs it")

    class Later(torch.cuda.CUDAGraph):
        register_generator_state = property()  # reading it raises AttributeError

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Later)
    assert len(train(cache, tmp_path, epochs=3, widths=4, batch_size=999, device="cuda").history) == 3
