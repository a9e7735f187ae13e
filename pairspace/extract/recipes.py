"""Recipes: how photos are shown to a backbone and what is kept, unless that is chosen."""

import math
import re
from dataclasses import replace
from typing import Any

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import PairspaceError, look_up
from pairspace.settings import COLOURS

# What is stored beside each stage's mean.
RECIPE_POOLS = {"default": ("std",), "quick": ("std",), "best": (COLOURS, "cov", "centre", "std"), "paper": ()}
_CROP_PCT = 0.875  # timm's, for a backbone that states none
_SIDES = range(16, 2049)


def recipe_preprocessing(
    recipe: str, config: dict[str, Any], view: str | None = None, size: str | int | None = None
) -> Preprocessing:
    """`config` is a backbone's `pretrained_cfg`, whose size, statistics and resampling the default recipe follows."""
    crop, interpolation = config["input_size"][-1], config.get("interpolation", "bilinear")
    own = Preprocessing(
        rounded_resize(config, crop), crop, tuple(config["mean"]), tuple(config["std"]), True, interpolation
    )
    look_up(RECIPE_POOLS, recipe, "recipe")
    base, usual_view = (Preprocessing(), "crop") if recipe == "paper" else (own, "whole")
    width, height = parse_size(base.crop if size is None else size)
    if look_up({"whole": True, "crop": False}, view or usual_view, "view"):
        return replace(base, whole=(width, height))
    if width != height:
        raise PairspaceError(f"A centre crop is square, not {width} × {height}. Give one side, or pass --view whole.")
    if base is own and "resize" not in config:  # as timm sizes it
        return replace(base, resize=math.floor(width / config.get("crop_pct", _CROP_PCT)), crop=width)
    return replace(base, resize=round(base.resize * width / base.crop), crop=width)


def rounded_resize(config: dict[str, Any], crop: int) -> int:
    """What older caches of crops were resized to. A cache of whole photos records it too, though it has no effect."""
    own = config["input_size"][-1]
    return round(round(own / config.get("crop_pct", _CROP_PCT)) * crop / own)


def parse_size(size: str | int) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})(?:\s*[xX×]\s*(\d{1,9}))?", str(size).strip())
    if not match or not all(int(side) in _SIDES for side in match.groups(match[1])):
        raise PairspaceError(
            f"The size is {size!r}. Give a side such as 224, or a width and a height such as 256x192, "
            f"from {_SIDES[0]} to {_SIDES[-1]}."
        )
    return int(match[1]), int(match[2] or match[1])
