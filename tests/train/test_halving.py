"""Sweeps that stop poor settings early, and ablations that train each arm as suits it."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.features import write_cache
from pairspace.report import write_report
from pairspace.report.runs import stopped_table
from pairspace.runs import evaluate_run, open_sweep, verify
from pairspace.train import ablate_depth, ablate_masking, sweep, train
from pairspace.train.ablations import choose_rates
from tests.helpers import SMALL, cli, flags, snapshot, toy_data, unlocked

GRID = {"lr": [1e-5, 1e-4, 1e-3, 3e-3, 1e-2], "dropout": [0.1, 0.6], "seed": [0, 1]}
SETTINGS = {"widths": 16, "batch_size": 90, "epochs": 6, "precision": "float32", "device": "cpu", "stack": False}


@pytest.fixture(scope="module")
def full(cache, tmp_path_factory):
    return sweep(cache, tmp_path_factory.mktemp("full"), GRID, **SETTINGS)


def setting(run):
    return run.settings.lr, run.settings.dropout


def ranked(runs, settings, epochs):
    def mean(own):
        return np.mean([max(entry["auc"] for entry in run.history[:epochs]) for run in runs if setting(run) == own])

    return sorted(settings, key=mean, reverse=True)


@pytest.mark.parametrize("stop_at", [None, 7, 24, 33])
def test_a_third_go_on_and_train_as_they_would_have(cache, full, tmp_path, stop_at):
    epochs = []

    def count(epoch):
        epochs.append(epoch.number)
        if len(epochs) == stop_at:
            raise KeyboardInterrupt

    if stop_at:
        with pytest.raises(KeyboardInterrupt):
            sweep(cache, tmp_path, GRID, halving=True, callback=count, **SETTINGS)
        assert verify(tmp_path)
    halved = sweep(cache, tmp_path, GRID, halving=True, callback=count, **SETTINGS)
    first = ranked(full.runs, dict.fromkeys(map(setting, full.runs)), 1)
    leaders = {next(own for own in first if value in own) for value in GRID["lr"] + GRID["dropout"]}
    second = sorted(first, key=lambda own: own not in leaders)[:4]
    last = ranked(full.runs, second, 3)[:2]
    assert [run.history for run in halved.runs] == [run.history for run in full.runs if setting(run) in last]
    assert {setting(each.run): each.epoch for each in halved.stopped} == {
        own: 1 + 2 * (own in second) for own in map(setting, full.runs) if own not in last
    }
    assert 0 <= len(epochs) - 2 * (10 + 4 * 2 + 2 * 3) <= (4 if stop_at else 0)
    assert verify(tmp_path) == [] and not [*tmp_path.rglob("checkpoint.safetensors")]


@pytest.mark.slow
def test_a_halved_sweep_is_reported_repeated_and_completed(cache, full, tmp_path):
    grid = {name: ",".join(map(str, values)) for name, values in GRID.items()}
    command = ("sweep", cache.path, *flags(out=tmp_path, **grid, **{k: v for k, v in SETTINGS.items() if k != "stack"}))
    result, halved = cli(*command, "--halving", "--no-stack"), open_sweep(tmp_path)
    assert "keeps 4 of 10 settings" in result.stderr and "Resuming" not in result.stderr
    assert "halving stopped" in result.stdout and f"lr={halved.runs[0].settings.lr}" in stopped_table(halved).caption
    with pytest.raises(PairspaceError, match="If --halving stopped it"):
        evaluate_run(halved.stopped[0].run.path)
    (table,) = next(part for part in write_report(tmp_path).sections if part.title == "Stopped early").blocks
    assert [row["Stopped after epoch"] for row in table.rows] == [3] * 2 + [1] * 6
    before = unlocked(snapshot(tmp_path))
    cli(*command, "--halving", "--no-stack")
    assert unlocked(snapshot(tmp_path)) == before
    for again in ((), ("--halving",)):  # which hides no run that is finished
        cli(*command, "--no-stack", *again)
        completed = open_sweep(tmp_path)
        assert not completed.stopped and [run.history for run in completed.runs] == [run.history for run in full.runs]


@pytest.mark.parametrize("grid", [{"seed": [0, 1]}, {"epochs": [2, 4]}])
def test_a_grid_that_halving_does_not_suit_is_trained_in_full(cache, tmp_path, caplog, grid):
    caplog.set_level("INFO")
    assert not sweep(cache, tmp_path, grid, halving=True, **SETTINGS).stopped
    assert "stops nothing" in caplog.text


def test_a_setting_that_diverges_is_stopped(cache, tmp_path):
    halved = sweep(cache, tmp_path, {"lr": [1e30, 1e-3]}, halving=True, **SETTINGS)
    assert [run.settings.lr for run in halved.runs] == [1e-3] and halved.stopped[0].run.status == "failed"


def test_each_arm_climbs_to_its_own_rate():
    peaks, tried = [1e-3, 9e-3, 1.1e-4, 1.0], []

    def train(trials):
        tried.extend(trials)
        scores = (-abs(math.log(rate / peaks[arm])) for arm, rate in trials)
        return [SimpleNamespace(validation={"auc": score}, selected_by="auc") for score in scores]

    assert choose_rates(1e-3, 4, train) == [1e-3, 9e-3, 1.1e-4, 9e-3]
    assert len(tried) == len(set(tried)) == 3 + 3 + 4 + 3


def test_the_search_for_a_rate_ends_where_the_gain_is_noise():
    def train(trials):
        scores = (0.2 - 0.002 * math.log(rate, 3) for _, rate in trials)
        return [SimpleNamespace(validation={"auc": score}, selected_by="auc") for score in scores]

    assert choose_rates(3e-3, 1, train) == [3e-3]


@pytest.mark.slow
def test_each_depth_trains_until_it_stops_improving(cache, tmp_path):
    options = {"recipe": "quick", "widths": 16, "device": "cpu", "batch_size": 90, "patience": 3}
    ablation = ablate_depth(cache, tmp_path, [1, 2], [0, 1], **options)
    assert [(run.settings.depth, run.settings.seed) for run in ablation.runs] == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert all(len(run.history) == run.best_epoch + 3 for run in ablation.runs)
    trials = [evaluate_run(path.parent, "val") for path in tmp_path.glob("runs/*/run.json")]
    for first, second in (ablation.runs[:2], ablation.runs[2:]):
        own = [each for each in trials if each.run.key | {"lr": 0} == first.key | {"lr": 0}]
        assert len(own) >= 2 and first.validation["auc"] == pytest.approx(max(each.score for each in own))
        assert first.settings.lr == second.settings.lr
    headline, scores = write_report(ablation).headline, [evaluate_run(run, "val").score for run in ablation.runs]
    worse, better = sorted((scores[:2], scores[2:]), key=sum)
    assert any("may be luck" in getattr(block, "text", "") for block in headline) == (max(worse) >= min(better))
    table = next(block for block in headline if getattr(block, "name", "") == "depth-training")
    assert [row["Learning rate"] for row in table.rows] == [f"{run.settings.lr:g}" for run in ablation.runs[::2]]


@pytest.mark.parametrize("options", [{"recipe": "paper", "epochs": 2}, {"lr": 5e-5, "epochs": 2}])
def test_given_and_published_settings_are_left_alone(cache, tmp_path, options):
    ablation = ablate_depth(cache, tmp_path, [1, 2], [0], widths=8, **options)
    assert {(run.settings.lr, run.settings.epochs, run.settings.patience) for run in ablation.runs} == {(5e-5, 2, None)}
    assert len([*tmp_path.glob("runs/*")]) == 2


def test_a_run_that_ends_at_its_best_epoch_is_warned_of(cache, tmp_path):
    for name, settings, warned in (("short", {"epochs": 2}, True), ("long", {"epochs": 40, "patience": 2}, False)):
        run = train(cache, tmp_path / name, **SMALL | settings)
        assert (run.best_epoch == len(run.history)) == warned
        assert ("best epoch was its last" in cli("evaluate", run.path).stderr) == warned


def test_the_masking_ablation_shows_the_oracle(tmp_path):
    dataset, features = toy_data()
    kept = np.flatnonzero(dataset.states * 3 + dataset.objects != 0)
    dataset = dataset.subset(kept)
    dataset.pairs[:, 0, 0] = False
    ablation = ablate_masking(
        write_cache(tmp_path / "c", dataset, features[kept], "toy"), tmp_path / "m", seeds=[0], heads=["kgsp"], **SMALL
    )
    _, oracle = write_report(ablation).headline[0].rows
    assert (oracle["Mask"], oracle["Removed"], oracle["True removed"]) == ("pairs that occur (oracle)", 1, 0)
    assert oracle["AUC gain"].value > 0
