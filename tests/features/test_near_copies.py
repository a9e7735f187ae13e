"""Photos that were saved again, resized, mirrored or turned. All are synthetic."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pairspace.data import read_dataset
from pairspace.data.dataset import UNKNOWN
from pairspace.extract import extract
from pairspace.extract import update as updating
from pairspace.features import join_caches
from pairspace.features.near_copies import are_one_picture, near_copies
from pairspace.fit import fit
from pairspace.report import check
from pairspace.runs import Estimate, evaluate_photos, evaluate_run, verify
from pairspace.train import finetune, train
from tests.cases.small_set import rows_of, write_table
from tests.extract.test_images import picture

HEAD = {"epochs": 1, "widths": 8, "precision": "float32", "device": "cpu"}
CHANGES = [
    *(lambda photo, turn=turn: photo.transpose(turn) for turn in Image.Transpose),
    lambda photo: photo,
    lambda photo: photo.resize((100, 75)),
    lambda photo: photo.resize((400, 300)),
]


def thumbnail(photo):
    return np.asarray(photo.resize((16, 16), Image.Resampling.BILINEAR)).ravel()


def one_label(photos):
    return np.zeros((len(photos), 2), int)


def test_the_search_finds_what_comparing_every_pair_does():
    rng = np.random.default_rng(0)
    known = np.stack([thumbnail(picture(32, 32, seed)) for seed in range(90)])
    known_labels = rng.integers(UNKNOWN, 2, (90, 2))
    turned = [np.rot90(known[row].reshape(16, 16, 3), row).ravel() for row in range(60)]
    photos = (turned + rng.normal(size=(60, 768)) * rng.uniform(0, 5, (60, 1))).clip(0, 255).astype(np.uint8)
    labels = rng.integers(UNKNOWN, 2, (60, 2))
    expected = set()
    for place, row in np.ndindex(60, 90):
        shared = [
            ours == theirs
            for ours, theirs in zip(labels[place], known_labels[row], strict=True)
            if min(ours, theirs) >= 0
        ]
        if shared and all(shared) and are_one_picture(photos[[place]], known[[row]])[0]:
            expected.add((place, row))
    assert set(zip(*near_copies(photos, labels, known, known_labels), strict=True)) == expected and len(expected) > 5


def test_look_alikes_are_no_copies():
    product = np.asarray(picture(160, 120))
    marked = product.copy()
    marked[50:62, 70:82] = 255 - marked[50:62, 70:82] // 2
    blank = Image.new("RGB", (160, 120), "white")
    pairs = [(Image.fromarray(product), Image.fromarray(marked)), (blank, blank)]
    first, second = (np.stack([thumbnail(photo) for photo in side]) for side in zip(*pairs, strict=True))
    assert not are_one_picture(first, second).any()

    noise = np.random.default_rng(0).normal(0, 1.5, (60, 768))
    fixed_camera = (first[0] + noise).clip(0, 255).astype(np.uint8)
    later, earlier = fixed_camera[:20], fixed_camera[20:]
    assert not len(near_copies(later, one_label(later), earlier, one_label(earlier))[0])


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """clean.csv, and leaky.csv with ten near-copies of training in each held-out split, and one of validation."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pairspace.report.writer._render", lambda *_: b"")
    rows = rows_of()
    for seed, row in enumerate(rows):
        picture(200, 150, seed).save(row["image"], compress_level=0)
    sources = [*[row for row in rows if row["split"] == "train"][::2], rows[0]]
    copies = []
    for number, source in enumerate(sources):
        copies.append(source | {"image": f"copy-{number}.jpg", "split": "val" if number < 10 else "test"})
        CHANGES[number % 10](Image.open(source["image"])).save(copies[-1]["image"], quality=85)
    write_table("clean.csv", rows)
    write_table("leaky.csv", rows + copies)
    write_table("copies.csv", copies)
    return copies


@pytest.fixture
def extracted(copies, tiny_backbone):
    def run(table, out, **options):
        return extract(table, out, **{"size": 32, "precision": "float32", "device": "cpu", **tiny_backbone, **options})

    return run


def test_near_copies_in_a_split_are_named_counted_and_change_no_figure(extracted):
    clean, leaky = (extracted(f"{name}.csv", f"{name}.zarr") for name in ("clean", "leaky"))
    assert not [warning for warning in check(clean).warnings if "near-copy" in warning]
    assert (
        "near-copy in an earlier split: 21 of 77, such as copy-0.jpg (val) ≈ 8.png (train)" in check(leaky).warnings[0]
    )
    runs = [train(cache, name, **HEAD) for cache, name in ((clean, "clean"), (leaky, "leaky"))]
    assert runs[1].validation == pytest.approx(runs[0].validation, abs=1e-3)
    for split, count in (("val", 10), ("test", 11)):
        without, with_copies = (evaluate_run(run, split) for run in runs)
        assert (without.leaked, with_copies.leaked) == (0, count)
        assert with_copies.figures() == pytest.approx(without.figures())
        assert evaluate_run(runs[0], split, cache=leaky).leaked == count
    assert len(evaluate_run(runs[1], allow_leaks=True).true_pairs()) == 28 + 11
    assert len(evaluate_photos(runs[0], "copies.csv", allow_leaks=True).trained_on) == 21

    joined = join_caches([leaky, extracted("leaky.csv", "crops.zarr", view="crop")], "joined.zarr")
    assert (joined.thumbnails() == leaky.thumbnails()).all() and "thumbnail" not in str(joined.shapes)


def test_fit_holds_near_copies_out_together(extracted):
    answers = Estimate(fit(extracted("leaky.csv", "c.zarr"), "model", all_photos=True)).answers
    groups = answers.groups[answers.rows.argsort()]
    sources = np.flatnonzero(read_dataset("clean.csv").splits == 0)[::2]
    assert (groups[96:116] == groups[sources]).all()


def test_a_tiny_backbone_raises_no_warning_of_near_duplicates(extracted):
    assert Estimate(fit(extracted("clean.csv", "c.zarr"), "model")).warnings() == []


@pytest.mark.slow
def test_fine_tuning_leaves_near_copies_out(copies, tiny_backbone):
    run = finetune("leaky.csv", "tuned", size=32, warm_start=False, standardise=False, **HEAD, **tiny_backbone)
    assert (evaluate_run(run, "val").leaked, evaluate_run(run).leaked) == (10, 11)


def test_a_cache_without_thumbnails_is_updated_and_repaired_as_it_is(extracted, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(updating, "_layouts", lambda extractor, *_: extractor.layouts)
        extracted("clean.csv", "old.zarr")
    cache = extracted("leaky.csv", "old.zarr")
    assert cache.thumbnails() is None
    run = train(cache, "run", **HEAD)
    Path("old.zarr/image/zarr.json").unlink()
    assert extracted("leaky.csv", "old.zarr").thumbnails() is None

    shutil.rmtree("old.zarr")
    thumbnails = extracted("leaky.csv", "old.zarr").thumbnails()
    assert evaluate_run(run.path).leaked == 0
    Path("old.zarr/thumbnail/c/0/0").unlink()
    assert "thumbnail/c/0/0" in verify("old.zarr")[0]
    assert (extracted("leaky.csv", "old.zarr").thumbnails() == thumbnails).all()
