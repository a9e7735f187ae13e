"""Batches of pixels from worker processes, which work on where shared memory is short, as it is in Docker."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pairspace.runtime.threads import core_count

log = logging.getLogger(__name__)

_MANY_CORES, _MOST_WORKERS = 8, 32

Notes = TypeVar("Notes")  # what comes with a batch's pixels. It must hold no tensor, which would need shared memory


def decoding_workers() -> int:
    """How many processes should decode for a GPU. A core is left to drive it, where that is a small share of all."""
    cores = core_count()
    return min(cores - cores // _MANY_CORES, _MOST_WORKERS)


def load_batches(
    decode: Callable[[int], tuple[np.ndarray, Notes]], indices: range, workers: int, device: torch.device
) -> Iterator[tuple[Tensor, Notes]]:
    """Yield `decode` of each index, in order. For a GPU the pixels are in pinned memory."""
    loader = DataLoader(
        _Batches(decode, in_worker=workers > 0),
        batch_size=None,
        sampler=indices,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=device.type == "cuda",
        generator=torch.Generator(),  # or it would draw from the caller's
    )
    warned = False
    for pixels, notes in loader:
        if isinstance(pixels, np.ndarray) and not warned:
            log.warning(
                "Shared memory is short, so decoded photos take a slower way. For full speed give /dev/shm more room, "
                "as `docker run --shm-size 2g` does."
            )
            warned = True
        yield torch.as_tensor(pixels), notes


class _Batches(Dataset, Generic[Notes]):
    def __init__(self, decode: Callable[[int], tuple[np.ndarray, Notes]], in_worker: bool) -> None:
        self.decode = decode
        self.in_worker = in_worker
        self.memory_is_short = False

    def __getitem__(self, index: int) -> tuple[Tensor | np.ndarray, Notes]:
        """Decode a batch into shared memory. If torch shares it, a failure leaves the loader waiting for ever."""
        pixels, notes = self.decode(index)
        if not self.in_worker:
            return torch.from_numpy(pixels), notes
        if not self.memory_is_short:
            try:
                return torch.from_numpy(pixels).share_memory_(), notes
            except RuntimeError:
                self.memory_is_short = True
        return pixels, notes  # an array goes through the queue's pipe


def _unchanged(batch: Any) -> Any:
    return batch
