"""The graphs of claims, as padded tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.entail.elements import Elements

ABSENT = -1


class Graphs(NamedTuple):
    """The elements of some claims."""

    words: Tensor  # [claims, elements, 3] rows of the word features; ABSENT after a node's one word, and for padding
    nodes: Tensor  # [claims, elements, 2] the places of a tuple's nodes; ABSENT elsewhere

    @property
    def present(self) -> Tensor:
        """[claims, elements] bool."""
        return self.words[..., 0] != ABSENT

    def take(self, rows: Tensor | slice) -> "Graphs":
        return Graphs(self.words[rows], self.nodes[rows])


def words_of(claims: Sequence[Elements]) -> list[str]:
    """Every word of the claims, once."""
    return sorted({word for elements in set(claims) for element in elements for word in element.words})


def pack(claims: Sequence[Elements], row_of: Mapping[str, int], device: torch.device | None = None) -> Graphs:
    """The claims' graphs, given each word's row among the word features."""
    distinct = {elements: number for number, elements in enumerate(dict.fromkeys(claims))}
    longest = max(map(len, distinct))
    words = np.full((len(distinct), longest, 3), ABSENT)
    nodes = np.full((len(distinct), longest, 2), ABSENT)
    for elements, number in distinct.items():
        for place, element in enumerate(elements):
            words[number, place, : len(element.words)] = [row_of[word] for word in element.words]
            nodes[number, place, : len(element.nodes)] = element.nodes
    rows = [distinct[elements] for elements in claims]
    return Graphs(torch.tensor(words[rows], device=device), torch.tensor(nodes[rows], device=device))
