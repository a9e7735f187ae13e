"""Reading a file that may be compressed."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from pairspace.errors import PairspaceError
from pairspace.runtime.progress import progress
from pairspace.storage.inputs import reading, require_plausible, zip_members


def unpacked(path: Path) -> Iterator[bytes]:
    """Yield the content of a plain file, or of one under gzip, bzip2, xz, Zstandard or zip, a megabyte at a time."""
    with reading(path, "is cut short or damaged"), path.open("rb") as packed:
        members = zip_members(path)
        if len(members) > 1:
            raise PairspaceError(f"{path} is a zip archive, and not of one file. Unpack it, and give one.")
        nameless = open(packed.fileno(), "rb", closefd=False)  # noqa: SIM115 (a browser's unpacked .gz keeps its name)
        file = zipfile.Path(packed, min(members)).open("rb") if members else xopen(nameless, "rb", threads=0)
        with file, progress(f"Reading {path.name}", path.stat().st_size, "B") as bar:
            while block := file.read(1 << 20):
                require_plausible(path, file.tell())
                bar.update(packed.tell() - bar.n)
                yield block
