"""New photos through the very backbones and preprocessing that made a cache.

They may be files, folders, PIL images, arrays, tensors or encoded bytes.
"""

import io
import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from pairspace.data.images import UnreadablePhoto, photo_format, unreadable
from pairspace.data.paths import find_photos
from pairspace.errors import PairspaceError, some
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Photo, Problems
from pairspace.features import FeatureSpec
from pairspace.features.layers import Shape, joined_shape, part_name
from pairspace.runtime.extras import import_extra
from pairspace.runtime.hardware import choose_device, inference_precision
from pairspace.runtime.progress import progress
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

GivenPhoto = PathLike | Image.Image | np.ndarray | Tensor | bytes
Photos = GivenPhoto | Iterable[GivenPhoto]

_CHANNELS = (1, 3, 4)


class PhotoEncoder:
    """Gives new photos the features that a spec describes, with one extractor for each of its sources.

    `weights` is where a backbone's file lies now, if that has moved. An extractor computes in the recorded precision
    if that is this device's own, and else in float32.
    """

    def __init__(self, spec: FeatureSpec, weights: PathLike | None = None, device: str = "auto") -> None:
        self.spec = spec
        self.extractors: list[Extractor] = []
        self.shapes: dict[str, Shape] = {}  # of a row of each layer, under the cache's names
        native = inference_precision("auto", choose_device(device))
        for number, source in enumerate(spec.sources, 1):
            file = weights if source.weights_file or not spec.parts else None
            precision = native if source.precision == native else "float32"
            extractor = Extractor(replace(source, views=0), device, precision, weights=file, widens=True)
            self.extractors.append(extractor)
            for layer, shape in extractor.shapes.items():
                self.shapes[self._cache_name(layer, number)] = shape

    def __call__(
        self, photos: Photos, layers: Sequence[str], skip_unreadable: bool = False
    ) -> tuple[list[str], np.ndarray]:
        """Return the photos' names, and [photos, ..., channels] float32: the layers side by side, rounded as stored."""
        joined_shape(self.shapes, layers)  # refuses layers that cannot be joined, before any photo is read
        names, listed = list_photos(photos)
        features, problems = self._extract(listed, layers)
        _report_unreadable(names, problems, skip_unreadable)
        kept = [place for place in range(len(listed)) if place not in problems]
        columns = [np.concatenate(features[layer])[kept] for layer in layers]
        return [names[place] for place in kept], np.concatenate(columns, axis=-1, dtype=np.float32)

    def _cache_name(self, layer: str, source: int) -> str:
        return part_name(layer, source) if self.spec.parts else layer

    def _extract(self, photos: list[Photo], layers: Sequence[str]) -> tuple[dict[str, list[np.ndarray]], Problems]:
        """Return each wanted layer's batches of features, and the unreadable photos."""
        size = self.extractors[0].batch_size
        starts = range(0, len(photos), size)
        batches = [photos[start : start + size] for start in starts]
        features = defaultdict(list)
        problems: Problems = {}
        with progress("Reading", len(photos) * len(self.extractors), "img") as bar:
            for number, extractor in enumerate(self.extractors, 1):
                with closing(extractor.run(batches)) as results:
                    for start, batch, extracted in zip(starts, batches, results, strict=True):
                        for layer, values in extracted.features.items():
                            name = self._cache_name(layer, number)
                            if name in layers:
                                features[name].append(values)
                        for place, reason in extracted.problems.items():
                            problems[start + place] = reason
                        bar.update(len(batch))
        return features, problems


def _report_unreadable(names: Sequence[str], problems: Problems, skip_unreadable: bool) -> None:
    if not names:
        raise PairspaceError("No photo was given.")
    if not problems:
        return
    lines = [f"{names[place]}: {reason}" for place, reason in problems.items()]
    listing = "These cannot be read:\n  " + some(lines, 50, "\n  ")
    if len(problems) == len(names):
        raise PairspaceError(f"{listing}\nCheck the paths.")
    if not skip_unreadable:
        raise PairspaceError(f"{listing}\nMend them, or pass --skip-unreadable to leave them out.")
    log.warning(listing)


def list_photos(photos: Photos) -> tuple[list[str], list[Photo]]:
    """Return a name for each photo, which is its path or else its place, and each as a path or a PIL image."""
    listed: list[Photo] = []
    for item in _flatten(photos):
        if not isinstance(item, str | os.PathLike):
            try:
                listed.append(_to_image(item))
            except UnreadablePhoto as error:
                raise PairspaceError(f"image {len(listed)} cannot be read: {error}.") from error
        elif Path(item).is_dir():
            listed += [Path(item, name) for name in find_photos(Path(item))]
        else:
            listed.append(Path(item))
    names = [str(photo) if isinstance(photo, Path) else f"image {place}" for place, photo in enumerate(listed)]
    return names, listed


def _flatten(photos: Any) -> Iterator[Any]:
    """Yield the single items of nested collections. An array of paths, or one of four dimensions, holds several."""
    holds_paths = isinstance(photos, np.ndarray) and photos.dtype.kind in "OUT"
    if isinstance(photos, np.ndarray | Tensor) and not holds_paths:
        if photos.ndim == 4:
            yield from photos
        else:
            yield photos
    elif isinstance(photos, Iterable) and not isinstance(photos, str | bytes | bytearray | memoryview | io.IOBase):
        for item in photos:
            yield from _flatten(item)
    else:
        yield photos


def _to_image(item: Any) -> Image.Image:
    if isinstance(item, Image.Image):
        return item
    if isinstance(item, bytes | bytearray | memoryview):
        return _from_bytes(bytes(item))
    if isinstance(item, Tensor):
        if item.is_floating_point():
            item = item.float()  # NumPy has no bfloat16
        return _from_array(item.numpy(force=True), channels_first=True)
    if isinstance(item, np.ndarray):
        return _from_array(item, channels_first=False)
    raise UnreadablePhoto(f"it is of type {type(item).__name__}. Give a path, a PIL image, an array or bytes")


def _from_bytes(content: bytes) -> Image.Image:
    if not content:
        raise UnreadablePhoto("it has no bytes")
    kind = photo_format(Path(), content[:64])
    if kind == "HEIF":
        import_extra("pillow_heif", "heic", "Reading HEIC").register_heif_opener()
    try:
        return Image.open(io.BytesIO(content), formats=[kind])
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files
        raise unreadable(Path(), error) from error


def _from_array(values: np.ndarray, channels_first: bool) -> Image.Image:
    """Read pixel values as an image. `channels_first` decides only where the shape could be read both ways."""
    shape = values.shape
    if values.ndim == 3 and shape[0] in _CHANNELS and (channels_first or shape[2] not in _CHANNELS):
        values = values.transpose(1, 2, 0)
    has_channels = values.ndim == 3 and values.shape[2] in _CHANNELS
    if not values.size or not (values.ndim == 2 or has_channels):
        raise UnreadablePhoto(f"its shape is {shape}. Give height × width, with 1, 3 or 4 channels first or last")
    white = 1 if values.dtype.kind == "f" else 255
    if values.dtype.kind not in "fiu" or not 0 <= values.min() <= values.max() <= white:
        raise UnreadablePhoto("its values are neither integers from 0 to 255 nor floats from 0 to 1. Do not normalise")
    pixels = (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)
    if has_channels and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    return Image.fromarray(pixels)
