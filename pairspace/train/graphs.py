"""Replaying a training step as a CUDA graph. These heads are so small that launching kernels is their cost."""

from collections.abc import Callable

import torch
from torch import Tensor

from pairspace.heads.noise import Noise


class GraphedStep:
    """The first step of each batch size runs as usual, which warms it up; the second is captured."""

    def __init__(self, step: Callable[[Tensor], None], noise: Noise, device: torch.device) -> None:
        self.step, self.noise = step, noise
        self.stream = torch.cuda.Stream(device)  # capture cannot use the default stream
        self.rows: dict[torch.Size, Tensor] = {}  # a graph reads its input from a fixed address
        self.graphs: dict[torch.Size, torch.cuda.CUDAGraph] = {}

    def __call__(self, rows: Tensor) -> None:
        if rows.shape not in self.rows:
            self.rows[rows.shape] = rows.clone(memory_format=torch.contiguous_format)
            self._on_own_stream(self.step, self.rows[rows.shape])
            return
        if rows.shape not in self.graphs:
            self._on_own_stream(self._capture, self.rows[rows.shape])
        self.rows[rows.shape].copy_(rows)
        self.graphs[rows.shape].replay()

    def _capture(self, rows: Tensor) -> None:
        graph = torch.cuda.CUDAGraph()
        for generator in self.noise.generators:
            graph.register_generator_state(generator)
        graph.capture_begin()
        try:
            self.step(rows)
        finally:
            graph.capture_end()
        self.graphs[rows.shape] = graph

    def _on_own_stream(self, work: Callable[[Tensor], None], rows: Tensor) -> None:
        usual = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(usual)
        with torch.cuda.stream(self.stream):
            work(rows)
        usual.wait_stream(self.stream)
