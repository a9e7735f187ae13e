"""Photos in the forms that a program holds them: files, folders, PIL images, arrays, tensors and encoded bytes."""

import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pairspace.data.photo_files import UnreadablePhoto, photo_format, unreadable
from pairspace.data.readers.folders import find_photos
from pairspace.errors import PairspaceError
from pairspace.extract.images import Photo
from pairspace.runtime.extras import import_extra
from pairspace.storage.files import PathLike

Given = PathLike | Image.Image | np.ndarray | Tensor | bytes
Photos = Given | Iterable[Given]

_CHANNELS = (1, 3, 4)


def list_photos(photos: Photos) -> tuple[list[str], list[Photo]]:
    """Each photo, and its path or else its place as a name."""
    listed: list[Photo] = []
    for item in _items(photos):
        if isinstance(item, str | os.PathLike):
            listed += [Path(item, name) for name in find_photos(Path(item))] if Path(item).is_dir() else [Path(item)]
            continue
        try:
            listed.append(_image(item))
        except UnreadablePhoto as error:
            raise PairspaceError(f"image {len(listed)} cannot be read: {error}.") from error
    return [str(photo) if isinstance(photo, Path) else f"image {place}" for place, photo in enumerate(listed)], listed


def _items(photos: Any) -> Iterator[Any]:
    """An array of paths, or one of four dimensions, holds several photos."""
    is_text = isinstance(photos, np.ndarray) and photos.dtype.kind in "OUT"
    if isinstance(photos, np.ndarray | Tensor) and not is_text:
        yield from photos if photos.ndim == 4 else [photos]
    elif isinstance(photos, Iterable) and not isinstance(photos, str | bytes | bytearray | memoryview | io.IOBase):
        for item in photos:
            yield from _items(item)
    else:
        yield photos


def _image(item: Any) -> Image.Image:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, bytes | bytearray | memoryview):
        return _encoded(bytes(item))
    if isinstance(item, Tensor):
        return _pixels((item.float() if item.is_floating_point() else item).numpy(force=True), channels_first=True)
    if isinstance(item, np.ndarray):
        return _pixels(item, channels_first=False)
    raise UnreadablePhoto(f"it is of type {type(item).__name__}. Give a path, a PIL image, an array or bytes")


def _encoded(content: bytes) -> Image.Image:
    if not content:
        raise UnreadablePhoto("it has no bytes")
    if (kind := photo_format(Path(), content[:64])) == "HEIF":
        import_extra("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
    try:
        return Image.open(io.BytesIO(content), formats=[kind])
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise unreadable(Path(), error) from error


def _pixels(values: np.ndarray, channels_first: bool) -> Image.Image:
    """`channels_first` decides only where the shape could be read both ways."""
    shape = values.shape
    if values.ndim == 3 and shape[0] in _CHANNELS and (channels_first or shape[2] not in _CHANNELS):
        values = values.transpose(1, 2, 0)
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in _CHANNELS)):
        raise UnreadablePhoto(f"its shape is {shape}. Give height × width, with 1, 3 or 4 channels first or last")
    top = 1 if values.dtype.kind == "f" else 255
    if values.dtype.kind not in "fiu" or not 0 <= values.min() <= values.max() <= top:
        raise UnreadablePhoto("its values are neither integers from 0 to 255 nor floats from 0 to 1. Do not normalise")
    pixels = (values.astype(np.float32) * (255 / top)).round().astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
