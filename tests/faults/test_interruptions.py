"""A command is stopped, and then given again. Its result must equal an uninterrupted one's.

A moment is not a time but one of the command's writes, at which it is made to stand still. So each test knows what
was on the disk when its fault came, and sees from the writes of the repeat how much of that was used.
"""

import shutil
import signal
from functools import partial

import pytest
import torch

from pairspace import PairspaceError
from pairspace.runs import open_sweep, verify
from tests.faults.commands import Command, fill_disk_at, kill_decoding_workers, result_in
from tests.helpers import snapshot, unlocked

pytestmark = pytest.mark.slow

COMMANDS = ["extract", "train", "sweep", "finetune", "fit", "download"]
SAVES = ("stage*/c/*/0", "checkpoint.safetensors", "*.zip")  # the files that keep work for a repeat


def saves(writes):
    """The places, among these writes, of those that keep work."""
    return [
        place for place, (action, path) in enumerate(writes) if action == "os.rename" and any(map(path.match, SAVES))
    ]


class Trial:
    """`whole` is the same command, uninterrupted. A repeat may make `redone` of its saves a second time."""

    def __init__(self, name, job, folder, whole, redone):
        self.name, (self.arguments, self.prepare), self.folder, self.number = name, job, folder, 0
        self.redone = redone
        if name not in whole:
            whole[name] = self.out, self.start().succeeds().writes
        self.whole_out, self.whole_writes = whole[name]

    @property
    def out(self):
        return self.folder / str(self.number) / "out"

    @property
    def midway(self):
        """The moments with work to resume from, up to the opening of the last file before any report."""
        last = max(
            place
            for place, (action, path) in enumerate(self.whole_writes)
            if action == "os.rename" and not path.is_relative_to(self.whole_out / "report")
        )
        return range(saves(self.whole_writes)[self.redone] + 1, last - 1)

    def start(self, prepare=None, pause_at=None):
        return Command([*self.arguments, "--out", self.out], prepare or self.prepare, self.out.parent, pause_at)

    def start_anew(self, prepare=None, pause_at=None):
        self.number += 1
        return self.start(prepare, pause_at)

    def interrupt(self, number, moment):
        command = self.start_anew(pause_at=moment)
        command.send(number)
        return command.go_on().wait()

    def check_unfinished(self):
        if self.name == "download":
            assert not self.out.exists()
        else:
            with pytest.raises(PairspaceError, match="unfinished"):
                result_in(self.out)

    def check_resumption(self, stopped):
        """It had saved work but not finished, and the repeat does only the rest."""
        done, total = len(saves(stopped.writes)), len(saves(self.whole_writes))
        assert done > self.redone
        self.check_unfinished()
        repeat = self.check_recovery()
        assert len(saves(repeat.writes)) <= total - done + self.redone, f"It did not resume:\n{repeat.output}"

    def check_recovery(self):
        repeat = self.start().succeeds()
        self.check_result()
        return repeat

    def check_result(self):
        if self.name == "sweep":  # a head that is left to finish outside its stack rounds differently
            for ours, whole in zip(*(open_sweep(out).runs for out in (self.out, self.whole_out)), strict=True):
                assert (ours.path.name, ours.best_epoch) == (whole.path.name, whole.best_epoch)
                assert len(ours.history) == len(whole.history)
                torch.testing.assert_close(ours.head().state_dict(), whole.head().state_dict(), atol=1e-4, rtol=0)
        else:
            assert result_in(self.out) == result_in(self.whole_out)
        assert self.name == "download" or verify(self.out) == []
        assert [path.name for path in self.out.parent.glob("[!.]*")] == ["out"]


@pytest.fixture(scope="module")
def whole():
    """Each command's uninterrupted output and writes, once a test has needed them."""
    return {}


@pytest.fixture
def trial(jobs, name, tmp_path, whole, drawn_cache):
    layers = len(drawn_cache.widths)  # a chunk counts once every layer has it, and each head saves where it resumes
    redone = {"extract": layers - 1, "train": 1, "sweep": 2, "finetune": layers, "fit": layers - 1, "download": 0}
    return Trial(name, jobs[name], tmp_path, whole, redone[name])


@pytest.fixture
def trial_of(request, name, how_many):
    """The trial, if its command is one of the quick subset's or the whole harness is run."""

    def trial(*quick):
        if name not in how_many(quick, COMMANDS):
            pytest.skip("it needs --all-faults")
        return request.getfixturevalue("trial")

    return trial


@pytest.mark.parametrize("name", COMMANDS)
def test_sigkill_midway(trial, rng, how_many):
    for moment in rng.permutation(trial.midway)[: how_many(1, 7)]:
        command = trial.interrupt(signal.SIGKILL, moment)
        assert command.status == -signal.SIGKILL
        trial.check_resumption(command)


@pytest.mark.parametrize("name", COMMANDS)
def test_sigkill_while_the_output_is_begun_or_finished(trial_of, rng):
    trial = trial_of()
    early, late = range(trial.midway.start), range(trial.midway.stop, len(trial.whole_writes))
    for moment in (*rng.choice(early, 2, replace=False), rng.choice(late)):
        assert trial.interrupt(signal.SIGKILL, moment).status == -signal.SIGKILL
        trial.check_recovery()


@pytest.mark.parametrize("name", ["train", "finetune", "fit"])
def test_sigkill_while_a_run_is_replaced_leaves_the_old_or_the_new(trial_of, rng, how_many):
    trial = trial_of("train", "fit")
    trial.arguments = [*trial.arguments, "--seed", 1, "--overwrite"]

    def replace(pause_at=None):
        trial.number += 1
        shutil.copytree(trial.whole_out, trial.out)
        return trial.start(pause_at=pause_at)

    writes = replace().succeeds().writes
    old, new = result_in(trial.whole_out), result_in(trial.out)
    assert old != new
    renamed = [path.name if action == "os.rename" else None for action, path in writes]
    complete = renamed.index("finished.json") + 1
    moved_in = renamed.index("run.json", complete) + 1
    for moments, expected in ((range(complete), old), (range(complete, moved_in), new)):
        for moment in rng.choice(moments, how_many(1, 3), replace=False):
            command = replace(moment)
            command.send(signal.SIGKILL)
            assert command.wait().status == -signal.SIGKILL
            assert verify(trial.out) == [] and result_in(trial.out) == expected
            trial.start().succeeds()
            assert verify(trial.out) == [] and result_in(trial.out) == new
            assert not list(trial.out.rglob("*pairspace-*"))


@pytest.mark.parametrize("name", COMMANDS)
def test_ctrl_c_says_how_to_resume(trial_of, rng):
    trial = trial_of("extract", "train")
    command = trial.interrupt(signal.SIGINT, rng.choice(trial.midway))
    assert command.status == 130 and "Run the same command again to resume" in command.output
    trial.check_resumption(command)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_full_disk(trial_of, rng, how_many):
    trial = trial_of("extract", "train")
    for _ in range(how_many(1, 3)):
        size = int(2 ** rng.uniform(10, 14))
        trial.start_anew(partial(fill_disk_at, size, trial.prepare)).fails("Free some disk space")
        trial.check_recovery()


@pytest.mark.parametrize("name", ["finetune"])
def test_a_decoding_worker_that_dies(trial):
    trial.start_anew(kill_decoding_workers).fails("decodes photos died")
    trial.check_unfinished()
    trial.check_recovery()


@pytest.mark.parametrize("name", ["download"])
def test_a_download_cut_short_or_answered_with_a_page(trial, server):
    for faults, words, resumes in (
        (["cut", 503, 503, 503], "could not be downloaded", True),
        (["html"], "a web page", False),
    ):
        server.faults[:] = faults
        trial.start_anew().fails(words)
        trial.check_unfinished()
        held = sum(path.stat().st_size for path in trial.out.parent.rglob("drawn.zip.part"))
        assert not server.faults and (held or not resumes)
        server.requests.clear()
        trial.check_recovery()
        assert server.requests == [("/drawn.zip", f"bytes={held}-" if resumes else None)]


@pytest.mark.parametrize("name", COMMANDS)
def test_the_second_of_two_commands_on_one_output_is_refused(trial_of):
    """The first stands still in the middle of its work for as long as the second runs."""
    trial = trial_of("extract", "train", "download")
    first = trial.start_anew(pause_at=trial.midway.start)
    try:
        before = unlocked(snapshot(trial.out.parent))
        trial.start().fails("Another pairspace command is writing")
        assert first.process.is_alive() and unlocked(snapshot(trial.out.parent)) == before
        trial.check_unfinished()
        first.go_on().succeeds()
    finally:
        first.send(signal.SIGKILL)
    trial.check_result()
