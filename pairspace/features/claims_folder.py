"""The layout of a cache of claims: a record, a cache of regions and a cache of words."""

from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError
from pairspace.features.cache import Cache, open_cache
from pairspace.storage.files import read_manifest, write_manifest

FORMAT_VERSION = 1
MANIFEST = "claims.json"
PHOTOS = "photos.zarr"
WORDS = "words.zarr"


def open_parts(folder: Path) -> tuple[dict[str, Any], Cache, Cache]:
    """Open the record, the photos and the words, and check that they belong together."""
    record = read_manifest(folder / MANIFEST, "claims", FORMAT_VERSION)
    if not record:
        raise PairspaceError(f"{folder} is unfinished. Run the same `pairspace entail extract` command to resume it.")
    photos = open_cache(folder / PHOTOS)
    words = open_cache(folder / WORDS)
    if record["parts"] != [photos.identity, words.identity]:
        raise PairspaceError(f"The parts of {folder} do not belong together. Run `pairspace entail extract` again.")
    return record, photos, words


def write_record(folder: Path, record: dict[str, Any]) -> None:
    """Write the record. An empty one marks the folder as ours, and as unfinished."""
    write_manifest(folder / MANIFEST, "claims", FORMAT_VERSION, record)
