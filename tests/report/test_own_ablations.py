"""A user's head in the baselines, the ablations and the reports."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch.nn.functional as F
from torch import nn

from pairspace.heads import HEADS, Head
from pairspace.report import build, write_report
from tests.helpers import cli, write_scores
from tests.report.test_report import rows

QUICK = "--epochs", 2, "--seed", 0, "--device", "cpu"


class Mine(Head):
    @dataclass(frozen=True)
    class Options:
        depth: int = 1
        heads: int = 2  # also the name of an argument of `baselines`

    title = "My head"
    takes_partial_labels = True

    def __init__(self, task, settings):
        super().__init__(task, settings)
        layers = [nn.Linear(task.width, task.width) for _ in range(self.options.depth - 1)]
        self.net = nn.Sequential(*layers, nn.Linear(task.width, task.states + task.objects))

    def logits(self, features):
        return (self.options.heads * self.net(features)).split([self.task.states, self.task.objects], 1)

    def loss(self, batch):
        pairs = zip(self.logits(batch.features), batch[1:], strict=True)
        return sum(F.cross_entropy(logits, labels, ignore_index=-1) for logits, labels in pairs)

    def probabilities(self, features):
        return tuple(logits.softmax(1) for logits in self.logits(features))


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    monkeypatch.setitem(HEADS, "mine", Mine)
    monkeypatch.setattr("pairspace.report.writer._render", lambda *_: b"")  # drawing takes most of the time


def test_baselines_take_an_own_head_and_its_options(cache, tmp_path):
    printed = cli("baselines", cache.path, "--out", tmp_path, "--head", "kgsp,mine", "--set", "heads=3", *QUICK).stdout
    assert "My head" in printed
    report = write_report(tmp_path, compare=[("heads=3", "dropout=0.5")])
    training = {row["Method"]: (row["Given"], row["Own options"]) for row in rows(report, "baselines-training")}
    assert training == {"KG-SP": ("epochs=2", ""), "My head": ("epochs=2, heads=3", "heads=3")}
    assert {(row["head"], row["heads"]) for row in rows(report, "validation")} == {("kgsp", "–"), ("mine", "3")}
    assert {(row["A"], row["B"]) for row in rows(report, "differences")} == {("head=mine, heads=3", "head=kgsp")}
    own = next(path for path in (tmp_path / "runs").iterdir() if "mine" in path.name)
    provenance = {row["Name"]: row["Value"] for row in rows(write_report(own), "provenance")}
    assert (provenance["heads"], "dropout" in provenance) == ("3", False)


def test_the_ablations_take_an_own_head(cache, tmp_path):
    (tmp_path / "own.toml").write_text("heads = 3")
    own = "--head", "mine", "--config", tmp_path / "own.toml", *QUICK
    printed = cli("ablate", "depth", cache.path, "--out", tmp_path / "d", "--depth", "1,2", *own).stdout
    assert ("Depth, My head" in printed, "trained alike" in printed) == (True, False)
    refused = cli("ablate", "depth", cache.path, "--out", tmp_path / "k", "--head", "knn", fails=True)
    assert "knn has no option `depth`" in refused.stderr
    printed = cli("ablate", "pseudo-labels", cache.path, "--out", tmp_path / "p", "--partial", "half", *own).stdout
    assert "Every value of pseudo_labels trained alike" in printed


def test_a_masking_ablation_warns_only_of_thresholds_that_it_shows(cache, tmp_path, monkeypatch):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.linspace(-0.1, 1, 12).reshape(4, 3))
    monkeypatch.setattr("pairspace.runs.Evaluation.warnings", lambda self: warned.add(str(self.mask or "none")) or [])
    warned = set()
    own = "--head", "mine", "--set", "heads=3", "--feasibility", file
    cli("ablate", "masking", cache.path, "--out", tmp_path / "m", *own, *QUICK)
    shown = rows(build.Report(tmp_path / "m/report/report.html", [], []), "masking-test")
    assert [row["Head"] for row in shown] == ["My head"] * 4
    assert warned == {"oracle > 0", *(row["Mask"].removesuffix(" (tuned)") for row in shown[:-1])}
