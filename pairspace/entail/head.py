"""Each element attends over a photo's regions and gets three logits. A claim classifier reads them all."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.entail.batches import ABSENT, Graphs
from pairspace.entail.claims import CONTRADICTED, ENTAILED
from pairspace.heads.standardise import Standardise

_WIDTH = 192


class ClaimHead(nn.Module):
    """A tuple's logits are a blend of those of its two ends, weighed by its role and towards the falser.

    A tuple with logits or a query of its own takes the blame for every false claim, and its nodes then learn nothing.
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
        self.query, self.role = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, 2)
        # Centred over photos: what speaks for a word in some photos then speaks against it in the others.
        self.centre = nn.BatchNorm1d(_WIDTH, affine=False)
        self.evidence, self.prior = nn.Linear(_WIDTH, 3), nn.Linear(_WIDTH, 3, bias=False)
        self.claim = nn.Linear(3, 3)
        nn.init.eye_(self.claim.weight)

    def fit(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> None:
        """Take the statistics of the training photos."""
        self.standardise.fit(regions.flatten(0, 1))

    def forward(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> tuple[Tensor, Tensor]:
        """[claims, regions, width] -> logits [claims, elements, 3] and [claims, 3]."""
        used, rows = graphs.words.clamp(min=0).unique(return_inverse=True)
        words = F.embedding(rows, self.word(word_features[used]))  # [claims, elements, 3, width]
        is_tuple = graphs.words[..., 1, None, None] != ABSENT
        ends = torch.where(is_tuple, words[:, :, ::2], words[:, :, :1])  # a node is both of its own ends

        photo = self.region(self.standardise(regions))
        attention = (self.query(ends).flatten(1, 2) @ (photo + self.places).mT / math.sqrt(_WIDTH)).softmax(2)
        attended = (attention @ self.centre(photo.mT).mT).view(ends.shape)
        logits = self.evidence(ends * attended) + self.prior(ends)
        weights = logits[..., CONTRADICTED] - logits[..., ENTAILED] + self.role(words[:, :, 1]).tanh()
        elements = (weights.softmax(2)[..., None] * logits).sum(2)
        return elements, self.claim(falsest(elements, graphs.present & ~is_tuple[..., 0, 0]))


def falsest(logits: Tensor, counted: Tensor) -> Tensor:
    """[claims, 3]: the log probability of each label's being the falsest among independent elements."""
    at_most = (logits.log_softmax(2).logcumsumexp(2) * counted[..., None]).sum(1)
    steps = at_most.diff(dim=1).clamp(min=1e-6)
    return at_most + F.pad((-torch.expm1(-steps)).log(), (1, 0))
