"""CGE (Naeem, Xian, Tombari and Akata, 2021): pair embeddings from a graph of states, objects and all pairs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, ByBenchmark, Task, WordOptions
from pairspace.heads.layers import Dropout, Linear, MlpOptions, mlp
from pairspace.heads.pairs import PairHead, PartialLoss, SeenPairs, Words
from pairspace.options import option
from pairspace.settings import Settings

_HIDDEN_PER_BLOCK = 1 << 26


class CGE(PairHead):
    """Each pair's node forms a triangle with its state's and its object's, and every node has a loop.

    So a product with the row-normalised adjacency matrix is a few sums, and that matrix is never formed.
    """

    @dataclass(frozen=True)
    class Options(WordOptions, MlpOptions):
        embedding: int = option(300, "The width of the space that images and pairs share.", least=1)
        entropy: float = option(0.0, "The weight of entropy minimisation on partial labels.", least=0)
        graph_width: int = option(600, "The hidden width of the graph network.", least=1)
        train_world: Literal["open", "closed"] = field(
            default="open", metadata={"help": "closed trains on the seen pairs alone.", "needs_seen_pairs": True}
        )

    title = "CGE"
    paper_vectors = "word2vec"
    paper: ClassVar[dict[str, Any]] = {
        "regularise_last": True,
        "embedding": 600,
        "graph_width": 4096,
        "train_world": "closed",
        "epochs": ByBenchmark(200, 200, 160),
    }
    paper_end_to_end: ClassVar[dict[str, Any]] = {
        "depth": ByBenchmark(2, 1, 1),
        "batch_size": ByBenchmark(128, 128, 256),
        "epochs": ByBenchmark(200, 200, 160),
    }
    takes_partial_labels = capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.words = Words(task, trainable=False)
        self.dropout = Dropout(self.options.dropout, self.noise)
        self.image = nn.Sequential(mlp(task.width, self.options.embedding, self.options, self.noise), nn.ReLU())
        self.first = Linear(self.words.width, self.options.graph_width)
        self.second = Linear(self.options.graph_width, self.options.embedding)
        self.partial_loss = PartialLoss(task, settings, self.noise, self.options.entropy)
        if self.options.train_world == "closed":
            self.seen = SeenPairs(task, self.noise)

    def loss(self, batch: Batch) -> Tensor:
        if self.options.train_world == "closed":
            return F.cross_entropy(self._seen_scores(batch.features), self.seen.places(batch))
        logits = self.scorer()(batch.features)
        if self.task.seen is None:
            return self.partial_loss(logits, batch)
        return F.cross_entropy(logits, batch.states * self.task.objects + batch.objects)

    def scorer(self) -> Callable[[Tensor], Tensor]:
        states, objects, pairs = map(self._layers, self._neighbourhood_means())
        sums = pairs.view(len(states), len(objects), -1) + states[:, None]
        embeddings = F.normalize(sums.add_(objects).flatten(0, 1))  # the mean of three, but for its length
        return lambda features: self.image(features) @ embeddings.T

    def _seen_scores(self, features: Tensor) -> Tensor:
        """[images, seen pairs]. No other pair's node need pass through the layers, but in a subclass's own scorer."""
        if type(self).scorer is not CGE.scorer:
            return self.scorer()(features).index_select(1, self.seen.indices)
        seen = self.seen
        states, objects, pairs = self._neighbourhood_means()
        nodes = self._layers(torch.cat([states, objects, pairs[seen.indices]]))
        states, objects, pairs = nodes.split([len(states), len(objects), len(seen)])
        sums = pairs + states.index_select(0, seen.states) + objects.index_select(0, seen.objects)
        return self.image(features) @ F.normalize(sums).T

    def _layers(self, nodes: Tensor) -> Tensor:
        """A mean over neighbours commutes with an affine layer, so the second layer's can come after it."""
        blocks = [nodes] if self.training else nodes.split(_HIDDEN_PER_BLOCK // self.options.graph_width)
        parts = [self.dropout.between(self.first(block), self.second) for block in blocks]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _neighbourhood_means(self) -> tuple[Tensor, Tensor, Tensor]:
        """The means of the nodes' inputs after dropout: [states, width], [objects, width] and [pairs, width]."""
        words = self.words
        states = self.dropout(words.states)
        objects = self.dropout(words.objects)
        pairs = self.dropout(torch.lerp(words.states[:, None], words.objects, 0.5).flatten(0, 1))
        pairs = pairs.view(len(states), len(objects), -1)
        return (
            (states + objects.sum(0) + pairs.sum(1)) / (1 + 2 * len(objects)),
            (objects + states.sum(0) + pairs.sum(0)) / (1 + 2 * len(states)),
            pairs.add_(states[:, None]).add_(objects).div_(3).flatten(0, 1),
        )
