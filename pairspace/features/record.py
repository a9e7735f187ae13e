"""The JSON record at the root of a cache, in a folder or at a URL. docs/formats.md describes it."""

import hashlib
import json
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import fsspec

from pairspace import __version__
from pairspace.data.dataset import Dataset
from pairspace.errors import PairspaceError, first_line
from pairspace.features.layers import Layout
from pairspace.features.spec import FeatureSpec
from pairspace.runtime.extras import how_to_install
from pairspace.storage.files import PathLike, check_format, is_sealed, is_url, sealed, write_text

FORMAT_VERSION = 2
MARKER = "zarr.json"
COLUMNS = ("image", "sha256", "state", "object", "split", "state_name", "object_name", "split_name", "pairs")
GROUPS = "group"  # a further column, where the record has its hash under "groups"
IDENTITY = "pairspace_identity"  # each layer repeats it, so that rows outlive the loss of the record


class DamagedCache(PairspaceError):
    """A cache of ours whose labels or metadata cannot be trusted."""

    def __init__(self, cache: PathLike, problem: str) -> None:
        super().__init__(
            f"The cache {cache} is damaged: {problem}. "
            "Repeat the `pairspace extract`, `fit` or `finetune` command that made it, which repairs only that."
        )
        self.problem = problem


def cache_identity(dataset: Dataset, fingerprints: Sequence[str], description: dict[str, Any]) -> str:
    """Hash all that decides a cache's contents: the labels, the image files and a description of the features."""
    contents = json.dumps([dataset.digest(), list(fingerprints), description], sort_keys=True)
    return hashlib.sha256(contents.encode()).hexdigest()


def groups_hash(groups: Sequence[str] | None) -> str | None:
    """Hash the photos' groups. They stand apart from a cache's identity, so that naming them later keeps its runs."""
    if not groups:
        return None
    return hashlib.sha256(json.dumps(list(groups)).encode()).hexdigest()


def new_record(dataset: Dataset, spec: FeatureSpec, layouts: Mapping[str, Layout], identity: str) -> dict[str, Any]:
    """Build the record of a cache that has no features yet."""
    return {
        "format": "pairspace-cache",
        "format_version": FORMAT_VERSION,
        "layers": [(layer, layout.width) for layer, layout in layouts.items()],
        "layouts": {layer: layout._asdict() for layer, layout in layouts.items()},
        "written_by": __version__,
        "complete": False,
        "identity": identity,
        "extraction": spec.as_json(),
        "image_root": str(dataset.root),
        "skipped": {},
        "groups": groups_hash(dataset.groups),
    }


def recorded_columns(record: Mapping[str, Any]) -> tuple[str, ...]:
    return (*COLUMNS, GROUPS) if record.get("groups") else COLUMNS


def recorded_layouts(record: Mapping[str, Any]) -> dict[str, Layout]:
    return {
        layer: Layout(tuple(entry["shape"]), entry["dtype"], entry["chunk_rows"])
        for layer, entry in record["layouts"].items()
    }


def store_record(folder: Path, record: dict[str, Any]) -> dict[str, Any]:
    """Write the record as the attributes of a Zarr group, and return it with its checksum."""
    record = sealed(record)
    group = {"zarr_format": 3, "node_type": "group", "attributes": record}
    write_text(folder / MARKER, json.dumps(group, indent=1))
    return record


def read_record(cache: PathLike) -> dict[str, Any]:
    """Read the record as it is stored, and check its format and its checksum."""
    content = _download(str(cache)) if is_url(cache) else _read(Path(cache, MARKER))
    record = _attributes(content)
    if record.get("format") != "pairspace-cache":
        if not is_url(cache) and layer_identities(Path(cache)):
            raise DamagedCache(cache, f"{MARKER} is missing or unreadable")
        absent = content is None and not Path(cache).exists()
        problem = "does not exist" if absent else "is not a pairspace cache"
        raise PairspaceError(f"{cache} {problem}. Make one with `pairspace extract DATASET --out CACHE`.")
    check_format(record, "cache", FORMAT_VERSION, f"{cache}/{MARKER}")
    if not is_sealed(record):
        raise DamagedCache(cache, f"{MARKER} fails its checksum")
    return record


def layer_identities(folder: Path) -> dict[str, str]:
    """Map each array in a folder that says that it is a cache's layer to the identity of that cache."""
    identities = {}
    for path in folder.glob(f"*/{MARKER}"):
        attributes = _attributes(path.read_bytes())
        if IDENTITY in attributes:
            identities[path.parent.name] = attributes[IDENTITY]
    return identities


def claimed_identities(folder: Path) -> set[str]:
    """Collect the identities that a damaged cache's layers and record still state."""
    claimed = set(layer_identities(folder).values())
    with suppress(OSError, KeyError, TypeError):
        claimed.add(_attributes((folder / MARKER).read_bytes())["identity"])
    return claimed


def unreachable(place: PathLike, error: Exception) -> PairspaceError:
    return PairspaceError(f"{place} cannot be read: {first_line(error)}. Check the connection and your permissions.")


def _attributes(metadata: bytes | None) -> dict[str, Any]:
    """Parse the attributes of a Zarr group or array. Metadata that is absent or damaged has none."""
    try:
        attributes = json.loads(metadata or b"")["attributes"]
    except (ValueError, KeyError, TypeError):
        return {}
    return attributes if isinstance(attributes, dict) else {}


def _read(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def _download(url: str) -> bytes | None:
    """Fetch the record. Its name cannot be added to a chained URL, whose path comes first: zip://PATH::ARCHIVE."""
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
