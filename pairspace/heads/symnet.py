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

    title = "SymNet"
    paper_vectors = ByBenchmark("glove", "fasttext", "glove")
    paper: ClassVar[dict[str, Any]] = {
        "batch_size": ByBenchmark(450, 512, 512),
        "epochs": 2000,
        "margin": 1.0,
        "aux_weight": ByBenchmark(0.1, 1, 1),
    }
    capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        width = self.options.embedding
        dropout = Dropout(self.options.dropout, self.noise)
        self.words = Words(task, trainable=False)
        self.seen = SeenPairs(task, self.noise)
        self.image = Linear(task.width, width)
        self.add = Transformation(self.words.width, width, dropout)
        self.remove = Transformation(self.words.width, width, dropout)
        self.states = _mlp(width, task.states, dropout)
        self.objects = _mlp(width, task.objects, dropout)

    def loss(self, batch: Batch) -> Tensor:
        """The paper's losses, in which z embeds the image, s is its state, and t is that of another seen pair."""
        add, remove = self.add, self.remove
        z = self.image(batch.features)
        other_states, _ = self.seen.negatives(batch)
        s = self.words.states[batch.states]
        t = self.words.states[other_states]
        add_s = add(z, s)
        add_t = add(z, t)
        remove_s = remove(z, s)
        remove_t = remove(z, t)

        state_logits = (self.states(z), self._relative_moves(z), -self.states(remove_s))
        state = sum(F.cross_entropy(logits, batch.states) for logits in state_logits)
        object_ = sum(F.cross_entropy(self.objects(x), batch.objects) for x in (z, remove_s, add_t))
        symmetry = F.mse_loss(add_s, z) + F.mse_loss(remove_t, z)
        closure = F.mse_loss(remove(add_s, s), remove_s) + F.mse_loss(add(remove_t, t), add_t)
        inversion = F.mse_loss(add(remove_s, s), z) + F.mse_loss(remove(add_t, t), z)
        commutation = F.mse_loss(remove(add_s, t), add(remove_t, s))
        margin = self.options.margin
        triplet = F.triplet_margin_loss(z, add_s, remove_s, margin) + F.triplet_margin_loss(z, remove_t, add_t, margin)
        axioms = closure + inversion + commutation
        return 0.01 * symmetry + 0.03 * axioms + 0.5 * triplet + state + self.options.aux_weight * object_

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        z = self.image(features)
        return self._relative_moves(z).softmax(1), self.objects(z).softmax(1)

    def _relative_moves(self, z: Tensor) -> Tensor:
        """[images, states]: how much further an image moves when a state is removed than when it is added."""
        return self.remove.distances(z, self.words.states) - self.add.distances(z, self.words.states)


class Transformation(nn.Module):
    """The network that adds a state, or removes one: g([z ⊙ (1 + sigmoid(h(word))); word])."""

    def __init__(self, word_width: int, width: int, dropout: Dropout) -> None:
        super().__init__()
        self.attention = _mlp(word_width, width, dropout)
        self.dropout = dropout
        self.widths = [width, word_width]  # of the two parts of g's input
        self.first = Linear(width + word_width, 768)
        self.second = Linear(768, width)

    def forward(self, z: Tensor, words: Tensor) -> Tensor:
        return self._transform(z, self._gates(words), words)

    def distances(self, z: Tensor, words: Tensor) -> Tensor:
        """[images, states]: how far each state moves each image.

        Many states go in blocks, which the backward pass computes again rather than keep.
        """

        def block_distances(gates: Tensor, block: Tensor, dropped: Tensor | None) -> Tensor:
            moved = self._transform(z, gates[:, None], block[:, None], dropped)  # [states, images, width]
            return torch.linalg.vector_norm((moved - z).float(), dim=2)

        block_size = max(1, _ROWS_PER_BLOCK // len(z))
        recomputes = self.training and len(words) > block_size
        parts = []
        for gates, block in zip(self._gates(words).split(block_size), words.split(block_size), strict=True):
            # Drawn outside the block, so that computing it again drops the same units.
            dropped = self.dropout.draw((len(block) * len(z), self.first.out_features), z.device)
            if recomputes:
                part = checkpoint(block_distances, gates, block, dropped, use_reentrant=False, preserve_rng_state=False)
            else:
                part = block_distances(gates, block, dropped)
            parts.append(part)
        return torch.cat(parts).T

    def _gates(self, words: Tensor) -> Tensor:
        return 1 + self.attention(words).sigmoid()

    def _transform(self, z: Tensor, gates: Tensor, words: Tensor, dropped: Tensor | None = None) -> Tensor:
        # The first layer takes its two parts apart, so that a word is not repeated for every image.
        z_weight, word_weight = self.first.weight.split(self.widths, dim=1)
        hidden = F.linear(z * gates, z_weight) + F.linear(words, word_weight, self.first.bias)
        return self.dropout.between(hidden, self.second, dropped)


def _mlp(inputs: int, outputs: int, dropout: Dropout) -> nn.Sequential:
    return nn.Sequential(Linear(inputs, 512), nn.ReLU(), dropout, Linear(512, outputs))
