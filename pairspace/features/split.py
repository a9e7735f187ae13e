"""A cache's split as a torch `Dataset`, for training code of your own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pairspace.features.cache import Cache
from pairspace.features.layers import choose_layers
from pairspace.runtime.hardware import memory_limit
from pairspace.shapes import are_mixed, split_layers

Item = tuple[Tensor | dict[str, Tensor], int, int]


class Split(torch.utils.data.Dataset[Item]):
    """Each item is a photo's features, its state and its object, in the order that `evaluate --data` expects.

    Layers that differ in more than their channels come as a dict, by name. A missing label is −1.
    """

    def __init__(self, cache: Cache, name: str, layers: Sequence[str]) -> None:
        self.cache = cache
        self.layers = choose_layers(cache.shapes, layers, cache.path)
        self.rows = cache.dataset.rows(name)
        size = 4 * len(self.rows) * sum(cache.widths[layer] for layer in self.layers)
        fits = size <= memory_limit(torch.device("cpu")) / 4
        self._held = cache.features(self.layers, self.rows) if fits else None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, place: int) -> Item:
        return self.__getitems__([place])[0]

    def __getitems__(self, places: list[int]) -> list[Item]:
        """A `DataLoader` asks for a whole batch, so that a split which is not held reads each chunk once."""
        rows = self.rows[places]
        values = self.cache.features(self.layers, rows) if self._held is None else self._held[places]
        features: list = list(torch.from_numpy(values))
        shapes = self.cache.shapes_of(self.layers)
        if are_mixed(shapes):
            features = [dict(zip(self.layers, split_layers(photo, shapes), strict=True)) for photo in features]
        dataset = self.cache.dataset
        return list(zip(features, dataset.states[rows].tolist(), dataset.objects[rows].tolist(), strict=True))
