"""Work spread over this process's cores, on threads."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def core_count() -> int:
    """The cores that this process may use, which on a cluster are fewer than the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))  # torchrun's ranks share a machine's


def ordered_map(function: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """Map a function on threads, running only a little ahead of the reader so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(function: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """Map a function on a thread that stays one item ahead, for results so large that only two should be held."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(function, item) for item in items[:1])
        for item in items[1:]:
            pending[0].result()
            pending.append(pool.submit(function, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def quick_map(function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function on standing threads, for work so short that starting some would double it. The order is lost."""
    remaining = iter(items)  # shared, so that a thread which wakes late takes less

    def drain() -> list[R]:
        return [function(item) for item in remaining]

    helpers = [_standing_pool().submit(drain) for _ in range(min(core_count(), len(items)) - 1)]
    results = drain()
    for helper in helpers:
        if not helper.cancel():  # one that has not started has nothing to give
            results += helper.result()
    return results


@cache
def _standing_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_standing_pool.cache_clear)  # a forked child has none of the threads
