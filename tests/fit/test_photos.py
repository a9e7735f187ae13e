"""From photos to a fitted run, and from there to predictions and to figures on other photos."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from pairspace.data import read_dataset
from pairspace.fit import fit
from pairspace.report import writer
from pairspace.runs import Estimate, Predictor, evaluate_photos
from tests.helpers import cli, flags

PATTERN = "{object}/{state}"


@pytest.fixture(scope="module", autouse=True)
def no_drawing():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "_render", lambda *_: b"")
        yield


@pytest.fixture(scope="module")
def folder(drawn, tmp_path_factory):
    """Synthetic shapes of three states and two objects: five of each pair in `old`, and two more in `new`."""
    folder, dataset = tmp_path_factory.mktemp("own"), read_dataset(drawn)
    for state, object_ in np.argwhere(dataset.seen[:3, :2]):
        for number, row in enumerate(np.flatnonzero((dataset.states == state) & (dataset.objects == object_))[:7]):
            names = dataset.vocabulary.objects[object_], dataset.vocabulary.states[state]
            (place := folder.joinpath("old" if number < 5 else "new", *names)).mkdir(parents=True, exist_ok=True)
            shutil.copy(dataset.root / dataset.images[row], place)
    return folder


@pytest.fixture(scope="module")
def run(folder, tiny_backbone):
    return fit(folder / "old", folder / "run", pattern=PATTERN, size=32, **tiny_backbone)


def rows_of(root):
    return [[str(path), path.parent.name, path.parent.parent.name] for path in sorted(root.glob("*/*/*"))]


def write(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(), *rows])
    return path


def test_figures_are_those_of_predict_without_the_photos_it_learnt(run, folder, tmp_path):
    new, old = rows_of(folder / "new"), rows_of(folder / "old")
    new[0][1], copy = "=mouldy", shutil.copy(old[0][0], tmp_path / "copy.png")
    shouted = [[path, state, object_.upper()] for path, state, object_ in (*new, [copy, *old[0][1:]], old[1])]
    table = write(tmp_path / "t.csv", "image state object", shouted)
    printed = cli("evaluate", run.path, "--photos", table, "--json")
    result, named = json.loads(printed.stdout), [each.pairs[0] for each in Predictor(run)([row[0] for row in new])]
    hits = np.array([(each.state, each.object) for each in named]) == np.array(new)[:, 1:]
    assert [result[f"{kind}accuracy"] for kind in ("", "state_", "object_")] == [hits.all(1).mean(), *hits.mean(0)]
    assert (result["images"], result["trained_on"]) == (len(new), [str(copy), old[1][0]])
    assert (result["unknown_states"], result["unknown_objects"]) == ({"=mouldy": 1}, {})
    assert "trained on 2 of these" in printed.stderr and "=mouldy (1)" in printed.stderr
    assert len(evaluate_photos(run, table, allow_leaks=True).answers) == len(new) + 2


def test_photos_that_would_give_a_wrong_figure_are_refused(run, folder, drawn, tiny_backbone, tmp_path):
    command = "evaluate", run.path, "--photos"
    assert "trained on all" in cli(*command, folder / "old", "--pattern", PATTERN, fails=True).stderr
    assert "knows none of these" in cli(*command, folder / "new", "--pattern", "{state}/{object}", fails=True).stderr
    rows = rows_of(folder / "new")
    table = write(tmp_path / "t.csv", "image state object", [["gone.png", *rows[0][1:]], *rows])
    assert "gone.png" in cli(*command, table, fails=True).stderr
    assert "1 photos cannot be read" in cli(*command, table, "--skip-unreadable", "--per-class").stderr
    both = write(tmp_path / "t.csv", "image state object split", [[*rows[0], "test"], *([*r, "train"] for r in rows)])
    assert "two splits" in cli("fit", both, "--out", tmp_path / "r", *flags(**tiny_backbone), fails=True).stderr


def test_arrays_tensors_and_bytes_are_read_as_their_file_is(run, folder):
    path, predictor = next((folder / "new").glob("*/*/*")), Predictor(run)
    pixels = np.array(Image.open(path).convert("RGB"))
    given = [path, path.read_bytes(), pixels, pixels / 255, torch.from_numpy(pixels).permute(2, 0, 1), pixels[None]]
    first, *others = (each.pairs[0] for each in predictor(given))
    assert [each.probability for each in others] == pytest.approx([first.probability] * 5, abs=3e-3)
    (row,) = csv.DictReader(cli("predict", run.path, path, "--csv", "--topk", 1).stdout.splitlines())
    assert float(row["probability"]) == pytest.approx(first.probability, abs=1e-3) and row["unsure"]


@pytest.mark.parametrize("kind", ["state", "object"])
def test_labels_of_one_kind(kind, run, folder, tiny_backbone, tmp_path):
    if kind == "state":
        source, layout = folder / "old", ["--pattern", "*/{state}"]
    else:
        source, layout = write(tmp_path / "t.csv", "image object", [row[::2] for row in rows_of(folder / "old")]), []
    assert "`fit` takes these photos" in cli("check", source, *layout).stdout
    printed = cli("fit", source, *layout, "--out", tmp_path / "run", *flags(size=32, **tiny_backbone))
    assert f"the {kind}" in printed.stdout and "the pair" not in printed.stdout and "is 'any'" in printed.stderr
    assert getattr(Estimate(tmp_path / "run").run.vocabulary, f"{kind}s") == getattr(run.vocabulary, f"{kind}s")
    alone = evaluate_photos(tmp_path / "run", folder / "new", pattern=PATTERN).as_dict()
    assert alone["accuracy"] == alone[f"{kind}_accuracy"] and not alone["warnings"]
    of_pairs = evaluate_photos(run, source, allow_leaks=True, pattern=layout[1] if layout else None).as_dict()
    assert of_pairs["accuracy"] is None and of_pairs[f"{kind}_accuracy"] > 0.6


def test_a_corrected_label_reads_no_photo_again(run, folder, tiny_backbone, tmp_path):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    first, *_, last = sorted((tmp_path / "old").glob("*/*/*"))
    first.rename(last.with_name("moved.png"))
    (tmp_path / "run/notes.txt").write_text("mine")
    command = "fit", tmp_path / "old", "--out", tmp_path / "run", *flags(pattern=PATTERN, size=32, **tiny_backbone)
    assert "labels or backbone differ" in cli(*command, fails=True).stderr
    assert "nothing to extract" in cli(*command, "--overwrite").stderr
    assert 'title="' + "/".join(last.parts[-3:-1]) + '/moved.png"' in (tmp_path / "run/report/report.html").read_text(
        "utf-8"
    )
    assert (tmp_path / "run/notes.txt").exists()
