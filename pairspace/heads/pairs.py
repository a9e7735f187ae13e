"""What the heads share that score a pair as a whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.heads.base import NO_LABEL, Batch, Head, Task, Text, pair_scorer
from pairspace.heads.noise import Noise
from pairspace.heads.pseudo_labels import PseudoLabels
from pairspace.options import option
from pairspace.settings import Settings

_MOST_ROWS, _MOST_VALUES = 1024, 1 << 26  # in a block of photos


class PairHead(Head):
    """A head that scores each pair as a whole, through `scorer`.

    Its `probabilities` are the marginals of a softmax over all pairs, and under `marginalise` they are its score.
    """

    @dataclass(frozen=True)
    class Options:
        marginalise: bool = option(False, "Score a pair by its two marginals, as in the paper's table 2.")

    scale = 1.0  # logits are scores times this

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.factorises = self.options.marginalise

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        score = pair_scorer(self)
        shape = (self.task.states, self.task.objects)
        rows = block_rows(self.task.states * self.task.objects)
        parts = [log_marginals(self.scale * score(part), shape) for part in features.split(rows)]
        states, objects = zip(*parts, strict=True)
        return torch.cat(states).exp(), torch.cat(objects).exp()


class PromptHead(PairHead):
    """A head that compares a photo's embedding, as the cache has it, with those of prompts.

    It reads only the layer `embedding`, unless it is given further `layers`.
    """

    @dataclass(frozen=True)
    class Options:
        aliases: str | None = option(None, "A name,alias table of other words for labels.")

    fixed: ClassVar[dict[str, Any]] = {"standardise": False}
    uses_text = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        assert task.text is not None
        self.text: Text = task.text

    def logits(self, features: Tensor, prompts: Tensor) -> Tensor:
        """[images, width] and [prompts, width] of length 1 -> [images, prompts]."""
        return self.text.encoder.scale * F.normalize(features, dim=1) @ prompts.T


def block_rows(width: int, most_values: int = _MOST_VALUES) -> int:
    """How many photos to take at a time, where each has `width` features or scores."""
    return min(_MOST_ROWS, max(1, most_values // width))


def blocks(photos: int, width: int, most_values: int = _MOST_VALUES) -> Iterator[slice]:
    """The places of that many photos at a time."""
    size = block_rows(width, most_values)
    return (slice(start, start + size) for start in range(0, photos, size))


def log_marginals(logits: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """[images, pairs] -> log p(state) and log p(object)."""
    table = logits.float().unflatten(1, shape)
    return table.logsumexp(2).log_softmax(1), table.logsumexp(1).log_softmax(1)


def distance_scorer(embed: Callable[[Tensor], Tensor], pairs: Tensor) -> Callable[[Tensor], Tensor]:
    """2⟨z, e⟩ − ‖e‖², which is minus the squared distance but for a term that all pairs share."""
    offsets = -torch.linalg.vector_norm(pairs, dim=1).square()
    return lambda features: torch.addmm(offsets, embed(features), pairs.T, alpha=2)


def per_distinct(compute: Callable[..., Tensor], *labels: Tensor) -> Tensor:
    """compute(*labels), which has a row for each image. A CPU computes images with the same labels once.

    A GPU does not, since it would have to wait for their count.
    """
    if not labels[0].is_cpu:
        return compute(*labels)
    keys = np.ravel_multi_index([column.numpy() for column in labels], [int(column.max()) + 1 for column in labels])
    _, firsts, places = np.unique(keys, return_index=True, return_inverse=True)
    distinct = [column[torch.from_numpy(firsts)] for column in labels]
    return compute(*distinct).index_select(0, torch.from_numpy(places))


class PartialLoss(nn.Module):
    """Table 4: cross-entropy of the marginals, with pseudo-labels or entropy minimisation on request."""

    def __init__(self, task: Task, settings: Settings, noise: Noise, entropy: float) -> None:
        super().__init__()
        self.shape = (task.states, task.objects)
        self.entropy = entropy
        self.pseudo_labels = PseudoLabels(task, settings, noise)

    def forward(self, logits: Tensor, batch: Batch) -> Tensor:
        marginals = log_marginals(logits, self.shape)
        known = (batch.states, batch.objects)
        terms = []
        for logs, labels, filled in zip(marginals, known, self.pseudo_labels(*marginals, *known), strict=True):
            guessed = filled.where(labels == NO_LABEL, NO_LABEL)
            terms += [_labelled_mean(logs, labels), _labelled_mean(logs, guessed)]
            if self.entropy:
                terms.append(-self.entropy * (logs.exp() * logs).mean())  # the entropy over n classes, divided by n
        return torch.stack(terms).sum()


def _labelled_mean(logs: Tensor, labels: Tensor) -> Tensor:
    """The mean negative log probability of the labels that are known, or zero if none is."""
    return F.nll_loss(logs, labels, ignore_index=NO_LABEL, reduction="sum") / (labels != NO_LABEL).sum().clamp(min=1)


class Words(nn.Module):
    """The word vectors of states and of objects."""

    states: Tensor
    objects: Tensor

    def __init__(self, task: Task, trainable: bool) -> None:
        super().__init__()
        if task.vectors is None:
            raise PairspaceError(
                "This head uses word vectors, and asks for none. Let its `Options` inherit `WordOptions`."
            )
        self.width = task.vectors.shape[1]
        parts = torch.tensor(task.vectors).float().split([task.states, task.objects])
        for name, part in zip(("states", "objects"), parts, strict=True):
            value: Any = nn.Parameter(part.clone()) if trainable else nn.Buffer(part.clone())
            setattr(self, name, value)

    def joined(self, states: Tensor, objects: Tensor) -> Tensor:
        """[pairs, 2 × width]."""
        return torch.cat([F.embedding(states, self.states), F.embedding(objects, self.objects)], dim=1)

    def affine(self, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        """a and b such that layer([state; object]) = a[state] + b[object], with no row for each pair."""
        for_states, for_objects = layer.weight.chunk(2, dim=1)
        return F.linear(self.states, for_states, layer.bias), F.linear(self.objects, for_objects)


class SeenPairs(nn.Module):
    """The training pairs, in the order of their indices."""

    indices: Tensor
    states: Tensor
    objects: Tensor

    def __init__(self, task: Task, noise: Noise) -> None:
        super().__init__()
        if task.seen is None:
            raise PairspaceError("Partial labels do not tell the seen pairs. Leave out train_world=closed.")
        indices = np.flatnonzero(task.seen)
        if len(indices) < 2:
            raise PairspaceError("This head contrasts seen pairs, and there is only one. Choose --head kgsp.")
        self.noise = noise
        self.stride = task.objects
        self.indices = nn.Buffer(torch.tensor(indices), persistent=False)
        self.states = nn.Buffer(torch.tensor(indices // task.objects), persistent=False)
        self.objects = nn.Buffer(torch.tensor(indices % task.objects), persistent=False)

    def __len__(self) -> int:
        return len(self.indices)

    def places(self, batch: Batch) -> Tensor:
        """[images]: where each image's pair stands in the list."""
        return torch.searchsorted(self.indices, batch.states * self.stride + batch.objects)

    def negatives(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each image, the state and the object of another seen pair, drawn uniformly."""
        drawn = self.noise.integers(len(batch.states), self.indices.device) % (len(self) - 1)
        drawn = drawn + (drawn >= self.places(batch))
        return self.states[drawn], self.objects[drawn]

    def contrast(self, embed: Callable[[Tensor, Tensor], Tensor], batch: Batch) -> tuple[Tensor, ...]:
        """embed(states, objects) for each image's own pair, and for a negative one."""
        other_states, other_objects = self.negatives(batch)
        states = torch.cat([batch.states, other_states])
        objects = torch.cat([batch.objects, other_objects])
        return per_distinct(embed, states, objects).chunk(2)
