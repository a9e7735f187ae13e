"""No photo that a run has learnt from is scored without a word."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.data.folds import fold_dataset
from pairspace.features import open_cache
from pairspace.runs import evaluate_run, open_sweep
from pairspace.storage.files import sealed
from tests.cases.small_set import QUICK, features_of, imported, rows_of, without, words, write_photos, write_table
from tests.helpers import cli, flags, toy_data


def specimens(groups_per_pair=6):
    """Features that tell the group of a photo, and nothing of its labels."""
    rng, rows = np.random.default_rng(0), []
    for pair, row in enumerate(without("split", rows_of())[::8]):
        groups = [f"{pair}-{number}" for number in range(groups_per_pair)]
        rows += [row | {"image": f"{group}-{photo}.png", "group": group} for group in groups for photo in range(5)]
    return rows, rng.normal(size=(len(rows) // 5, 64)).repeat(5, axis=0) + rng.normal(0, 0.01, (len(rows), 64))


def make_older(run):
    """As the first release wrote it, with no record of photos or code."""
    record = json.loads(Path(run, "run.json").read_text())
    for name in ("photos.safetensors", "probe.safetensors"):
        record["checksums"].pop(name, None)
    for name in ("head_code", "plugin", "labels", "text", "fit", "claims", "start", "kept", "recipe"):
        del record[name]
    (record["feature_width"],) = record.pop("shape")
    record["format_version"] = 1
    Path(run, "run.json").write_text(json.dumps(sealed(record)))


def test_folds_divide_no_group():
    rows, features = specimens()
    imported(rows, features=features)
    cli("sweep", "c.zarr", "--out", "cv", "--folds", 3, "--widths", 64, "--epochs", 20, "--lr", 0.02)
    runs = open_sweep("cv").runs
    assert np.mean([run.history[-1]["best_seen"] for run in runs]) < 0.4
    assert evaluate_run(runs[0], "val").score == pytest.approx(runs[0].validation["auc"])


def test_groups_of_any_shape_stay_whole_or_the_folds_are_refused():
    made = 0
    for seed in range(40):
        rng, dataset = np.random.default_rng(seed), toy_data("abcde", "vwxyz", seed=seed)[0]
        within = (0, dataset.objects, 5 * dataset.states + dataset.objects)[seed % 3]  # a specimen may have many states
        groups = 1000 * within + rng.integers(rng.integers(1, 40), size=len(dataset))
        try:
            folds = [fold_dataset(replace(dataset, groups=tuple(map(str, groups))), 3, fold) for fold in range(3)]
        except PairspaceError as error:
            assert "no fold may divide one" in str(error)
            continue
        made += 1
        for fold in folds:
            assert not set(groups[fold.rows("train")]) & set(groups[fold.rows("val")])
            assert set(fold.labels("train")[0]) == set(fold.labels("train")[1]) == set(range(5))
            assert 0 < fold.seen.take(fold.true_pairs("val")).mean() < 1
    assert 25 < made < 40


def test_copies_of_one_file_share_a_side_of_each_fold(extract):
    write_photos(rows := rows_of())
    copies = [row | {"image": f"copy-{row['image']}"} for row in rows]
    for row, copy in zip(rows, copies, strict=True):
        shutil.copy(row["image"], copy["image"])
    write_table("t.csv", rows + copies)
    extract("t.csv", "--out", "c.zarr")
    cli("sweep", "c.zarr", "--out", "cv", "--folds", 2, *QUICK)
    for run in open_sweep("cv").runs:
        first, second = np.split(evaluate_run(run, "val").predictions.dataset.splits, 2)
        assert not (first + second == 1).any()


def test_groups_reach_joined_caches_and_checks_and_naming_them_later_keeps_runs_valid():
    imported(rows := rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    imported(rows, "other.zarr", -features_of(rows))
    imported([row | {"group": f"g{number // 8}"} for number, row in enumerate(rows)])
    cli("join", "other.zarr", "c.zarr", "--out", "both.zarr")
    assert "Groups divided between splits: 10" in cli("check", "both.zarr").stdout
    assert "from the groups of 20 of the 28 val" in cli("train", "c.zarr", "--out", "r2", *QUICK, fails=True).stderr
    assert "from the groups of 20 of the 28 test photos" in cli("evaluate", "r", fails=True).stderr
    assert evaluate_run("r", allow_leaks=True).leaked == 20
    imported(rows)
    assert open_cache("c.zarr").dataset.groups is None and not Path("c.zarr/group").exists()


@pytest.mark.parametrize("kind", ["imported", "renamed", "recomputed", "extracted", "older"])
def test_a_cache_that_was_split_anew_is_refused_or_flagged_everywhere(kind, extract):
    write_table("all.csv", rows := without("split", rows_of(2)))
    write_photos(rows)
    features = np.random.default_rng(0).normal(size=(len(rows), 64))
    for seed, table in enumerate(("0.csv", "sub/1.csv" if kind in ("renamed", "extracted") else "1.csv")):
        cli("split", "all.csv", "--out", table, "--seed", seed)
        np.save("f.npy", features.astype(np.float16) if seed and kind == "recomputed" else features)
        extract(table, "--out", f"{seed}.zarr") if kind == "extracted" else cli(
            "import", "f.npy", table, "--out", f"{seed}.zarr"
        )
    cli("train", "0.zarr", "--out", "r", *QUICK)
    first, second = (open_cache(f"{seed}.zarr").dataset.splits for seed in (0, 1))
    make_older("r") if kind == "older" else shutil.rmtree("0.zarr")
    count = np.count_nonzero((first == 0) & (second == 2))
    said = f"{count} of the {np.count_nonzero(second == 2)} test photos"

    for command in ("evaluate", "report"):
        assert count and said in cli(command, "r", "--cache", "1.zarr", fails=True).stderr
    allowed = ("r", "--cache", "1.zarr", "--allow-leaks")
    printed, as_json = cli("evaluate", *allowed), json.loads(cli("evaluate", *allowed, "--json").stdout)
    leaked = np.count_nonzero((first < 2) & (second == 2))  # those that chose the epoch too
    assert f"LEAK of {leaked} photos" in words(printed.stdout) and said in printed.stderr
    assert as_json["leaked_images"] == leaked and said in " ".join(as_json["warnings"])
    assert "had its epoch chosen on" in printed.stderr and "another model" not in printed.stderr
    if kind == "imported":
        cli("report", *allowed)
        assert all(said in Path(f"r/report/report.{form}").read_text() for form in ("html", "md", "tex"))
        assert "LEAK" in Path("r/report/tables/test.csv").read_text()
    if kind == "older":
        shutil.rmtree("0.zarr")
        for source in ("--cache", "--photos"):
            assert "Restore that cache" in cli("evaluate", "r", source, "1.zarr", fails=True).stderr
            assert "may have trained on these" in cli("evaluate", "r", source, "1.zarr", "--allow-leaks").stderr


def test_new_photos_are_no_leak():
    imported(rows := rows_of())
    cli("train", "c.zarr", "--out", "r", *QUICK)
    imported(rows + [row | {"image": f"new-{row['image']}", "split": "test"} for row in rows], "more.zarr")
    printed = json.loads(cli("evaluate", "r", "--cache", "more.zarr", "--json").stdout)
    assert printed["leaked_images"] == 0 and not any("trained on" in text for text in printed["warnings"][1:])


def test_a_leak_that_training_allowed_is_counted_in_every_evaluation():
    rows = rows_of()
    imported([*rows, rows[8] | {"split": "test"}])
    cli("train", "c.zarr", "--out", "r", *QUICK, "--allow-leaks")
    assert "LEAK of 1 photo from" in words(cli("evaluate", "r").stdout)


def test_a_fine_tuned_backbone_brings_its_training_photos_along(extract, tiny_backbone):
    write_photos(rows := rows_of())
    write_table("t.csv", rows)
    write_table("swapped.csv", [row | {"split": rows[number ^ 7]["split"]} for number, row in enumerate(rows)])
    extract("t.csv", "--out", "c.zarr")
    cli("train", "c.zarr", "--out", "frozen", *QUICK)
    cli("finetune", "t.csv", "--start", "frozen", "--epochs", 1, "--no-warm-start", "--out", "tuned")
    cli("extract", "swapped.csv", "--backbone", "tuned", "--size", 32, "--out", "swapped.zarr")
    shutil.rmtree("c.zarr")
    for command in (
        ("train", "swapped.zarr"),
        ("sweep", "tuned/cache", "--folds", 2),
        ("finetune", "swapped.csv", "--backbone", "tuned"),
        ("finetune", "swapped.csv", "--start", "frozen"),
    ):
        assert "was trained on" in cli(*command, "--epochs", 1, "--out", "r", fails=True).stderr
    cli("train", "tuned/cache", "--out", "r", *QUICK)
    cli("train", "swapped.zarr", "--out", "leaky", *QUICK, "--allow-leaks")
    assert (evaluate_run("r").leaked, evaluate_run("leaky").leaked) == (0, 20)


def test_a_run_on_claims_knows_its_photos(tiny_backbone, monkeypatch):
    monkeypatch.setattr("pairspace.entail.cache.encode", lambda texts, *_: np.eye(len(texts)))
    write_photos(rows := rows_of()[8:24])
    for name, order in (("a", 0), ("b", 7)):
        write_table(
            f"{name}.csv", [row | {"split": rows[n ^ order]["split"], "label": n % 3} for n, row in enumerate(rows)]
        )
        cli("entail", "extract", f"{name}.csv", *flags(out=name, size=64, grid=2, **tiny_backbone))
    cli("entail", "train", "a", "--out", "r", "--epochs", 1)
    monkeypatch.setattr(
        "pairspace.entail.cache.encode", lambda texts, *_: np.eye(len(texts)) * 1.000001
    )  # another CPU's
    cli("entail", "extract", "a.csv", *flags(out="a", size=64, grid=2, **tiny_backbone))
    other = ("entail", "evaluate", "r", "--cache", "b")
    assert "4 of the 4 test photos" in cli(*other, fails=True).stderr
    assert "trained on 4 of the 4" in words(cli(*other, "--allow-leaks").stdout)
    assert json.loads(cli("entail", "evaluate", "r", "--json").stdout)["warnings"] == []
