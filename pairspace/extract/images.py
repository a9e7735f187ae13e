"""From an image file to the uint8 pixels that a network reads."""

import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.photo_files import UnreadablePhoto, black_and_white, opened

_WIDEST = 50  # times the shorter side
_LEAST_SIDE = 0.7  # of an augmented view, as a share of the photo's
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

Photo = Path | Image.Image


def load_pixels(photo: Photo, preprocessing: Preprocessing) -> np.ndarray:
    """[height, width, 3] uint8: the very pixels that torchvision's Resize and CenterCrop give."""
    return load_views(photo, preprocessing, 0)[0]


def load_views(photo: Photo, preprocessing: Preprocessing, augmented: int) -> list[np.ndarray]:
    """The plain view, then random crops and flips. The photo itself seeds them, so its name and row do not matter."""
    image = open_rgb(photo, preprocessing.draft_side)
    views = [np.asarray(_plain_view(image, preprocessing))]
    rng = np.random.default_rng(zlib.crc32(views[0].tobytes()) if augmented else 0)
    for _ in range(augmented):
        shares = rng.uniform(_LEAST_SIDE, 1, 2)
        corner = rng.uniform(0, 1 - shares)
        left, top, right, bottom = np.concatenate([corner, np.minimum(corner + shares, 1)]) * np.tile(image.size, 2)
        view = np.asarray(image.resize(preprocessing.size, preprocessing.resampling, (left, top, right, bottom)))
        views.append(view[:, ::-1] if rng.random() < 0.5 else view)
    return views


def _plain_view(image: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    if preprocessing.whole:
        return image.resize(preprocessing.size, preprocessing.resampling)
    resize, crop, shorter = preprocessing.resize, preprocessing.crop, min(image.size)
    if max(image.size) > _WIDEST * shorter:  # resized whole, a thin strip could fill the memory
        image = _centre(image, min(image.width, _WIDEST * shorter), min(image.height, _WIDEST * shorter))
    size = int(resize * image.width / shorter), int(resize * image.height / shorter)
    return _centre(image.resize(size, preprocessing.resampling), crop, crop)


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))


def open_rgb(photo: Photo, draft_side: int | None = None) -> Image.Image:
    """The photo as a viewer shows it: upright, 8-bit RGB, with white behind what is transparent.

    A JPEG at least four times `draft_side` is decoded at a reduced size no smaller than that.
    """
    with opened(photo) as image:
        if draft_side and image is not photo and image.format in ("JPEG", "MPO") and min(image.size) >= 4 * draft_side:
            image.draft(None, (draft_side, draft_side))
        image.load()
        rgb, turn = _to_rgb(image), None
        with suppress(Exception):  # EXIF can be malformed in any way, and only a readable orientation matters
            turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
        return rgb if turn is None else rgb.transpose(turn)


def try_decoding(path: Path) -> None:
    """Raises UnreadablePhoto for what only decoding reveals, such as a file cut short."""
    open_rgb(path, draft_side=32)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow's own conversion would clip these to white
        values, (black, white) = np.asarray(image), black_and_white(image)
        if not 0 <= values.min() <= values.max() <= black + white:
            raise UnreadablePhoto(f"its pixel values are outside 0 to {black + white}; save it with 8 or 16 bits")
        image = Image.fromarray(((black - values if black else values) * (255 / (black + white))).round().astype("u1"))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
