"""The guide's own commands, on a part of VegNet, and what a user does next."""

import csv
import io
import json
import re
import shlex
import shutil
import zipfile
from contextlib import chdir, redirect_stdout
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pairspace import PairspaceError
from pairspace.data import read_dataset
from pairspace.extract import extract
from pairspace.features import open_cache
from pairspace.heads import HEADS
from pairspace.runs import Predictor, evaluate_run
from pairspace.train import finetune, train
from tests.helpers import cli, shared, small_settings, write_scores, write_vectors

pytestmark = pytest.mark.slow

GUIDE = Path(__file__).parents[2] / "docs/own-photos.md"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guide")
    with zipfile.ZipFile(shared("vegnet.zip")) as archive:
        photos = sorted(name for name in archive.namelist() if name.lower().endswith(".jpg"))
        archive.extractall(folder, photos[::5])
        (folder / "new.jpg").write_bytes(archive.read(photos[1]))
        archive.extractall(folder / "more", photos[2::50])
        archive.extractall(folder / "unlabelled", photos[3::50])
    (folder / "more/vegnet").rename(folder / "later")
    blocks, printed = (
        re.findall(r"```(sh|python)\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL),
        io.StringIO(),
    )
    with chdir(folder), redirect_stdout(printed):
        for language, code in blocks:
            if language == "python":
                exec(code, {})
            else:
                print(*(cli(*shlex.split(line)[1:]).stdout for line in code.splitlines()))
        shutil.copytree("old/cache", "vegnet.zarr")  # which lends its rows
        cli("extract", "vegnet", "--pattern", "{object}/{state}", "--out", "vegnet.zarr")
    (folder / "printed.txt").write_text(printed.getvalue(), "utf-8")
    return folder


def test_the_guide_ends_in_a_report_and_a_prediction(folder):
    page, printed = ((folder / name).read_text("utf-8") for name in ("model/report/report.html", "printed.txt"))
    assert "data:image/jpeg" in page and 'alt="reliability"' in page and "data:image/png;base64,iVBOR" in page
    assert re.search(r"new\.jpg +1 .*Bell Pepper +0\.\d+ +(0\.[5-9]|1\.0)", printed)
    accuracies = [*map(float, re.findall(r"the pair +([\d.]+)", printed))]  # of each `fit` and each `evaluate`
    assert len(accuracies) >= 4 and min(accuracies) > 60
    assert len(re.findall(r"^\S*unlabelled/", printed, re.MULTILINE)) == 20
    assert (folder / "changes/report.html").exists()


@pytest.mark.parametrize("masked", [False, True])
def test_predict_agrees_with_evaluate_with_no_cache_at_hand(folder, tmp_path, masked):
    cache = open_cache(shutil.copytree(folder / "vegnet.zarr", tmp_path / "cache"))
    dataset, scores = cache.dataset, tmp_path / "scores.csv"
    write_scores(scores, dataset.vocabulary, dataset.closed_world("val").astype(int))
    run = train(cache, tmp_path / "run", epochs=10, lr=1e-3, depth=2, feasibility=scores if masked else None)
    evaluation = evaluate_run(run)
    expected = [*map(dataset.vocabulary.pair_name, evaluation.predicted_pairs())]
    assert evaluation.removed()["true_pairs"] > 0 or not masked
    shutil.rmtree(cache.path)
    photos = [dataset.root / dataset.images[row] for row in dataset.rows("test")]
    printed = json.loads(
        cli("predict", run.path.rename(tmp_path / "elsewhere"), *photos, "--json", "--bias", "validation").stdout
    )
    assert [f"{each['pairs'][0]['state']} {each['pairs'][0]['object']}" for each in printed] == expected


def test_folders_pil_images_and_unreadable_files(folder, tmp_path):
    shutil.copy(folder / "new.jpg", tmp_path / "=a.jpg")
    predictor = Predictor(folder / "model")
    (from_file,), (from_image,) = predictor(tmp_path), predictor(Image.open(folder / "new.jpg"))
    assert from_file.pairs == from_image.pairs
    (tmp_path / "b.png").write_text("no picture")
    with pytest.raises(PairspaceError, match=r"b\.png: not a JPEG(.|\n)*c\.jpg: missing"):
        predictor([tmp_path, tmp_path / "c.jpg"])
    with chdir(tmp_path):
        rows = list(
            csv.DictReader(cli("predict", folder / "model", ".", "--csv", "--skip-unreadable").stdout.splitlines())
        )
    assert [(row["image"], row["state"]) for row in rows] == [("'=a.jpg", guess.state) for guess in from_file.pairs]


def test_a_training_photo_is_its_own_nearest_neighbour(folder):
    dataset = open_cache(folder / "vegnet.zarr").dataset
    photo = dataset.root / dataset.images[dataset.rows("train")[7]]
    (found,) = json.loads(cli("neighbors", folder / "vegnet.zarr", photo, "--json").stdout)
    assert found["neighbors"][0] == {
        "neighbor": str(photo),
        "state": photo.parent.name,
        "object": photo.parent.parent.name,
        "cosine": pytest.approx(1, abs=2e-3),
    }
    assert len(found["neighbors"]) == 5


def test_a_corrected_label_extracts_nothing_and_a_copy_is_left_out(folder, tmp_path):
    cli("split", folder / "vegnet", "--pattern", "{object}/{state}", "--out", tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))
    trained = next(row for row in rows if row[3] == "train")
    shutil.copy(tmp_path / trained[0], tmp_path / "copy.jpg")
    rows[1][1] = "Ripe"
    with (tmp_path / "t.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([*rows, ["copy.jpg", *trained[1:3], "test"]])
    train(shutil.copytree(folder / "vegnet.zarr", tmp_path / "vegnet.zarr"), tmp_path / "run", epochs=1, depth=1)
    assert "nothing to extract" in cli("extract", tmp_path / "t.csv", "--out", tmp_path / "vegnet.zarr").stderr
    assert "has changed since" in cli("evaluate", tmp_path / "run", fails=True).stderr
    assert "Warning: Photos with an identical copy" in cli("check", tmp_path / "t.csv").stdout
    cli("train", tmp_path / "vegnet.zarr", "--out", tmp_path / "r", "--epochs", 1)
    assert "1 leaked photo left out" in " ".join(cli("evaluate", tmp_path / "r").stdout.split())


def test_every_head_predicts_and_fine_tunes(drawn, tiny_backbone, tmp_path):
    dataset = read_dataset(drawn).subset(np.arange(0, 540, 3))
    cache = extract(dataset, tmp_path / "cache", size=32, device="cpu", **tiny_backbone)
    vectors, rows = write_vectors(tmp_path / "vectors.txt", dataset.vocabulary), dataset.rows("test")
    for name in (name for name, head in HEADS.items() if head.learns and not head.uses_text):
        frozen = train(cache, tmp_path / name, **small_settings(name, vectors) | {"epochs": 1})
        tuned = finetune(dataset, tmp_path / f"{name}-tuned", start=frozen.path, epochs=1, device="cpu")
        predictions = Predictor(tuned, device="cpu", bias="validation")(
            [dataset.root / dataset.images[row] for row in rows], 1
        )
        expected = map(dataset.vocabulary.pair_name, evaluate_run(tuned, device="cpu").predicted_pairs())
        firsts = [prediction.pairs[0] for prediction in predictions]
        agreed = [f"{first.state} {first.object}" == pair for first, pair in zip(firsts, expected, strict=True)]
        assert tuned.settings.head == name and np.mean(agreed) > 0.9
