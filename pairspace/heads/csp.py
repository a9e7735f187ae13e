"""CSP (Nayak, Yu and Bach, 2023): each state and each object is one learnt token of a prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, ByBenchmark, Head, Task
from pairspace.heads.layers import Dropout
from pairspace.heads.pairs import PromptHead, SeenPairs
from pairspace.options import option
from pairspace.settings import Settings

_PAIRS_AT_ONCE = 4096


class CSP(PromptHead):
    @dataclass(frozen=True)
    class Options:
        prefix: str = option("a photo of", "The words before the state and the object.")
        dropout: float = option(0.5, "Share of the learnt tokens' values dropped.", least=0, below=1)

    title = "CSP"
    paper: ClassVar[dict[str, Any]] = {
        "lr": ByBenchmark(5e-5, 5e-4, 5e-5),
        "dropout": ByBenchmark(0.3, 0.2, 0.3),
        "weight_decay": 1e-5,
        "batch_size": 128,
        "epochs": 20,
    }
    # A step runs the text encoder on every seen pair, whatever the batch, so few and large steps are far quicker.
    tuned: ClassVar[dict[str, Any]] = {"batch_size": 1024, "lr": 1e-2, "epochs": 9}

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.seen = SeenPairs(task, self.noise)
        self.dropout = Dropout(self.options.dropout, self.noise)
        tokens = self.text.encoder.token_means([*self.text.states, *self.text.objects])
        self.states = nn.Parameter(tokens[: task.states].clone())
        self.objects = nn.Parameter(tokens[task.states :].clone())
        # Every pair's embedding is stored with the tokens that it came from, so that it is computed only once.
        self.table = nn.Buffer(torch.zeros(task.states * task.objects, task.width))
        self.table_tokens = nn.Buffer(torch.zeros_like(tokens))

    def loss(self, batch: Batch) -> Tensor:
        prompts = self._embed(self.seen.states, self.seen.objects)
        with torch.autocast(prompts.device.type, enabled=False):  # the scale would blow up rounding
            return F.cross_entropy(self.logits(batch.features, prompts), self.seen.places(batch))

    def scorer(self) -> Callable[[Tensor], Tensor]:
        tokens = torch.cat([self.states, self.objects]).detach()
        if not torch.compiler.is_exporting() and not tokens.equal(self.table_tokens):
            self._fill_table(torch.arange(len(self.table)))
        return partial(self.logits, prompts=self.table)

    @torch.no_grad()
    def take_over(self, trained: Head) -> None:
        """Copy the trained head's tokens and embeddings. New names keep the tokens that they begin with."""
        assert isinstance(trained, CSP)
        self.states[: trained.task.states] = trained.states
        self.objects[: trained.task.objects] = trained.objects
        is_old = torch.zeros(self.task.states, self.task.objects, dtype=torch.bool)
        is_old[: trained.task.states, : trained.task.objects] = True
        is_old = is_old.flatten()
        self.table[is_old] = trained.table
        new_pairs = (~is_old).nonzero()[:, 0]
        self.eval()  # so that no token is dropped
        self._fill_table(new_pairs)

    @torch.no_grad()
    def _fill_table(self, pairs: Tensor) -> None:
        for part in pairs.to(self.table.device).split(_PAIRS_AT_ONCE):
            self.table[part] = self._embed(part // self.task.objects, part % self.task.objects)
        self.table_tokens.copy_(torch.cat([self.states, self.objects]))

    def _embed(self, states: Tensor, objects: Tensor) -> Tensor:
        state_tokens = F.embedding(states, self.dropout(self.states))
        object_tokens = F.embedding(objects, self.dropout(self.objects))
        tokens = torch.stack([state_tokens, object_tokens], dim=1)  # [pairs, 2, token width]
        return self.text.encoder.embed_soft(self.options.prefix, tokens)
