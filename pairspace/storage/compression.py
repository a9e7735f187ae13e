"""Reading a file that may be compressed."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from pairspace.errors import PairspaceError
from pairspace.runtime.progress import progress
from pairspace.storage.inputs import ZIP, first_bytes, reading, require_plausible, zip_members


def unpacked(path: Path) -> Iterator[bytes]:
    """Yield the content of a plain file, or of one under gzip, bzip2, xz, Zstandard or zip, a megabyte at a time."""
    with reading(path, "is cut short or damaged"), path.open("rb") as packed:
        if first_bytes(path).startswith(ZIP):
            members = list(zip_members(path))
            if len(members) != 1:
                raise PairspaceError(f"{path} is a zip archive, and not of one file. Unpack it, and give one.")
            file = zipfile.ZipFile(packed).open(members[0])  # noqa: SIM115
        else:
            # Shown no name, xopen goes by the content. Browsers unpack a .gz and keep its name.
            file = xopen(open(packed.fileno(), "rb", closefd=False), "rb", threads=0)  # noqa: SIM115
        with file, progress(f"Reading {path.name}", path.stat().st_size, "B") as bar:
            while block := file.read(1 << 20):
                require_plausible(path, file.tell())
                bar.update(packed.tell() - bar.n)
                yield block
