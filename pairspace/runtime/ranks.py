"""Processes that torchrun or srun started together. Rank 0 leads: it holds the lock, and decides."""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.runtime.hardware import choose_device
from pairspace.runtime.launch import Launch, current_launch

log = logging.getLogger(__name__)

_TO_JOIN = timedelta(minutes=10)
_TO_WAIT = timedelta(days=7)  # one rank may work for hours while the others wait. One that dies is noticed at once.


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and its ways to talk to the others."""

    device: torch.device
    rank: int = 0
    count: int = 1
    group: Any = None  # for tensors on the CPU

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, rows: Tensor) -> list[Tensor]:
        """Collect each rank's tensor, on the CPU. They may differ in their first dimension."""
        if self.count == 1:
            return [rows.cpu()]
        lengths = [torch.zeros(1, dtype=torch.long) for _ in range(self.count)]
        dist.all_gather(lengths, torch.tensor([len(rows)]), self.group)
        longest = int(max(lengths))  # all_gather needs one shape, so the parts are padded
        parts = [torch.zeros(longest, *rows.shape[1:], dtype=rows.dtype) for _ in lengths]
        parts[self.rank][: len(rows)] = rows
        dist.all_gather(parts, parts[self.rank].clone(), self.group)
        return [part[: int(length)] for part, length in zip(parts, lengths, strict=True)]

    def tell_all(self, value: Any = None) -> list[Any]:
        """Collect each rank's value, once all have given one. It travels as JSON, so that nothing is unpickled."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        return [json.loads(part.numpy().tobytes()) for part in self.gather(text)]

    def from_lead(self, value: Any = None) -> Any:
        """Return rank 0's value on every rank."""
        return self.tell_all(value if self.leads else None)[0]

    def gradient_group(self) -> Any:
        """The process group for gradients: NCCL where each rank has a GPU of its own, as it demands; else gloo."""
        this_host = socket.gethostname()
        this_gpu = str(torch.cuda.get_device_properties(self.device).uuid) if self.device.type == "cuda" else None
        gpus = {(host, gpu) for host, gpu in self.tell_all([this_host, this_gpu]) if gpu}
        if len(gpus) < self.count:
            return self.group
        if sum(host == this_host for host, _ in gpus) > torch.cuda.device_count():
            log.warning(
                "This rank cannot see the GPUs of the others on its machine, which NCCL may need. "
                "If NCCL fails, give srun --gpus-per-node or --gpu-bind=none."
            )
        return dist.new_group(backend="nccl")


@contextmanager
def joined_ranks(distributed: bool, device: str, out: Path) -> Iterator[Ranks]:
    """Join the other ranks, if `distributed` and launched with any. Under srun they meet at a file beside `out`."""
    launch = current_launch() if distributed else Launch()
    if device in ("auto", "cuda") and launch.ranks > 1 and torch.cuda.is_available():
        device = f"cuda:{launch.local_rank % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    chosen_device = choose_device(device)
    if launch.ranks == 1:
        yield Ranks(chosen_device)
        return
    meeting = out.resolve().with_name(f".{out.name}.ranks-{launch.slurm_step}")
    meeting.parent.mkdir(parents=True, exist_ok=True)
    caller_joined = dist.is_initialized()
    try:
        with _stdout_discarded():  # under torch 2.9, gloo announces each connection there, among our results
            if not caller_joined:
                method = f"file://{meeting}" if launch.slurm_step else "env://"
                dist.init_process_group("gloo", method, _TO_JOIN, launch.ranks, launch.rank)
            group = dist.new_group(timeout=_TO_WAIT, backend="gloo")
        yield Ranks(chosen_device, launch.rank, launch.ranks, group)
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        raise PairspaceError(
            f"Rank {launch.rank} lost touch with another rank, whose own message says why if it has one. "
            "What was done is kept: run the same command again."
        ) from error
    finally:
        if not caller_joined and dist.is_initialized():
            dist.destroy_process_group()


@contextmanager
def _stdout_discarded() -> Iterator[None]:
    """Discard stdout for a while at its descriptor, to which native code writes."""
    with os.fdopen(os.dup(1), "wb") as stdout, Path(os.devnull).open("wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout.fileno(), 1)
