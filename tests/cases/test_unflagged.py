"""A figure that would mislead is mended, or comes with its reason."""

import json
from pathlib import Path

import numpy as np
import pytest

from pairspace.eval import Stream
from pairspace.features import join_caches, open_cache
from pairspace.runs import evaluate_run
from pairspace.runtime.nearest import Index
from pairspace.train import train
from tests.cases.small_set import QUICK, features_of, imported, rows_of, without, words, write_photos, write_table
from tests.helpers import cli

SETTINGS = {"widths": 32, "epochs": 20, "batch_size": 32, "precision": "float32"}


def test_the_default_recipe_gives_the_same_figures_at_any_scale():
    rows, figures = rows_of(5), []
    for scale in (1, 1e-3, 1e-8, 1e-30, 1e30):
        imported(rows, f"{scale}.zarr", scale * features_of(rows))
        figures.append(evaluate_run(train(f"{scale}.zarr", f"{scale}", **SETTINGS)).figures())
    assert figures[0]["auc"] > 0.3 and all(each == pytest.approx(figures[0], abs=0.01) for each in figures)
    assert "Add --standardise" in cli("train", "1e-08.zarr", "--out", "paper", "--recipe", "paper", *QUICK).stderr


def test_a_tiny_layer_is_not_drowned_by_its_neighbour():
    rows, scores = rows_of(5), []
    imported(rows, "noise.zarr", np.random.default_rng(1).normal(size=(len(rows), 4)))
    for scale in (1, 1e-12):
        imported(rows, f"{scale}.zarr", scale * features_of(rows))
        joined = join_caches(["noise.zarr", f"{scale}.zarr"], f"both{scale}.zarr")
        scores.append(evaluate_run(train(joined, f"{scale}", **SETTINGS)).score)
    assert scores[1] == pytest.approx(scores[0], abs=0.01)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_cosines_do_not_depend_on_scale(scale):
    features = features_of(rows_of())
    cosines, rows = Index(scale * features).search(scale * features, 1)
    assert np.allclose(cosines, 1) and list(rows[:, 0]) == list(range(96))


@pytest.mark.parametrize("lost", ["a pair's training photos", "a state", "a pair, with no split"])
def test_skipping_a_photo_equals_deleting_its_row(lost, extract):
    write_photos(rows := rows_of())
    gone = {"a pair's training photos": rows[48:52], "a state": rows[32:64]}.get(lost, rows[48:56])
    for row in gone:
        Path(row["image"]).write_bytes(b"")
    for name, listed in (("all", rows), ("rest", [row for row in rows if row not in gone])):
        write_table(f"{name}.csv", without("split", listed) if "no split" in lost else listed)
    said = extract("all.csv", "--out", "all.zarr", "--skip-unreadable").stderr
    extract("rest.csv", "--out", "rest.zarr")
    assert open_cache("all.zarr").identity == open_cache("rest.zarr").identity
    assert "old pot" in said.partition("no readable training photo")[2]


def test_a_benchmark_keeps_a_listed_pair_that_has_lost_its_photos(extract):
    from pairspace.data.benchmarks import write_standard

    write_photos(rows := rows_of())
    write_standard(
        Path(),
        [{"image": row["image"], "attr": row["state"], "obj": row["object"], "set": row["split"]} for row in rows],
    )
    Path("images").mkdir()
    for row in rows[:48] + rows[52:]:
        Path(row["image"]).rename(f"images/{row['image']}")
    printed = extract(".", "--out", "c.zarr", "--skip-unreadable")
    assert "10 seen pairs" in printed.stdout and "old pot. They are listed, and so stay seen" in printed.stderr


@pytest.mark.parametrize("command", ["train", "ablate masking --seed 0"])
@pytest.mark.slow
def test_a_report_says_what_a_mask_removes_from_each_split(command):
    imported(rows := rows_of())
    pairs = [{"state": row["state"], "object": row["object"]} for row in rows[::8]]
    write_table("s.csv", [pair | {"score": -1 if [*pair.values()] == ["wet", "hat"] else 1} for pair in pairs])
    cli(*command.split(), "c.zarr", "--out", "m", "--feasibility", "s.csv", *QUICK)
    printed = words(cli("report", "m", "--world", "closed").stdout)
    assert "On validation, the mask s.csv > 0 removes nothing" in printed
    assert "on test. The mask removes 1 of 11 candidate pairs, among them 1 of this split's 11 true pairs" in printed


@pytest.mark.parametrize(
    ("scale", "noise", "cause"), [(1, 0.2, None), (1e-4, 0.2, "too coarse"), (1e-5, 0.2, "too coarse"), (1, 0, "tied")]
)
def test_a_published_curve_far_from_the_exact_one_is_explained(scale, noise, cause, caplog):
    pairs, seen = np.arange(4).repeat(100), np.eye(2, dtype=bool)
    scores = scale * (np.eye(4)[pairs] + np.random.default_rng(0).normal(0, noise, (400, 4)))
    np.savez("s.npz", scores=scores, states=pairs // 2, objects=pairs % 2, seen=seen)
    printed = cli("evaluate", "s.npz", "--json")
    figures = json.loads(printed.stdout)
    assert figures["exact"]["auc"] > 0.99 and (figures["auc"] < 0.6) == bool(cause)
    assert cause in figures["warnings"][0] if cause else figures["warnings"] == []
    caplog.clear()
    (stream := Stream(seen)).update(scores, pairs // 2, pairs % 2)
    assert stream.result() and ("far from the exact" in caplog.text) == bool(cause)


def test_a_run_and_its_report_explain_it_too():
    imported(rows_of(5))
    train("c.zarr", "r", recipe="paper", standardise=True, lr=1e-3, temperature=1e5, **SETTINGS)
    assert "too coarse" in cli("evaluate", "r").stderr and "too coarse" in cli("report", "r").stderr
    assert "too coarse" in Path("r/report/report.html").read_text()
