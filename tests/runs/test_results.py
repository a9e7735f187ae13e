"""Getting results out: scores, tables, files of scores, an epoch for each world, and more epochs."""

import json

import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.eval import Stream
from pairspace.features import write_cache
from pairspace.runs import evaluate_run
from pairspace.train import sweep, train
from tests.helpers import SMALL, cli, flags, small_settings, snapshot, toy_data, train_until_interrupted, write_scores

FIGURES = ("best_seen", "best_unseen", "best_hm", "auc", "exact", "state_accuracy", "per_state")


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """A cache whose closed world is far smaller than its open one."""
    dataset, features = toy_data(states=tuple("abcdefghijkl"), objects=tuple("mnopqrstuvw"), images=500)
    pairs = dataset.states * 11 + dataset.objects
    kept = np.flatnonzero(dataset.seen.ravel()[pairs] | (pairs % 4 == 0))
    dataset = dataset.subset(kept)
    return write_cache(
        tmp_path_factory.mktemp("sparse") / "c", dataset.with_splits(dataset.splits), features[kept], "toy"
    )


@pytest.fixture(scope="module", params=["kgsp", "tmn"])
def two_epochs(request, sparse, tmp_path_factory):
    """A run whose worlds prefer different epochs, and its settings."""
    from tests.helpers import write_vectors

    folder = tmp_path_factory.mktemp("worlds")
    settings = small_settings(request.param, write_vectors(folder / "v.txt", sparse.dataset.vocabulary))
    for seed in range(20):
        settings |= {"epochs": 8, "seed": seed, "lr": 5e-2}
        run = train(sparse, folder / str(seed), **settings)
        if run.record.closed_epoch and 1 < max(run.record.closed_epoch, run.best_epoch) < 8:
            return run, settings
    raise AssertionError("no seed gave each world its own epoch")


def test_one_training_gives_the_closed_world_what_its_own_would(two_epochs, sparse, tmp_path):
    run, settings = two_epochs
    for_closed = train(sparse, tmp_path / "closed", select="closed", **settings)
    ours, theirs = (evaluate_run(one, world="closed").as_dict() for one in (run, for_closed))
    assert ours["epoch"] == for_closed.best_epoch != run.best_epoch and ours["auc"] == theirs["auc"]
    assert evaluate_run(run, "val").score == max(entry["auc"] for entry in run.history)
    assert f"epoch {ours['epoch']} when closed" in cli("evaluate", run.path, "--world", "both").stdout


def test_both_epochs_survive_an_interruption_and_an_extension(two_epochs, sparse, tmp_path):
    run, settings = two_epochs
    train_until_interrupted(7, sparse, tmp_path / "resumed", **settings)
    resumed = train(sparse, tmp_path / "resumed", **settings)
    train(sparse, tmp_path / "longer", **settings | {"epochs": 7})
    epochs = []
    longer = train(sparse, tmp_path / "longer", extend=True, callback=epochs.append, **settings)
    assert [epoch.number for epoch in epochs] == [8]
    for other in (resumed, longer):
        assert other.history == run.history and other.record.checksums == run.record.checksums


def test_more_epochs_are_refused_with_any_other_change(cache, tmp_path):
    run = train(cache, tmp_path / "run", **SMALL)
    before = snapshot(run.path)
    arguments = ["train", cache.path, "--out", run.path, *flags(**SMALL | {"widths": "24+16"})]
    assert "pass --extend" in cli(*arguments, "--epochs", 6, fails=True).output
    assert "lr: 0.003 there" in cli(*arguments, "--epochs", 6, "--lr", 0.1, "--extend", fails=True).output
    assert "has had 4 epochs" in cli(*arguments, "--epochs", 3, "--extend", fails=True).output
    cli(*arguments, "--extend")
    assert {path: held for path, held in snapshot(run.path).items() if held[1]} == {
        path: held for path, held in before.items() if held[1]
    }


def test_a_run_with_no_stored_optimiser_is_extended_from_its_first_epoch(cache, tmp_path):
    (run,) = sweep(cache, tmp_path / "sweep", **SMALL).runs
    longer = train(run.path / "run.json", run.path, epochs=6, extend=True)
    assert len(longer.history) == 6 and longer.history[3]["loss"] == pytest.approx(run.history[3]["loss"], rel=1e-4)


@pytest.mark.parametrize("world", ["open", "closed"])
@pytest.mark.parametrize("masked", [False, True])
def test_saved_scores_are_scored_alike(two_epochs, sparse, tmp_path, world, masked):
    run, _ = two_epochs
    scores = np.random.default_rng(0).random(run.seen.shape) - 0.2
    mask = ["--feasibility", write_scores(tmp_path / "f.csv", run.vocabulary, scores)] if masked else []

    def figures(*arguments):
        result = json.loads(cli("evaluate", *arguments, "--json").stdout)
        return {name: result[name] for name in FIGURES}

    file = tmp_path / "scores.npz"
    expected = figures(run.path, "--world", world, *mask, "--save-scores", file)
    assert figures(file) == expected == figures(file, "--data", sparse.path)
    assert figures(file, "--world", "closed") == figures(run.path, "--world", "closed", *mask)
    assert "--overwrite" in cli("evaluate", run.path, "--save-scores", file, fails=True).output


def test_saving_scores_replaces_no_other_file(two_epochs, tmp_path):
    np.savez(tmp_path / "mine.npz", scores=[1])
    before = snapshot(tmp_path)
    cli("evaluate", two_epochs[0].path, "--save-scores", tmp_path / "mine.npz", "--overwrite", fails=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("world", ["open", "closed"])
def test_scores_and_the_table_agree_with_the_figures(two_epochs, sparse, world):
    run, _ = two_epochs
    evaluation = evaluate_run(run, world=world)
    scores = evaluation.scores()
    stream = Stream(run.seen)
    stream.update(scores, *sparse.dataset.labels("test"))
    assert stream.result().exact.auc == pytest.approx(evaluation.result.exact.auc, abs=1e-3)
    assert (np.isfinite(scores) == evaluation.candidates).all()

    table = evaluation.table(topk=2)
    best = torch.from_numpy(scores.astype(float) + evaluation.bias * ~run.seen).flatten(1).topk(2).indices.numpy()
    assert table["object_2"].tolist() == [run.vocabulary.objects[pair % 11] for pair in best[:, 1]]
    assert table["image"].tolist() == [sparse.dataset.images[row] for row in sparse.dataset.rows("test")]
    assert table.right[table.seen].mean() == pytest.approx(evaluation.deployed.seen)
    assert table.right.equals((table.state == table.state_1) & (table.object == table.object_1))


def test_a_file_has_no_table(two_epochs, tmp_path):
    from pairspace.report import evaluate_file

    evaluate_run(two_epochs[0]).save_scores(tmp_path / "s.npz")
    with pytest.raises(PairspaceError, match="gives figures only"):
        evaluate_file(tmp_path / "s.npz").table()
