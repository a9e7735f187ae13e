"""A backbone's stages, and the layers that are taken from them."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairspace.backbones.statistics import colour_shares, covariances
from pairspace.errors import PairspaceError
from pairspace.settings import COLOURS, EMBEDDING

_GRID_SIDES = (2, 3, 4)


class Stage(NamedTuple):
    positions: Tensor  # [batch, positions, channels]
    token: Tensor | None = None  # [batch, channels]: a transformer's class token
    summary: Tensor | None = None  # the last stage has the model's own pooled feature
    grid: tuple[int, int] | None = None  # the height and width that the positions fill, row by row, if known
    # The last stage of CLIP or SigLIP: from itself and some of its positions, or None for all, to the shared space.
    embed: "Callable[[Stage, Tensor | None], Tensor | None] | None" = None


def _std(stage: Stage) -> Tensor:
    values = stage.positions.float()
    return (values - values.mean(1, keepdim=True)).square().mean(1).add(1e-12).sqrt()


def _centre(stage: Stage) -> Tensor | None:
    """The mean of the middle half of the rows and of the columns."""
    if not stage.grid:
        return None
    down, across = (slice(side // 4, side - side // 4) for side in stage.grid)
    return stage.positions.unflatten(1, stage.grid)[:, down, across].float().mean((1, 2))


def _regions(side: int, stage: Stage) -> list[Tensor]:
    """A grid of [batch, height, width, channels] regions, row by row. Empty unless the positions form a square."""
    rows = math.isqrt(stage.positions.shape[1])
    if rows**2 != stage.positions.shape[1]:
        return []
    feature_map = stage.positions.float().unflatten(1, (rows, rows))
    # The regions of adaptive pooling, which MPS refuses where `side` does not divide `rows`.
    bands = [slice(band * rows // side, -(-(band + 1) * rows // side)) for band in range(side)]
    return [feature_map[:, down, across] for down in bands for across in bands]


def _grid(side: int, stage: Stage) -> Tensor | None:
    """[batch, side² × channels]: the regions' means."""
    means = [region.mean((1, 2)) for region in _regions(side, stage)]
    return torch.cat(means, dim=1) if means else None


def _embedding(side: int, stage: Stage) -> Tensor | None:
    """In the space shared with text: [batch, side² × channels] for regions, or the photo's own if `side` is 0."""
    parts = [region.flatten(1, 2) for region in _regions(side, stage)] if side else [None]
    found = [each for part in parts if stage.embed and (each := stage.embed(stage, part)) is not None]
    return torch.cat(found, dim=1) if found else None


POOLS: dict[str, Callable[[Stage], Tensor | None]] = {
    "": lambda stage: POOLS["mean"](stage) if stage.summary is None else stage.summary,
    "mean": lambda stage: stage.positions.float().mean(1),  # older ONNX exporters refuse mean(dtype=)
    "max": lambda stage: stage.positions.amax(1),
    "std": _std,
    "centre": _centre,
    "cov": lambda stage: covariances(stage.positions) if stage.positions.shape[1] > 1 else None,
    "token": lambda stage: stage.token,
    **{f"grid{side}": partial(_grid, side) for side in _GRID_SIDES},
    "map": lambda stage: stage.grid and stage.positions.unflatten(1, stage.grid),
    "tokens": lambda stage: stage.positions if stage.grid or stage.positions.shape[1] > 1 else None,
}


_SHARED = {EMBEDDING: 0} | {f"{EMBEDDING}.grid{side}": side for side in _GRID_SIDES}


def by_position(feature_map: Tensor) -> Tensor:
    """[batch, channels, height, width] -> [batch, positions, channels]."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def map_stage(feature_map: Tensor) -> Stage:
    """`feature_map` is [batch, channels, height, width]."""
    return Stage(by_position(feature_map), grid=(feature_map.shape[2], feature_map.shape[3]))


@cache
def patch_grid(patches: int, height: int, width: int) -> tuple[int, int] | None:
    """How square patches lie on an image, whose edges are dropped or padded. None unless just one way fits."""
    sides = range(1, max(height, width) + 1)
    grids = {(rounded(height / side), rounded(width / side)) for side in sides for rounded in (math.floor, math.ceil)}
    fitting = [grid for grid in grids if math.prod(grid) == patches]
    return fitting[0] if len(fitting) == 1 else None


def run_stages(model: Any, images: Tensor) -> list[Stage]:
    """For a timm model, or any that has a method `run_stages`."""
    if hasattr(type(model), "run_stages"):
        return model.run_stages(images)
    if not hasattr(model, "forward_intermediates"):
        feature = model(images)
        return [Stage(feature[:, None], summary=feature)]
    if getattr(model, "cls_token", None) is not None and hasattr(model, "dynamic_img_size"):
        final, maps = model.forward_intermediates(images, return_prefix_tokens=True, output_fmt="NLC")
        grid = patch_grid(maps[0][0].shape[1], *images.shape[2:])
        stages = [Stage(patches, prefix[:, 0], grid=grid) for patches, prefix in maps]
    else:
        final, maps = model.forward_intermediates(images)
        stages = [map_stage(each) for each in (maps[1:] if len(maps) == 5 else maps)]  # five include a stem
    return [*stages[:-1], stages[-1]._replace(summary=model.forward_head(final, pre_logits=True))]


def usual_layers(stages: int, pools: Sequence[str] = ()) -> list[str]:
    """Four stages, evenly spaced up to the last. The model's own feature comes last of all."""
    numbers = sorted({-(-stages * quarter // 4) for quarter in (1, 2, 3, 4)})
    return [f"stage{number}{suffix}" for suffix in (*(f".{pool}" for pool in pools), "") for number in numbers]


def pool(stages: Sequence[Stage], layers: Sequence[str], pixels: Tensor | None = None) -> list[Tensor]:
    """[batch, ..., channels] float32 for each layer, such as `stage3`, `stage3.max`, `stage3.map` or `embedding`.

    `colours` needs the [batch, height, width, 3] uint8 `pixels` that the stages came from.
    """
    pooled = []
    for layer in layers:
        match = re.fullmatch(r"stage([1-9]\d{0,3})(?:\.(\w+))?", layer)
        known = match and int(match[1]) <= len(stages) and (match[2] or "") in POOLS
        values = POOLS[match[2] or ""](stages[int(match[1]) - 1]) if match and known else None
        if layer == COLOURS and pixels is not None:
            values = colour_shares(pixels)
        if layer in _SHARED and (values := _embedding(_SHARED[layer], stages[-1])) is None:
            models = "SigLIP, on square images" if _SHARED[layer] else "CLIP or SigLIP"
            raise PairspaceError(f"This backbone has no layer {layer!r}, which needs {models}. Leave it out.")
        if values is None:
            suffixes = ", ".join(f".{name}" for name, way in POOLS.items() if name and way(stages[-1]) is not None)
            raise PairspaceError(
                f"This backbone has no layer {layer!r}. Give stage1 to stage{len(stages)}, alone or with {suffixes}, "
                f"or {COLOURS}."
            )
        pooled.append(values.float())
    return pooled
