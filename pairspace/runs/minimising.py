"""Fitting the few numbers of a calibration."""

from collections.abc import Callable

import torch
from torch import Tensor

_STEPS = 40


def minimise(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    """The float64 vector near `start` at which a smooth `loss` is least."""
    with torch.inference_mode(False), torch.enable_grad():
        values = start.double().clone().requires_grad_()
        search = torch.optim.LBFGS([values], max_iter=_STEPS, tolerance_change=1e-5, line_search_fn="strong_wolfe")

        def evaluate() -> Tensor:
            search.zero_grad()
            (value := loss(values)).backward()
            return value

        search.step(evaluate)
    return values.detach()
