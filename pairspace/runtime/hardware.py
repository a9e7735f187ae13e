"""Which device and number format to use, by what the hardware reports."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from threading import Lock, Thread, get_ident
from typing import Any

import torch

from pairspace.errors import PairspaceError, first_line, look_up

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_float32_lock = Lock()
_float32_switches = ExitStack()
_float32_users = 0
_threads_lock = Lock()
_thread_counts: dict[object, tuple[int, int]] = {}  # for each user of `torch_threads`: its thread, and its count
_usual_threads = 0


def choose_device(name: str = "auto") -> torch.device:
    """Choose CUDA when there is one, else Apple's MPS, else the CPU. A named device must work."""
    if name == "auto":
        if torch.cuda.is_available():
            name = "cuda"
        elif torch.backends.mps.is_available():
            name = "mps"
        else:
            name = "cpu"
    try:
        return torch.zeros(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise PairspaceError(
            f"The device {name!r} cannot be used: {first_line(error)}\nChoose --device auto, cpu, cuda, cuda:N or mps."
        ) from error


def has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 products run in hardware. Emulated, they are slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu" or not has_onednn():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())


def has_onednn() -> bool:
    """Whether torch has oneDNN's x86 kernels. Other CPUs stay on torch's default paths."""
    return platform.machine().lower() in ("x86_64", "amd64") and torch.backends.mkldnn.is_available()


@cache
def default_products_are_slow() -> bool:
    """Whether torch's float32 products leave AVX-512 unused, as those of MKL do on AMD's CPUs."""
    if not has_onednn() or not torch.backends.mkl.is_available():
        return False
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in cpu_name()


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor().removeprefix("AMD64 ") or platform.machine()


def inference_precision(name: str, device: torch.device) -> str:
    """Resolve a precision for inference. On a GPU float16 is as fast as bfloat16, and eight times as precise."""
    if name == "auto" and device.type in ("cuda", "mps"):
        return "float16"
    return training_precision(name, device)


def wider_precision(name: str, device: torch.device) -> str | None:
    """The precision to try next where this one overflows or rounds too much."""
    if name == "float16" and has_bfloat16(device):
        return "bfloat16"
    return None if name == "float32" else "float32"


def training_precision(name: str, device: torch.device) -> str:
    """Resolve a precision for training, where "auto" is bfloat16 if the hardware has it."""
    if name == "auto":
        return "bfloat16" if has_bfloat16(device) else "float32"
    look_up(PRECISIONS, name, "precision")
    return name


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, only to fault their pages in again.

    It keeps freed memory up to twice the largest block, under 32 MB, that it has ever released.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give torch this many threads on this thread, and on any that start meanwhile. Users may leave in any order.

    torch has a count for each thread, and one for new threads. Setting the first sets the second too.
    """
    global _usual_threads
    user = object()
    thread = get_ident()
    with _threads_lock:
        current = torch.get_num_threads()  # the first read on a thread would undo an earlier setting
        if not _thread_counts:
            _usual_threads = current
        _thread_counts[user] = thread, count
        torch.set_num_threads(count)
    try:
        yield
    finally:
        with _threads_lock:
            del _thread_counts[user]
            torch.set_num_threads(dict(_thread_counts.values()).get(thread, _usual_threads))
            if _thread_counts:  # the threads that a remaining user has yet to start need its count
                _, remaining = list(_thread_counts.values())[-1]
                setter = Thread(target=torch.set_num_threads, args=[remaining])
                setter.start()
                setter.join()


@contextmanager
def true_float32() -> Iterator[None]:
    """Compute in full float32 for a while. The switches are global, so the last thread to leave sets them back."""
    global _float32_users
    with _float32_lock:
        if not _float32_users:
            _float32_switches.enter_context(_switched_to_float32())
        _float32_users += 1
    try:
        yield
    finally:
        with _float32_lock:
            _float32_users -= 1
            if not _float32_users:
                _float32_switches.close()


@contextmanager
def _switched_to_float32() -> Iterator[None]:
    """Turn off every rounding of float32, and then turn it on again as it was.

    By default cuDNN rounds the inputs of a float32 convolution to 10 bits, and a caller may ask that of products.
    torch has old switches for this and new ones, and raises on reading an old one that disagrees with the new.
    Setting an old one sets both, so that is done here, and on leaving the new ones get their values back too.
    """
    backends: Any = torch.backends
    switches = [backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul, backends.mkldnn.matmul]
    before = [switch.fp32_precision for switch in switches]
    products = "highest"
    with suppress(RuntimeError):  # the caller used the new switches alone
        products = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    backends.cudnn.allow_tf32 = False
    backends.cudnn.conv.fp32_precision = "ieee"
    backends.cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        backends.cudnn.allow_tf32 = before[0] == "tf32"
        for switch, precision in zip(switches, before, strict=True):
            switch.fp32_precision = precision


def memory_limit(device: torch.device) -> float:
    """The bytes that this process may hold, by the machine, its control group, its own limit and the device."""
    limits: list[float] = []
    if device.type == "cuda":
        limits.append(torch.cuda.get_device_properties(device).total_memory)
    with suppress(AttributeError, ValueError, ImportError):  # Windows has neither
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits.append(resource.getrlimit(resource.RLIMIT_DATA)[0])
    limits += _control_group_limits()
    return min((limit for limit in limits if limit > 0), default=math.inf)


def _control_group_limits() -> list[int]:
    """The memory limits of this process's Linux control groups, and of the groups above them."""
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    limits = []
    for line in lines:
        _, controllers, group = line.split(":", 2)
        for folder in (Path(group), *Path(group).parents):
            for name in ("memory.max", "memory.limit_in_bytes"):  # versions 2 and 1
                with suppress(OSError, ValueError):
                    limits.append(int(Path(f"/sys/fs/cgroup/{controllers}/{folder}/{name}").read_text()))
    return limits
