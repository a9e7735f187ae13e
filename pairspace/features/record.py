"""The JSON record at the root of a cache, in a folder or at a URL."""

import json
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, first_line
from pairspace.features.layout import Layout
from pairspace.runtime.extras import how_to_install
from pairspace.storage.files import PathLike, check_format, is_sealed, is_url

FORMAT_VERSION = 2  # a cache of float32 vectors alone is still written as 1
MARKER = "zarr.json"
COLUMNS = ("image", "sha256", "state", "object", "split", "state_name", "object_name", "split_name", "pairs")
GROUPS = "group"  # a further column, where the record has its hash under "groups"
IDENTITY = "pairspace_identity"  # each layer repeats it, so that rows outlive the loss of the record


class DamagedCache(PairspaceError):
    """A cache of ours whose labels or metadata cannot be trusted."""

    def __init__(self, cache: PathLike, problem: str) -> None:
        super().__init__(
            f"The cache {cache} is damaged: {problem}. "
            "Run the same `pairspace extract` command again, which repairs only that."
        )
        self.problem = problem


def read_record(cache: PathLike) -> dict[str, Any]:
    content, record = _download(str(cache)) if is_url(cache) else _read(Path(cache, MARKER)), None
    with suppress(ValueError, KeyError, TypeError):
        record = json.loads(content or b"")["attributes"]
    if not isinstance(record, dict) or record.get("format") != "pairspace-cache":
        if not is_url(cache) and layer_identities(Path(cache)):
            raise DamagedCache(cache, f"{MARKER} is missing or unreadable")
        absent = content is None and not Path(cache).exists()
        raise PairspaceError(
            f"{cache} {'does not exist' if absent else 'is not a pairspace cache'}. "
            "Make one with `pairspace extract DATASET --out CACHE`."
        )
    check_format(record, "cache", FORMAT_VERSION, f"{cache}/{MARKER}")
    if not is_sealed(record):
        raise DamagedCache(cache, f"{MARKER} fails its checksum")
    return record


def layer_entries(layouts: Mapping[str, Layout]) -> dict[str, Any]:
    """What a record says of its layers, in the oldest format that can say it."""
    others = {name: each._asdict() | {"shape": list(each.shape)} for name, each in layouts.items() if not each.is_plain}
    entries = {"format_version": 1, "layers": [(name, layout.width) for name, layout in layouts.items()]}
    return entries | ({"format_version": 2, "layouts": others} if others else {})


def recorded_layouts(record: Mapping[str, Any]) -> dict[str, Layout]:
    return {name: Layout((width,)) for name, width in record["layers"]} | {
        name: Layout(tuple(entry["shape"]), entry["dtype"], entry["chunk_rows"])
        for name, entry in record.get("layouts", {}).items()
    }


def layer_identities(folder: Path) -> dict[str, str]:
    """For each array in a folder that says so, the cache that it is part of."""
    found = {}
    for path in folder.glob(f"*/{MARKER}"):
        with suppress(ValueError, KeyError, TypeError):
            found[path.parent.name] = json.loads(path.read_bytes())["attributes"][IDENTITY]
    return found


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _download(url: str) -> bytes | None:
    """The record's bytes. Its name cannot be added to a chained URL, whose path comes first: zip://PATH::ARCHIVE."""
    import fsspec

    try:
        system, path = fsspec.url_to_fs(url)
        return system.cat_file(posixpath.join(path, MARKER))
    except (FileNotFoundError, KeyError):  # older fsspec raises the second for a file that a zip lacks
        return None
    except ImportError as error:
        remedy = how_to_install("s3") if "s3://" in url else "Install that."
        raise PairspaceError(f"{url} needs a library that is not installed: {first_line(error)}. {remedy}") from error
    except Exception as error:  # each protocol's client has errors of its own
        raise unreachable(url, error) from error


def unreachable(place: PathLike, error: Exception) -> PairspaceError:
    return PairspaceError(f"{place} cannot be read: {first_line(error)}. Check the connection and your permissions.")
