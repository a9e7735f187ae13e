"""Calling a head, and naming the mistake if it gives back something else than it should."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.heads.base import Batch, Head


def loss_terms(head: Head, batch: Batch) -> dict[str, Tensor]:
    """`loss`, and `loss/NAME` for each of its named terms."""
    given, heads = head.loss(batch), batch.states.shape[:-1].numel()
    terms = {f"loss/{name}": term for name, term in given.items()} if isinstance(given, Mapping) else {"loss": given}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != heads:
            raise _mistake(head, f"gives {_shown(term)} as its {name}. Return a tensor: the mean over the batch.")
    if not any(term.requires_grad for term in terms.values()):
        raise _mistake(head, "gives a loss that depends on none of its parameters. Do not detach it.")
    return (
        terms
        if "loss" in terms
        else {"loss": torch.stack([term.reshape(heads) for term in terms.values()]).sum(0)} | terms
    )


def checked_probabilities(head: Head, features: Tensor) -> tuple[Tensor, Tensor]:
    given, shapes = head(features), [(len(features), head.task.states), (len(features), head.task.objects)]
    parts: list[Any] = [given] if given is None or isinstance(given, Tensor) else list(given)
    if [getattr(part, "shape", None) for part in parts] != shapes:
        found = " and ".join(map(_shown, parts))
        raise _mistake(head, f"gives {found} as its `probabilities`. Return two tensors, of shapes {shapes}.")
    if any(part.numel() and part.min() < 0 for part in parts):
        raise _mistake(head, "gives negative `probabilities`. Apply softmax to the logits.")
    return parts[0], parts[1]


def _shown(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _mistake(head: Head, problem: str) -> PairspaceError:
    return PairspaceError(f"The head {head.settings.head} {problem}")
