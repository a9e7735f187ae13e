"""Each element attends over a photo's regions and gets three logits. A claim classifier reads them all."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.entail.batches import ABSENT, Graphs
from pairspace.heads.standardise import Standardise

_WIDTH, _HIDDEN = 192, 128


class ClaimHead(nn.Module):
    """Nodes and tuples share all weights, and a tuple is a weighted mean of its three words.

    So what a tuple learns its nodes learn too. Otherwise the tuple could take the blame for every false claim.
    """

    def __init__(self, shape: Sequence[int], dropout: float) -> None:
        super().__init__()
        regions, region_width, word_width = shape
        self.standardise = Standardise(region_width)
        self.region = nn.Sequential(
            nn.Linear(region_width, _WIDTH), nn.LayerNorm(_WIDTH), nn.GELU(), nn.Dropout(dropout)
        )
        self.places = nn.Parameter(torch.zeros(regions, _WIDTH))
        self.word = nn.Sequential(
            nn.LayerNorm(word_width), nn.Linear(word_width, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)
        )
        self.word_weight, self.query, self.value = (
            nn.Linear(_WIDTH, 1),
            nn.Linear(_WIDTH, _WIDTH),
            nn.Linear(_WIDTH, _WIDTH),
        )
        self.hidden = nn.Sequential(nn.Linear(3 * _WIDTH, _HIDDEN), nn.GELU(), nn.LayerNorm(_HIDDEN))
        self.element = nn.Linear(_HIDDEN, 3)
        self.claim = nn.Sequential(nn.Linear(2 * _HIDDEN, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, 3))

    def forward(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> tuple[Tensor, Tensor]:
        """[claims, regions, width] -> logits [claims, elements, 3] and [claims, 3]."""
        used, rows = graphs.words.clamp(min=0).unique(return_inverse=True)
        words = F.embedding(rows, self.word(word_features[used]))  # [claims, elements, 3, width]
        weights = self.word_weight(words).masked_fill(graphs.words[..., None] == ABSENT, -1e4).softmax(2)
        text = (weights * words).sum(2)

        photo = self.region(self.standardise(regions)) + self.places
        attended = self.value((self.query(text) @ photo.mT / math.sqrt(_WIDTH)).softmax(2) @ photo)
        hidden = self.hidden(torch.cat([text, attended, text * attended], dim=2))

        present = graphs.present[..., None]
        mean, most = (hidden * present).sum(1) / present.sum(1), hidden.masked_fill(~present, -math.inf).amax(1)
        return self.element(hidden), self.claim(torch.cat([mean, most], dim=1))
