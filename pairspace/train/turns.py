"""Several runs at once on a CPU. A step is too short to divide well among cores, so each run takes its own."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event
from typing import Any

import torch

from pairspace.runtime.hardware import torch_threads

# A job yields each piece of its heavy work, and is sent the result. The work may end early once its event is set.
Work = Callable[[Event], Any]
Job = Generator[Work, Any, None]


def one_by_one(jobs: Iterable[Job]) -> None:
    for job in jobs:
        with closing(job):
            work = _next(job, None)
            while work:
                work = _next(job, work(Event()))


def side_by_side(jobs: Iterable[Job], lanes: int) -> None:
    """Only the work runs on other threads, so files, callbacks and random generators are touched by this one alone."""
    waiting, stop, begun = iter(jobs), Event(), deque[tuple[Job, Future[Any]]]()

    def go_on(job: Job, result: Any = None) -> None:
        if work := _next(job, result):
            begun.append((job, pool.submit(work, stop)))

    with ExitStack() as ending, torch_threads(torch.get_num_threads() // lanes), ThreadPoolExecutor(lanes) as pool:
        try:
            while True:  # more are begun than there are lanes, so that no lane waits for a validation
                if len(begun) < 2 * lanes - 1 and (job := next(waiting, None)):
                    go_on(ending.enter_context(closing(job)))
                elif begun:
                    job, future = begun.popleft()
                    go_on(job, future.result())
                else:
                    break
        finally:
            stop.set()


def _next(job: Job, result: Any) -> Work | None:
    try:
        return job.send(result)
    except StopIteration:
        return None
