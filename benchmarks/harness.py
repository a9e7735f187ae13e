"""Timing contestants in turn, so that a machine's changing speed falls on all alike."""

import ctypes
import gc
import multiprocessing
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Job = Callable[[], object]


@dataclass(frozen=True)
class Bench:
    device: torch.device
    repeats: int
    scratch: Path
    synthetic: bool = False  # drawn photos and random weights, which need no download and take as long

    def seconds(self, job: Job) -> float:
        self._wait()
        start = time.perf_counter()
        job()
        self._wait()
        return time.perf_counter() - start

    def race(self, jobs: Mapping[str, Job], repeats: int | None = None) -> dict[str, "Timing"]:
        """The first round warms up and measures memory; the rest are timed."""
        memory = {name: self.peak_memory(job) for name, job in jobs.items()}
        rounds = [{name: self.seconds(job) for name, job in jobs.items()} for _ in range(repeats or self.repeats)]
        return {name: Timing([each[name] for each in rounds], memory[name]) for name in jobs}

    def peak_memory(self, job: Job) -> str:
        """What the job adds to this process's resident memory, and to the GPU's, at its peak."""
        if isinstance(job, Apart):
            return job.ask(_measure_held, self)
        gc.collect()
        on_cuda, before, held = self.device.type == "cuda", None, 0
        if on_cuda:
            torch.cuda.reset_peak_memory_stats()
            held = torch.cuda.memory_allocated()
        with suppress(OSError, AttributeError):  # only Linux can reset a process's peak
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
            before = _kilobytes("VmRSS")
        job()
        host = "unknown" if before is None else f"{max(_kilobytes('VmHWM') - before, 0) / 1024:.0f} MB"
        return host + (f", GPU {(torch.cuda.max_memory_allocated() - held) / 2**20:.0f} MB" if on_cuda else "")

    def peak_flops(self, dtype: torch.dtype) -> float:
        """The best rate that a large matrix product reaches here, by any of torch's paths."""
        side = 8192 if self.device.type == "cuda" else 1536
        matrix = torch.randn(side, side, device=self.device).to(dtype)
        products: list[Job] = [lambda: matrix @ matrix.T]
        if self.device.type == "cpu" and torch.backends.mkldnn.is_available():
            products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
        return 2 * side**3 / min(self.seconds(product) for product in products for _ in range(8))

    def _wait(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()


class Apart:
    """A job that lives in a process of its own, which nothing that pairspace does to ours can affect."""

    def __init__(self, bench: Bench, make: Callable[[], Job]) -> None:
        self.bench, self.process = bench, ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.ask(_hold, make)

    def __call__(self) -> None:
        self.ask(_run_held, self.bench)

    def ask(self, work: Callable[..., Any], argument: object) -> Any:
        return self.process.submit(work, argument).result()


_held: list[Job] = []  # in the process of an Apart


def _hold(make: Callable[[], Job]) -> None:
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # as a DataLoader has it in a user's script
    _held.append(make())


def _run_held(bench: Bench) -> None:
    bench.seconds(_held[0])


def _measure_held(bench: Bench) -> str:
    return bench.peak_memory(_held[0])


@dataclass(frozen=True)
class Timing:
    seconds: list[float]
    memory: str

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def show(
    title: str, timings: Mapping[str, Timing], unit: str, value: Callable[[float], float], slower: bool = False
) -> None:
    """A Markdown table. Ratios are to the first row: times as fast, or with `slower` times as long."""
    baseline = next(iter(timings.values()))
    print(
        f"\n### {title}\n\n| | {unit}: median (range) | {'Time' if slower else 'Speed'} ratio "
        "| Peak memory |\n|---|--:|--:|--:|"
    )
    for name, timing in timings.items():
        low, high = sorted(map(value, (min(timing.seconds), max(timing.seconds))))
        ratio = timing.median / baseline.median if slower else baseline.median / timing.median
        figures = f"{number(value(timing.median))} ({number(low)}–{number(high)})"
        print(f"| {name} | {figures} | {ratio:.2f}× | {timing.memory} |", flush=True)
    print()


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _kilobytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
