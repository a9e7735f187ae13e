"""TMN (Purushwalkam, Nickel, Gupta and Ranzato, 2019): a pair's words gate a network of modules over the image."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, ByBenchmark, Task, WordOptions
from pairspace.heads.layers import BatchNorm, Linear
from pairspace.heads.pairs import PairHead, SeenPairs, Words
from pairspace.options import option
from pairspace.settings import Settings

MODULES, NEGATIVES = 24, 600
_ACTIVATIONS_PER_BLOCK = {"cpu": 1 << 19, "gpu": 1 << 27}


class TMN(PairHead):
    """Activations are [pairs, modules × width, images]: mixing is one product, and a layer a grouped convolution."""

    @dataclass(frozen=True)
    class Options(WordOptions):
        freeze_vectors: bool = option(False, "Leave the word vectors untrained.")
        widths: tuple[int, ...] = option((768, 1024), "The first is the width of each module.", least=1)
        gate_lr: float = option(1e-6, "The learning rate of the gate.", above=0)

    title, paper_vectors = "TMN", ByBenchmark("glove", "word2vec", "glove")
    paper: ClassVar[dict[str, Any]] = {
        "lr": 1e-4,
        "epochs": 100,
        "widths": ByBenchmark(16, 300, 16),
        "gate_lr": ByBenchmark(1e-6, 1e-6, 1e-2),
        "freeze_vectors": ByBenchmark(False, True, False),
    }
    capturable = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.words, self.seen = Words(task, not self.options.freeze_vectors), SeenPairs(task, self.noise)
        self.channels = channels = MODULES * self.options.widths[0]
        self.first = nn.Sequential(Linear(task.width, channels), BatchNorm(channels), nn.ReLU())
        self.later = nn.ModuleList(
            nn.Sequential(
                BatchNorm(channels),
                nn.Conv1d(channels, channels, 1, groups=MODULES),
                BatchNorm(channels),
                nn.ReLU(inplace=True),
            )
            for _ in range(2)
        )
        self.last = nn.Sequential(BatchNorm(self.options.widths[0]), nn.Conv1d(self.options.widths[0], 1, 1))
        entry, exit_ = (
            nn.Linear(2 * self.words.width, 64, bias=False),
            nn.Linear(64, (2 * MODULES + 1) * MODULES, False),
        )
        nn.init.normal_(entry.weight, std=0.1)
        nn.init.zeros_(exit_.weight)
        self.gate = nn.Sequential(entry, BatchNorm(64), nn.ReLU(), exit_)

    def loss(self, batch: Batch) -> Tensor:
        """A batch shares its negatives, less each image's own pair. One drawn n times is scored once, and counts n."""
        seen, device = self.seen, batch.features.device
        negatives = self.noise.integers(NEGATIVES, device) % len(seen)
        counts = torch.ones(NEGATIVES, device=device)
        if len(seen) < NEGATIVES:
            counts = counts.new_zeros(len(seen)).index_add_(0, negatives, counts)
            negatives = torch.arange(len(seen), device=device)
        states, objects = (
            torch.cat([seen.states[negatives], batch.states]),
            torch.cat([seen.objects[negatives], batch.objects]),
        )
        shared, own = self._gates(states, objects).split([len(negatives), len(batch.states)])
        scores = self._run(self.first(batch.features), shared, own).float()
        logs = counts.log().masked_fill(negatives == seen.places(batch)[:, None], -math.inf)
        return -(scores + F.pad(logs, (0, 1))).log_softmax(1)[:, -1].mean()

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """With the batch norms folded in, a block of pairs takes a few products and stays in a CPU's cache."""
        *later, (last_weight, last_bias) = (_folded(layer) for layer in (*self.later, self.last))

        def score(features: Tensor) -> Tensor:
            images, objects, first = len(features), self.task.objects, self.first(features).T.reshape(MODULES, -1)
            size = max(1, _ACTIVATIONS_PER_BLOCK["cpu" if features.is_cpu else "gpu"] // first.numel())
            scores = features.new_empty(images, self.task.states * objects)
            for many in torch.arange(scores.shape[1], device=features.device).split(max(size, 4096)):
                parts = []
                for gates in self._gates(many // objects, many % objects).split(size):
                    x = first.expand(len(gates), -1, -1)
                    for mix, (weight, bias) in zip(gates.split(MODULES, dim=1), later, strict=False):
                        x = (weight @ (mix @ x).unflatten(2, (-1, images))).add_(bias).relu_().flatten(2)
                    parts.append((last_weight @ (gates[:, -1:] @ x).view(len(gates), -1, images) + last_bias)[:, 0])
                scores[:, many] = torch.cat(parts).T
            return scores

        return score

    def _gates(self, states: Tensor, objects: Tensor) -> Tensor:
        """[pairs, 2 × modules + 1, modules]: the weights of each combination."""
        return self.gate(self.words.joined(states, objects)).unflatten(1, (-1, MODULES)).softmax(2)

    def _run(self, first: Tensor, shared: Tensor, own: Tensor) -> Tensor:
        """[images, pairs + 1] scores: under the `shared` gates, and last under each image's `own`."""
        images = len(first)
        for_shared = for_own = first.T.reshape(MODULES, -1)
        for layer, mix, own_mix in zip(
            [*self.later, self.last], shared.split(MODULES, 1), own.split(MODULES, 1), strict=True
        ):
            one = torch.einsum("imn,nwi->mwi", own_mix, for_own.reshape(MODULES, -1, images))
            x = layer(torch.cat([mix @ for_shared, one.flatten(1)[None]]).view(len(shared) + 1, -1, images))
            for_shared, for_own = x.view(len(x), mix.shape[1], -1).split(len(shared))
        return x[:, 0].T

    def rate_factor(self, parameter: str) -> float:
        return self.options.gate_lr / self.settings.lr if parameter.startswith(("gate.", "words.")) else 1.0


def _folded(layer: Any) -> tuple[Tensor, Tensor]:
    """Batch norms and affine map as one: [modules, outputs, inputs] weights, and [modules, outputs, 1] biases."""

    def as_affine(norm: Any) -> tuple[Tensor, Tensor]:
        scale = norm.weight / (norm.running_var + norm.eps).sqrt()
        return scale.view(groups, -1, 1), (norm.bias - scale * norm.running_mean).view(groups, -1, 1)

    groups = layer[1].groups
    weight, (scale, shift) = layer[1].weight.view(groups, -1, layer[1].weight.shape[1]), as_affine(layer[0])
    weight, bias = weight * scale.mT, weight @ shift + layer[1].bias.view(groups, -1, 1)
    scale, shift = as_affine(layer[2]) if len(layer) > 2 else (bias.new_ones(()), bias.new_zeros(()))
    return scale * weight, scale * bias + shift
