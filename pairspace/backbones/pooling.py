"""A backbone's stages, and the layers that are pooled from them."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.settings import COLOURS, EMBEDDING

_GRID_SIDES = (2, 3, 4)
_MAX_COVARIANCES = 2048  # so that a wide stage costs no more than a narrow one
_COLOUR_LEVELS = 8  # of each of red, green and blue
_CENTRE_SD = 0.2  # of the weights in the centre's colour histogram, as a share of the photo's side


class Stage(NamedTuple):
    """The output of one stage of a convolutional network, or of one block of a transformer."""

    positions: Tensor  # [batch, positions, channels]
    token: Tensor | None = None  # [batch, channels]: a transformer's class token
    summary: Tensor | None = None  # the last stage has the model's own pooled feature
    grid: tuple[int, int] | None = None  # the height and width that the positions fill, row by row, if known
    # The last stage of CLIP or SigLIP: from itself and some of its positions, or None for all, to the shared space.
    embed: "Callable[[Stage, Tensor | None], Tensor | None] | None" = None


def run_stages(model: Any, images: Tensor) -> list[Stage]:
    """Run [batch, 3, height, width] images through a timm model, or any model that has a method `run_stages`."""
    if hasattr(type(model), "run_stages"):
        return model.run_stages(images)
    if not hasattr(model, "forward_intermediates"):
        feature = model(images)
        return [Stage(feature[:, None], summary=feature)]
    if getattr(model, "cls_token", None) is not None and hasattr(model, "dynamic_img_size"):
        final, blocks = model.forward_intermediates(images, return_prefix_tokens=True, output_fmt="NLC")
        first_patches, _ = blocks[0]
        grid = patch_grid(first_patches.shape[1], *images.shape[2:])
        stages = [Stage(patches, prefix[:, 0], grid=grid) for patches, prefix in blocks]
    else:
        final, feature_maps = model.forward_intermediates(images)
        if len(feature_maps) == 5:  # the first is the stem's
            feature_maps = feature_maps[1:]
        stages = [map_stage(feature_map) for feature_map in feature_maps]
    stages[-1] = stages[-1]._replace(summary=model.forward_head(final, pre_logits=True))
    return stages


def by_position(feature_map: Tensor) -> Tensor:
    """[batch, channels, height, width] -> [batch, positions, channels]."""
    return feature_map.permute(0, 2, 3, 1).flatten(1, 2)


def map_stage(feature_map: Tensor) -> Stage:
    """The stage of a [batch, channels, height, width] feature map."""
    return Stage(by_position(feature_map), grid=(feature_map.shape[2], feature_map.shape[3]))


@cache
def patch_grid(patches: int, height: int, width: int) -> tuple[int, int] | None:
    """The rows and columns in which square patches lie on an image, or None unless just one grid fits."""
    grids = set()
    for side in range(1, max(height, width) + 1):
        grids.add((math.floor(height / side), math.floor(width / side)))  # the image's edges are dropped
        grids.add((math.ceil(height / side), math.ceil(width / side)))  # or padded
    fitting = [grid for grid in grids if math.prod(grid) == patches]
    return fitting[0] if len(fitting) == 1 else None


def usual_layers(stages: int, pools: Sequence[str] = ()) -> list[str]:
    """The layers of four stages, evenly spaced up to the last. The model's own feature comes last of all."""
    numbers = sorted({math.ceil(stages * quarter / 4) for quarter in (1, 2, 3, 4)})
    pooled = [f"stage{number}.{pooling}" for pooling in pools for number in numbers]
    return pooled + [f"stage{number}" for number in numbers]


def pool(stages: Sequence[Stage], layers: Sequence[str], pixels: Tensor | None = None) -> list[Tensor]:
    """[batch, ..., channels] float32 for each layer, such as `stage3`, `stage3.max`, `stage3.map` or `embedding`.

    `colours` needs the [batch, height, width, 3] uint8 `pixels` that the stages came from.
    """
    return [_pool_layer(stages, layer, pixels).float() for layer in layers]


def _pool_layer(stages: Sequence[Stage], layer: str, pixels: Tensor | None) -> Tensor:
    if layer == COLOURS and pixels is not None:
        return colour_histograms(pixels)
    if layer in _EMBEDDING_SIDES:
        return _embedding(stages[-1], layer)
    if match := re.fullmatch(r"stage([1-9]\d{0,3})(?:\.(\w+))?", layer):
        number = int(match[1])
        pooling = match[2] or ""
        if number <= len(stages) and pooling in _POOLINGS:
            values = _POOLINGS[pooling](stages[number - 1])
            if values is not None:
                return values
    suffixes = [f".{name}" for name, function in _POOLINGS.items() if name and function(stages[-1]) is not None]
    raise PairspaceError(
        f"This backbone has no layer {layer!r}. Give stage1 to stage{len(stages)}, alone or with "
        f"{', '.join(suffixes)}, or {COLOURS}."
    )


def _embedding(stage: Stage, layer: str) -> Tensor:
    """The photo's embedding in the space shared with text, or [batch, side² × channels] for a grid of regions."""
    side = _EMBEDDING_SIDES[layer]
    regions: Sequence[Tensor | None] = [None]
    if side:
        regions = [region.flatten(1, 2) for region in _regions(stage, side)]
    embeddings = []
    for region in regions:
        embedding = stage.embed(stage, region) if stage.embed else None
        if embedding is not None:
            embeddings.append(embedding)
    if not embeddings:
        models = "SigLIP, on square images" if side else "CLIP or SigLIP"
        raise PairspaceError(f"This backbone has no layer {layer!r}, which needs {models}. Leave it out.")
    return torch.cat(embeddings, dim=1)


def _summary(stage: Stage) -> Tensor:
    return _mean(stage) if stage.summary is None else stage.summary


def _mean(stage: Stage) -> Tensor:
    return stage.positions.float().mean(1)  # some ONNX exporters refuse mean(dtype=)


def _std(stage: Stage) -> Tensor:
    values = stage.positions.float()
    variance = (values - values.mean(1, keepdim=True)).square().mean(1)
    return variance.add(1e-12).sqrt()


def _centre(stage: Stage) -> Tensor | None:
    """The mean of the middle half of the rows and of the columns."""
    if not stage.grid:
        return None
    height, width = stage.grid
    rows = slice(height // 4, height - height // 4)
    columns = slice(width // 4, width - width // 4)
    return stage.positions.unflatten(1, stage.grid)[:, rows, columns].float().mean((1, 2))


def _regions(stage: Stage, side: int) -> list[Tensor]:
    """A grid of [batch, height, width, channels] regions, row by row. It is empty unless the positions are square."""
    size = math.isqrt(stage.positions.shape[1])
    if size**2 != stage.positions.shape[1]:
        return []
    feature_map = stage.positions.float().unflatten(1, (size, size))
    # The regions of adaptive pooling, which MPS refuses where `side` does not divide `size`.
    bands = [slice(band * size // side, math.ceil((band + 1) * size / side)) for band in range(side)]
    return [feature_map[:, rows, columns] for rows in bands for columns in bands]


def _grid(stage: Stage, side: int) -> Tensor | None:
    """The means of a grid of regions, as [batch, side² × channels]."""
    means = [region.mean((1, 2)) for region in _regions(stage, side)]
    return torch.cat(means, dim=1) if means else None


def covariances(positions: Tensor) -> Tensor:
    """A stage's texture: [batch, positions, channels] -> [batch, pairs of channels].

    The covariances beside the matrix's diagonal come first, then those two from it, and so on.
    """
    mean = positions.float().mean(1, keepdim=True)
    centred = positions.float() - mean
    with torch.autocast(positions.device.type, enabled=False):  # half precision would overflow
        products = (centred.transpose(1, 2) @ centred).flatten(1)  # [batch, channels²]
    channels = int(positions.shape[2])
    diagonals = [products[:, :0]]  # slices, since a GPU would have to wait for a table of indices
    count = 0
    for offset in range(1, channels):
        length = min(channels - offset, _MAX_COVARIANCES - count)
        if not length:
            break
        diagonals.append(products[:, offset :: channels + 1][:, :length])
        count += length
    return torch.cat(diagonals, dim=1) / positions.shape[1]


def colour_histograms(pixels: Tensor) -> Tensor:
    """[batch, height, width, 3] uint8 -> [batch, 2 × levels³]: the whole photo's histogram, and then its centre's.

    Every second pixel of every second row is counted, and is shared between the levels on either side of it.
    """
    device = pixels.device
    values = pixels[:, ::2, ::2].permute(0, 3, 1, 2).contiguous().float() * ((_COLOUR_LEVELS - 1) / 255)
    height, width = values.shape[2:]
    down = (torch.arange(height, device=device) + 0.5) / height - 0.5
    across = (torch.arange(width, device=device) + 0.5) / width - 0.5
    gaussian = ((down[:, None].square() + across.square()) / (-2 * _CENTRE_SD**2)).exp().flatten()
    weights = torch.stack([torch.ones_like(gaussian), gaussian])  # [2, pixels]
    weights = weights / weights.sum(1, keepdim=True)

    levels = torch.arange(_COLOUR_LEVELS, device=device)[:, None]
    shares = (1 - (values.flatten(2)[:, :, None] - levels).abs()).clamp(min=0)
    red, green, blue = shares.unbind(1)  # [batch, levels, pixels]
    weighted_red = (weights[:, None] * red[:, None]).flatten(1, 2)  # [batch, 2 × levels, pixels]
    with torch.autocast(device.type, enabled=False):
        by_green = [weighted_red @ (level[:, None] * blue).transpose(1, 2) for level in green.unbind(1)]
    return torch.stack(by_green, dim=2).flatten(1)


# By the suffix of a layer's name. Each gives None for a stage that it does not suit.
_POOLINGS: dict[str, Callable[[Stage], Tensor | None]] = {
    "": _summary,
    "mean": _mean,
    "max": lambda stage: stage.positions.amax(1),
    "std": _std,
    "centre": _centre,
    "cov": lambda stage: covariances(stage.positions) if stage.positions.shape[1] > 1 else None,
    "token": lambda stage: stage.token,
    **{f"grid{side}": partial(_grid, side=side) for side in _GRID_SIDES},
    "map": lambda stage: stage.positions.unflatten(1, stage.grid) if stage.grid else None,
    "tokens": lambda stage: stage.positions if stage.grid or stage.positions.shape[1] > 1 else None,
}
# The layers in the space shared with text, and the side of each one's grid. The whole photo's has no grid.
_EMBEDDING_SIDES = {EMBEDDING: 0} | {f"{EMBEDDING}.grid{side}": side for side in _GRID_SIDES}
