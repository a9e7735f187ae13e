"""The file of a fine-tuned backbone: it names the photos that it learnt from, and runs that need it keep it."""

import base64
import zlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import load, save

from pairspace.backbones.weights import weights_hash
from pairspace.data.leaks import PhotoIndex
from pairspace.errors import PairspaceError
from pairspace.features import FeatureSpec
from pairspace.runs.record import CacheReference, kept_backbone_name
from pairspace.storage.files import FINE_TUNED_FILE, PathLike, link_or_copy
from pairspace.storage.tensors import load_tensors, stated_checksum


class StoredBackbone(NamedTuple):
    path: Path
    weights_sha256: str
    photos: PhotoIndex | None  # None in a file of a release that did not record them


def photos_note(photos: PhotoIndex) -> str:
    """An index as text for a backbone's file, where further tensors would stop other programs from loading it."""
    return base64.b64encode(zlib.compress(save(photos.arrays()))).decode()


def is_tuned(source: FeatureSpec) -> bool:
    """Whether the backbone of these features has learnt from a user's photos."""
    return bool(source.weights_file) and source.backbone.endswith(", fine-tuned")


def find_backbone(source: FeatureSpec, cache: PathLike, *more: Path) -> StoredBackbone | None:
    """Our file with a source's weights: where it was, in the run that its cache lies in, or at one of `more`."""
    in_run = [Path(cache).parent / name for name in (FINE_TUNED_FILE, kept_backbone_name(source))]
    for path in (Path(str(source.weights_file)), *in_run, *more):
        checksum = stated_checksum(path)
        stored = _read(path.absolute(), checksum) if checksum else None
        if stored and stored.weights_sha256 == source.weights_sha256:
            return stored
    return None


def keep_backbones(cache: CacheReference, folder: Path, workplace: Path) -> dict[str, str]:
    """Give the run in `folder` the backbones of its cache that another run holds, which may be replaced or deleted.

    They are put in `workplace`. The result has their checksums by name.
    """
    checksums = {}
    for source in cache.spec.sources:
        name = kept_backbone_name(source)
        is_of_a_run = is_tuned(source) or Path(source.weights_file or "").name == FINE_TUNED_FILE
        if is_of_a_run and (stored := find_backbone(source, cache.path, folder / name)):
            link_or_copy(stored.path, workplace / name)
            checksums[name] = str(stated_checksum(workplace / name))
    return checksums


@lru_cache(maxsize=4)  # every run of a sweep asks
def _read(path: Path, checksum: str) -> StoredBackbone | None:
    try:
        weights, notes = load_tensors(path, "", checksum)
    except PairspaceError:
        return None
    photos = None
    if "photos" in notes:
        photos = PhotoIndex.from_arrays(load(zlib.decompress(base64.b64decode(notes["photos"]))))
    return StoredBackbone(path, weights_hash(weights), photos)
