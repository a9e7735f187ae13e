"""Commands in real processes that can be killed. They are forked from one that has done the slow imports."""

import hashlib
import itertools
import math
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path, PurePath
from typing import NamedTuple

import torch._dynamo  # noqa: F401  (torch's optimisers import it)

from pairspace.cli import main
from pairspace.data.benchmarks import BENCHMARKS
from pairspace.extract import extraction, missing_rows  # noqa: F401
from pairspace.features import open_cache
from pairspace.features.cache import is_cache
from pairspace.fit import fit  # noqa: F401
from pairspace.report import build  # noqa: F401
from pairspace.runs import open_run, open_sweep, writer
from pairspace.storage import fetch
from pairspace.train import photo_batches
from pairspace.train.photo_batches import PhotoStream
from pairspace.train.trainer import Trainer

HANG_SECONDS = 120
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


class Command:
    """`prepare` is called in the process first.

    With a folder to `watch`, `writes` lists each opening for writing, renaming and removal of a file in it, in order.
    The process stands still just before write number `pause_at`, counted from 0, until `go_on` is called.
    """

    def __init__(self, arguments, prepare=None, watch=None, pause_at=None):
        self._folder, self.writes = tempfile.TemporaryDirectory(), []
        self._log, (self._pipe, theirs) = Path(self._folder.name, "log"), _context.Pipe()
        self._log.touch()
        watcher = watch and partial(_report_write, str(watch), pause_at, theirs)
        self.process = _context.Process(target=_run, args=([*map(str, arguments)], self._log, prepare, watcher))
        self.process.start()
        self._theirs = theirs  # kept open, so that reading never meets the pipe's end
        if pause_at is not None:
            self._listen(pause_at + 1)
            assert len(self.writes) > pause_at, f"It never came to write {pause_at}:\n{self.wait().output}"
            self.writes.pop()  # it has not happened

    def _listen(self, count=math.inf):
        """Until so many writes are known, or the process has ended or hangs."""
        while len(self.writes) < count and self._pipe in wait([self._pipe, self.process.sentinel], HANG_SECONDS):
            self.writes.append(self._pipe.recv())

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def go_on(self):
        self._pipe.send(None)
        return self

    def wait(self):
        """Fails on a hang or a traceback."""
        self._listen()
        self.process.join(1)
        self.status, self.output = self.process.exitcode, self._log.read_text()
        self.send(signal.SIGKILL)
        assert self.status is not None, f"It hung:\n{self.output}"
        assert "Traceback" not in self.output, self.output
        return self

    def succeeds(self):
        assert self.wait().status == 0, self.output
        return self

    def fails(self, words):
        assert self.wait().status == 1 and words in self.output, self.output
        return self


class Write(NamedTuple):
    action: str  # open, os.rename or os.remove
    path: PurePath  # of a renaming, the new name


_numbers, _one_at_a_time = itertools.count(), threading.Lock()


def _report_write(folder, pause_at, pipe, action, arguments):
    """An audit hook, so that it sees every library's writes and needs no knowledge of our own code."""
    if action in ("os.rename", "os.remove") or (action == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        path = str(arguments[action == "os.rename"])
        if path.startswith(folder):
            with _one_at_a_time:
                pipe.send(Write(action, PurePath(path)))
                if next(_numbers) == pause_at:
                    pipe.recv()


def _run(arguments, log, prepare, watcher):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    writer.CHECKPOINT_SECONDS = 0  # at every chance, so that no test depends on speed
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare()
    if watcher:
        sys.addaudithook(watcher)
    main(arguments)


def result_in(folder):
    """All that a finished output says, to compare bit for bit."""
    if is_cache(folder):
        cache = open_cache(folder)
        return cache.identity, hashlib.sha256(cache.features(["all"]).tobytes()).hexdigest()
    if (folder / "sweep.json").exists():
        return {run.path.name: result_in(run.path) for run in open_sweep(folder).runs}
    if (folder / "run.json").exists():
        run = open_run(folder)
        return run.history, run.record.checksums, run.record.has_own_cache and result_in(run.find_cache())[1]
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def serve_as_cgqa(benchmark):
    BENCHMARKS["cgqa"], fetch.PAUSES, os.environ["no_proxy"] = benchmark, (0, 0, 0), "127.0.0.1"


def fill_disk_at(size, then=None):
    """No file can grow past `size`, so a write fails part of the way through."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    if then:
        then()


def cap_memory(spare):
    held = int(re.findall(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (held + spare, held + spare))


def kill_decoding_workers():
    """Give fine-tuning workers as a large machine would, and have them die at the sixth batch."""
    photo_batches.core_count = lambda: 16
    load = PhotoStream.decode
    PhotoStream.decode = lambda self, index: os.kill(os.getpid(), signal.SIGKILL) if index > 4 else load(self, index)


def become_slurm_task(rank, count, step, dies_at=None):
    """Take the variables that srun sets. `dies_at` names the step at which the process is killed."""
    variables = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": count, "JOB_ID": 1, "STEP_ID": step}
    os.environ |= {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
    if dies_at:
        setattr(
            missing_rows if hasattr(missing_rows, dies_at) else Trainer,
            dies_at,
            lambda *_: os.kill(os.getpid(), signal.SIGKILL),
        )
