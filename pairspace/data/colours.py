"""From a decoded image, of any mode and colour profile, to 8-bit RGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

from pairspace.data.images import black_and_white

_GREY_MODES = ("1", "L", "LA")
_PROBE_LEVELS = np.array([0, 12, 50, 128, 200, 255], np.uint8)


def to_rgb(image: Image.Image, srgb: bool) -> Image.Image:
    """Give 8-bit RGB, with white behind what is transparent. With `srgb`, an embedded colour profile is applied."""
    profile = image.info.get("icc_profile") if srgb else None
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if isinstance(profile, bytes):
        image = _in_srgb(image, profile)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a deep grey image, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    black, white = black_and_white(image)
    highest = black + white  # one of the two is 0
    if black:
        values = black - values
    return Image.fromarray((values * (255 / highest)).round().astype(np.uint8))


def _in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    mode = "CMYK" if image.mode == "CMYK" else "L" if image.mode in _GREY_MODES else "RGB"
    transform = _transform(profile, mode)
    if transform is None:
        return image
    if not image.has_transparency_data:
        return transform.apply(image.convert(mode))
    with_alpha = image.convert("RGBA")
    converted = transform.apply(with_alpha.convert(mode))
    converted.putalpha(with_alpha.getchannel("A"))
    return converted


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion to sRGB, or None if the profile is sRGB itself. Viewers pass over a broken one, and so do we."""
    # Little CMS's shortcut for grey is ten levels off in the shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    try:
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=flags
        )
    except ImageCms.PyCMSError:  # also for a profile of other channels than the image's
        return None
    colours = np.stack(np.meshgrid(*[_PROBE_LEVELS] * 3), axis=-1).reshape(1, -1, 3)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > 1 else None
