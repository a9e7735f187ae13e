"""Keeping a head from learning how common each pair is, which would tell against rare and unseen ones."""

import torch
from torch import Tensor, nn

from pairspace.heads.base import Batch, Task
from pairspace.heads.layers import table_rows


class Balance(nn.Module):
    """In training, adds `strength` × log p(state | true object) to the states' logits, and likewise for objects.

    The classifiers then need not learn that part, and score without it.
    """

    by_object: Tensor  # [..., objects, states]
    by_state: Tensor  # [..., states, objects]

    def __init__(self, task: Task, strength: float) -> None:
        super().__init__()
        self.strength = strength
        if strength:
            assert task.counts is not None
            counts = torch.tensor(task.counts).float()
            states, objects = counts.sum(1).clamp(min=1), counts.sum(0).clamp(min=1)
            # How much commoner a pair is than its state and its object would make it. Halves keep rare ones near 1.
            lift = (counts + 0.5) / (torch.outer(states, objects) / states.sum() + 0.5)
            self.register_buffer("by_object", strength * (lift.T * states).log(), persistent=False)
            self.register_buffer("by_state", strength * (lift * objects).log(), persistent=False)

    def forward(self, state_logits: Tensor, object_logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        if not self.strength:
            return state_logits, object_logits
        return (
            state_logits + table_rows(self.by_object, batch.objects),
            object_logits + table_rows(self.by_state, batch.states),
        )
