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


def ordered_map(work: Callable[[T], R], items: Iterable[T], threads: int) -> Generator[R, None, None]:
    """`map` on threads, running only a little ahead of its reader so that memory stays flat."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(work: Callable[[T], R], items: Sequence[T]) -> Generator[R, None, None]:
    """`map` on a thread that stays one item ahead, for results so large that only two should be held."""
    with ThreadPoolExecutor(1) as pool:
        pending = deque(pool.submit(work, item) for item in items[:1])
        for item in items[1:]:
            pending[0].result()
            pending.append(pool.submit(work, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def quick_map(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`map` for work of a few milliseconds, which starting threads would double. The order is lost."""
    remaining = iter(items)  # shared, so that a thread which wakes late takes less

    def drain() -> list[R]:
        return [work(item) for item in remaining]

    helpers = [_standing_pool().submit(drain) for _ in range(min(core_count(), len(items)) - 1)]
    return drain() + [result for helper in helpers if not helper.cancel() for result in helper.result()]


@cache
def _standing_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(core_count())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_standing_pool.cache_clear)  # a forked child has none of the threads
