"""The sections of the ablations and the baselines, for built-in heads and for a user's."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch.nn.functional as F
from torch import nn

from pairspace.features import write_cache
from pairspace.heads import HEADS, Head
from pairspace.report import Report, write_report
from pairspace.report.document import Note
from pairspace.runs import evaluate_run
from pairspace.train import ablate_depth, ablate_masking
from pairspace.train.trainer import Trainer
from tests.helpers import SMALL, cli, toy_data, write_scores
from tests.report.reading import rows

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


@pytest.fixture
def mine(monkeypatch):
    monkeypatch.setitem(HEADS, "mine", Mine)
    monkeypatch.setattr("pairspace.report.writer._render", lambda *_: b"")  # drawing takes most of the time


@pytest.mark.slow
def test_depth_ablation(cache, tmp_path):
    ablation = ablate_depth(cache, tmp_path, seeds=[0], **SMALL)
    report = write_report(ablation)
    assert [row["depth"] for row in rows(report, "depth-val")] == list("12345")
    expected = [100 * evaluate_run(run, "val").score for run in ablation.runs]
    assert [float(row["AUC"]) for row in rows(report, "depth-val")] == pytest.approx(expected)
    assert Note(f"Validation AUC is best at depth={1 + np.argmax(expected)}.") in report.headline
    assert [path.name for path in tmp_path.glob("report/figures/*depth.png")] == ["depth.png"]


@pytest.mark.slow
def test_masking_ablation_trains_once_tunes_on_validation_and_flags_an_idle_mask(tmp_path, monkeypatch):
    dataset, features = toy_data()
    # Photos that look like the unseen pair (0, 0) are labelled as the unseen (3, 0), so masking the first helps.
    states = np.where((dataset.states == 0) & (dataset.objects == 0), 3, dataset.states)
    cache = write_cache(tmp_path / "c", replace(dataset, states=states), features, "toy")
    scores = np.linspace(0.5, 0.9, 12).reshape(4, 3)
    scores[0, 0] = 0.1
    files = [
        write_scores(tmp_path / name, dataset.vocabulary, s)
        for name, s in (("up.csv", scores), ("low.csv", scores - 0.2))
    ]
    options = SMALL | {"epochs": 8, "lr": 0.02}
    ablate_masking(cache, tmp_path / "m", files[0], seeds=[0], **options)
    monkeypatch.delattr(Trainer, "train_epoch")
    ablation = ablate_masking(cache, tmp_path / "m", files, seeds=[0], **options)
    report = write_report(ablation)

    val, test = rows(report, "masking-val"), rows(report, "masking-test")
    assert [row["Head"] for row in val] == ["VisProd"] * 6 + ["KG-SP"] * 6
    assert [row["Mask"] for row in val] == [row["Mask"] for row in test]
    none, idle, tuned, low, _, _ = val[6:]
    assert (idle["Removed"], idle["AUC gain"], idle["AUC"]) == ("0", "removes nothing", none["AUC"])
    assert (tuned["Removed"], tuned["True removed"], tuned["AUC"]) == ("1", "0", low["AUC"])
    assert float(tuned["AUC"]) > float(none["AUC"])
    typed_back = evaluate_run(ablation.runs[1], feasibility=files[0], threshold=float(tuned["Mask"].split()[2]))
    assert 100 * typed_back.score == pytest.approx(float(test[8]["AUC"]))
    assert ["up.csv > 0 removes nothing" in block.text for block in report.headline if isinstance(block, Note)] == [
        True
    ]


def test_baselines_take_an_own_head_and_its_options(mine, cache, tmp_path):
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


def test_the_ablations_take_an_own_head(mine, cache, tmp_path):
    (tmp_path / "own.toml").write_text("heads = 3")
    own = "--head", "mine", "--config", tmp_path / "own.toml", *QUICK
    printed = cli("ablate", "depth", cache.path, "--out", tmp_path / "d", "--depth", "1,2", *own).stdout
    assert ("Depth, My head" in printed, "trained alike" in printed) == (True, False)
    refused = cli("ablate", "depth", cache.path, "--out", tmp_path / "k", "--head", "knn", fails=True)
    assert "knn has no option `depth`" in refused.stderr
    printed = cli("ablate", "pseudo-labels", cache.path, "--out", tmp_path / "p", "--partial", "half", *own).stdout
    assert "Every value of pseudo_labels trained alike" in printed


def test_a_masking_ablation_warns_only_of_thresholds_that_it_shows(mine, cache, tmp_path, monkeypatch):
    file = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.linspace(-0.1, 1, 12).reshape(4, 3))
    monkeypatch.setattr("pairspace.runs.Evaluation.warnings", lambda self: warned.add(str(self.mask or "none")) or [])
    warned = set()
    own = "--head", "mine", "--set", "heads=3", "--feasibility", file
    cli("ablate", "masking", cache.path, "--out", tmp_path / "m", *own, *QUICK)
    shown = rows(Report(tmp_path / "m/report/report.html", [], []), "masking-test")
    assert [row["Head"] for row in shown] == ["My head"] * 4
    assert warned == {"oracle > 0", *(row["Mask"].removesuffix(" (tuned)") for row in shown[:-1])}
