import numpy as np
import pytest
import torch

from pairspace import PairspaceError
from pairspace.heads import HEADS, Head
from pairspace.runs import open_sweep, writer
from pairspace.train import parallel, sweep, train
from tests.helpers import SMALL, toy_cache

BASE = {name: value for name, value in SMALL.items() if name != "lr"}


def losses(run):
    return [entry["loss"] for entry in run.history]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_head_in_a_sweep_is_the_head_trained_alone(cache, tmp_path, stacks, device):
    grid, base = {"lr": [1e-3, 1e-2], "depth": [1, 3], "epochs": [2, 4]}, BASE | {"device": device}
    swept = sweep(cache, tmp_path / "s", grid, **base)
    assert stacks == [4, 4, 2, 2] * 2
    for run in swept.runs:
        alone = train(cache, tmp_path / run.path.name, **base | {name: getattr(run.settings, name) for name in grid})
        assert losses(run) == pytest.approx(losses(alone), rel=1e-4)
        assert run.best_epoch == alone.best_epoch


def test_features_are_loaded_once_and_stacking_can_be_turned_off(cache, tmp_path, stacks, monkeypatch):
    loads, load = [], parallel.load_features
    monkeypatch.setattr(parallel, "load_features", lambda *arguments: loads.append(1) or load(*arguments))
    sweep(cache, tmp_path, {"depth": [1, 2], "seed": [0, 1]}, stack=False, **BASE)
    assert (len(loads), set(stacks)) == (1, {1})


def test_a_head_that_needs_no_training_photos_leaves_them_to_the_others(cache, tmp_path, monkeypatch):
    class Untrained(Head):
        learns = needs_training_photos = False

        def memorise(self, examples):
            assert not len(examples.features)

        def probabilities(self, features):
            return torch.softmax(features[:, :4], -1), torch.softmax(features[:, 4:7], -1)

    monkeypatch.setitem(HEADS, "untrained", Untrained)
    _, trained = sweep(cache, tmp_path / "s", {"head": ["untrained", "kgsp"]}, recipe="paper", **SMALL).runs
    assert losses(trained) == pytest.approx(losses(train(cache, tmp_path / "r", recipe="paper", **SMALL)), rel=1e-4)


def test_a_grid_that_grew_trains_only_what_is_new(cache, tmp_path, stacks):
    sweep(cache, tmp_path, {"seed": [0, 1]}, **BASE)
    stacks.clear()
    grown = sweep(cache, tmp_path, {"seed": [0, 1, 2], "lr": [2e-3, 2.00000001e-3, "0.002"]}, **BASE)
    assert stacks == [4] * 4
    assert len({run.path for run in grown.runs}) == len(open_sweep(tmp_path).runs) == 6
    assert len(sweep(cache, tmp_path, {"seed": [2]}, **BASE).runs) == 1
    assert stacks == [4] * 4


def test_an_interrupted_sweep_resumes(cache, tmp_path, monkeypatch, stacks):
    grid = {"depth": [1, 2], "seed": [0, 1]}
    whole = sweep(cache, tmp_path / "whole", grid, **BASE)

    def interrupt(epoch):
        if (epoch.settings.depth, epoch.number) == (2, 3):
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        sweep(cache, tmp_path / "cut", grid, callback=interrupt, **BASE)
    with pytest.raises(PairspaceError, match="unfinished"):
        open_sweep(tmp_path / "cut")
    stacks.clear()
    assert [run.history for run in sweep(cache, tmp_path / "cut", grid, **BASE).runs] == [
        run.history for run in whole.runs
    ]
    assert stacks == [2, 2]


def test_a_diverged_head_fails_alone(cache, tmp_path, caplog):
    swept = sweep(cache, tmp_path / "s", {"lr": [1e30, 1e-2]}, **BASE)
    assert [run.status for run in swept.runs] == ["failed", "finished"]
    assert losses(swept.runs[1]) == pytest.approx(losses(train(cache, tmp_path / "r", lr=1e-2, **BASE)), rel=1e-4)
    assert "failed: it diverged in epoch 1" in caplog.text
    assert swept.table().status.tolist() == ["finished", "failed"]


def test_early_stopping_frees_finished_heads(cache, tmp_path, stacks):
    swept = sweep(cache, tmp_path, {"seed": range(4)}, **BASE | {"epochs": 60, "patience": 3, "lr": 0.02})
    assert [len(run.history) - run.best_epoch for run in swept.runs] == [3] * 4
    assert sum(stacks) == sum(len(run.history) for run in swept.runs)
    assert stacks[0] == 4 > stacks[-1]


def test_a_toml_grid_with_a_flag_on_top_loads_as_a_table(cache, tmp_path):
    (tmp_path / "s.toml").write_text('lr = 0.01\n[grid]\nhead = ["visprod", "kgsp"]\ndepth = [2, 3]\nseed = [7, 8]\n')
    sweep(cache, tmp_path / "s", {"seed": [0]}, config=tmp_path / "s.toml", **BASE)
    table = open_sweep(tmp_path / "s").table()
    assert sorted(zip(table["head"], table.depth, strict=True)) == [("kgsp", 2), ("kgsp", 3), ("visprod", 1)]
    assert (set(table.seed), set(table.lr)) == ({0}, {0.01})
    assert (np.diff(table.val_auc) <= 0).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth = [1, 2]", "depth is"),
        ("[grid]\ndepth = 3", "a list of values"),
        ("lr = ", "not valid TOML"),
        ("rate = 1", "no setting 'rate'"),
    ],
)
def test_a_bad_toml_file_is_named(cache, tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(PairspaceError, match=rf"s\.toml.*{message}"):
        sweep(cache, tmp_path / "s", config=tmp_path / "s.toml")


def test_runs_of_another_cache_are_never_mixed_in(cache, tmp_path):
    sweep(cache, tmp_path / "s", **BASE)
    with pytest.raises(PairspaceError, match="another cache"):
        sweep(toy_cache(tmp_path / "c", seed=1), tmp_path / "s", **BASE)
