"""Prompts that are partly learnt. CSP learns a token for each name, and CoOp learns the words before the names."""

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
    """CSP (Nayak, Yu and Bach, 2023): each state and each object is one learnt token of a prompt."""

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
        names = self.text.encoder.token_means([*self.text.states, *self.text.objects])
        self.make_tokens(names[: task.states].clone(), names[task.states :].clone())
        # Every pair's embedding is stored with the tokens that it came from, so that it is computed only once.
        self.table = nn.Buffer(torch.zeros(task.states * task.objects, task.width))
        self.table_tokens = nn.Buffer(torch.zeros_like(self._learnt_tokens()))

    def make_tokens(self, states: Tensor, objects: Tensor) -> None:
        """Make the prompts' tokens, given the mean token of each state's name and of each object's."""
        self.states: Tensor = nn.Parameter(states)
        self.objects: Tensor = nn.Parameter(objects)

    def embed(self, states: Tensor, objects: Tensor) -> Tensor:
        """[pairs, width]: the embeddings of these pairs' prompts."""
        state_tokens = F.embedding(states, self.dropout(self.states))
        object_tokens = F.embedding(objects, self.dropout(self.objects))
        tokens = torch.stack([state_tokens, object_tokens], dim=1)  # [pairs, 2, token width]
        return self.text.encoder.embed_soft(self.options.prefix, tokens)

    def loss(self, batch: Batch) -> Tensor:
        prompts = self.embed(self.seen.states, self.seen.objects)
        with torch.autocast(prompts.device.type, enabled=False):  # the scale would blow up rounding
            return F.cross_entropy(self.logits(batch.features, prompts), self.seen.places(batch))

    def scorer(self, pairs: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        is_current = torch.compiler.is_exporting() or self._learnt_tokens().equal(self.table_tokens)
        if pairs is not None and len(pairs) < len(self.table):
            return partial(self.logits, prompts=self.table[pairs] if is_current else self._embed_pairs(pairs))
        if not is_current:
            self._fill_table(torch.arange(len(self.table), device=self.table.device))
        return partial(self.logits, prompts=self.table)

    @torch.no_grad()
    def take_over(self, trained: Head) -> None:
        """Copy the trained head's tokens and embeddings. New names keep the tokens that they begin with."""
        assert isinstance(trained, CSP)
        for tokens, learnt in zip(self.parameters(), trained.parameters(), strict=True):
            tokens[: len(learnt)] = learnt
        is_old = torch.zeros(self.task.states, self.task.objects, dtype=torch.bool)
        is_old[: trained.task.states, : trained.task.objects] = True
        is_old = is_old.flatten()
        self.table[is_old] = trained.table
        self.eval()  # so that no token is dropped
        self._fill_table((~is_old).nonzero()[:, 0])

    def _learnt_tokens(self) -> Tensor:
        return torch.cat([self.states, self.objects]).detach()

    def _fill_table(self, pairs: Tensor) -> None:
        for part in pairs.split(_PAIRS_AT_ONCE):
            self.table[part] = self._embed_pairs(part)
        self.table_tokens.copy_(self._learnt_tokens())

    @torch.no_grad()
    def _embed_pairs(self, pairs: Tensor) -> Tensor:
        objects = self.task.objects
        return torch.cat([self.embed(part // objects, part % objects) for part in pairs.split(_PAIRS_AT_ONCE)])


class CoOp(CSP):
    """CoOp (Zhou, Yang, Loy and Liu, 2022): the names are fixed, and each word before them is a learnt token."""

    @dataclass(frozen=True)
    class Options:
        prefix: str = option("a photo of", "The words that the learnt tokens begin as, one for each.")
        dropout: float = option(0.0, "Share of the learnt tokens' values dropped.", least=0, below=1)

        def __post_init__(self) -> None:
            if not self.prefix.split():
                raise ValueError("prefix has no word, so nothing would be learnt. Give at least one.")

    title = "CoOp"

    def make_tokens(self, states: Tensor, objects: Tensor) -> None:
        self.states = nn.Buffer(states)
        self.objects = nn.Buffer(objects)
        self.prefix = nn.Parameter(self.text.encoder.token_means(self.options.prefix.split()))

    def embed(self, states: Tensor, objects: Tensor) -> Tensor:
        prefix = self.dropout(self.prefix).expand(len(states), -1, -1)
        names = torch.stack([self.states[states], self.objects[objects]], dim=1)
        return self.text.encoder.embed_soft("", torch.cat([prefix, names], dim=1))

    def _learnt_tokens(self) -> Tensor:
        return self.prefix.detach()
