"""SymNet (Li, Xu, Mao and Lu, 2020): adding a state that an image has should move it less than removing it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pairspace.heads.base import Batch, ByBenchmark, Head, Task, WordOptions
from pairspace.heads.layers import Dropout, Linear
from pairspace.heads.pairs import SeenPairs, Words
from pairspace.options import option
from pairspace.settings import Settings

_ROWS_PER_BLOCK = 1 << 15  # states × images


class SymNet(Head):
    @dataclass(frozen=True)
    class Options(WordOptions):
        dropout: float = option(0.5, "Share of hidden units dropped.", least=0, below=1)
        embedding: int = option(300, "The width of the space that states act in.", least=1)
        margin: float = option(0.5, "Of the triplet loss.", least=0)
        aux_weight: float = option(1.0, "The weight of the object losses.", least=0)

    title, paper_vectors = "SymNet", ByBenchmark("glove", "fasttext", "glove")
    paper: ClassVar[dict[str, Any]] = {
        "batch_size": ByBenchmark(450, 512, 512),
        "epochs": 2000,
        "margin": 1.0,
        "aux_weight": ByBenchmark(0.1, 1, 1),
    }
    capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.words, self.seen = Words(task, trainable=False), SeenPairs(task, self.noise)
        width, dropout = self.options.embedding, Dropout(self.options.dropout, self.noise)
        self.image = Linear(task.width, width)
        self.add, self.remove = (Transformation(self.words.width, width, dropout) for _ in range(2))
        self.states, self.objects = _mlp(width, task.states, dropout), _mlp(width, task.objects, dropout)

    def loss(self, batch: Batch) -> Tensor:
        """s is the image's state, and t that of another seen pair."""
        z, add, remove, margin = self.image(batch.features), self.add, self.remove, self.options.margin
        s, t = self.words.states[batch.states], self.words.states[self.seen.negatives(batch)[0]]
        add_s, add_t, remove_s, remove_t = add(z, s), add(z, t), remove(z, s), remove(z, t)

        state_logits = (self.states(z), self._relative_moves(z), -self.states(remove_s))
        state = sum(F.cross_entropy(logits, batch.states) for logits in state_logits)
        object_ = sum(F.cross_entropy(self.objects(x), batch.objects) for x in (z, remove_s, add_t))
        symmetry = F.mse_loss(add_s, z) + F.mse_loss(remove_t, z)
        closure = F.mse_loss(remove(add_s, s), remove_s) + F.mse_loss(add(remove_t, t), add_t)
        inversion = F.mse_loss(add(remove_s, s), z) + F.mse_loss(remove(add_t, t), z)
        commutation = F.mse_loss(remove(add_s, t), add(remove_t, s))
        triplet = F.triplet_margin_loss(z, add_s, remove_s, margin) + F.triplet_margin_loss(z, remove_t, add_t, margin)
        axioms = closure + inversion + commutation
        return 0.01 * symmetry + 0.03 * axioms + 0.5 * triplet + state + self.options.aux_weight * object_

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        z = self.image(features)
        return self._relative_moves(z).softmax(1), self.objects(z).softmax(1)

    def _relative_moves(self, z: Tensor) -> Tensor:
        return self.remove.distances(z, self.words.states) - self.add.distances(z, self.words.states)


class Transformation(nn.Module):
    """g([z ⊙ (1 + sigmoid(h(word))); word])."""

    def __init__(self, word_width: int, width: int, dropout: Dropout) -> None:
        super().__init__()
        self.attention, self.dropout, self.widths = _mlp(word_width, width, dropout), dropout, [width, word_width]
        self.first, self.second = Linear(width + word_width, 768), Linear(768, width)

    def forward(self, z: Tensor, words: Tensor) -> Tensor:
        return self._moved(z, 1 + self.attention(words).sigmoid(), words)

    def distances(self, z: Tensor, words: Tensor) -> Tensor:
        """[images, states]: how far each state moves each image. Many states go in blocks, recomputed going back."""

        def block(gates: Tensor, own: Tensor, dropped: Tensor | None) -> Tensor:
            return torch.linalg.vector_norm((self._moved(z, gates[:, None], own[:, None], dropped) - z).float(), dim=2)

        size, parts = max(1, _ROWS_PER_BLOCK // len(z)), []
        for gates, own in zip((1 + self.attention(words).sigmoid()).split(size), words.split(size), strict=True):
            arguments = gates, own, self.dropout.draw((len(own) * len(z), self.first.out_features), z.device)
            if self.training and len(words) > size:
                parts.append(checkpoint(block, *arguments, use_reentrant=False, preserve_rng_state=False))
            else:
                parts.append(block(*arguments))
        return torch.cat(parts).T

    def _moved(self, z: Tensor, gates: Tensor, words: Tensor, dropped: Tensor | None = None) -> Tensor:
        for_z, for_words = self.first.weight.split(self.widths, dim=1)
        hidden = F.linear(z * gates, for_z) + F.linear(words, for_words, self.first.bias)
        return self.dropout.between(hidden, self.second, dropped)


def _mlp(inputs: int, outputs: int, dropout: Dropout) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, 512), nn.ReLU(), dropout, Linear(512, outputs))
