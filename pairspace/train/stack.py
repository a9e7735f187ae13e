"""Two ways to spend less on launching kernels, which is the cost of a small head: stacks, and CUDA graphs."""

import copy
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pairspace.heads.noise import Noise


def stacked(heads: Sequence[Any]) -> Any:
    """One head whose tensors have a first dimension more. The given heads become views of it."""
    first = heads[0]
    if len(heads) == 1:
        for tensor in _tensors(first):
            tensor.data = tensor.data.clone()  # let go of any stack that it was part of
            tensor.grad = None
        return first
    stack = copy.deepcopy(first, {id(first.task): first.task})
    for whole, *parts in zip(_tensors(stack), *map(_tensors, heads), strict=True):
        whole.grad = None
        whole.data = torch.stack([part.data for part in parts])
        for part, view in zip(parts, whole.data, strict=True):
            part.data = view
    return stack


def _tensors(head: torch.nn.Module) -> list[Tensor]:
    return [*head.parameters(), *head.buffers()]


class CudaGraphs:
    """Replays a step. The first of each batch size runs as usual, which warms it up, and the second is captured."""

    def __init__(self, noise: Noise, optimizer: torch.optim.Optimizer, device: torch.device) -> None:
        self.noise = noise
        self.optimizer = optimizer
        self.stream = torch.cuda.Stream(device)  # a capture cannot use the default stream
        self.pool = torch.cuda.graph_pool_handle()  # graphs can share one, as no step reads what another left there
        self.rows: dict[torch.Size, Tensor] = {}  # a graph reads its input from a fixed address
        self.captured: dict[torch.Size, torch.cuda.CUDAGraph] = {}

    def run(self, step: Callable[[Tensor], None], rows: Tensor) -> None:
        if rows.shape not in self.rows:
            self.rows[rows.shape] = rows.clone(memory_format=torch.contiguous_format)
            with self._own_stream():
                step(self.rows[rows.shape])
            return
        if rows.shape not in self.captured:
            with self._own_stream():
                self.captured[rows.shape] = self._capture(step, self.rows[rows.shape])
        self.rows[rows.shape].copy_(rows)
        self.captured[rows.shape].replay()

    def _capture(self, step: Callable[[Tensor], None], rows: Tensor) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with ExitStack() as afterwards:
            afterwards.enter_context(warnings.catch_warnings(action="ignore"))
            if hasattr(graph, "register_generator_state"):  # torch needs it before 2.14, and is to remove it
                for generator in self.noise.generators:
                    graph.register_generator_state(generator)
            for group in self.optimizer.param_groups:  # torch asks for this in a capture, and warns of it outside one
                group["capturable"] = True
                afterwards.callback(group.update, capturable=False)
            if gc.isenabled():  # freeing some other graph during a capture would void the capture
                gc.disable()
                afterwards.callback(gc.enable)
            graph.capture_begin(self.pool)
            afterwards.callback(graph.capture_end)
            step(rows)
        return graph

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            yield
        usual.wait_stream(self.stream)
