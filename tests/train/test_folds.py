from dataclasses import replace

import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.data.folds import fold_dataset
from pairspace.features import write_cache
from pairspace.report import write_report
from pairspace.runs import evaluate_run
from pairspace.train import sweep
from tests.helpers import SMALL, cli, toy_data


def test_folds_hold_out_each_pair_once_and_keep_every_state_and_object():
    for seed in range(30):
        rng = np.random.default_rng(seed)
        names = (tuple(f"{kind}{n}" for n in range(rng.integers(4, 9))) for kind in "so")
        dataset, count = toy_data(*names, images=int(rng.integers(100, 900)), seed=seed)[0], int(rng.integers(2, 6))
        pool, times_unseen = dataset.splits < 2, 0
        for fold in (fold_dataset(dataset, count, number) for number in range(count)):
            assert (fold.splits[~pool] == 2).all()
            for labels, everywhere in zip(fold.labels("train"), (dataset.states, dataset.objects), strict=True):
                assert set(labels) == set(everywhere[pool])
            assert set(fold.true_pairs("train")) == set(np.flatnonzero(fold.seen))
            assert 0 < fold.seen.take(fold.true_pairs("val")).mean() < 1
            times_unseen = times_unseen + (fold.pairs[1] & ~fold.seen)
        assert times_unseen.max() == 1 and times_unseen.sum() >= 0.9 * dataset.pairs[:2].any(axis=0).sum()


def test_too_few_pairs_for_the_folds_are_refused():
    with pytest.raises(PairspaceError, match="too few for 20 folds"):
        fold_dataset(toy_data()[0], 20, 0)


def test_a_folded_sweep_never_reads_test_images_and_ranks_at_a_common_epoch(cache, tmp_path):
    dataset, features = toy_data()
    is_test = dataset.splits == 2
    spoilt = replace(dataset, states=np.where(is_test, 0, dataset.states).astype(np.int32))
    other = write_cache(tmp_path / "other", spoilt, np.where(is_test[:, None], 9, features), "toy")
    grid = {"lr": [1e-5, 1e-2], "seed": [0, 1]}
    first, second = (
        sweep(each, tmp_path / name, grid, folds=3, **SMALL) for each, name in ((cache, "a"), (other, "b"))
    )
    assert len(first.runs) == 12 and [run.history for run in first.runs] == [run.history for run in second.runs]

    best = write_report(first).headline[0].rows[0]
    curve = np.mean([[entry["auc"] for entry in run.history] for run in first.runs if run.settings.lr == 1e-2], axis=0)
    assert (best["lr"], best["Epoch"]) == ("0.01", 1 + curve.argmax())
    assert np.mean(best["AUC"].values) == pytest.approx(curve.max())
    run = first.runs[-1]
    assert evaluate_run(run, "val").score == pytest.approx(run.validation["auc"])
    assert "is a fold" in cli("evaluate", run.path, fails=True).stderr
    assert "whole sweep" in cli("report", run.path, fails=True).stderr


def test_the_command(cache, tmp_path):
    assert (
        "over 2 folds" in cli("sweep", cache.path, "--out", tmp_path, "--folds", 2, "--epochs", 1, "--widths", 4).stdout
    )
    assert "one epoch" in cli("sweep", cache.path, "--out", tmp_path, "--folds", 2, "--patience", 1, fails=True).stderr
