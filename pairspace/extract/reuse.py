"""New photos through the very backbone and preprocessing that made a cache."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pairspace.data.folders import find_photos
from pairspace.errors import PairspaceError, some
from pairspace.extract.backbone import Backbone, load_backbone
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Photo, Preprocessing
from pairspace.features import Cache, open_cache
from pairspace.files import PathLike
from pairspace.hardware import choose_device, inference_precision
from pairspace.nearest import Index
from pairspace.progress import progress

log = logging.getLogger(__name__)

Photos = PathLike | Image.Image | Iterable[PathLike | Image.Image]


class Neighbour(NamedTuple):
    neighbor: str  # its path
    state: str | None
    object: str | None
    cosine: float


def recorded_backbone(extraction: Mapping[str, Any], weights: PathLike | None = None) -> Backbone:
    """`weights` is where the backbone's file lies now, if it came from one and that has moved."""
    if "weights_sha256" not in extraction:
        raise PairspaceError(
            f"These features were made elsewhere ({extraction['backbone']}), so new photos cannot be given "
            "matching ones. Use a cache from `pairspace extract`."
        )
    file = weights or extraction.get("weights_file")
    if file and not Path(file).is_file():
        raise PairspaceError(f"The backbone's weights are not at {file}. Say where they are with --weights.")
    backbone = load_backbone(extraction["architecture"], file)
    if backbone.weights_hash() != extraction["weights_sha256"]:
        raise PairspaceError(
            f"{file or backbone.name} does not have the weights that made these features. "
            "Pass the original file with --weights."
        )
    return backbone


def recorded_extractor(extraction: Mapping[str, Any], weights: PathLike | None, device: str) -> Extractor:
    """In the recorded precision if that is this device's own, and otherwise in float32."""
    backbone, native = recorded_backbone(extraction, weights), inference_precision("auto", choose_device(device))
    precision = native if native == extraction["precision"] else "float32"
    return Extractor(backbone, Preprocessing(**extraction["preprocessing"]), device, precision)


def embed(
    extractor: Extractor, photos: Photos, layers: Sequence[str], skip_unreadable: bool
) -> tuple[list[str], np.ndarray]:
    """Names and [photos, width] features, for files, folders and PIL images."""
    listed: list[Photo] = []
    for item in (
        [photos] if isinstance(photos, str | Path | Image.Image) or not isinstance(photos, Iterable) else photos
    ):
        if isinstance(item, Image.Image):
            listed.append(item)
        else:
            listed += [Path(item, name) for name in find_photos(Path(item))] if Path(item).is_dir() else [Path(item)]
    names = [str(photo) if isinstance(photo, Path) else f"image {place}" for place, photo in enumerate(listed)]

    starts, parts = range(0, len(listed), extractor.batch_size), []
    problems: dict[int, str] = {}
    batches = [listed[start : start + extractor.batch_size] for start in starts]
    with closing(extractor.run(batches)) as results, progress("Reading", len(listed), "img") as bar:
        for start, (features, unreadable) in zip(starts, results, strict=True):
            parts.append(np.concatenate([features[layer] for layer in layers], axis=1))
            problems |= {start + place: reason for place, reason in unreadable.items()}
            bar.update(len(parts[-1]))
    listing = "These cannot be read:\n  " + some(
        (f"{names[place]}: {why}" for place, why in problems.items()), 50, "\n  "
    )
    if len(problems) == len(listed):
        raise PairspaceError(f"{listing}\nCheck the paths." if problems else "No photo was given.")
    if problems and not skip_unreadable:
        raise PairspaceError(f"{listing}\nMend them, or pass --skip-unreadable to leave them out.")
    if problems:
        log.warning(listing)
    kept = [place for place in range(len(listed)) if place not in problems]
    return [names[place] for place in kept], np.concatenate(parts)[kept]


def neighbors(
    cache: PathLike | Cache,
    photos: Photos,
    topk: int = 5,
    *,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> list[tuple[str, list[Neighbour]]]:
    """Each photo's name, and the training photos nearest to it."""
    cache = open_cache(cache)
    dataset, rows = cache.dataset, cache.dataset.rows("train")
    index, extractor = Index(cache.features(rows=rows)), recorded_extractor(cache.extraction, weights, device)
    names, features = embed(extractor, photos, list(cache.widths)[-1:], skip_unreadable)
    states, objects = (
        (*labels, None) for labels in (dataset.vocabulary.states, dataset.vocabulary.objects)
    )  # UNKNOWN is −1

    def neighbour(row: int, cosine: float) -> Neighbour:
        return Neighbour(
            str(dataset.root / dataset.images[row]), states[dataset.states[row]], objects[dataset.objects[row]], cosine
        )

    cosines, nearest = index.search(features, topk)
    return [
        (name, [*map(neighbour, rows[own], close.tolist())])
        for name, own, close in zip(names, nearest, cosines, strict=True)
    ]
