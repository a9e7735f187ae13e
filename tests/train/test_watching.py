"""Following a run while it trains, choosing its epoch, and training it again."""

import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from pairspace.features import write_cache
from pairspace.runs import Run, evaluate_run, writer
from pairspace.train import train
from tests.helpers import SMALL, cli, flags, toy_data, write_scores


def test_the_history_is_on_disk_when_the_callback_is_called(cache, tmp_path):
    seen = []

    def callback(epoch):
        last = json.loads((epoch.run / "history.jsonl").read_text().splitlines()[-1])
        assert epoch.figures.items() <= last.items() and len(Run(epoch.run).history) == epoch.number == last["epoch"]
        seen.append(last)

    assert train(cache, tmp_path, callback=callback, **SMALL).history == seen and len(seen) == 4


def test_tensorboard_has_each_epoch_once_after_resuming(cache, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(ZeroDivisionError):
        train(cache, tmp_path, tensorboard=True, callback=lambda epoch: 1 / (epoch.number - 3), **SMALL)
    run = train(cache, tmp_path, tensorboard=True, **SMALL)
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("val/auc")
    assert [point.step for point in points] == [1, 2, 3, 4]
    assert [point.value for point in points] == pytest.approx([entry["auc"] for entry in run.history])
    train(cache, tmp_path, overwrite=True, **SMALL)
    assert not (tmp_path / "tensorboard").exists()


def test_tensorboard_names_its_extra_before_any_work(cache, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    assert '".[tensorboard]"' in cli("train", cache.path, "--out", tmp_path / "r", "--tensorboard", fails=True).stderr
    assert not (tmp_path / "r").exists()


def test_the_documented_callback_logs_each_epoch(cache, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text(encoding="utf-8")
    code = next(block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "wandb" in block)
    monkeypatch.setitem(sys.modules, "wandb", wandb := mock.MagicMock())
    monkeypatch.chdir(tmp_path)
    exec(code.replace("caches/ut-zappos.zarr", str(cache.path)).replace("lr=", "epochs=2, widths=4, lr="), {})
    logged = wandb.init.return_value.__enter__.return_value.log.call_args_list
    assert len(code.splitlines()) <= 10 and [(call.kwargs["step"], "auc" in call.args[0]) for call in logged] == [
        (1, True),
        (2, True),
    ]


def test_select_closed_keeps_the_best_epoch_of_the_closed_world(tmp_path):
    dataset, features = toy_data("abcdef", "uvwxyz", images=900)
    kept = np.flatnonzero(dataset.seen[dataset.states, dataset.objects] | (dataset.states < 2))
    dataset, features = dataset.subset(kept), features[kept]
    dataset.pairs[1:, 2:] &= dataset.seen[2:]
    cache, differed = write_cache(tmp_path / "c", dataset, features, "toy"), 0
    for seed in range(3):
        settings = SMALL | {"epochs": 12, "lr": 0.03, "seed": seed}
        closed, open_ = (
            train(cache, tmp_path / f"{world}{seed}", select=world, **settings) for world in ("closed", "open")
        )
        scores = [entry["closed_auc"] for entry in closed.history]
        assert closed.best_epoch == 1 + np.argmax(scores)
        assert evaluate_run(closed, "val", world="closed").score == pytest.approx(max(scores))
        assert evaluate_run(closed, "val").outcomes.best_bias() == pytest.approx(closed.bias)  # predict's world is open
        differed += closed.best_epoch != open_.best_epoch
    assert differed and [run.record.settings["select"] for run in (closed, open_)] == ["closed", "open"]


@pytest.mark.parametrize(
    "more", [{"head": "knn"}, {"recipe": "paper", "optimizer": "sgd", "partial": "half", "epochs": 2}]
)
def test_a_runs_record_trains_it_again(more, cache, tmp_path):
    scores = write_scores(tmp_path / "s.csv", cache.dataset.vocabulary, np.arange(12).reshape(4, 3))
    cli("train", cache.path, *flags(out=tmp_path / "a", feasibility=scores, **more))
    record = tmp_path / "a/run.json"
    assert "Warning" not in cli("train", record, "--out", tmp_path / "b").stderr.replace("Warning: b: validation", "")
    again = [
        Run(tmp_path / "b"),
        train(cache, tmp_path / "c", config=record),
        train(cache, tmp_path / "d", **Run(record).record.settings),
    ]
    assert all((run.key, run.record.checksums) == (Run(record).key, Run(record).record.checksums) for run in again)
    write_scores(scores, cache.dataset.vocabulary, np.ones((4, 3)) / 2)
    assert "differs in its feasibility" in cli("train", record, "--out", tmp_path / "e").stderr
