"""Photos that a run has learnt from are not scored, however they come back. All photos and features are synthetic."""

import csv
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pairspace import PairspaceError
from pairspace.data import benchmarks, read_dataset, split_dataset
from pairspace.data.labels import Entry, assemble
from pairspace.features import import_features, open_cache, write_cache
from pairspace.fit import fit
from pairspace.report import writer
from pairspace.runs import Estimate, evaluate_photos, evaluate_run, open_run
from tests.cases.small_set import QUICK, features_of, imported, rows_of, without, words, write_photos, write_table
from tests.helpers import cli, flags, toy_data

PATTERN = "{object}/{state}"
SPLIT = ("--pattern", PATTERN, "--stratified", "--out", "s.csv", "--overwrite")


@pytest.fixture
def no_drawing(monkeypatch):
    monkeypatch.setattr(writer, "_render", lambda *_: b"")


def write_blobs(root, count, seed=0):
    """Random 4 × 4 pictures, enlarged, which say nothing of their labels. File names recur in every folder."""
    rng = np.random.default_rng(seed)
    for state, object_, number in itertools.product(("dry", "wet"), ("cup", "hat", "pot"), range(count)):
        Path(root, object_, state).mkdir(parents=True, exist_ok=True)
        blob = Image.fromarray(rng.integers(256, size=(4, 4, 3), dtype=np.uint8))
        blob.resize((64, 64), Image.Resampling.BILINEAR).save(Path(root, object_, state, f"{number}.png"))


def evaluated(*arguments):
    return json.loads(cli("evaluate", *arguments, "--json").stdout)


def listing(labels, names=None):
    names = names or [f"{number}.jpg" for number in range(len(labels))]
    return assemble(Path("nowhere"), [Entry("", name, *pair) for name, pair in zip(names, labels, strict=True)])


@pytest.mark.slow
def test_no_photo_is_read_from_a_run_a_cache_or_a_report(tiny_backbone):
    write_blobs(".", 5)
    command = ("fit", ".", "--out", "model", *flags(pattern=PATTERN, size=32, **tiny_backbone))
    cli(*command)
    cli("report", "model", "--out", "shown")
    assert list(Path("model").rglob("*.png")) and list(Path("shown").rglob("*.png"))
    cli(*command)
    cli(*command, "--overwrite")
    assert open_run("model").vocabulary.objects == ("cup", "hat", "pot") and len(Estimate("model").answers) == 30
    for folder in ("model", "shown"):
        assert "no folder of photos" in cli("predict", "model", folder, fails=True).stderr


def splits_by_bytes():
    rows = csv.DictReader(Path("s.csv").read_text().splitlines())
    return {Path(row["image"]).read_bytes(): row["split"] for row in rows}


CHANGES = {
    "nothing": lambda: None,
    "folder": lambda: Path("photos").rename("pictures"),
    "label": lambda: Path("photos/cup").rename("photos/mug"),
    "moved": lambda: [Path(f"photos/cup/dry/{n}.png").rename(f"photos/hat/wet/moved-{n}.png") for n in range(6)],
    "deleted": lambda: Path("photos/cup/dry/0.png").unlink(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_photos_keep_their_splits_until_anew(change):
    write_blobs("photos", 12)
    cli("split", "photos", *SPLIT, "--seed", 1)
    before = splits_by_bytes()
    CHANGES[change]()
    folder = "pictures" if change == "folder" else "photos"
    cli("split", folder, *SPLIT)
    assert splits_by_bytes().items() <= before.items() and len(splits_by_bytes()) >= len(before) - 1
    cli("split", folder, *SPLIT, "--anew")
    assert not splits_by_bytes().items() <= before.items()


def test_an_edited_photo_is_known_by_its_path_and_a_split_that_cannot_be_kept_stays():
    write_blobs("photos", 12)
    cli("split", "photos", *SPLIT, "--seed", 1)
    before = read_dataset("s.csv").digest()
    write_blobs("photos", 12, seed=1)
    cli("split", "photos", *SPLIT)
    assert read_dataset("s.csv").digest() == before

    write_table("s.csv", without("sha256", list(csv.DictReader(Path("s.csv").read_text().splitlines()))))
    table = Path("s.csv").read_bytes()
    Path("photos").rename("pictures")
    assert "--anew" in cli("split", "pictures", *SPLIT, fails=True).stderr
    assert Path("s.csv").read_bytes() == table


def test_a_table_with_no_hashes_knows_moved_photos_by_their_names():
    write_photos(rows := rows_of())
    write_table("s.csv", rows)
    before = splits_by_bytes()
    for row in rows:
        Path("photos", row["object"], row["state"]).mkdir(parents=True, exist_ok=True)
        Path(row["image"]).rename(Path("photos", row["object"], row["state"], row["image"]))
    cli("split", "photos", *SPLIT)
    assert splits_by_bytes() == before


def with_copies(rows):
    """The numbers of twenty training rows, and their copies under other names: ten in validation and ten in test."""
    training = [number for number, row in enumerate(rows) if row["split"] == "train"]
    sources = training[::2]
    copies = [
        rows[source] | {"image": f"copy-{source}.png", "split": ("val", "test")[number % 2]}
        for number, source in enumerate(sources)
    ]
    return sources, copies


@pytest.mark.parametrize("kind", [pytest.param("file", marks=pytest.mark.slow), "features", "group"])
def test_held_out_copies_change_no_figure_and_are_counted(kind, extract, no_drawing):
    rows = rows_of()
    sources, copies = with_copies(rows)
    features = features_of(rows)
    if kind == "file":
        write_photos(rows)
        for source, copy in zip(sources, copies, strict=True):
            shutil.copy(rows[source]["image"], copy["image"])
        for name, listed in (("clean", rows), ("leaky", rows + copies)):
            write_table("t.csv", listed)
            extract("t.csv", "--out", f"{name}.zarr", "--precision", "float32")
    else:
        imported(rows, "clean.zarr", features)
        listed = rows + copies
        if kind == "group":
            listed = [row | {"group": row["image"].removeprefix("copy-")} for row in listed]
        imported(listed, "leaky.zarr", np.concatenate([features, features[sources] + 0.01 * (kind == "group")]))
    for name in ("clean", "leaky"):
        cli("train", f"{name}.zarr", "--out", name, *QUICK)

    assert open_run("leaky").validation == pytest.approx(open_run("clean").validation, abs=1e-3)
    for split in ("val", "test"):
        clean, leaky = evaluated("clean", "--split", split), evaluated("leaky", "--split", split)
        assert (clean["leaked_images"], leaky["leaked_images"]) == (0, 10)
        assert (leaky["seen_images"], leaky["exact"]) == (clean["seen_images"], pytest.approx(clean["exact"]))
    assert "10 leaked photos left out" in words(cli("evaluate", "leaky").stdout)
    allowed = evaluated("leaky", "--allow-leaks")
    assert (allowed["seen_images"], allowed["leaked_images"]) == (clean["seen_images"] + 10, 10)
    assert evaluate_photos("leaky").as_dict()["images"] == evaluate_photos("clean").as_dict()["images"]
    if kind == "features":
        cli("report", "leaky", "--main-table", "--out", "shown")
        assert "10 leaked photos left out" in words(next(Path("shown").rglob("main.tex")).read_text())


def test_a_benchmark_keeps_its_published_split_with_the_count(monkeypatch):
    rows = rows_of()
    sources, copies = with_copies(rows)
    imported(rows + copies, features=features_of(rows)[[*range(len(rows)), *sources]])
    known = replace(benchmarks.BENCHMARKS["ut-zappos"], shape=(3, 4), seen_pairs=10)
    monkeypatch.setitem(benchmarks.BENCHMARKS, "ut-zappos", known)
    cli("train", "c.zarr", "--out", "r", *QUICK)
    printed = evaluated("r")
    assert (printed["seen_images"], printed["leaked_images"], printed["leaks_left_out"]) == (30, 10, False)
    assert "LEAK of 10 photos" in words(cli("evaluate", "r").stdout)


def test_test_rows_that_validation_has_are_left_out_and_a_split_of_nothing_but_leaks_is_refused():
    rows = rows_of()
    features = features_of(rows)
    features[14] = features[12]  # a test row, and a validation row of its pair
    imported(rows, "one.zarr", features)
    cli("train", "one.zarr", "--out", "one", *QUICK)
    assert (evaluate_run("one", "val").leaked, evaluate_run("one").leaked) == (0, 1)

    for number, row in enumerate(rows):
        if row["split"] == "test" and rows[number - number % 8]["split"] == "train":
            features[number] = features[number - number % 8]
    imported(rows, "all.zarr", features)
    cli("train", "all.zarr", "--out", "all", *QUICK)
    assert "No test photo of the seen pairs is left" in cli("evaluate", "all", fails=True).stderr


def test_photos_that_chose_the_epoch_are_left_out():
    imported(rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    printed = evaluated("r", "--photos", "c.zarr")
    assert (printed["images"], printed["leaked_images"]) == (28, 68)
    assert "left out: 68" in words(cli("evaluate", "r", "--photos", "c.zarr").stdout)
    assert "epoch chosen on all 28" in cli("evaluate", "r", "--photos", "c.zarr", "--split", "val", fails=True).stderr


def test_photos_that_were_saved_again_are_left_out_and_new_ones_are_not(tiny_backbone, no_drawing):
    write_blobs("old", 16)
    write_blobs("new", 8, seed=1)
    run = fit("old", "model", pattern=PATTERN, size=64, **tiny_backbone)
    for path in list(Path("old").rglob("*.png")):
        Image.open(path).save(Path("new", *path.parts[1:]).with_suffix(".jpg"), quality=90)
    result = evaluate_photos(run, "new", pattern=PATTERN)
    assert len(result.trained_on) >= 92 and all(name.endswith(".jpg") for name in result.trained_on)
    assert result.answers.accuracy().value < 0.4
    assert len(evaluate_photos(run, "new", pattern=PATTERN, allow_leaks=True).answers) == 144


def estimate_of(labels, features, names=None):
    cache = write_cache("c.zarr", listing(labels, names), features, "toy", overwrite=True)
    return Estimate(fit(cache, "model", overwrite=True)).answers


@pytest.mark.parametrize(("spread", "in_turn"), [(0.3, False), (1.0, True)], ids=["near-copies", "consecutive"])
def test_shots_of_one_specimen_are_held_out_together(spread, in_turn, no_drawing):
    rng = np.random.default_rng(0)
    labels = [pair for pair in itertools.product("ab", "xyz") for _ in range(30)]
    features = rng.normal(size=(36, 200)).repeat(5, axis=0) + spread * rng.normal(size=(180, 200))
    numbers = np.arange(180) if in_turn else rng.permutation(180)
    answers = estimate_of(labels, features, [f"IMG_{number}.jpg" for number in numbers])
    assert answers.accuracy().value < 0.4
    assert len(set(zip(answers.rows // 5, answers.groups, strict=True))) == 36


def test_independent_photos_are_not_grouped(no_drawing):
    rows = rows_of(5)
    answers = estimate_of([(row["state"], row["object"]) for row in rows], features_of(rows))
    assert len(set(answers.groups)) > 0.9 * len(rows)


@pytest.mark.parametrize("shape", [(4, 7), (3, 4), (2, 8), (8, 2)])
def test_every_label_keeps_two_partners_where_it_can(shape):
    labels = [(f"s{state}", f"o{object_}") for state, object_ in np.ndindex(shape)] * 6
    for seed in range(20):
        seen = split_dataset(listing(labels), seed, unseen=0.5).seen
        assert (~seen).sum() >= 2
        for axis in (0, 1):
            assert seen.sum(axis).min() >= min(2, shape[axis] - 1)


def test_a_cache_keeps_the_split_that_was_drawn_for_it():
    write_table("t.csv", rows := without("split", rows_of()))
    np.save("f.npy", features_of(rows))
    stored = replace(split_dataset(read_dataset("t.csv", split=False), seed=5), default_split=True)
    identity = import_features("f.npy", stored, "c.zarr").identity
    cli("import", "f.npy", "t.csv", "--out", "c.zarr")
    assert open_cache("c.zarr").identity == identity


@pytest.mark.parametrize(("scale", "said"), [(1e60, "float32 holds at most"), (1e-60, "too little for float32")])
def test_features_outside_the_range_of_float32_are_refused_as_such(scale, said):
    dataset, features = toy_data()
    scaled = scale * features.astype(float)
    np.save("f.npy", scaled)
    torch.save({"features": torch.from_numpy(scaled), "files": list(dataset.images)}, "f.pt")
    for file in ("f.npy", "f.pt"):
        with pytest.raises(PairspaceError, match=f"{said}.*Divide"):
            import_features(file, dataset, "c.zarr")


def test_one_layer_may_be_named_by_a_string(drawn_cache):
    for layers in ("stage4", "stage3+stage4", "all"):
        assert (drawn_cache.features(layers) == drawn_cache.features(layers.split("+"))).all()


def test_evaluate_run_takes_both_worlds():
    imported(rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    both = evaluate_run("r", world="both")
    assert {name: each.figures() for name, each in both.items()} == {
        world: evaluate_run("r", world=world).figures() for world in ("open", "closed")
    }
