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
_POLL_SECONDS, _ASK_SECONDS = 0.5, 30.0  # between looks at the disk, and between questions to the scheduler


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
        import_extra("submitit", "submitit", "A job array")
        _parameters(self.options)

    def run(self, work: Callable[..., None], shares: Sequence[tuple[Any, ...]], logs: Path) -> None:
        """Call `work` with each share in a job of its own, and wait. It must resume when it is called again."""
        jobs = self._submit(work, shares, logs) if shares else []
        try:
            self._wait(jobs)
        except BaseException:
            for job in jobs:
                job.cancel(check=False)
            raise
        if failures := [failure for job in jobs if (failure := _failure(job))]:
            raise PairspaceError(
                f"{len(failures)} of {len(jobs)} jobs failed:\n  " + some(failures, 5, "\n  ") + "\n"
                "What was done is kept. Mend the cause, and run the same command again."
            )

    def _wait(self, jobs: list[Any]) -> None:
        """Until each has a result, or has twice been found gone: a shared disk may be slow to show the result."""
        waiting, gone, asked = jobs, set[str](), time.monotonic()
        with progress("Jobs", len(jobs), "job") as bar:
            while waiting := [job for job in waiting if not job.paths.result_pickle.exists()]:
                bar.update(len(jobs) - len(waiting) - bar.n)
                time.sleep(_POLL_SECONDS)
                if time.monotonic() - asked >= _ASK_SECONDS:
                    earlier, gone, asked = gone, self._gone(waiting), time.monotonic()
                    waiting = [job for job in waiting if job.job_id not in earlier & gone]

    def _gone(self, jobs: list[Any]) -> set[str]:
        """submitit asks sacct, which a cluster may not run. Then it would wait for ever for a job that was killed."""
        if self.engine == "local":
            return {job.job_id for job in jobs if job.done()}
        unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
        command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
        queue = subprocess.run(command, env=unfiltered, capture_output=True, text=True)
        return set() if queue.returncode else {job.job_id for job in jobs} - set(queue.stdout.split())

    def _submit(self, work: Callable[..., None], shares: Sequence[tuple[Any, ...]], logs: Path) -> list[Any]:
        submitit = import_extra("submitit", "submitit", "A job array")
        parameters = _parameters(self.options)
        gpus = _local_gpus(len(shares), parameters.get("gpus_per_node")) if self.engine == "local" else None
        kept = {name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SBATCH_"))}
        try:
            executor = submitit.AutoExecutor(logs, self.engine, **{f"{self.engine}_max_num_timeout": _TIMEOUTS})
            executor.update_parameters(**parameters)
            with submitit.helpers.clean_env():  # or jobs would inherit the allocation that this command runs in
                os.environ.update(kept)
                jobs = executor.map_array(_Resumable(work, gpus), shares, range(len(shares)))
        except (NameError, ValueError, AssertionError, submitit.core.utils.FailedJobError) as error:
            raise PairspaceError(f"The jobs were not submitted: {first_line(error)} Check --slurm.") from error
        log.info(f"Submitted {len(jobs)} jobs, from {jobs[0].job_id}. Their logs are in {logs}.")
        return jobs


@dataclass
class _Resumable:
    work: Callable[..., None]
    gpus: list[str | None] | None  # each local job's, since submitit overwrites the user's. Slurm sets its own.

    def __call__(self, share: tuple[Any, ...], number: int) -> str | None:
        """What went wrong, if the user can mend it."""
        if self.gpus:
            os.environ.pop(_GPUS, None)
            if (own := self.gpus[number]) is not None:
                os.environ[_GPUS] = own
        logging.basicConfig(format="%(message)s")
        logging.getLogger("pairspace").setLevel(logging.INFO)
        try:
            self.work(*share)
        except (PairspaceError, OSError) as error:
            return str(error)
        return None

    def checkpoint(self, share: tuple[Any, ...], number: int) -> Any:
        """submitit calls this on pre-emption and at the time limit. The work keeps its own progress on disk."""
        return import_extra("submitit", "submitit", "A job array").helpers.DelayedSubmission(self, share, number)


def _local_gpus(jobs: int, each: int | None) -> list[str | None]:
    """Each job's CUDA_VISIBLE_DEVICES: the user's own, or `each` of the user's GPUs, dealt in turn."""
    import torch

    given = os.environ.get(_GPUS)
    if each is None:
        return [given] * jobs
    names = range(torch.cuda.device_count()) if given is None else given.split(",")
    gpus = [str(name).strip() for name in names if name not in ("", "-1")]
    if each > len(gpus):
        raise PairspaceError(f"gpus_per_node is {each}, but {len(gpus)} GPUs are visible here. Lower it.")
    return [",".join(gpus[(job * each + place) % len(gpus)] for place in range(each)) for job in range(jobs)]


def _minutes(text: str) -> int:
    """Slurm's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", text.strip())):
        raise ValueError(text)
    parts = [int(part) for part in match[2].split(":")]
    seconds = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 24 * 60 * int(match[1] or 0) + math.ceil(sum(map(math.prod, zip(parts, seconds, strict=False))) / 60)


def _switch(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


_COUNTS = ("cpus_per_task", "cpus_per_gpu", "gpus_per_node", "nodes", "array_parallelism", "signal_delay_s")
_FROM_TEXT: dict[str, tuple[Callable[[str], Any], str]] = {  # submitit takes any other parameter as text
    **dict.fromkeys(("time", "timeout_min"), (_minutes, "minutes, or a time such as 02:00:00 or 1-12")),
    **dict.fromkeys((*_COUNTS, "ntasks_per_node", "tasks_per_node"), (int, "a whole number")),
    **dict.fromkeys(("use_srun", "stderr_to_stdout"), (_switch, "true or false")),
    **dict.fromkeys(("setup", "teardown"), (str.splitlines, "a command")),
    "mem_gb": (float, "a number"),
    "srun_args": (shlex.split, "arguments as a shell takes them"),
    "exclusive": (lambda text: {"true": True, "false": None}.get(text.lower(), text), "true, false or Slurm's word"),
    "additional_parameters": (lambda text: dict(line.split("=", 1) for line in text.splitlines()), "NAME=VALUE"),
}


def _parameters(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options under submitit's names, and those that are text in the types that it wants."""
    values = _DEFAULTS | dict(options)
    for name, (parse, form) in _FROM_TEXT.items():
        if isinstance(text := values.get(name), str):
            try:
                values[name] = parse(text)
            except ValueError:
                raise PairspaceError(f"--slurm {name} is {text!r}. Give {form}.") from None
    values["timeout_min"] = values.pop("time", values["timeout_min"])
    return {name if name in _ON_ANY_ENGINE else f"slurm_{name}": value for name, value in values.items()}


def _failure(job: Any) -> str | None:
    problem = f"it stopped without a result. See {job.paths.stderr}"
    if job.paths.result_pickle.exists():
        with suppress(RuntimeError):  # submitit's errors quote whole logs
            problem = job.result()
    return problem and f"job {job.job_id}: {problem}"
