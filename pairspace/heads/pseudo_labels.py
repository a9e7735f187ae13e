"""Guessing the missing label of a partly labelled image: the strategies of the paper's table 5."""

import torch
from torch import Tensor, nn

from pairspace.heads.base import NO_LABEL, Task
from pairspace.heads.layers import table_rows
from pairspace.heads.noise import LEVELS, Noise
from pairspace.settings import Settings


class PseudoLabels(nn.Module):
    """Guesses missing labels in one of three ways.

    confident: the likeliest class, if its probability is over `confidence`.
    gumbel: a class drawn in proportion to its probability.
    knowledge: drawn in proportion to probability × max(feasibility, 0), which is equation 5.
    """

    log_weights: Tensor  # [..., states, objects]

    def __init__(self, task: Task, settings: Settings, noise: Noise) -> None:
        super().__init__()
        self.strategy = settings.pseudo_labels
        self.confidence = settings.confidence
        self.noise = noise
        if self.strategy == "knowledge":
            assert task.feasibility is not None
            weights = torch.tensor(task.feasibility).float().clamp(min=0)
            typical = weights[weights > 0].mean().nan_to_num(1.0)  # for pairs with no score, which stay feasible
            self.register_buffer("log_weights", weights.nan_to_num(typical.item()).log(), persistent=False)

    @torch.no_grad()
    def forward(
        self, state_logits: Tensor, object_logits: Tensor, states: Tensor, objects: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The labels, with a guess in place of each missing one, or NO_LABEL where there is no guess."""
        if self.strategy not in ("confident", "gumbel", "knowledge"):
            return states, objects
        state_logits, object_logits = state_logits.float(), object_logits.float()
        if self.strategy == "knowledge":
            state_logits = state_logits + table_rows(self.log_weights.mT, objects)
            object_logits = object_logits + table_rows(self.log_weights, states)
        return (
            torch.where(states == NO_LABEL, self._guess(state_logits), states),
            torch.where(objects == NO_LABEL, self._guess(object_logits), objects),
        )

    def _guess(self, logits: Tensor) -> Tensor:
        if self.strategy == "confident":
            probability, label = logits.softmax(-1).max(-1)
            return label.masked_fill(probability <= self.confidence, NO_LABEL)
        uniform = (self.noise.levels(logits.shape, logits.device) + 0.5) / LEVELS
        value, label = (logits - (-uniform.log()).log()).max(-1)  # Gumbel noise makes the argmax a draw
        return label.masked_fill(value == -torch.inf, NO_LABEL)  # no partner is feasible
