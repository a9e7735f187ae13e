import threading
import time
from concurrent.futures import CancelledError

import pytest
import torch

from pairspace.runs import writer
from pairspace.runtime.hardware import torch_threads
from pairspace.runtime.seeding import random_states
from pairspace.train import sweep, train
from pairspace.train.trainer import Trainer
from tests.helpers import SMALL

GRID = {"widths": [8, 12, 16, 20]}  # of four shapes, so that none is stacked
BASE = {name: value for name, value in SMALL.items() if name != "widths"}


@pytest.fixture(autouse=True)
def two_threads():
    with torch_threads(2):
        yield


@pytest.fixture
def epochs(monkeypatch):
    """Whether each epoch ran on the main thread, and how many threads torch had for it."""
    seen, train_epoch = [], Trainer.train_epoch

    def watched(self, after_step):
        seen.append((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return train_epoch(self, after_step)

    monkeypatch.setattr(Trainer, "train_epoch", watched)
    return seen


def test_runs_side_by_side_are_the_runs_trained_alone(cache, tmp_path, epochs):
    callers, before = set(), random_states()
    swept = sweep(cache, tmp_path / "s", GRID, callback=lambda _: callers.add(threading.current_thread()), **BASE)
    assert set(epochs) == {(False, 1)} and callers == {threading.main_thread()}
    assert (torch.get_num_threads(), random_states()) == (2, before)
    for run in swept.runs:
        alone = train(cache, tmp_path / run.path.name, widths=run.settings.widths, **BASE)
        assert [each["loss"] for each in run.history] == pytest.approx([each["loss"] for each in alone.history], 1e-4)


@pytest.mark.parametrize(
    ("grid", "stack"), [(GRID, False), ({"seed": [0, 1], "widths": [8]}, True), ({"widths": [8]}, True)]
)
def test_a_lone_run_or_stack_has_every_core(cache, tmp_path, epochs, grid, stack):
    sweep(cache, tmp_path, grid, stack=stack, **BASE)
    assert set(epochs) == {(True, 2)}


@pytest.mark.parametrize("stop_at", [2, 9, 16])
def test_they_resume_exactly(cache, tmp_path, monkeypatch, epochs, stop_at):
    whole, done = sweep(cache, tmp_path / "whole", GRID, **BASE), []

    def interrupt(epoch):
        done.append(epoch)
        if len(done) == stop_at:
            raise KeyboardInterrupt

    monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        sweep(cache, tmp_path / "cut", GRID, callback=interrupt, **BASE)
    resumed = sweep(cache, tmp_path / "cut", GRID, **BASE)
    assert [run.history for run in resumed.runs] == [run.history for run in whole.runs]
    assert set(epochs) == {(False, 1)}


def test_an_error_stops_the_others_and_unlocks_every_run(cache, tmp_path, monkeypatch):
    stopped, begun = [], threading.Event()

    def fail_or_linger(self, after_step):
        if self.settings.widths == (8,):
            begun.wait(10)
            raise ValueError("broken")
        begun.set()
        try:
            for _ in range(1000):
                time.sleep(0.01)
                after_step()
        except CancelledError:
            stopped.append(self.settings.widths)
            raise

    grid = {"widths": [8, 12]}
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="broken"):
        patch.setattr(Trainer, "train_epoch", fail_or_linger)
        sweep(cache, tmp_path, grid, **BASE)
    assert stopped == [(12,)] and torch.get_num_threads() == 2
    assert [run.status for run in sweep(cache, tmp_path, grid, **BASE).runs] == ["finished"] * 2
