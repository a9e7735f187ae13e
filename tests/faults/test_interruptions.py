"""A command is stopped, and then given again. Its result must equal an uninterrupted one's."""

import signal
import time
from functools import partial

import pytest
import torch

from pairspace.train import open_sweep, verify
from tests.faults.commands import Command, fill_disk_at, kill_decoding_workers, result_in

COMMANDS = ["extract", "train", "sweep", "finetune", "download"]


class Trial:
    def __init__(self, arguments, prepare, folder):
        self.arguments, self.prepare, self.folder, self.number = arguments, prepare, folder, 0
        self.seconds = self.start().succeeds().seconds
        self.expected = result_in(self.out)

    @property
    def out(self):
        return self.folder / str(self.number) / "out"

    def start(self, prepare=None):
        return Command([*self.arguments, "--out", self.out], prepare or self.prepare)

    def start_anew(self, prepare=None):
        self.number += 1
        return self.start(prepare)

    def check_recovery(self):
        self.start().succeeds()
        if self.arguments[0] == "sweep":  # a head that is left to finish outside its stack rounds differently
            for ours, whole in zip(*(open_sweep(out).runs for out in (self.out, self.folder / "0/out")), strict=True):
                assert (ours.path.name, ours.best_epoch, len(ours.history)) == (whole.path.name, whole.best_epoch, 12)
                torch.testing.assert_close(ours.head().state_dict(), whole.head().state_dict(), atol=1e-4, rtol=0)
        else:
            assert result_in(self.out) == self.expected
        assert self.arguments[0] == "download" or verify(self.out) == []
        assert [path.name for path in self.out.parent.glob("[!.]*")] == ["out"]


@pytest.fixture
def trial(jobs, name, tmp_path):
    return Trial(*jobs[name], tmp_path)


@pytest.mark.parametrize("name", COMMANDS)
def test_sigkill_at_random_moments(trial, rng, how_many):
    kills = 0
    while kills < how_many(1, 10):
        command = trial.start_anew()
        time.sleep(rng.uniform(0, trial.seconds))
        command.send(signal.SIGKILL)
        if command.wait().status == -signal.SIGKILL:  # else it had already ended
            kills += 1
            trial.check_recovery()


@pytest.mark.parametrize("name", COMMANDS)
def test_ctrl_c_says_how_to_resume(request, name, rng, how_many):
    if name not in how_many(["extract"], COMMANDS):
        pytest.skip("it needs --all-faults")
    trial, status = request.getfixturevalue("trial"), 0
    while status == 0:
        command = trial.start_anew()
        time.sleep(rng.uniform(0.2, 0.6) * trial.seconds)
        command.send(signal.SIGINT)
        status = command.wait().status
    assert status == 130 and "Run the same command again to resume" in command.output
    trial.check_recovery()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk(request, name, rng, how_many):
    if name not in how_many(["extract", "train"], COMMANDS):
        pytest.skip("it needs --all-faults")
    trial = request.getfixturevalue("trial")
    for _ in range(how_many(1, 3)):
        size = int(2 ** rng.uniform(10, 14))
        trial.start_anew(partial(fill_disk_at, size, trial.prepare)).fails("Free some disk space")
        trial.check_recovery()


@pytest.mark.parametrize("name", ["finetune"])
def test_a_decoding_worker_that_dies(trial):
    trial.start_anew(kill_decoding_workers).fails("decodes photos died")
    trial.check_recovery()


@pytest.mark.parametrize("name", ["download"])
def test_a_download_cut_short_or_answered_with_a_page(trial, server):
    for faults, words in ((["cut"] * 4, "connection closed"), (["html"], "a web page")):
        server.faults[:] = faults
        trial.start_anew().fails(words)
        trial.check_recovery()


@pytest.mark.parametrize("name", COMMANDS)
def test_two_commands_on_one_output(request, name, how_many):
    if name not in how_many(["extract"], COMMANDS):
        pytest.skip("it needs --all-faults")
    trial = request.getfixturevalue("trial")
    both = [command.wait() for command in (trial.start_anew(), trial.start())]
    assert any(command.status == 0 for command in both)
    assert all(command.status == 0 or "Another pairspace command is writing" in command.output for command in both)
    trial.check_recovery()
