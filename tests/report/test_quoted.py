"""Quoted rows, both worlds side by side, an ablation's named rows, and the plot of a swept number."""

import csv

import pytest

from pairspace import PairspaceError
from pairspace.report import write_report
from pairspace.report.quoted import read_quotes
from pairspace.runs import evaluate_run
from pairspace.train import ablate_options, sweep
from tests.helpers import SMALL, cli, flags, shared

TABLE = """\
Method,Backbone,Data set,World,HM,AUC,Source
Big,Huge net,Toy,Open,99.5,99.1,Paper A
Small,Tiny net,toy,open,–,12.5%,Paper B
Bigger,Huge net,TOY,closed world,99.9,99.8,Paper A
Elsewhere,Tiny net,other,open,1,1,Paper C
"""


@pytest.fixture(scope="module")
def swept(cache, tmp_path_factory):
    return sweep(cache, tmp_path_factory.mktemp("swept") / "s", {"dropout": [0.5, 0, 0.2], "seed": [0, 1]}, **SMALL)


def rows_of(file):
    with file.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def test_quoted_rows_are_marked_grouped_and_never_best(swept, tmp_path):
    (tmp_path / "quotes.csv").write_text(TABLE, "utf-8")
    flags = "--out", tmp_path / "r", "--world", "both", "--published", tmp_path / "quotes.csv"
    assert "for other are left out" in cli("report", swept.path, *flags).stderr
    rows = rows_of(tmp_path / "r/tables/main-worlds.csv")
    assert [(row["Method"], row["Backbone"]) for row in rows] == [
        ("KG-SP", "toy"),
        ("Big (quoted)", "Huge net"),
        ("Bigger (quoted)", "Huge net"),
        ("Small (quoted)", "Tiny net"),
    ]
    assert [row["toy AUC, open"] for row in rows[1:]] == ["99.1", "", "12.5"] and rows[2]["toy AUC, closed"] == "99.8"
    assert int(rows[0]["toy Parameters"]) == sum(weight.numel() for weight in swept.runs[0].load_head().parameters())
    assert swept.runs[0].record.seconds > 0
    latex = (tmp_path / "r/tables/main.tex").read_text("utf-8")
    assert "Paper A; Paper B." in latex and "textbf{99" not in latex and "Elsewhere" not in latex


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (("Open", "half"), "row 2: the world is 'half'"),
        (("99.1", "991"), "row 2 has a figure outside"),
        (("99.1", "high"), "row 2: 'high' is not a finite number"),
        (("Small,Tiny net", "Big,Huge net"), "row 3 repeats Big"),
        (("Small,Tiny net", "Small,"), "row 3 has no backbone"),
    ],
)
def test_a_bad_quote_is_named(tmp_path, change, problem):
    (tmp_path / "quotes.csv").write_text(TABLE.replace(*change), "utf-8")
    with pytest.raises(PairspaceError, match=problem):
        read_quotes(tmp_path / "quotes.csv")


def test_quotes_need_their_own_data_set_and_conditions(swept, tmp_path):
    named = ["--name", "toy=UT-Zappos"]
    assert "ships no figures" in cli("report", swept.path, "--out", tmp_path, *named, "--published", fails=True).output
    assert "top-1" in cli("report", swept.path, "--out", tmp_path, "--topk", 2, "--published", fails=True).output


def test_the_shipped_figures_are_the_published_ones():
    ours = {(quote.method, quote.world, quote.figures["AUC"]) for quote in read_quotes()}
    lines = shared("../spec/published.md").read_text("utf-8").split("## ")[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in lines if " / " in line and line.startswith("|")]
    assert len(rows) == 16
    for _, _, method, *worlds, _, _ in rows:
        for world, cell in zip(("open", "closed"), worlds, strict=True):
            assert {(method, world, float(text)) for text in cell.split(" / ") if text not in ("", "–")} <= ours


def test_a_swept_number_has_a_plot_in_its_order(swept, tmp_path):
    report = write_report(swept, tmp_path)
    (plot,) = [
        block for part in report.sections for block in part.blocks if getattr(block, "name", "") == "against-dropout"
    ]
    (axes,) = plot.figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.0", "0.2", "0.5"]
    mean = sum(run.validation["auc"] for run in swept.runs if run.settings.dropout == 0) / 2
    assert axes.lines[0].get_ydata()[0] == pytest.approx(100 * mean, abs=1e-3)


def test_an_ablation_of_options_has_the_users_rows(cache, tmp_path):
    rows = ["--row", "Ours without balance", "balance=0", "--row", "Slow & plain", "lr=1e-4, dropout=0"]
    cli("ablate", "options", cache.path, "--out", tmp_path, "--seed", "0,1", *rows, *flags(**SMALL | {"widths": 24}))
    whole, _, slow = table = rows_of(tmp_path / "report/tables/options-test.csv")
    assert [row["Method"] for row in table] == ["Ours", "Ours without balance", "Slow & plain"]
    runs = sorted(tmp_path.glob("runs/*lr=0.0001*"))
    assert float(slow["AUC"]) == pytest.approx(50 * sum(evaluate_run(run).score for run in runs))
    assert float(slow["AUC change"]) == pytest.approx(float(slow["AUC"]) - float(whole["AUC"]))
    assert slow["Change"] == "lr=0.0001, dropout=0.0"


def test_a_row_that_changes_nothing_is_refused_before_training(cache, tmp_path):
    with pytest.raises(PairspaceError, match="rows Ours and Same have the same settings"):
        ablate_options(cache, tmp_path / "a", {"Same": {"dropout": 0.5}}, **SMALL)
    assert not (tmp_path / "a").exists()
