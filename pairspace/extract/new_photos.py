"""New photos through the very backbone and preprocessing that made a cache."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.backbones.hub_loading import load_recorded
from pairspace.backbones.hub_models import is_hub_model
from pairspace.backbones.loading import Backbone, load_backbone, load_bare_resnet
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import PairspaceError, some
from pairspace.extract.extractor import Extractor
from pairspace.extract.given_photos import Photos, list_photos
from pairspace.features.layers import joined_shape, part_name
from pairspace.runtime.hardware import choose_device, inference_precision
from pairspace.runtime.progress import progress
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)


def recorded_backbone(extraction: Mapping[str, Any], weights: PathLike | None = None) -> Backbone:
    """`weights` is where the backbone's file lies now, if it came from one and that has moved."""
    if "parts" in extraction:
        raise PairspaceError(f"These features join several backbones ({extraction['backbone']}). Use a cache of one.")
    if "weights_sha256" not in extraction:
        raise PairspaceError(
            f"These features were made elsewhere ({extraction['backbone']}), so new photos cannot be given "
            "matching ones. Use a cache from `pairspace extract`."
        )
    file = weights or extraction.get("weights_file")
    if file and not Path(file).is_file():
        raise PairspaceError(f"The backbone's weights are not at {file}. Say where they are with --weights.")
    backbone = load_recorded(partial(load_backbone, weights=file), extraction["architecture"], extraction.get("commit"))
    if extraction["weights_sha256"] not in backbone.hashes():
        raise PairspaceError(
            f"{file or backbone.name} does not have the weights that made these features. "
            "Pass the original file with --weights."
        )
    name = backbone.name if file else extraction["backbone"]
    return replace(backbone, name=name, recorded_hash=extraction["weights_sha256"])


def same_weights(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two records are of the same weights, which two versions of a library may have named differently."""
    if first.get("weights_sha256") == second.get("weights_sha256"):
        return True
    with suppress(PairspaceError):
        if first["backbone"] == second["backbone"] and is_hub_model(second.get("architecture", "")):
            return first.get("weights_sha256", "") in recorded_backbone(second).hashes()
    return False


def recorded_extractors(extraction: Mapping[str, Any], weights: PathLike | None, device: str) -> list[Extractor]:
    """One for each part of a joined cache. In the recorded precision if that is this device's own, else in float32."""
    extractors, native = [], inference_precision("auto", choose_device(device))
    for part in extraction.get("parts", [extraction]):
        file = weights if "weights_file" in part or part is extraction else None
        precision = native if native == part.get("precision") else "float32"
        extractors.append(recorded_extractor(part, file, device, precision))
    return extractors


def recorded_extractor(
    extraction: Mapping[str, Any],
    weights: PathLike | None,
    device: str,
    precision: str,
    views: int = 0,
    widens: bool = True,
) -> Extractor:
    backbone = _bare_backbone(extraction, weights) or recorded_backbone(extraction, weights)
    preprocessing, dtype = Preprocessing(**extraction["preprocessing"]), extraction.get("dtype", "float32")
    extractor = Extractor(backbone, preprocessing, device, precision, extraction["layers"], views, (), dtype, widens)
    return extractor.continuing(extraction)


def _bare_backbone(extraction: Mapping[str, Any], weights: PathLike | None) -> Backbone | None:
    file = weights or extraction.get("weights_file")
    backbone = load_bare_resnet(extraction["backbone"], extraction.get("architecture", ""), file)
    return backbone if backbone and backbone.weights_hash() == extraction.get("weights_sha256") else None


def embed(
    extractors: Sequence[Extractor], photos: Photos, layers: Sequence[str], skip_unreadable: bool
) -> tuple[list[str], np.ndarray]:
    """Names and [photos, ..., channels] float32 features of the photos, rounded as stored."""

    def named(layer: str, part: int) -> str:
        return part_name(layer, part) if len(extractors) > 1 else layer

    shapes = {named(name, part): row for part, each in enumerate(extractors, 1) for name, row in each.shapes.items()}
    joined_shape(shapes, layers)
    names, listed = list_photos(photos)

    size, parts = extractors[0].batch_size, defaultdict(list)
    problems: dict[int, str] = {}
    starts = range(0, len(listed), size)
    with progress("Reading", len(listed) * len(extractors), "img") as bar:
        for number, extractor in enumerate(extractors, 1):
            with closing(extractor.run([listed[start : start + size] for start in starts])) as results:
                for start, (features, unreadable) in zip(starts, results, strict=True):
                    for layer, values in features.items():
                        if named(layer, number) in layers:
                            parts[named(layer, number)].append(values)
                    problems |= {start + place: reason for place, reason in unreadable.items()}
                    bar.update(len(values))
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
    joined = np.concatenate([np.concatenate(parts[layer])[kept] for layer in layers], axis=-1, dtype=np.float32)
    return [names[place] for place in kept], joined
