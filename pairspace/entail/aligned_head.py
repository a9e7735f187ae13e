"""A claim head for CLIP and SigLIP, which need not learn from the claims what a word looks like."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.entail.batches import ABSENT, Graphs
from pairspace.entail.claims import CONTRADICTED, ENTAILED
from pairspace.entail.head import falsest

_WIDTH = 192
_SURELY_TRUE, _FOR_AND_AGAINST = (10.0, -10.0, -10.0), (1.0, 0.0, -1.0)
_MOST_PHOTOS = 2048  # that set the scale of a likeness


class AlignedHead(nn.Module):
    """A node's logits follow the likeness of its word to the photo, from a prior for that word.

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
        self.photo_mean, self.word_mean = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.zeros(width))
        self.spread = nn.Buffer(torch.ones(()))
        self.word = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(dropout), nn.Linear(width, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, _WIDTH)
        )
        self.prior, self.role, self.claim = nn.Linear(_WIDTH, 3), nn.Linear(_WIDTH, 3), nn.Linear(3, 3)
        self.of_word, self.of_place = nn.Parameter(torch.tensor(_FOR_AND_AGAINST)), nn.Linear(_WIDTH, 3)
        nn.init.eye_(self.claim.weight)
        with torch.no_grad():
            self.role.bias[ENTAILED] += 2  # most relations between true things are true
            self.of_place.bias.add_(self.of_word)

    @torch.no_grad()
    def fit(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> None:
        """Take the statistics of the training photos and words."""
        photos, words = F.normalize(regions[:, 0]), word_features[graphs.words[..., 0][graphs.present].unique()]
        self.photo_mean, self.word_mean = photos.mean(0), words.mean(0)
        likeness = (photos[:_MOST_PHOTOS] - self.photo_mean) @ F.normalize(words - self.word_mean).T
        self.spread = likeness.square().mean().sqrt().clamp(min=1e-6)

    def forward(self, regions: Tensor, graphs: Graphs, word_features: Tensor) -> tuple[Tensor, Tensor]:
        """[claims, regions, width], the whole photo first -> logits [claims, elements, 3] and [claims, 3]."""
        present, is_tuple = graphs.present, graphs.words[..., 1] != ABSENT
        photos, photo_of = F.normalize(regions, dim=2), present.nonzero()[:, 0]
        rows, tuples = graphs.words[present], is_tuple[present]
        rows = torch.where(tuples[:, None], rows, rows[:, :1])  # [elements, 3]; a node is both of its own ends
        directions = F.normalize(word_features[rows[:, ::2]] - self.word_mean, dim=2)
        likeness = directions @ (photos - self.photo_mean)[photo_of].mT / self.spread  # [elements, ends, regions]
        by_place = likeness[..., 1:] - likeness[..., 1:].mean(2, keepdim=True)
        together = F.cosine_similarity(by_place[:, 0], by_place[:, 1], eps=1e-2)  # 0 where there are no regions

        used, places = rows.unique(return_inverse=True)
        words = F.embedding(places, self.word(word_features[used] - self.word_mean))
        ends = self.prior(words[:, ::2]) + likeness[..., :1] * self.of_word
        relation = self.role(words[:, 1]) + together[:, None] * self.of_place(words[:, 1])
        if self.training:
            alone = torch.rand(len(present), device=present.device) < 0.5
            relation = torch.where(alone[photo_of, None], relation.new_tensor(_SURELY_TRUE), relation)
        parts = torch.cat([ends, relation[:, None]], dim=1)
        blend = ((parts[..., CONTRADICTED] - parts[..., ENTAILED]).softmax(1)[..., None] * parts).sum(1)

        def padded(of_tuples: Tensor) -> Tensor:
            own = torch.where(tuples[:, None], of_tuples, ends[:, 0])
            return own.new_zeros(*present.shape, 3).index_put((present,), own)

        return padded(blend), self.claim(falsest(padded(relation), present))
