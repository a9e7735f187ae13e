"""Job arrays on Slurm, through submitit."""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, first_line, look_up, some
from pairspace.runtime.extras import import_extra
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

REPEATABLE = ("setup", "teardown", "srun_args", "additional_parameters")  # as text, these take a value on each line
_ON_ANY_ENGINE = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")
_DEFAULTS = {"name": "pairspace", "timeout_min": 60, "cpus_per_task": 2}
_TIMEOUTS = 50  # how often a job that reaches its time limit is queued again
_GPUS = "CUDA_VISIBLE_DEVICES"
_POLL_SECONDS = 0.5  # between looks at the disk
_ASK_SECONDS = 30.0  # between questions to the scheduler


@dataclass(frozen=True)
class Cluster:
    """At most `jobs` jobs on "slurm", or as "local" processes. `options` are submitit's, such as `partition`."""

    jobs: int
    engine: str = "slurm"
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        look_up(dict.fromkeys(("slurm", "local")), self.engine, "engine")
        if not isinstance(self.jobs, int) or self.jobs < 1:
            raise PairspaceError(f"jobs is {self.jobs!r}. Give a whole number, 1 or more.")
        if self.engine == "slurm" and not shutil.which("sbatch"):
            raise PairspaceError("There is no sbatch here. Run this on a Slurm login node, or pass --engine local.")
        _submitit()
        _parameters(self.options)

    def run(self, function: Callable[..., None], shares: Sequence[tuple[Any, ...]], logs: Path) -> None:
        """Call `function` with each share in a job of its own, and wait. It must resume when it is called again."""
        if not shares:
            return
        jobs = self._submit(function, shares, logs)
        try:
            self._wait(jobs)
        except BaseException:
            for job in jobs:
                job.cancel(check=False)
            raise
        failures = [f"job {job.job_id}: {problem}" for job in jobs if (problem := _problem(job))]
        if failures:
            listed = some(failures, 5, "\n  ")
            raise PairspaceError(
                f"{len(failures)} of {len(jobs)} jobs failed:\n  {listed}\n"
                "What was done is kept. Mend the cause, and run the same command again."
            )

    def _wait(self, jobs: list[Any]) -> None:
        """Wait until each job has a result or has twice been found gone. A shared disk may be slow to show results."""
        waiting = jobs
        gone_before: set[str] = set()
        asked = time.monotonic()
        with progress("Jobs", len(jobs), "job") as bar:
            while waiting := [job for job in waiting if not job.paths.result_pickle.exists()]:
                bar.update(len(jobs) - len(waiting) - bar.n)
                time.sleep(_POLL_SECONDS)
                if time.monotonic() - asked >= _ASK_SECONDS:
                    gone = self._gone(waiting)
                    asked = time.monotonic()
                    lost = gone & gone_before
                    waiting = [job for job in waiting if job.job_id not in lost]
                    gone_before = gone

    def _gone(self, jobs: list[Any]) -> set[str]:
        """The ids of the jobs that have left the queue.

        submitit asks sacct, which a cluster may not run. Then it would wait for ever for a job that was killed.
        """
        if self.engine == "local":
            return {job.job_id for job in jobs if job.done()}
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
        queue = subprocess.run(command, env=unfiltered, capture_output=True, text=True)
        if queue.returncode:
            return set()
        return {job.job_id for job in jobs} - set(queue.stdout.split())

    def _submit(self, function: Callable[..., None], shares: Sequence[tuple[Any, ...]], logs: Path) -> list[Any]:
        submitit = _submitit()
        parameters = _parameters(self.options)
        gpus = _local_gpus(len(shares), parameters.get("gpus_per_node")) if self.engine == "local" else None
        kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            executor = submitit.AutoExecutor(logs, self.engine, **{f"{self.engine}_max_num_timeout": _TIMEOUTS})
            executor.update_parameters(**parameters)
            with submitit.helpers.clean_env():  # or jobs would inherit the allocation that this command runs in
                os.environ.update(kept)
                jobs = executor.map_array(_Resumable(function, gpus), shares, range(len(shares)))
        except (NameError, ValueError, AssertionError, submitit.core.utils.FailedJobError) as error:
            raise PairspaceError(f"The jobs were not submitted: {first_line(error)} Check --slurm.") from error
        log.info(f"Submitted {len(jobs)} jobs, from {jobs[0].job_id}. Their logs are in {logs}.")
        return jobs


@dataclass
class _Resumable:
    """What a job calls. submitit queues it again when it is pre-empted or reaches its time limit."""

    function: Callable[..., None]
    gpus: list[str | None] | None  # each local job's, since submitit overwrites the user's. Slurm sets its own.

    def __call__(self, share: tuple[Any, ...], number: int) -> str | None:
        """Do one job's share, and return what went wrong if the user can mend it."""
        if self.gpus:
            os.environ.pop(_GPUS, None)
            visible = self.gpus[number]
            if visible is not None:
                os.environ[_GPUS] = visible
        logging.basicConfig(format="%(message)s")
        logging.getLogger("pairspace").setLevel(logging.INFO)
        try:
            self.function(*share)
        except (PairspaceError, OSError) as error:
            return str(error)
        return None

    def checkpoint(self, share: tuple[Any, ...], number: int) -> Any:
        """Tell submitit to queue the same call again. The function keeps its own progress on disk."""
        return _submitit().helpers.DelayedSubmission(self, share, number)


def _submitit() -> Any:
    return import_extra("submitit", "submitit", "A job array")


def _local_gpus(jobs: int, per_job: int | None) -> list[str | None]:
    """Each job's CUDA_VISIBLE_DEVICES: the user's own, or `per_job` of the user's GPUs, dealt in turn."""
    import torch

    given = os.environ.get(_GPUS)
    if per_job is None:
        return [given] * jobs
    if given is None:
        gpus = [str(index) for index in range(torch.cuda.device_count())]
    else:
        gpus = [name.strip() for name in given.split(",") if name not in ("", "-1")]
    if per_job > len(gpus):
        raise PairspaceError(f"gpus_per_node is {per_job}, but {len(gpus)} GPUs are visible here. Lower it.")
    in_turn = cycle(gpus)
    return [",".join(islice(in_turn, max(per_job, 0))) for _ in range(jobs)]


def _problem(job: Any) -> str | None:
    """Say what went wrong in a job that has ended, if anything did."""
    if job.paths.result_pickle.exists():
        with suppress(RuntimeError):  # submitit's errors quote whole logs
            return job.result()
    return f"it stopped without a result. See {job.paths.stderr}"


def _parse_minutes(text: str) -> int:
    """Parse one of Slurm's forms of a time: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())
    if not match:
        raise ValueError(text)
    days, clock = match.groups()
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit for part, unit in zip(parts, units, strict=False))
    return 24 * 60 * int(days or 0) + math.ceil(seconds / 60)


def _parse_switch(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise ValueError(text)
    return text.lower() == "true"


def _parse_exclusive(text: str) -> bool | str | None:
    if text.lower() == "true":
        return True
    if text.lower() == "false":
        return None
    return text


def _parse_assignments(text: str) -> dict[str, str]:
    return dict(line.split("=", 1) for line in text.splitlines())


_TIME = (_parse_minutes, "minutes, or a time such as 02:00:00 or 1-12")
_COUNT = (int, "a whole number")
_SWITCH = (_parse_switch, "true or false")
_COMMANDS = (str.splitlines, "a command")
# Each parameter's parser, and the form that it takes. submitit takes any other parameter as text.
_FROM_TEXT: dict[str, tuple[Callable[[str], Any], str]] = {
    "time": _TIME,
    "timeout_min": _TIME,
    "cpus_per_task": _COUNT,
    "cpus_per_gpu": _COUNT,
    "gpus_per_node": _COUNT,
    "nodes": _COUNT,
    "array_parallelism": _COUNT,
    "signal_delay_s": _COUNT,
    "ntasks_per_node": _COUNT,
    "tasks_per_node": _COUNT,
    "use_srun": _SWITCH,
    "stderr_to_stdout": _SWITCH,
    "setup": _COMMANDS,
    "teardown": _COMMANDS,
    "mem_gb": (float, "a number"),
    "srun_args": (shlex.split, "arguments as a shell takes them"),
    "exclusive": (_parse_exclusive, "true, false or Slurm's word"),
    "additional_parameters": (_parse_assignments, "NAME=VALUE"),
}


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options under submitit's names, and those that are text in the types that it wants."""
    values = _DEFAULTS | dict(options)
    for name, (parse, form) in _FROM_TEXT.items():
        text = values.get(name)
        if isinstance(text, str):
            try:
                values[name] = parse(text)
            except ValueError:
                raise PairspaceError(f"--slurm {name} is {text!r}. Give {form}.") from None
    if "time" in values:
        values["timeout_min"] = values.pop("time")
    return {name if name in _ON_ANY_ENGINE else f"slurm_{name}": value for name, value in values.items()}
