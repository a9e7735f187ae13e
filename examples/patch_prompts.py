"""Patch prompts: the text of each pair attends to SigLIP's patches, and is scored on what it finds there.

A pair's score is the photo's embedding against its prompt, both slightly adapted, plus the evidence in the patches.

    pairspace extract data/ut-zappos --out caches/patches.zarr --backbone google/siglip-base-patch16-224 \\
        --layers embedding+stage12.tokens --dtype float16
    pairspace --plugin examples/patch_prompts.py train caches/patches.zarr --out runs/patches --head patch-prompts
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads import HEADS, Batch, PromptHead, SeenPairs, Task, option
from pairspace.settings import Settings


class PatchPrompts(PromptHead):
    @dataclass(frozen=True)
    class Options:
        width: int = option(64, "Of the queries, the keys and the values.", least=1)
        patches: float = option(1.0, "The weight of the patches' evidence in a score.", least=0, scoring=True)

    title = "Patch prompts"
    paper: ClassVar[dict[str, Any]] = {"layers": "embedding+stage12.tokens", "epochs": 4, "lr": 1e-3, "average": True}

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        (self.tokens,) = (name for name in task.layers if name.endswith(".tokens"))
        (shared,) = task.layers["embedding"]
        _, channels = task.layers[self.tokens]
        self.seen = SeenPairs(task, self.noise)
        self.adapter = nn.Sequential(nn.Linear(shared, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, shared))
        self.of_prompts = nn.Sequential(nn.LayerNorm(shared), nn.Linear(shared, 2 * self.options.width))
        self.of_patches = nn.Linear(channels, 2 * self.options.width)

    def prompts(self, pairs: Tensor) -> Tensor:
        """[pairs, width]: the embeddings of these pairs' sentences. The encoder computes each only once."""
        places = [divmod(pair, self.task.objects) for pair in pairs.tolist()]
        texts = [f"a photo of {self.text.states[state]} {self.text.objects[object_]}" for state, object_ in places]
        return self.text.encoder.embed(texts, device=pairs.device)

    def scores(self, layers: dict[str, Tensor], prompts: Tensor, weight: float) -> Tensor:
        """[images, pairs], with the patches' evidence at this weight."""
        embedding = layers["embedding"]
        whole = self.logits(embedding + 0.1 * self.adapter(embedding), prompts)
        queries, wanted = self.of_prompts(prompts).chunk(2, dim=1)  # [pairs, width]
        keys, values = self.of_patches(layers[self.tokens]).chunk(2, dim=2)  # [images, patches, width]
        found = F.scaled_dot_product_attention(queries.expand(len(keys), -1, -1), keys, values)
        return whole + weight * (found * wanted).sum(2) / self.options.width**0.5

    def loss(self, batch: Batch) -> Tensor:
        logits = self.scores(batch.layers, self.prompts(self.seen.indices), 1.0)
        return F.cross_entropy(logits, self.seen.places(batch))

    def scorer(self, pairs: Tensor) -> Callable[[Tensor], Tensor]:
        score = partial(self.scores, prompts=self.prompts(pairs), weight=self.options.patches)
        return lambda features: score(self.task.by_layer(features))


HEADS["patch-prompts"] = PatchPrompts
