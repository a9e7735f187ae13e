"""From a recipe and a backbone to a FeatureSpec: how photos are shown to the network, and what is kept."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from pairspace.backbones.load import Backbone
from pairspace.backbones.pooling import Stage, pool, run_stages, usual_layers
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import PairspaceError, first_line, look_up
from pairspace.extract.agreement import require_agreement
from pairspace.features import FeatureSpec
from pairspace.settings import COLOURS, EMBEDDING, parse_setting

# What is stored beside each stage's mean.
RECIPE_POOLS = {"default": ("std",), "quick": ("std",), "best": (COLOURS, "cov", "centre", "std"), "paper": ()}
_CROP_PCT = 0.875  # timm's, for a backbone that states none
_SIDES = range(16, 2049)


def describe_features(
    backbone: Backbone,
    recipe: str = "default",
    *,
    view: str | None = None,
    size: str | int | None = None,
    layers: str | Sequence[str] = (),
    views: int = 0,
    dtype: str = "float32",
    preprocessing: Preprocessing | None = None,
) -> FeatureSpec:
    """Describe the features that a recipe takes from a backbone. The precision is left for an Extractor to set.

    A given `preprocessing` or `layers` replaces the recipe's. `views` counts the augmented views beside the plain one.
    """
    look_up(RECIPE_POOLS, recipe, "recipe")
    if preprocessing is None:
        preprocessing = recipe_preprocessing(recipe, backbone.model.pretrained_cfg, view, size)
        check_backbone(backbone)
    layers = parse_setting("layers", layers)
    if not layers:
        layers = recipe_layers(recipe, backbone, blank_stages(backbone, preprocessing))
    elif any(layer.endswith(".cov") for layer in layers):
        _require_positions(layers, backbone, preprocessing)
    return FeatureSpec(
        backbone=backbone.name,
        architecture=backbone.architecture,
        weights_file=str(backbone.weights_file) if backbone.weights_file else None,
        commit=backbone.commit,
        weights_sha256=backbone.weights_hash(),
        revision=backbone_revision(backbone),
        preprocessing=preprocessing,
        layers=tuple(dict.fromkeys(layers)),
        views=views,
        dtype=dtype,
    )


def check_backbone(backbone: Backbone) -> None:
    """Refuse a backbone whose features would not be its library's. Stored work goes on with the one that it has."""
    if backbone.recorded_hash:
        return
    config = backbone.model.pretrained_cfg
    side = min(config["input_size"][-1], _SIDES[-1])
    require_agreement(backbone, recipe_preprocessing("default", config, "crop", side))


def backbone_revision(backbone: Backbone) -> int:
    """Return the revision of the way in which this network is pooled. Only transformers' models state one."""
    return getattr(backbone.model, "revision", 1)


def recipe_layers(recipe: str, backbone: Backbone, stages: Sequence[Stage]) -> tuple[str, ...]:
    """List what a recipe stores: four stages, as they are usually pooled and in each of the recipe's pools.

    A pool that does not suit a stage is left out, as is the covariance of a stage that has only one position.
    CLIP and SigLIP store their embedding too, unless their weights are from a file.
    """
    pools = RECIPE_POOLS[recipe]
    layers = []
    if COLOURS in pools:
        layers.append(COLOURS)
    stage_pools = [name for name in pools if name != COLOURS] if len(stages) > 1 else []
    layers += [layer for layer in usual_layers(len(stages), stage_pools) if _can_pool(stages, layer)]
    if stages[-1].embed is not None and not backbone.weights_file:
        layers.append(EMBEDDING)
    return tuple(layers)


def _can_pool(stages: Sequence[Stage], layer: str) -> bool:
    try:
        pool(stages, [layer])
    except PairspaceError:
        return False
    return True


def _require_positions(layers: Sequence[str], backbone: Backbone, preprocessing: Preprocessing) -> None:
    """Refuse the covariance of a stage that this size leaves with one position."""
    width, height = preprocessing.size
    for number, stage in enumerate(blank_stages(backbone, preprocessing), 1):
        if stage.grid == (1, 1) and f"stage{number}.cov" in layers:
            raise PairspaceError(
                f"At {width} × {height} pixels, stage{number} of {backbone.name} has one position, and so no "
                f"covariance. Raise --size, or leave out the layer stage{number}.cov."
            )


def recipe_preprocessing(
    recipe: str, config: dict[str, Any], view: str | None = None, size: str | int | None = None
) -> Preprocessing:
    """Choose how photos are shown. All recipes but the paper's follow `config`, the backbone's `pretrained_cfg`."""
    look_up(RECIPE_POOLS, recipe, "recipe")
    crop_pct = config.get("crop_pct", _CROP_PCT)
    if recipe == "paper":
        base = Preprocessing()
        view = view or "crop"
    else:
        _, native_height, side = config["input_size"]
        base = Preprocessing(
            resize=round(side / crop_pct),
            crop=side,
            mean=tuple(config["mean"]),
            std=tuple(config["std"]),
            draft=True,
            faithful=True,
            interpolation=config.get("interpolation", "bilinear"),
            bgr=config.get("bgr", False),
        )
        view = view or "whole"
        if size is None and view == "whole":
            size = f"{side}x{native_height}"

    width, height = parse_size(base.crop if size is None else size)
    look_up(dict.fromkeys(["whole", "crop"]), view, "view")
    if view == "whole":
        return replace(base, whole=(width, height))
    if width != height:
        raise PairspaceError(f"A centre crop is square, not {width} × {height}. Give one side, or pass --view whole.")
    if recipe == "paper":
        resize = round(base.resize * width / base.crop)
    elif "resize" in config:
        resize = round(config["resize"] * width / base.crop)
    else:
        resize = math.floor(width / crop_pct)  # as timm sizes it
    return replace(base, resize=resize, crop=width)


def stated_preprocessing(model: Any, preprocessing: Preprocessing) -> Preprocessing:
    """The same view and size as a processor's settings state them, with nothing measured. Stored caches have that."""
    if not preprocessing.draft or not hasattr(model, "stated_cfg"):  # the paper's recipe, or a timm model
        return preprocessing
    width, height = preprocessing.size
    view = "whole" if preprocessing.whole else "crop"
    is_native = preprocessing == recipe_preprocessing("default", model.pretrained_cfg, view)
    return recipe_preprocessing("default", model.stated_cfg, view, None if is_native else f"{width}x{height}")


def parse_size(size: str | int) -> tuple[int, int]:
    """Read a side, or a width and a height, as (width, height)."""
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX×]\s*(\d{1,9}))?", str(size).strip())
    if match:
        width = int(match[1])
        height = int(match[2] or match[1])
        if width in _SIDES and height in _SIDES:
            return width, height
    raise PairspaceError(
        f"The size is {size!r}. Give a side such as 224, or a width and a height such as 256x192, "
        f"from {_SIDES[0]} to {_SIDES[-1]}."
    )


@torch.no_grad()
def blank_stages(backbone: Backbone, preprocessing: Preprocessing) -> list[Stage]:
    """Run one blank image, whose stages tell their number and widths. A backbone with random features is refused."""
    width, height = preprocessing.size
    blank = torch.zeros(1, 3, height, width)
    rng_state = torch.get_rng_state()
    is_random = False
    try:
        with torch.random.fork_rng(devices=[]):
            stages = run_stages(backbone.model, blank)
            if not torch.get_rng_state().equal(rng_state):  # it drew numbers, which may not have reached its features
                again = run_stages(backbone.model, blank)
                is_random = not again[-1].positions.equal(stages[-1].positions)
    except (RuntimeError, AssertionError, ValueError, TypeError) as error:
        raise PairspaceError(
            f"{backbone.name} cannot read {width} × {height} images: {first_line(error)} "
            "Choose another --size; the default recipe uses a backbone's own."
        ) from error
    if is_random:
        raise PairspaceError(f"{backbone.name} gives random features, even in evaluation. Choose another --backbone.")
    return stages
