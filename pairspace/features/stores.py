"""What zarr opens for a cache's folder or URL."""

from pathlib import Path
from typing import Any

import fsspec
from zarr.buffer import cpu
from zarr.storage import MemoryStore


def zarr_store(place: Path | str) -> Any:
    """A chained URL is read one file at a time: fsspec's caches fail under zarr's event loop, and tar under threads."""
    if isinstance(place, Path):
        return place.absolute()  # zarr miscounts the chunks of a folder whose whole path is "c"
    return MemoryStore(_Files(place), read_only=True) if "::" in place else place


class _Files(dict[str, Any]):
    """Holds nothing, and reads each file that it is asked for."""

    def __init__(self, url: str) -> None:
        self.files = fsspec.get_mapper(url)

    def __missing__(self, name: str) -> Any:
        return cpu.Buffer.from_bytes(self.files[name])
