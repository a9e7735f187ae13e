"""Both worlds, masks side by side, accuracy for each class, and selection in the closed world."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from pairspace.eval import paired_bootstrap
from pairspace.eval.bootstrap import paired_intervals
from pairspace.features import write_cache
from pairspace.report import evaluate_file, write_report
from pairspace.report.document import Plot
from pairspace.runs import evaluate_run
from pairspace.train import sweep, train
from tests.helpers import SMALL, cli, toy_data, write_scores
from tests.report.reading import rows, tables

VARIANTS = {
    "open": {},
    "open_unmasked": {"feasibility": "none"},
    "closed": {"world": "closed"},
    "closed_unmasked": {"world": "closed", "feasibility": "none"},
}


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """A run whose four variants all differ: one unseen pair is masked, and another is in no split."""
    folder, cache = tmp_path_factory.mktemp("masked"), narrow_cache(tmp_path_factory.mktemp("narrow") / "c")
    scores = np.ones((4, 3))
    scores[0, 0] = -1
    file = write_scores(folder / "s.csv", cache.dataset.vocabulary, scores)
    return train(cache, folder / "run", **SMALL, feasibility=file)


def narrow_cache(path):
    dataset, features = toy_data()
    states = np.where((dataset.states == 3) & (dataset.objects == 0), 0, dataset.states)
    pairs = dataset.pairs.copy()
    pairs[:, 3, 0] = False
    return write_cache(path, replace(dataset, states=states, pairs=pairs), features, "toy")


@pytest.mark.slow
def test_both_worlds_equal_each_asked_alone(masked, tmp_path):
    alone = {name: evaluate_run(masked, **options).as_dict() for name, options in VARIANTS.items()}
    assert len({each["auc"] for each in alone.values()}) == 4
    assert json.loads(cli("evaluate", masked.path, "--world", "both", "--json").stdout) == alone
    lines = cli("evaluate", masked.path, "--world", "both", "--per-class").stdout.splitlines()
    shown = [line for line in lines if line.startswith(("open ", "closed "))]
    assert all(f"{100 * each['exact']['auc']:.1f}" in line for each, line in zip(alone.values(), shown, strict=True))
    assert any(line.startswith("bread ") for line in lines)

    report = write_report(masked, tmp_path, world="both")
    assert [float(row["AUC"]) for row in rows(report, "worlds-test")] == pytest.approx(
        [100 * each["exact"]["auc"] for each in alone.values()]
    )
    expected = {each["name"]: 100 * each["accuracy"] for each in alone["open"]["per_state"]}
    assert {row["State"]: float(row["Accuracy"]) for row in rows(report, "states")} == pytest.approx(expected)
    cli("report", masked.path, "--out", tmp_path, "--feasibility", "none")
    (row,) = rows(report, "test")
    assert float(row["AUC"]) == pytest.approx(100 * alone["open_unmasked"]["exact"]["auc"])
    assert "no mask" in row["Conditions"]


@pytest.mark.parametrize("topk", [1, 2])
@pytest.mark.parametrize("form", ["scores", "probabilities"])
def test_accuracy_for_each_class_against_a_loop(form, topk, tmp_path):
    rng, shape = np.random.default_rng(topk), (5, 4)
    labels = rng.integers(4, size=200), rng.integers(4, size=200)  # the last state has no image
    probs, scores = [rng.random((200, count)) for count in shape], rng.random((200, 20))
    seen, closed = rng.random(shape) < 0.5, rng.random(shape) < 0.7
    arrays = {"scores": scores} if form == "scores" else {"state_probs": probs[0], "object_probs": probs[1]}
    np.savez(tmp_path / "s.npz", **arrays, states=labels[0], objects=labels[1], seen=seen, closed=closed)
    both = json.loads(cli("evaluate", tmp_path / "s.npz", "--world", "both", "--topk", topk, "--json").stdout)
    assert list(both) == ["open", "closed"]

    for world, result in both.items():
        allowed = np.where(closed.ravel() | (world == "open"), scores, -1)
        for axis, kind in enumerate(("state", "object")):
            of_pairs = np.divmod(np.argsort(-allowed)[:, :topk], 4)[axis]
            guesses = of_pairs if form == "scores" else np.argsort(-probs[axis])[:, :topk]
            for index, found in enumerate(result[f"per_{kind}"]):
                hits = [true in guess for true, guess in zip(labels[axis], guesses, strict=True) if true == index]
                assert found == {"name": str(index), "images": len(hits), "accuracy": np.mean(hits) if hits else None}
            right = sum(each["images"] * (each["accuracy"] or 0) for each in result[f"per_{kind}"])
            assert right / 200 == pytest.approx(result[f"{kind}_accuracy"])


def test_a_file_takes_its_names_from_the_data(masked, tmp_path):
    evaluation = evaluate_run(masked)
    states, objects, _ = evaluation.predictions.scores("test", "open")
    np.savez(tmp_path / "s.npz", state_probs=states, object_probs=objects)
    assert evaluate_file(tmp_path / "s.npz", masked.cache()).per_class() == evaluation.per_class()
    flags = "--data", masked.cache().path, "--feasibility", masked.settings.feasibility, "--world", "both", "--json"
    both = json.loads(cli("evaluate", tmp_path / "s.npz", *flags).stdout)
    assert {name: each["exact"]["auc"] for name, each in both.items()} == {
        name: each.score for name, each in evaluation.both_worlds().items()
    }


def test_a_file_and_a_run_are_evaluated_alike(masked, tmp_path):
    of_run = evaluate_run(masked)
    states, objects, _ = of_run.predictions.scores("test", "open")
    np.savez(tmp_path / "s.npz", state_probs=states, object_probs=objects)
    of_file = evaluate_file(tmp_path / "s.npz", masked.cache(), feasibility=masked.settings.feasibility)
    assert (of_file.figures(), of_file.removed()) == (of_run.figures(), of_run.removed())
    assert of_file.conditions == replace(of_run.conditions, backbone=None, labels=None)
    assert of_file.conditions.caption() == "test split, open world, mask s.csv > 0, top-1, backbone unknown"
    assert of_file.conditions.caption([of_run.conditions]).endswith("top-1, backbone as shown")


@pytest.mark.slow
def test_scoring_a_file_imports_no_torch(cache, tmp_path):
    np.save(tmp_path / "s.npy", np.eye(12)[cache.dataset.true_pairs("test")])
    arguments = ["evaluate", tmp_path / "s.npy", "--data", cache.path, "--world", "both", "--per-class"]
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "pairspace", *arguments], capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and b"numpy" in imported and b"torch" not in imported


def test_several_figures_share_the_resamples_of_one(masked):
    first, second = ([evaluate_run(masked, **VARIANTS[name]).outcomes] for name in ("open", "closed_unmasked"))
    together = paired_intervals(first, second, lambda outcomes: outcomes.published().figures(), resamples=30)
    assert len(together) == 4
    for name, interval in together.items():
        assert interval == paired_bootstrap(first, second, lambda each, n=name: each.published().figures()[n], 30)


@pytest.mark.slow
def test_runs_selected_in_the_closed_world_are_ranked_and_drawn_there(masked, tmp_path):
    swept = sweep(masked.cache(), tmp_path, {"dropout": [0.0, 0.1, 0.2, 0.3]}, **SMALL, select="closed")
    report = write_report(swept, compare=[("dropout=0", "dropout=0.1")], test="none")
    aucs = {run.path: evaluate_run(run, "val", world="closed").result.exact.auc for run in swept.runs}
    ranked = sorted(swept.runs, key=lambda run: -aucs[run.path])
    assert [float(row["Closed-world AUC"]) for row in rows(report, "validation")] == pytest.approx(
        [100 * aucs[run.path] for run in ranked]
    )
    assert tables(report)["validation"].caption.startswith("Ranked by closed-world validation AUC")
    plots = {block.name: block for part in report.sections for block in part.blocks if isinstance(block, Plot)}
    assert "closed world" in plots["learning"].caption
    drawn = plots["learning"].figure.axes[1].lines[0].get_ydata()
    assert list(drawn) == pytest.approx([100 * entry["closed_auc"] for entry in ranked[0].history])
