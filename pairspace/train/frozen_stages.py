"""Freezing a backbone's first stages, and keeping what they give so that they run only once for each picture."""

import logging
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError

log = logging.getLogger(__name__)

Layers = Callable[[Tensor], list[Tensor]]  # pixels -> the features of each layer that the head reads
_MOST_OF_THE_DISK = 0.8


def freeze(model: Any, unfrozen_stages: int | None) -> list[nn.Module]:
    """Freeze all that comes before the model's last stages, and return the modules that are frozen."""
    if unfrozen_stages is None:
        return []
    modules = list(model.named_modules())
    boundary = last_frozen(model, unfrozen_stages)
    last = max(place for place, (name, _) in enumerate(modules) if f"{name}.".startswith(f"{boundary}."))
    frozen = [module for _, module in modules[: last + 1]]
    for module in frozen:
        for weight in module.parameters(recurse=False):
            weight.requires_grad_(False)
    return frozen


def last_frozen(model: Any, unfrozen_stages: int) -> str:
    """The name of the module whose output the stages in training take."""
    stages = [info["module"] for info in getattr(model, "feature_info", ())]
    if not stages:
        raise PairspaceError("This backbone does not say where its stages end. Leave out --unfreeze, to train all.")
    if unfrozen_stages >= len(stages):
        raise PairspaceError(
            f"This backbone has {len(stages) - 1} stages after its stem. "
            "Lower --unfreeze, or leave it out to train all."
        )
    return stages[-unfrozen_stages - 1]


class KeptMaps:
    """A row for each picture, in a file with no name: the frozen stages' map, and the layers that come from them.

    To go on from kept maps, the model runs on one blank picture, and a hook puts the maps in place of that one's.
    """

    def __init__(self, layers: Layers, boundary: nn.Module, sample: Tensor) -> None:
        self.layers = layers
        self.boundary = boundary
        self.blank = torch.zeros_like(sample[:1])
        with torch.enable_grad():
            feature_map, features = self._run(sample)
        self.frozen = [place for place, layer in enumerate(features) if not layer.requires_grad]
        self.order = feature_map.dim_order()  # so that no row is rearranged
        self.dtype = feature_map.dtype
        self.shapes = [part.shape[1:] for part in self._parts(feature_map, features)]
        self.width = sum(shape.numel() for shape in self.shapes)
        self.file: Any = None
        with torch.no_grad():
            torch.testing.assert_close(self._go_on(self._rows(feature_map, features)), features, atol=1e-2, rtol=1e-2)

    @classmethod
    def open(
        cls, layers: Layers, boundary: nn.Module, sample: Tensor, pictures: int, folder: Path
    ) -> "KeptMaps | None":
        """New maps, or None and a warning if they cannot be kept. The model must be in evaluation mode."""
        try:
            maps = cls(layers, boundary, sample)
        except (AssertionError, RuntimeError, AttributeError, TypeError, ValueError):
            log.warning("This backbone cannot go on from its frozen stages' maps, so they are computed every epoch.")
            return None
        need = 4 * maps.width * pictures
        free = shutil.disk_usage(folder).free
        if need > _MOST_OF_THE_DISK * free:
            log.warning(
                f"The frozen stages' maps would take {need / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free, "
                "so they are computed every epoch. Lower --views, --size or --unfreeze to keep them."
            )
            return None
        log.info(f"The frozen stages' maps take {need / 1e6:,.0f} MB in {folder} until training ends.")
        maps.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        return maps

    def __call__(self, pixels: Tensor, pictures: np.ndarray) -> list[Tensor]:
        """The features of these pictures: from their pixels, or with no pixels from what was kept of them."""
        if len(pixels):
            feature_map, features = self._run(pixels)
            for picture, row in zip(pictures, self._rows(feature_map, features).cpu().numpy(), strict=True):
                self.file.seek(picture * row.nbytes)
                self.file.write(row)
            return features
        rows = torch.empty(len(pictures), self.width)
        for picture, row in zip(pictures, rows.numpy(), strict=True):
            self.file.seek(picture * row.nbytes)
            self.file.readinto(row)
        return self._go_on(rows.to(pixels.device))

    def _run(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        maps = []
        with self.boundary.register_forward_hook(lambda _, __, output: maps.append(output.clone())):
            features = self.layers(pixels)
        (feature_map,) = maps
        return feature_map, features

    def _parts(self, feature_map: Tensor, features: list[Tensor]) -> list[Tensor]:
        return [feature_map.permute(self.order), *(features[place] for place in self.frozen)]

    def _rows(self, feature_map: Tensor, features: list[Tensor]) -> Tensor:
        return torch.cat([part.flatten(1).float() for part in self._parts(feature_map, features)], dim=1)

    def _go_on(self, rows: Tensor) -> list[Tensor]:
        parts = rows.split([shape.numel() for shape in self.shapes], dim=1)
        feature_map, *kept = (part.unflatten(1, shape) for part, shape in zip(parts, self.shapes, strict=True))
        feature_map = feature_map.to(self.dtype).contiguous().permute(*np.argsort(self.order))
        with self.boundary.register_forward_hook(lambda *_: feature_map):
            features = self.layers(self.blank)
        for place, layer in zip(self.frozen, kept, strict=True):
            features[place] = layer
        return features
