"""How a transformers image processor shows photos to its model, under the names that timm gives those choices."""

import math
from typing import Any

import torch
from PIL import Image
from torch import Tensor

_PRIMARIES = ((0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255))  # after black


def stated_config(processor: Any) -> dict[str, Any]:
    """What the processor's usual settings say. `resize` is ours, where it states one."""
    if hasattr(processor, "max_num_patches"):
        resize = math.isqrt(processor.max_num_patches) * processor.patch_size
    else:
        size = dict(processor.size)
        resize = size.get("shortest_edge") or size["height"]
    crop = dict(processor.crop_size)["height"] if getattr(processor, "do_center_crop", False) else resize
    config: dict[str, Any] = {"input_size": (3, crop, crop)}
    if getattr(processor, "crop_pct", None):
        config["crop_pct"] = processor.crop_pct
    else:
        config["crop_pct"] = crop / resize
        config["resize"] = resize

    mean = processor.image_mean if processor.do_normalize else (0, 0, 0)
    std = processor.image_std if processor.do_normalize else (1, 1, 1)
    white = 255 * processor.rescale_factor if processor.do_rescale else 255  # timm's statistics take white as 1
    config["mean"] = [round(value / white, 9) for value in mean]
    config["std"] = [round(value / white, 9) for value in std]
    config["interpolation"] = Image.Resampling(int(processor.resample)).name.lower()
    return config


def measured_config(processor: Any, stated: dict[str, Any]) -> dict[str, Any]:
    """The stated configuration, corrected by what the processor does to plain photos.

    Some also swap channels, scale once more, enlarge or give no square. What is as stated keeps its exact value.
    """
    side = stated["input_size"][-1]
    photos = [Image.new("RGB", (side, side), colour) for colour in _PRIMARIES]
    photos.append(photos[0].copy())
    band = side // 2  # the width of a green band down the middle
    photos[-1].paste(_PRIMARIES[2], (side // 4, 0, side // 4 + band, side))
    images = torch.cat([processed(processor, photo)[1] for photo in photos]).double()
    rows = images[:, :, images.shape[2] // 2]  # [photos, channels, width]
    black, red, green, blue, _ = rows[:, :, rows.shape[2] // 2]

    config = stated | {"input_size": tuple(images.shape[1:])}
    if (red - black).abs().argmax() == 2:
        config["bgr"] = True
        black, red, green, blue = (colour.flip(0) for colour in (black, red, green, blue))
    std = 1 / (torch.stack([red, green, blue]) - black).diagonal()
    for name, values in (("mean", -black * std), ("std", std)):
        if not values.allclose(values.new_tensor(stated[name]), rtol=1e-4, atol=1e-5):
            config[name] = [float(f"{value:.5g}") for value in values.tolist()]

    shown = ((rows[-1, 1] - rows[0, 1]) * std[1]).sum().item()  # the band's width, in the pixels that the model sees
    resize = shown * side / band
    if abs(resize - side / stated["crop_pct"]) > 2 or images.shape[3] != side:  # less may be rounding
        config["resize"] = round(resize)
    return config


def processed(processor: Any, photo: Image.Image) -> tuple[dict[str, Tensor], Tensor]:
    """What the processor gives its model for a photo, and the [1, 3, height, width] pixels in that."""
    inputs = dict(processor(photo, return_tensors="pt"))
    pixels = inputs["pixel_values"]
    if "spatial_shapes" in inputs:  # the reverse of `as_patches`
        rows, columns = inputs["spatial_shapes"][0].tolist()
        side = processor.patch_size
        grid = pixels[0, : rows * columns].view(rows, columns, side, side, 3)
        pixels = grid.permute(4, 0, 2, 1, 3).reshape(1, 3, rows * side, columns * side)
    if pixels.shape[:-2] != (1, 3):
        raise ValueError(f"its processor turns a photo into values of shape {list(pixels.shape)}, and not one picture")
    return inputs, pixels


def as_patches(images: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """What SigLIP 2's NaFlex reads: [batch, patches, side² × 3], a mask of those that are there, and their grid."""
    grid = images.unfold(2, side, side).unfold(3, side, side)
    grid = grid.permute(0, 2, 3, 4, 5, 1)  # [batch, rows, columns, side, side, 3]
    patches = grid.flatten(3).flatten(1, 2)
    present = torch.ones(patches.shape[:2], dtype=torch.int32, device=images.device)
    grid_shapes = torch.tensor([grid.shape[1:3]] * len(images))
    return patches, present, grid_shapes
