"""Fitting the few numbers of a calibration."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_STEPS = 40


class _Search(torch.optim.LBFGS):
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """torch's own imports its compiler, which takes over a second."""
        self.param_groups.append(self.defaults | param_group)


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The float64 vector near `start` at which a smooth `loss` is least."""
    with torch.inference_mode(False), torch.enable_grad():
        values = start.double().clone().requires_grad_()
        search = _Search([values], max_iter=_STEPS, tolerance_change=1e-5, line_search_fn="strong_wolfe")

        def evaluate() -> Tensor:
            values.grad = None
            (value := loss(values)).backward()
            return value

        search.step(evaluate)
    return values.detach()
