"""From an image file to the uint8 pixels that a network reads."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from pairspace.data.fingerprints import NOT_AN_IMAGE, UnreadablePhoto
from pairspace.errors import first_line, look_up

MAX_PIXELS = 150_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF")
_WIDEST = 50  # times the shorter side

Photo = Path | Image.Image


@dataclass(frozen=True)
class Preprocessing:
    """Bilinear resize of the shorter side, centre crop, and normalisation. The defaults are the paper's."""

    resize: int = 256
    crop: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    draft: bool = False  # shrink large JPEGs while decoding: far quicker, and changes pixels slightly


def recipe_preprocessing(recipe: str, config: dict[str, Any]) -> Preprocessing:
    """`config` is a timm model's `pretrained_cfg`, whose size and statistics the default recipe follows."""
    crop = config["input_size"][-1]
    own = Preprocessing(crop * 256 // 224, crop, tuple(config["mean"]), tuple(config["std"]), draft=True)
    return look_up({"default": own, "paper": Preprocessing()}, recipe, "recipe")


def load_pixels(photo: Photo, preprocessing: Preprocessing) -> np.ndarray:
    """[crop, crop, 3] uint8: the very pixels that torchvision's Resize and CenterCrop give."""
    image = open_rgb(photo, preprocessing.resize if preprocessing.draft else None)
    resize, crop, shorter = preprocessing.resize, preprocessing.crop, min(image.size)
    if max(image.size) > _WIDEST * shorter:  # resized whole, a thin strip could fill the memory
        image = _centre(image, min(image.width, _WIDEST * shorter), min(image.height, _WIDEST * shorter))
    size = int(resize * image.width / shorter), int(resize * image.height / shorter)
    return np.asarray(_centre(image.resize(size, Image.Resampling.BILINEAR), crop, crop))


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def open_rgb(photo: Photo, draft_side: int | None = None) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, with white behind what is transparent.

    A JPEG at least four times `draft_side` is decoded at a reduced size no smaller than that.
    """
    try:
        if isinstance(photo, Image.Image):
            return _to_rgb(ImageOps.exif_transpose(photo))
        with photo.open("rb") as file:
            image = Image.open(file, formats=FORMATS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if draft_side and min(image.size) >= 4 * draft_side:
                image.draft(None, (draft_side, draft_side))
            image.load()
            if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
                ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)
    except Image.DecompressionBombError:
        raise UnreadablePhoto(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    except Image.UnidentifiedImageError:
        raise UnreadablePhoto(NOT_AN_IMAGE) from None
    except FileNotFoundError:
        raise UnreadablePhoto("missing") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise UnreadablePhoto(first_line(error)) from error


def try_decoding(path: Path) -> None:
    """Raises UnreadablePhoto for what only decoding reveals, such as a file cut short."""
    open_rgb(path, draft_side=32)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these to white
        values = np.asarray(image)
        white = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its pixel values are outside 0 to {white}; save it with 8 or 16 bits")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is our limit
