"""Replaying a training step as a CUDA graph. These heads are so small that launching kernels is their cost."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from pairspace.heads.noise import Noise

Step = Callable[[Tensor], None]


class CudaGraphs:
    """The first step of each batch size runs as usual, which warms it up; the second is captured."""

    def __init__(self, noise: Noise, device: torch.device) -> None:
        self.noise = noise
        self.stream = torch.cuda.Stream(device)  # capture cannot use the default stream
        self.pool = torch.cuda.graph_pool_handle()  # graphs can share one, as no step reads what another left there
        self.rows: dict[torch.Size, Tensor] = {}  # a graph reads its input from a fixed address
        self.captured: dict[torch.Size, torch.cuda.CUDAGraph] = {}

    def run(self, step: Step, rows: Tensor) -> None:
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

    def _capture(self, step: Step, rows: Tensor) -> torch.cuda.CUDAGraph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        if hasattr(graph, "register_generator_state"):  # torch needs it before 2.14, and is to remove it
            with warnings.catch_warnings(action="ignore"):
                for generator in self.noise.generators:
                    graph.register_generator_state(generator)
        gc.disable()  # freeing some other graph during a capture would void the capture
        with ExitStack() as afterwards:
            afterwards.callback(gc.enable if collecting else gc.disable)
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
