"""The two heads that judge claims. Each gives three logits to every element, and three to the whole claim."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.entail.claims import CONTRADICTED, ENTAILED
from pairspace.entail.graphs import ABSENT, Graphs
from pairspace.heads.standardise import Standardise

_WIDTH = 192
_SURELY_TRUE = (10.0, -10.0, -10.0)
_FOR_AND_AGAINST = (1.0, 0.0, -1.0)
_MOST_PHOTOS = 2048  # that set the scale of a similarity


class ClaimHead(nn.Module):
    """Each element attends over a photo's regions.

    A tuple's logits are a blend of those of its two ends, weighed by its role and towards the falser. A tuple with
    logits or a query of its own takes the blame for every false claim, and its nodes then learn nothing.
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
        self.query = nn.Linear(_WIDTH, _WIDTH)
        self.role = nn.Linear(_WIDTH, 2)
        # Centred over photos: what speaks for a word in some photos then speaks against it in the others.
        self.centre = nn.BatchNorm1d(_WIDTH, affine=False)
        self.evidence = nn.Linear(_WIDTH, 3)
        self.prior = nn.Linear(_WIDTH, 3, bias=False)
        self.claim = nn.Linear(3, 3)
        nn.init.eye_(self.claim.weight)

    def fit(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> None:
        """Take the statistics of the training photos."""
        self.standardise.fit_in_place(regions.flatten(0, 1).clone())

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


class AlignedHead(nn.Module):
    """For CLIP and SigLIP: a node's logits follow the similarity of its word to the photo, from a prior for that word.

    A tuple blends its two ends with its relation, towards the falsest. The relation is judged by whether its two words
    show in the same regions, as far as that matters to its role. A false word makes its relations false too, and they
    would take all the blame. So in training, half of the claims are judged by their words alone.
    """

    photo_mean: Tensor
    word_mean: Tensor
    spread: Tensor

    def __init__(self, shape: Sequence[int], dropout: float) -> None:
        super().__init__()
        width = shape[-1]
        self.photo_mean = nn.Buffer(torch.zeros(width))
        self.word_mean = nn.Buffer(torch.zeros(width))
        self.spread = nn.Buffer(torch.ones(()))
        self.word = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(dropout), nn.Linear(width, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)
        )
        self.prior = nn.Linear(_WIDTH, 3)
        self.role = nn.Linear(_WIDTH, 3)
        self.claim = nn.Linear(3, 3)
        self.of_word = nn.Parameter(torch.tensor(_FOR_AND_AGAINST))
        self.of_place = nn.Linear(_WIDTH, 3)
        nn.init.eye_(self.claim.weight)
        with torch.no_grad():
            self.role.bias[ENTAILED] += 2  # most relations between true things are true
            self.of_place.bias.add_(self.of_word)

    @torch.no_grad()
    def fit(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> None:
        """Take the statistics of the training photos and words."""
        photos = F.normalize(regions[:, 0])
        words = word_features[graphs.words[..., 0][graphs.present].unique()]
        self.photo_mean = photos.mean(0)
        self.word_mean = words.mean(0)
        similarity = (photos[:_MOST_PHOTOS] - self.photo_mean) @ F.normalize(words - self.word_mean).T
        self.spread = similarity.square().mean().sqrt().clamp(min=1e-6)

    def forward(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> tuple[Tensor, Tensor]:
        """[claims, regions, width], the whole photo first -> logits [claims, elements, 3] and [claims, 3]."""
        present = graphs.present
        claim_of = present.nonzero()[:, 0]  # [elements], of all claims together
        rows = graphs.words[present]
        is_tuple = rows[:, 1, None] != ABSENT
        rows = torch.where(is_tuple, rows, rows[:, :1])  # [elements, 3]; a node is both of its own ends
        photos = F.normalize(regions, dim=2) - self.photo_mean
        directions = F.normalize(word_features[rows[:, ::2]] - self.word_mean, dim=2)
        similarity = directions @ photos[claim_of].mT / self.spread  # [elements, ends, regions]
        by_place = similarity[..., 1:] - similarity[..., 1:].mean(2, keepdim=True)
        together = F.cosine_similarity(by_place[:, 0], by_place[:, 1], eps=1e-2)  # 0 where there are no regions

        used, places = rows.unique(return_inverse=True)
        words = F.embedding(places, self.word(word_features[used] - self.word_mean))
        ends = self.prior(words[:, ::2]) + similarity[..., :1] * self.of_word
        relation = self.role(words[:, 1]) + together[:, None] * self.of_place(words[:, 1])
        if self.training:
            by_words_alone = torch.rand(len(present), device=present.device) < 0.5
            relation = torch.where(by_words_alone[claim_of, None], relation.new_tensor(_SURELY_TRUE), relation)
        parts = torch.cat([ends, relation[:, None]], dim=1)
        blend = ((parts[..., CONTRADICTED] - parts[..., ENTAILED]).softmax(1)[..., None] * parts).sum(1)

        def padded(of_tuples: Tensor) -> Tensor:
            logits = torch.where(is_tuple, of_tuples, ends[:, 0])
            return logits.new_zeros(*present.shape, 3).index_put((present,), logits)

        return padded(blend), self.claim(falsest(padded(relation), present))


def falsest(logits: Tensor, counted: Tensor) -> Tensor:
    """[claims, 3]: the log probability of each label's being the falsest among independent elements."""
    at_most = (logits.log_softmax(2).logcumsumexp(2) * counted[..., None]).sum(1)
    steps = at_most.diff(dim=1).clamp(min=1e-6)
    return at_most + F.pad((-torch.expm1(-steps)).log(), (1, 0))
