"""New photos through the very backbones and preprocessing that made a cache.

They may be files, folders, tables of files, PIL images, arrays, tensors or encoded bytes.
"""

import io
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from torch import Tensor

from pairspace.data.images import UnreadablePhoto, photo_format, unreadable
from pairspace.data.paths import find_photos, locate_photos, photo_root
from pairspace.data.readers import PHOTO_COLUMNS
from pairspace.data.tables import read_table
from pairspace.errors import PairspaceError, some
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Photo, Problems
from pairspace.features import FeatureSpec
from pairspace.features.layers import part_name
from pairspace.runtime.extras import import_extra
from pairspace.runtime.hardware import choose_device, inference_precision
from pairspace.runtime.progress import progress
from pairspace.shapes import joinable
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)

GivenPhoto = PathLike | Image.Image | np.ndarray | Tensor | bytes
Photos = GivenPhoto | Iterable[GivenPhoto]

Answer = TypeVar("Answer")

_CHANNELS = (1, 3, 4)
_TABLE_ENDING = re.compile(r"(?i)\.(csv|tsv|txt|xlsx?|jsonl?|ndjson|parquet|feather|arrow)(\.(gz|bz2|xz|zip))?$")


class Unread(NamedTuple):
    """A photo that cannot be read, which stands among the answers for the others."""

    image: str
    reason: str


class UnreadPhotos(PairspaceError):
    """Some photos cannot be read. `results` has, in order, an `Unread` for each and an answer for each other photo."""

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = results


class PhotoEncoder:
    """Gives new photos the features that a spec describes, with one extractor for each of its sources.

    `weights` is where a backbone's file lies now, if that has moved. An extractor computes in the recorded precision
    if that is this device's own, and else in float32. Given `layers`, no backbone is loaded that has none of them.
    """

    def __init__(
        self, spec: FeatureSpec, weights: PathLike | None = None, device: str = "auto", layers: Sequence[str] = ()
    ) -> None:
        self.spec = spec
        self.extractors: dict[int, Extractor] = {}  # by the number of the source
        native = inference_precision("auto", choose_device(device))
        for number, source in spec.sources_of(layers).items():
            file = weights if source.weights_file or not spec.parts else None
            precision = native if source.precision == native else "float32"
            self.extractors[number] = Extractor(replace(source, views=0), device, precision, weights=file, widens=True)

    def __call__(
        self, photos: Photos, layers: Sequence[str], skip_unreadable: bool = False
    ) -> tuple[list[str], np.ndarray]:
        """Return the photos' names, and [photos, ..., channels] float32: the layers side by side, rounded as stored."""
        names, features, unread = self._read(photos, layers)
        _report_unreadable(unread, names, skip_unreadable)
        return names, features

    def answer(
        self,
        photos: Photos,
        layers: Sequence[str],
        answers_for: Callable[[list[str], np.ndarray], list[Answer]],
        skip_unreadable: bool = False,
    ) -> list[Answer]:
        """Return an answer for each photo, from names and features. An unreadable photo costs the others nothing."""
        names, features, unread = self._read(photos, layers)
        answers = answers_for(names, features) if names else []
        _report_unreadable(unread, answers, skip_unreadable)
        return answers

    def _read(self, photos: Photos, layers: Sequence[str]) -> tuple[list[str], np.ndarray, dict[int, Unread]]:
        """Return the names and the features of the readable photos, and the others by their places."""
        listed, bad_tables = list_photos(photos)
        if not listed:
            raise PairspaceError("No photo was given.")
        names = [str(photo) if isinstance(photo, Path) else f"image {place}" for place, photo in enumerate(listed)]
        features, problems = self._extract(listed, layers)
        problems |= bad_tables
        unread = {place: Unread(names[place], problems[place]) for place in sorted(problems)}
        kept = [place for place in range(len(listed)) if place not in unread]
        columns = joinable([np.concatenate(features[layer])[kept] for layer in layers])
        return [names[place] for place in kept], np.concatenate(columns, axis=-1, dtype=np.float32), unread

    def cache_name(self, layer: str, source: int) -> str:
        """What a cache of this spec calls a layer of one of its sources."""
        return part_name(layer, source) if self.spec.parts else layer

    def _extract(self, photos: list[Photo], layers: Sequence[str]) -> tuple[dict[str, list[np.ndarray]], Problems]:
        """Return each wanted layer's batches of features, and the unreadable photos."""
        size = min(extractor.batch_size for extractor in self.extractors.values())
        starts = range(0, len(photos), size)
        batches = [photos[start : start + size] for start in starts]
        features = defaultdict(list)
        problems: Problems = {}
        with progress("Reading", len(photos) * len(self.extractors), "img") as bar:
            for number, extractor in self.extractors.items():
                with closing(extractor.run(batches)) as results:
                    for start, batch, extracted in zip(starts, batches, results, strict=True):
                        for layer, values in extracted.features.items():
                            name = self.cache_name(layer, number)
                            if name in layers:
                                features[name].append(values)
                        for place, reason in extracted.problems.items():
                            problems[start + place] = reason
                        bar.update(len(batch))
        return features, problems


def _report_unreadable(unread: dict[int, Unread], answers: Sequence[Any], skip_unreadable: bool) -> None:
    """Raise for the unreadable photos, with the `answers` for the others, unless those may stand alone."""
    if not unread:
        return
    listing = "These cannot be read:\n  " + some(
        (f"{image}: {reason}" for image, reason in unread.values()), 50, "\n  "
    )
    if skip_unreadable and answers:
        log.warning(listing)
        return
    results = list(answers)
    for place, photo in unread.items():
        results.insert(place, photo)
    remedy = "Mend them, or pass --skip-unreadable to leave them out." if answers else "Check the paths."
    raise UnreadPhotos(f"{listing}\n{remedy}", results)


def list_photos(photos: Photos) -> tuple[list[Photo], Problems]:
    """Return each photo as a path or a PIL image. A table that names no photos keeps its place, with the reason."""
    listed: list[Photo] = []
    bad_tables: Problems = {}
    for item in _flatten(photos):
        if not isinstance(item, str | os.PathLike):
            try:
                listed.append(_to_image(item))
            except UnreadablePhoto as error:
                raise PairspaceError(f"image {len(listed)} cannot be read: {error}.") from error
            continue
        path = Path(item)
        if path.is_dir():
            listed += [path / name for name in find_photos(path)]
        elif path.is_file() and _TABLE_ENDING.search(path.name):
            try:
                listed += _photos_in_table(path)
            except PairspaceError as error:
                bad_tables[len(listed)] = f"not a table of photos: {error}"
                listed.append(path)
        else:
            listed.append(path)
    return listed, bad_tables


def _photos_in_table(table: Path) -> list[Path]:
    """The photo of each row. No other column is read, so the table needs no labels."""
    rows = read_table(table, {"image": PHOTO_COLUMNS["image"]}, ["image"], "Head the column of photos `image`.")
    images = [image for image in rows["image"] if image]
    if not images:
        raise PairspaceError(f"{table} has no rows under its header. Add a row for each photo.")
    root = photo_root(table, images)
    return [root / image for image in locate_photos(root, images)]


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
