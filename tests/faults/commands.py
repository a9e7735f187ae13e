"""Commands in real processes that can be killed. They are forked from one that has done the slow imports."""

import hashlib
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from pairspace.cli import main
from pairspace.data import fetch
from pairspace.data.benchmarks import BENCHMARKS
from pairspace.extract import filling, job  # noqa: F401
from pairspace.features import open_cache
from pairspace.features.inspection import is_cache
from pairspace.report import build  # noqa: F401
from pairspace.train import finetuning, loop, open_run, open_sweep, tuner  # noqa: F401
from pairspace.train.photos import PhotoBatches

HANG_SECONDS = 120
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__])


class Command:
    """`prepare` is called in the process first."""

    def __init__(self, arguments, prepare=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        self.process = _context.Process(target=_run, args=([*map(str, arguments)], self._log, prepare))
        self.process.start()
        while not self._log.exists() and self.process.is_alive():
            time.sleep(0.001)
        self.started = time.monotonic()

    def send(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def wait(self):
        """Fails on a hang or a traceback."""
        self.process.join(HANG_SECONDS)
        self.seconds, self.status, self.output = (
            time.monotonic() - self.started,
            self.process.exitcode,
            self._log.read_text(),
        )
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


def _run(arguments, log, prepare):
    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loop.CHECKPOINT_SECONDS = tuner.CHECKPOINT_SECONDS = 0.1  # so that short runs have something to resume from
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    if prepare:
        prepare()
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
        return run.history, run.record["checksums"], run.own_backbone and result_in(folder / "cache")[1]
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
    """Give fine-tuning workers as a large machine would, and have them die at their third batch."""
    tuner.core_count, load = lambda: 16, PhotoBatches.__getitem__
    PhotoBatches.__getitem__ = lambda self, index: (
        os.kill(os.getpid(), signal.SIGKILL) if index > 4 else load(self, index)
    )


def become_slurm_task(rank, count, step, dies_at=None):
    """Take the variables that srun sets. `dies_at` names the step at which the process is killed."""
    variables = {"PROCID": rank, "LOCALID": rank, "STEP_NUM_TASKS": count, "JOB_ID": 1, "STEP_ID": step}
    os.environ |= {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"GLOO_SOCKET_IFNAME": "lo"}
    if dies_at:
        setattr(
            filling if hasattr(filling, dies_at) else tuner.Tuner,
            dies_at,
            lambda *_: os.kill(os.getpid(), signal.SIGKILL),
        )
