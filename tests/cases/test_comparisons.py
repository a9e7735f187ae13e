"""Text and tables lead with true figures, and say how their rows differ."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.data.benchmarks import BENCHMARKS
from pairspace.features import write_cache
from pairspace.heads import HEADS
from pairspace.report import evaluate_file, write_report
from pairspace.runs import evaluate_run
from pairspace.train import sweep, train
from tests.cases.small_set import features_of, imported, rows_of
from tests.helpers import cli, toy_data
from tests.report.reading import tables

INPUT = {"standardise": True, "power": 0.5}
SHORT = {"epochs": 3, "lr": 1e-2, "batch_size": 50, "precision": "float32", **INPUT}
KGSP = {"depth": 2, "widths": 8, **SHORT}


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr("pairspace.report.build.write_sections", lambda folder, *_: folder / "report.html")


def main_table(*sources, **options):
    return tables(write_report(list(sources), "report", main_table=True, **options))


def methods(found):
    return [row["Method"] for row in found["main"].rows]


def good_scores(dataset):
    """[images, states, objects], mostly right."""
    truth = np.eye(dataset.seen.size)[dataset.true_pairs("test")]
    return (truth + np.random.default_rng(0).normal(0, 0.3, truth.shape)).reshape(-1, *dataset.seen.shape)


def test_the_exact_figures_lead_but_under_the_paper_recipe():
    listed = rows_of(5)
    features = features_of(listed)
    features[[(row["state"], row["object"]) == ("wet", "hat") for row in listed]] = features[:40] + 0.01  # dry cups'
    imported(listed, features=features)
    ours = train("c.zarr", "ours", **KGSP | {"epochs": 20})
    paper = train("c.zarr", "paper", recipe="paper", **KGSP | {"epochs": 20})

    printed = json.loads(cli("evaluate", "ours", "--json").stdout)
    seen = printed["exact"]["best_seen"]
    assert printed["best_seen"] == 0 and seen > 0.5
    text = cli("evaluate", "ours")
    assert "exact curve" in text.stdout and "published" not in text.stdout and "far from" not in text.stderr
    assert f"{100 * seen:.1f}" in cli("evaluate", "ours", "--world", "both").stdout
    assert tables(write_report(ours))["test"].rows[0]["Seen"].values == [seen]
    assert evaluate_run(paper).figures() == evaluate_run(paper).result.published.figures()
    assert main_table(paper)["main"].caption.startswith("Published protocol")

    mixed = main_table(ours, paper, names={"paper": "Theirs"})["main"]
    assert mixed.caption.startswith("Exact curve")
    assert [row["c Seen"].values for row in mixed.rows] == [[seen], [evaluate_run(paper).result.exact.best_seen]]


def test_the_published_figures_lead_on_a_benchmark():
    benchmark = BENCHMARKS["ut-zappos"]
    rng = np.random.default_rng(0)
    states, objects = rng.integers(benchmark.shape, size=(300, 2)).T
    scores = rng.random((300, *benchmark.shape))
    scores[np.arange(300), states, objects] += 0.5
    for seen_pairs, curve in ((benchmark.seen_pairs, "published"), (benchmark.seen_pairs + 1, "exact")):
        seen = (np.arange(scores[0].size) < seen_pairs).reshape(benchmark.shape)
        np.savez("s.npz", scores=scores, states=states, objects=objects, seen=seen)
        evaluation = evaluate_file("s.npz")
        assert evaluation.result.published.auc != evaluation.result.exact.auc
        assert evaluation.figures() == getattr(evaluation.result, curve).figures()


def test_scores_in_the_wrong_order_are_refused(cache):
    scores = good_scores(cache.dataset)
    shuffled = np.random.default_rng(0).permutation(scores)
    np.save("right.npy", scores)
    np.save("shuffled.npy", shuffled)
    np.save("objects-first.npy", scores.transpose(0, 2, 1).reshape(len(scores), -1))
    np.savez("shuffled.npz", state_probs=shuffled.max(2).clip(0, 1), object_probs=shuffled.max(1).clip(0, 1))
    assert main_table(scores=[("Other", cache, "right.npy")])["main"].rows[0]["toy AUC"].mean > 50
    for name, cause in (("shuffled.npy", "at chance"), ("shuffled.npz", "at chance"), ("objects-first.npy", "first")):
        with pytest.raises(PairspaceError, match=rf"{name}: .*{cause}"):
            main_table(scores=[("Other", cache, name)])
        assert "order" in cli("evaluate", name, "--data", cache.path, fails=True).stderr

    states, objects = cache.dataset.labels("test")
    np.savez("labelled.npz", scores=shuffled, states=states, objects=objects)
    assert evaluate_file("labelled.npz", cache).score < 0.1


def test_copies_of_a_file_of_scores_are_one_seed(cache):
    for name in ("a.npy", "b.npy"):
        np.save(name, good_scores(cache.dataset))
    assert "1 seed" in main_table(scores=[("Other", cache, "*.npy")])["main"].caption


def test_settings_that_halving_stopped_count(cache):
    rates = [1e-5, 1e-4, 1e-3, 3e-3, 1e-2, 3e-2]
    halved = sweep(cache, "halved", {"lr": rates}, halving=True, **KGSP | {"epochs": 6})
    (winner,) = halved.runs
    (origin,) = main_table("halved")["main-settings"].rows
    assert (origin["Of"], origin["Setting"]) == (len(rates), f"lr={winner.settings.lr:g}")
    for stopped in halved.stopped:
        shutil.rmtree(stopped.run.path)
    assert main_table("halved")["main-settings"].rows[0]["Of"] == len(rates)


def test_rows_are_compared_within_a_data_set():
    runs = []
    for seed, name in enumerate(("fruit", "pets")):
        own = write_cache(f"{name}.zarr", *toy_data(seed=seed), f"{name}-net")
        runs += [train(own, f"kgsp-{name}", **KGSP), train(own, f"visprod-{name}", head="visprod", **SHORT)]
    found = main_table(*runs)
    assert methods(found) == ["KG-SP", "VisProd"]
    assert "On fruit: backbone fruit-net. On pets: backbone pets-net." in found["main"].caption


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"standardise": False, "power": 1}, "not standardised"),
        ({"power": 1}, "at power 1"),
        ({"layers": "stage4"}, "layers stage4 "),
        ({"select": "closed"}, "epoch chosen in the closed world"),
    ],
)
def test_a_row_with_another_input_or_choice_of_epoch_is_marked(drawn_cache, change, phrase):
    alike = {"layers": "all", "epochs": 1}
    kgsp = train(drawn_cache, "kgsp", **KGSP | alike)
    visprod = train(drawn_cache, "visprod", head="visprod", **SHORT | alike | change)
    found = main_table(kgsp, visprod)
    assert methods(found) == ["KG-SP", "VisProd †"]
    assert phrase in found["main"].caption.partition("VisProd: ")[2]
    assert next(iter(change)) in tables(write_report([kgsp, visprod], test="none"))["validation"].columns


class Mine(HEADS["visprod"]):
    @dataclass(frozen=True)
    class Options:
        scale: float = 1.0  # as an option of CompCos is named
        untouched: int = 3

    def probabilities(self, features):
        return super().probabilities(self.options.scale * features)


def test_what_was_varied_is_shown_whatever_its_name(cache, monkeypatch):
    monkeypatch.setitem(HEADS, "mine", Mine)
    swept = sweep(cache, "swept", {"scale": [2, 4]}, head="mine", **SHORT)
    kgsp = train(cache, "kgsp", **KGSP)
    assert main_table(swept)["main-settings"].rows[0]["Setting"] in ("scale=2.0", "scale=4.0")
    assert main_table(swept.runs[0])["main-settings"].rows[0]["Setting"] == "scale=2.0"
    columns = tables(write_report([kgsp, swept.runs[0]], test="none"))["validation"].columns
    assert "scale" in columns and "untouched" not in columns


def test_a_run_with_a_text_model_shares_a_report_with_one_that_reads_no_words(cache, monkeypatch):
    def encode(vocabulary, *_, **__):
        return np.random.default_rng(0).normal(size=(sum(vocabulary.shape), 8))

    monkeypatch.setattr("pairspace.train.plan.word_vectors", encode)
    runs = [train(cache, "le", head="le+", text_model="encoder", **SHORT), train(cache, "kgsp", **KGSP)]
    table = tables(write_report(runs, test="none"))["validation"]
    assert {row["head"] for row in table.rows} == {"le+", "kgsp"}
