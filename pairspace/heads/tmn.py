"""TMN (Purushwalkam, Nickel, Gupta and Ranzato, 2019): a pair's words gate a network of modules over the image."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import WORD_SETTINGS, Batch, ByBenchmark, Task
from pairspace.heads.layers import BatchNorm, Linear
from pairspace.heads.pairs import PairHead, SeenPairs, Words
from pairspace.settings import Settings

MODULES, NEGATIVES = 24, 600
_ACTIVATIONS_PER_BLOCK = {"cpu": 1 << 21, "gpu": 1 << 27}


class TMN(PairHead):
    """Activations are [pairs, modules × width, images]: mixing is one product, and a layer a grouped convolution."""

    reads = (*WORD_SETTINGS, "freeze_vectors", "widths", "gate_lr", "marginalise")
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
        self.words, self.seen = Words(task, not settings.freeze_vectors), SeenPairs(task, self.noise)
        self.channels = channels = MODULES * settings.widths[0]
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
        self.last = nn.Sequential(BatchNorm(settings.widths[0]), nn.Conv1d(settings.widths[0], 1, 1))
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
        def score(features: Tensor) -> Tensor:
            first, objects = self.first(features), self.task.objects
            room = _ACTIVATIONS_PER_BLOCK["cpu" if features.is_cpu else "gpu"]
            scores = features.new_empty(len(features), self.task.states * objects)
            for pairs in torch.arange(scores.shape[1], device=features.device).split(max(1, room // first.numel())):
                scores[:, pairs] = self._run(first, self._gates(pairs // objects, pairs % objects))
            return scores

        return score

    def _gates(self, states: Tensor, objects: Tensor) -> Tensor:
        """[pairs, 2 × modules + 1, modules]: the weights of each combination."""
        return self.gate(self.words.joined(states, objects)).unflatten(1, (-1, MODULES)).softmax(2)

    def _run(self, first: Tensor, shared: Tensor, own: Tensor | None = None) -> Tensor:
        """[images, pairs] scores under the `shared` gates, and in one more column under each image's `own`."""
        images = len(first)
        x = first.T.reshape(1, MODULES, -1)
        for number, layer in enumerate([*self.later, self.last]):
            rows = slice(number * MODULES, (number + 1) * MODULES)
            x = x.view(len(x), MODULES, -1)
            for_shared, for_own = x.split(len(shared)) if number and own is not None else (x, x)
            mixed = shared[:, rows] @ (for_shared if number else x[0])
            if own is not None:
                one = torch.einsum("imn,nwi->mwi", own[:, rows], for_own.view(MODULES, -1, images))
                mixed = torch.cat([mixed, one.flatten(1)[None]])
            x = layer(mixed.reshape(len(mixed), -1, images))
        return x[:, 0].T

    def rate_factor(self, parameter: str) -> float:
        return self.settings.gate_lr / self.settings.lr if parameter.startswith(("gate.", "words.")) else 1.0
