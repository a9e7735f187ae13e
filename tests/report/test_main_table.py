"""The table of methods by data sets."""

import shutil
import subprocess

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.report import evaluate_file, write_report
from pairspace.report.document import Percent
from pairspace.report.main_table import _with_best
from pairspace.runs import evaluate_run
from pairspace.runs.run_predictions import RunPredictions
from pairspace.train import sweep, train
from tests.helpers import SMALL, cli, toy_cache, write_scores
from tests.report.reading import rows, tables

ODD = r"[β-VAE] & <b>50%</b> \input{x} #1_$^~ 模型 🙂 Ж é"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    """KG-SP swept on two data sets, VisProd once on the first, and two files of scores for the second."""
    folder = tmp_path_factory.mktemp("bench")
    for seed, name in enumerate(("fruit", "pets")):
        cache = toy_cache(folder / f"{name}.zarr", seed=seed)
        sweep(cache, folder / f"kgsp-{name}", {"lr": [1e-4, 1e-2][:: 1 - 2 * seed], "seed": [0, 1]}, **SMALL)
    truth = np.eye(12)[cache.dataset.true_pairs("test")]
    for seed in range(2):
        np.save(folder / f"other-{seed}.npy", np.random.default_rng(seed).random(truth.shape) + 0.3 * truth)
    train(folder / "fruit.zarr", folder / "visprod", head="visprod", epochs=1, device="cpu")
    return folder


def sources(bench):
    return [bench / name for name in ("kgsp-fruit", "visprod", "kgsp-pets")]


def test_validation_chooses_each_entry_and_no_other_sees_test(bench, tmp_path, monkeypatch):
    tested, scores = set(), RunPredictions.scores

    def watched(self, split, world):
        tested.update([self.run] * (split == "test"))
        return scores(self, split, world)

    with monkeypatch.context() as patch:
        patch.setattr(RunPredictions, "scores", watched)
        report = write_report(sources(bench), tmp_path, scores=[("Other", bench / "pets.zarr", bench / "other-*.npy")])
    kgsp, visprod, other = rows(report, "main")
    assert sorted(run.settings.lr for run in tested if run.settings.head == "kgsp") == [1e-2] * 4
    for name in ("fruit", "pets"):
        aucs = [100 * evaluate_run(run).score for run in tested if f"kgsp-{name}" in run.path.parts]
        shown = float(kgsp[f"{name} AUC"]), float(kgsp[f"{name} AUC sd"])
        assert shown == pytest.approx((np.mean(aucs), np.std(aucs, ddof=1)))
    files = [100 * evaluate_file(file, bench / "pets.zarr").result.exact.best_hm for file in bench.glob("other-*")]
    assert (float(other["pets HM"]), other["fruit HM"], visprod["pets HM"]) == (pytest.approx(np.mean(files)), "", "")

    table = tables(report)["main"]
    assert [row[0] for row in table.text_rows()] == ["KG-SP", "VisProd †", "Other †"]
    assert table.text_rows()[1][5:] == ["–"] * 4
    assert [row["pets AUC"] and row["pets AUC"].best for row in table.rows] == [True, None, False]
    for phrase in (
        "Test split, top-1, open world, no mask, backbone toy, full labels, 2 seeds.",
        "VisProd: 1 seed. Other: backbone unknown.",
        "open-world validation AUC: KG-SP on fruit, lr=0.01 (of 2); KG-SP on pets, lr=0.01 (of 2).",
    ):
        assert phrase in table.caption
    assert "lr=0.01" in rows(report, "main-settings")[0]["Unlike other methods"]
    assert {path.name for path in tmp_path.glob("figures/*.png")} == {"curves-1.png", "curves-2.png"}


def test_validation_figures_of_two_worlds_share_no_column(bench, tmp_path):
    closed = train(bench / "fruit.zarr", tmp_path / "run", head="visprod", epochs=1, select="closed", device="cpu")
    kgsp, visprod = rows(write_report([bench / "kgsp-fruit", closed], tmp_path / "r", main_table=True), "main-settings")
    assert kgsp["Open-world validation AUC"] and not kgsp["Closed-world validation AUC"]
    assert visprod["Closed-world validation AUC"] and not visprod["Open-world validation AUC"]


def test_a_warning_names_its_file_of_scores(bench, tmp_path, monkeypatch):
    np.save(tmp_path / "tiny.npy", 1e-6 * np.load(bench / "other-0.npy"))
    monkeypatch.setattr("pairspace.runs.evaluation.leads_with_exact", lambda *_: False)  # as on a benchmark
    printed = cli("evaluate", tmp_path / "tiny.npy", "--data", bench / "pets.zarr").stderr
    assert f"{tmp_path / 'tiny.npy'}, open world: The published" in printed


def test_a_sweep_and_a_late_plugin_are_named_as_the_mistake(bench):
    assert "is a sweep, and not one run" in cli("evaluate", bench / "kgsp-pets", fails=True).stderr
    assert "before the command" in cli("heads", "--plugin", "mine.py", fails=True).stderr


def test_several_data_sets_are_enough_and_both_worlds_get_a_table(bench, tmp_path):
    printed = cli("report", *sources(bench), "--out", tmp_path, "--world", "both").stdout
    assert all(word in printed for word in ("KG-SP", "fruit", "pets", "open world", "closed world"))
    assert "closed world" in (tmp_path / "tables/main-closed.tex").read_text("utf-8")


def test_a_named_source_is_a_method_and_its_mask_is_stated(bench, cache, tmp_path):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    masked = train(bench / "fruit.zarr", tmp_path / "lr=1", **SMALL, feasibility=file)
    given = "report", bench / "kgsp-fruit", masked.path, "--out", tmp_path / "r", "--name", f"{masked.path}=Ours (t=0)"
    assert "Ours (t=0): mask s.csv > 0, 1 seed." in " ".join(cli(*given).stdout.split())
    assert "s.csv" not in cli(*given, "--feasibility", "none").stdout


def test_a_leak_is_always_marked(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("pairspace.runs.Evaluation.leaked", 7)
    table = tables(write_report(bench / "visprod", tmp_path, main_table=True))["main"]
    assert table.rows[0]["Method"] == "VisProd †"
    assert "VisProd: 7 leaked photos left out" in table.caption


def test_what_cannot_share_the_table_is_refused(bench, tmp_path):
    partial = train(bench / "pets.zarr", tmp_path / "partial", **SMALL, partial="half")
    file = ("KG-SP", bench / "pets.zarr", bench / "other-0.npy")
    for more, options, message in (
        ([partial], {}, "Full and partial labels"),
        ([], {"names": {"kgps": "Ours"}}, "'kgps' is no head"),
        ([], {"names": {"pets": "fruit"}}, "would both be called fruit"),
        ([], {"test": "all"}, "only the settings that validation chose"),
        ([], {"scores": [file]}, "both runs and files"),
        ([], {"scores": [("Other", file[1], "absent-*.npy")]}, "No file of scores matches"),
        ([], {"scores": [("Other", *file[1:])], "test": "none"}, "are of the test split"),
        ([file[2]], {}, "Give it as --scores"),
    ):
        with pytest.raises(PairspaceError, match=message):
            write_report([*sources(bench), *more], tmp_path / "r", **options)


def test_means_that_print_alike_are_all_bold():
    column = _with_best([Percent([0.2131]), None, Percent([0.2129]), Percent([0.05], 2)])
    assert [cell and (str(cell), cell.best) for cell in column] == [
        ("21.3", True),
        None,
        ("21.3", True),
        ("5.0", False),
    ]
    assert not _with_best([Percent([0.2]), None])[0].best


@pytest.fixture(scope="module")
def odd(bench):
    return write_report(sources(bench), bench / "odd", names={"KGSP": ODD, bench / "pets.zarr": "*" + ODD}).path.parent


def test_names_stay_text_and_the_best_is_bold_in_every_format(odd):
    page, latex, markdown = (
        (odd / name).read_text("utf-8") for name in ("report.html", "tables/main.tex", "report.md")
    )
    assert ("&lt;b&gt;50%" in page, "<b>50%" in page, r"\input" in latex) == (True, False, False)
    assert page.count("<b>") == latex.count(r"\textbf") == markdown.count("| **") >= 4
    assert r"\cmidrule(lr){2-5}\cmidrule(lr){6-9}" in latex


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_main_table_compiles_whatever_the_names(odd, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", f"-output-directory={tmp_path}", "report.tex"]
    done = subprocess.run(command, cwd=odd, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]
