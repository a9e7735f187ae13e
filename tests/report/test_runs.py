"""The report on runs and sweeps, in every format."""

import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.report import write_report
from pairspace.report.document import Gallery, Note
from pairspace.runs import evaluate_run
from pairspace.runs.run_predictions import RunPredictions
from pairspace.train import sweep, train
from tests.helpers import SMALL, toy_cache, toy_data, write_scores
from tests.report.reading import rows, tables

ODD_STATES, ODD_OBJECTS = ("a_b & <c>", "=1+1", "$x^$ 5%", "[é]|*{~}#"), ("<script>x</script>", r"\input{x}", "@A--B")


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    dataset, features = toy_data(ODD_STATES, ODD_OBJECTS)
    for image in dataset.images:
        Image.new("RGB", (30, 20), "red").save(folder / image)
    cache = write_cache(folder / "c", replace(dataset, root=folder), features, "net_1 <b>")
    return sweep(cache, folder / "s", {"lr": [1e-4, 1e-2, 1e30], "seed": [0, 1, 2]}, **SMALL)


@pytest.fixture(scope="module")
def report(swept):
    return write_report(swept.path)


def test_settings_are_ranked_by_validation_and_only_the_winner_sees_test(swept, report):
    ranked, (tested,) = rows(report, "validation"), rows(report, "test")
    assert [row["lr"] for row in ranked] == ["0.01", "0.0001", "1e+30"]
    assert (ranked[2]["Seed numbers"], ranked[2]["AUC"]) == ("0 failed, 1 failed, 2 failed", "")
    for row, split in ((ranked[0], "val"), (tested, "test")):
        scores = [100 * evaluate_run(run, split).result.exact.auc for run in swept.runs if run.settings.lr == 1e-2]
        assert (float(row["AUC"]), float(row["AUC sd"])) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
    assert "test split, open world, no mask, top-1, backbone net_1 <b>" in tested["Conditions"]


def test_the_difference_has_an_interval(report):
    ranked, found = rows(report, "validation"), rows(report, "differences")
    assert [row["Figure"] for row in found] == ["AUC", "HM", "Unseen", "Seen"]
    for row in found:
        value, low, high = (float(row[f"A − B, validation{part}"]) for part in ("", " low", " high"))
        assert value == pytest.approx(float(ranked[0][row["Figure"]]) - float(ranked[1][row["Figure"]]))
        assert low < value < high
    assert float(found[0]["A − B, validation low"]) > 0


def test_pairs_and_confusions_add_up_to_the_deployed_accuracy(swept, report):
    evaluations = [evaluate_run(run) for run in swept.runs if run.settings.lr == 1e-2]
    right = np.mean([each.result.outcomes.hits(each.deployed.bias).sum() for each in evaluations])
    assert sum(int(row["Images"]) * float(row["Accuracy"]) / 100 for row in rows(report, "pairs")) == pytest.approx(
        right
    )
    assert sum(float(row["Images"]) for row in rows(report, "confusions")) == pytest.approx(120 - right, abs=1.5)


def test_the_page_stands_alone_and_labels_stay_text(report):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            links.extend(value for name, value in attributes if name in ("src", "href"))

        def handle_data(self, data):
            texts.append(data)

    tags, links, texts = [], [], []
    Page().feed(report.path.read_text(encoding="utf-8"))
    assert not {"script", "c", "b"} & set(tags)
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert any(link.startswith("data:image/jpeg") for link in links)
    assert all(name in "".join(texts) for name in ODD_STATES + ODD_OBJECTS)


def test_labels_stay_text_in_csv_markdown_and_latex(report):
    assert {row["State"] for row in rows(report, "pairs")} == {"a_b & <c>", "'=1+1", "$x^$ 5%", "[é]|*{~}#"}
    markdown = (report.path.parent / "report.md").read_text(encoding="utf-8")
    assert r"a\_b \& \<c\>" in markdown
    assert not re.search(r"(?<!\\)<", markdown)
    latex = (report.path.parent / "tables/confusions.tex").read_text(encoding="utf-8")
    assert r"a\_b \& \textless{}c\textgreater{}" in latex
    assert r"\input" not in latex
    for name, start in (("curves.pdf", b"%PDF"), ("map.png", b"\x89PNG"), ("learning.pdf", b"%PDF")):
        assert (report.path.parent / "figures" / name).read_bytes().startswith(start)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_compiles(report, tmp_path):
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", f"-output-directory={tmp_path}", "report.tex"]
    assert subprocess.run(command, cwd=report.path.parent, capture_output=True).returncode == 0


def test_options_are_labelled_and_stale_files_go(swept, tmp_path, monkeypatch):
    chosen = write_report(swept, tmp_path, world="closed", topk=2, compare=[("lr=1e-4", "lr=0.01")])
    assert "closed world, no mask, top-2" in tables(chosen)["test"].caption
    assert tables(chosen)["differences"].rows[0]["A − B, test"].high < 0
    with pytest.raises(PairspaceError, match="describes 2 settings"):
        write_report(swept, tmp_path, compare=[("depth=3", "lr=0.01")])
    asked, probabilities = set(), RunPredictions.scores
    monkeypatch.setattr(RunPredictions, "scores", lambda self, *of: asked.add(of[0]) or probabilities(self, *of))
    write_report(swept, tmp_path, test="none")
    assert asked == {"val"}
    assert not (tmp_path / "tables/test.csv").exists()


def test_different_masks_are_labelled(cache, tmp_path):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    runs = [train(cache, tmp_path / "a", **SMALL), train(cache, tmp_path / "b", **SMALL, feasibility=file)]
    report = write_report(runs)
    assert {row["Mask"] for row in rows(report, "validation")} == {"none", "s.csv > 0"}
    blocks = [block for section in report.sections for block in section.blocks]
    assert not any(isinstance(block, Gallery) for block in blocks)
    assert any(isinstance(block, Note) and "No thumbnails" in block.text for block in blocks)


def test_a_setting_is_not_shown_for_a_head_that_does_not_read_it(tmp_path):
    grid = {"head": ["kgsp", "visprod"], "dropout": [0.1, 0.2]}
    report = write_report(sweep(toy_cache(tmp_path / "cache"), tmp_path / "sweep", grid, epochs=1).path)
    shown = {(row["head"], row["dropout"]) for row in rows(report, "validation")}
    assert shown == {("kgsp", "0.1"), ("kgsp", "0.2"), ("visprod", "–")}
    with pytest.raises(PairspaceError, match=r"head=visprod[;.]"):
        write_report(tmp_path / "sweep", compare=[("head=knn", "head=visprod")])
