"""What every run folder has, whatever it was trained for: a manifest, and files of tensors with their checksums."""

import functools
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from pairspace import __version__
from pairspace.compat.settings import RELEASED_SETTINGS
from pairspace.errors import PairspaceError
from pairspace.storage.files import PathLike, is_url, read_manifest, relative_path, write_manifest
from pairspace.storage.tensors import load_tensors, save_tensors

FORMAT_VERSION = 2
MANIFEST, SWEEP_MANIFEST = "run.json", "sweep.json"
WEIGHTS = "weights.safetensors"
PAIRS = "pairs.safetensors"
PHOTOS = "photos.safetensors"
CALIBRATION = "calibration.safetensors"
ANSWERS = "answers.safetensors"  # of a fitted run: what cross-validation said of each photo
CHECKPOINT = "checkpoint.safetensors"
HISTORY = "history.jsonl"  # like the checkpoint, only while it is training
TENSORBOARD, EVENTS_SUFFIX = "tensorboard", ".pairspace"
PROBE = "probe.safetensors"  # of a run on claims: a word and its vector, by which to know the text encoder again
OWN_CACHE = "cache"  # of a fine-tuned run, or of one that was fitted to photos
_COMMANDS = {"pairs": "evaluate and predict", "entail": "entail evaluate and entail predict"}


class Origin(NamedTuple):
    """What a run records of its cache."""

    path: Path | str
    identity: str
    extraction: dict[str, Any]


class RunFolder:
    """As it stood when it was opened. `status` is training, finished or failed."""

    def __init__(self, path: PathLike, task: str | None = None) -> None:
        manifest = Path(path) if Path(path).is_file() else Path(path, MANIFEST)
        self.path = manifest.parent
        if not manifest.exists() and (self.path / SWEEP_MANIFEST).exists():
            raise PairspaceError(
                f"{path} is a sweep, and not one run. Give one of the folders in {self.path / 'runs'}, "
                f"or score its best setting with `pairspace report {path}`."
            )
        self.record = read_manifest(manifest, "run", FORMAT_VERSION)
        self.status: str = self.record["status"]
        if task not in (None, own := self.record["task"]):
            raise PairspaceError(f"{path} is a run of another kind, for the commands {_COMMANDS.get(own, own)}.")

    @property
    def has_own_cache(self) -> bool:
        return bool(self.record.get("finetuned") or self.record.get("fit", {}).get("own_cache"))

    def require_finished(self) -> None:
        if self.status == "failed":
            raise PairspaceError(
                f"The run {self.path} failed: {self.record['failure']}. Train it again with a lower --lr."
            )
        if self.status != "finished":
            halved = " If --halving stopped it, leave that out." * (self.path / "../../sweep.json").exists()
            raise PairspaceError(
                f"The run {self.path} is unfinished. Repeat the command that began it, to resume.{halved}"
            )

    def tensors(self, name: str) -> dict[str, Tensor]:
        """The contents of one of the files in `record["checksums"]`."""
        remedy = "Restore it, or delete the run's folder and repeat the command that made it."
        return load_tensors(self.path / name, remedy, self.record["checksums"][name])[0]


def write_run(folder: Path, record: Mapping[str, Any], files: Mapping[str, Mapping[str, Tensor]] | None = None) -> None:
    """The manifest is written last. It has the lowest format that holds the run."""
    checksums = {name: save_tensors(folder / name, tensors) for name, tensors in (files or {}).items()}
    whole = {**record, "versions": _versions(), "checksums": checksums | record.get("checksums", {})}
    newer = record["task"] == "pairs" and _needs_format_2(record, files or {})
    write_manifest(folder / MANIFEST, "run", 2 if newer else 1, whole)


@functools.cache  # reading them takes 5 ms, which a sweep of small heads would notice
def _versions() -> dict[str, str]:
    libraries = {name: metadata.version(name) for name in ("torch", "numpy", "numba", "zarr")}
    return {"pairspace": __version__, "python": platform.python_version(), **libraries}


def _needs_format_2(record: Mapping[str, Any], files: Mapping[str, Mapping[str, Tensor]]) -> bool:
    """Whether the first release would misread the run."""
    extraction = record["cache"]["extraction"]
    return bool(
        record["settings"].keys() - set(RELEASED_SETTINGS)
        or record.keys() & {"positions", "fit", "kept"}
        or (record["settings"]["head"], record["settings"].get("train_world")) == ("cge", "closed")
        or "standardise.gain" in files.get(WEIGHTS, ())
        or any({"dtype", "revision"} & part.keys() for part in extraction.get("parts", [extraction]))
    )


def cache_record(cache: Any, folder: Path) -> dict[str, Any]:
    """Of anything with a `path`, an `identity` and an `extraction`."""
    path = None if is_url(cache.path) else Path(cache.path).resolve()
    return {
        "identity": cache.identity,
        "path": str(path or cache.path),
        "relative_path": relative_path(path, folder) if path else None,
        "extraction": cache.extraction,
    }


def find_cache(run: RunFolder) -> PathLike:
    """Where it was beside the run, in case both have moved; else where it was."""
    if is_url(run.record["cache"]["path"]):
        return run.record["cache"]["path"]
    places = [(run.path / run.record["cache"][key]).resolve() for key in ("relative_path", "path")]
    for place in places:
        if place.is_dir():
            return place
    raise PairspaceError(f"The cache of {run.path} is no longer at {places[1]}. Say where with --cache.")
