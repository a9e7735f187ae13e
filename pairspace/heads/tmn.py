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

MODULES = 24
NEGATIVES = 600
_CPU_ACTIVATIONS_PER_BLOCK = 1 << 19
_GPU_ACTIVATIONS_PER_BLOCK = 1 << 27
_LEAST_PAIRS_PER_GATING = 4096  # the gate's output is small, so it serves many blocks at once


class TMN(PairHead):
    """Activations are [pairs, modules × width, images]: mixing is one product, and a layer a grouped convolution."""

    @dataclass(frozen=True)
    class Options(WordOptions):
        freeze_vectors: bool = option(False, "Leave the word vectors untrained.")
        widths: tuple[int, ...] = option((768, 1024), "The first is the width of each module.", least=1)
        gate_lr: float = option(1e-6, "The learning rate of the gate.", above=0)

    title = "TMN"
    paper_vectors = ByBenchmark("glove", "word2vec", "glove")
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
        module_width = self.options.widths[0]
        channels = MODULES * module_width
        self.words = Words(task, trainable=not self.options.freeze_vectors)
        self.seen = SeenPairs(task, self.noise)
        self.first = nn.Sequential(Linear(task.width, channels), BatchNorm(channels), nn.ReLU())
        self.later = nn.ModuleList([_module_layer(channels), _module_layer(channels)])
        self.last = nn.Sequential(BatchNorm(module_width), nn.Conv1d(module_width, 1, 1))
        gate_input = nn.Linear(2 * self.words.width, 64, bias=False)
        gate_output = nn.Linear(64, (2 * MODULES + 1) * MODULES, bias=False)
        nn.init.normal_(gate_input.weight, std=0.1)
        nn.init.zeros_(gate_output.weight)
        self.gate = nn.Sequential(gate_input, BatchNorm(64), nn.ReLU(), gate_output)

    def loss(self, batch: Batch) -> Tensor:
        """Cross-entropy of each image's true pair against negative pairs that the whole batch shares."""
        negatives, counts = self._draw_negatives(batch.features.device)
        states = torch.cat([self.seen.states[negatives], batch.states])
        objects = torch.cat([self.seen.objects[negatives], batch.objects])
        negative_gates, true_gates = self._gates(states, objects).split([len(negatives), len(batch.states)])
        scores = self._training_scores(self.first(batch.features), negative_gates, true_gates).float()
        # A negative counts as often as it was drawn, and not at all for an image whose true pair it is.
        is_true_pair = negatives == self.seen.places(batch)[:, None]
        log_counts = counts.log().masked_fill(is_true_pair, -math.inf)  # [images, negatives]
        logits = scores + F.pad(log_counts, (0, 1))
        return -logits.log_softmax(1)[:, -1].mean()

    def scorer(self, pairs: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        """With the batch norms folded in, a block of pairs takes a few products and stays in a CPU's cache."""
        layers = [_fold_norms(layer) for layer in (*self.later, self.last)]
        objects = self.task.objects
        if pairs is None:
            pairs = torch.arange(self.task.states * objects, device=self.seen.indices.device)

        def score(features: Tensor) -> Tensor:
            images = len(features)
            first = self.first(features).T.reshape(MODULES, -1)  # [modules, width × images]
            activations = _CPU_ACTIVATIONS_PER_BLOCK if features.is_cpu else _GPU_ACTIVATIONS_PER_BLOCK
            block_size = max(1, activations // first.numel())
            scores = features.new_empty(images, len(pairs))
            step = max(block_size, _LEAST_PAIRS_PER_GATING)
            for start in range(0, len(pairs), step):
                part = pairs[start : start + step]
                gates = self._gates(part // objects, part % objects)
                blocks = [_folded_scores(layers, first, block, images) for block in gates.split(block_size)]
                scores[:, start : start + step] = torch.cat(blocks).T
            return scores

        return score

    def rate_factor(self, parameter: str) -> float:
        if parameter.startswith(("gate.", "words.")):
            return self.options.gate_lr / self.settings.lr
        return 1.0

    def _draw_negatives(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Draw seen pairs with replacement. Give their places among the seen pairs, and how often each counts."""
        drawn = self.noise.integers(NEGATIVES, device) % len(self.seen)
        ones = torch.ones(NEGATIVES, device=device)
        if len(self.seen) >= NEGATIVES:
            return drawn, ones
        # There are fewer seen pairs than draws, so it is quicker to score each of them once.
        counts = ones.new_zeros(len(self.seen)).index_add_(0, drawn, ones)
        return torch.arange(len(self.seen), device=device), counts

    def _gates(self, states: Tensor, objects: Tensor) -> Tensor:
        """[pairs, 2 × modules + 1, modules]: how the modules of both later layers, and the last, mix their inputs."""
        logits = self.gate(self.words.joined(states, objects))
        return logits.unflatten(1, (-1, MODULES)).softmax(2)

    def _training_scores(self, first: Tensor, negative_gates: Tensor, true_gates: Tensor) -> Tensor:
        """[images, negatives + 1] scores: under each negative pair's gates, and last under the image's true pair's."""
        images = len(first)
        negatives = len(negative_gates)
        x_negative = x_true = first.T.reshape(MODULES, -1)  # [modules, width × images]
        layers = [*self.later, self.last]
        negative_mixes = negative_gates.split(MODULES, dim=1)
        true_mixes = true_gates.split(MODULES, dim=1)
        for layer, negative_mix, true_mix in zip(layers, negative_mixes, true_mixes, strict=True):
            # Each image i has its own mix of modules n into modules m. Together they take the place of one more pair.
            mixed_true = torch.einsum("imn,nwi->mwi", true_mix, x_true.reshape(MODULES, -1, images))
            mixed = torch.cat([negative_mix @ x_negative, mixed_true.flatten(1)[None]])
            x = layer(mixed.view(negatives + 1, -1, images))
            modules = negative_mix.shape[1]  # the last layer has one
            x_negative, x_true = x.view(negatives + 1, modules, -1).split(negatives)
        return x[:, 0].T


def _module_layer(channels: int) -> nn.Sequential:
    return nn.Sequential(
        BatchNorm(channels),
        nn.Conv1d(channels, channels, 1, groups=MODULES),
        BatchNorm(channels),
        nn.ReLU(inplace=True),
    )


def _folded_scores(layers: list[tuple[Tensor, Tensor]], first: Tensor, gates: Tensor, images: int) -> Tensor:
    """[pairs, images] scores from the folded layers, given the first layer's output and a block of pairs' gates."""
    *later, (last_weight, last_bias) = layers
    *mixes, last_mix = gates.split(MODULES, dim=1)
    x = first.expand(len(gates), -1, -1)  # [pairs, modules, width × images]
    for mix, (weight, bias) in zip(mixes, later, strict=True):
        x = (mix @ x).unflatten(2, (-1, images))
        x = (weight @ x).add_(bias).relu_().flatten(2)
    x = (last_mix @ x).view(len(gates), -1, images)  # [pairs, width, images]
    return (last_weight @ x + last_bias)[:, 0]


def _fold_norms(layer: Any) -> tuple[Tensor, Tensor]:
    """A convolution and its batch norms as [modules, outputs, inputs] weights and [modules, outputs, 1] biases."""
    conv = layer[1]
    weight = conv.weight.view(conv.groups, -1, conv.weight.shape[1])
    scale, shift = _as_affine(layer[0], conv.groups)
    bias = weight @ shift + conv.bias.view(conv.groups, -1, 1)
    weight = weight * scale.mT
    if len(layer) > 2:  # a second norm follows
        scale, shift = _as_affine(layer[2], conv.groups)
        weight = scale * weight
        bias = scale * bias + shift
    return weight, bias


def _as_affine(norm: Any, modules: int) -> tuple[Tensor, Tensor]:
    """The scale and the shift that a batch norm applies in evaluation, each [modules, width, 1]."""
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    shift = norm.bias - scale * norm.running_mean
    return scale.view(modules, -1, 1), shift.view(modules, -1, 1)
