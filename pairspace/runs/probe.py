"""A few photos' features with what a user's own head made of them, by which a run knows that head again."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from pairspace.heads import Batch, Head
from pairspace.heads.base import loss_terms, pair_scorer, standardised
from pairspace.runs.calibration import all_scores
from pairspace.runtime.hardware import true_float32
from pairspace.runtime.seeding import seeded

PROBE_PHOTOS = 8
_MOST_SCORES = 4096  # that are kept of each photo
_MOST_PROMPTS = 10_000  # a head that embeds more would take a CPU too long
_TOLERANCE = 1e-3  # of the largest value: above another machine's rounding


def can_probe(head: Head) -> bool:
    return not head.uses_text or head.task.states * head.task.objects <= _MOST_PROMPTS


def take_probe(head: Head, batch: Batch) -> dict[str, Tensor]:
    """What a run stores. The head is on the CPU, and the batch has features as the cache has them."""
    columns = {"features": batch.features, "states": batch.states, "objects": batch.objects}
    return columns | {"scores": _scores(head, batch), "loss": _loss(head, batch)}


def gives_same_scores(head: Head, probe: Mapping[str, Tensor]) -> bool:
    return _agree(_scores(head, _batch(probe)), probe["scores"])


def gives_same_loss(head: Head, probe: Mapping[str, Tensor]) -> bool:
    """Whether the head has the loss that it had. This may change the head's buffers."""
    return _agree(_loss(head, _batch(probe)), probe["loss"])


def same_losses(first: Head, second: Head, batch: Batch) -> bool:
    """Whether two heads on the CPU give a batch the same loss. This may change their buffers."""
    return _agree(_loss(first, batch), _loss(second, batch))


def _batch(probe: Mapping[str, Tensor]) -> Batch:
    features, states, objects = (probe[name].clone() for name in ("features", "states", "objects"))
    return Batch(features, states, objects, torch.arange(len(states)))


@torch.no_grad()
def _scores(head: Head, batch: Batch) -> Tensor:
    count = head.task.states * head.task.objects
    pairs = torch.arange(0, count, -(-count // _MOST_SCORES))
    with true_float32(), seeded(0):
        if head.factorises:
            return all_scores(head.eval(), batch.features.clone())[:, pairs]
        return pair_scorer(head.eval(), pairs)(head.standardise(batch.features.clone())).float()


@torch.enable_grad()
def _loss(head: Head, batch: Batch) -> Tensor:
    """The loss as in training, or an empty tensor if the head has none for these photos."""
    # A user's loss may fail in any way on so small a batch, and that must not cost them a trained run.
    with suppress(Exception), true_float32(), seeded(0):
        head.noise.seed([0], torch.device("cpu"))
        return loss_terms(head.train(), standardised(batch.map(torch.clone), head))["loss"].detach().reshape(1)
    return torch.empty(0)


def _agree(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape:
        return False
    finite = expected[expected.isfinite()]
    largest = float(finite.abs().max()) if len(finite) else 0.0
    return torch.allclose(found, expected, rtol=0, atol=_TOLERANCE * largest, equal_nan=True)
