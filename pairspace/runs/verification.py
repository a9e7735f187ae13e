"""Reading every byte of a cache, a run or a sweep, to name what is damaged."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from pairspace.errors import PairspaceError
from pairspace.features import claims_folder, open_cache
from pairspace.features.cache import is_cache
from pairspace.features.layers import chunk_rows
from pairspace.runs.record import MANIFEST, OWN_CACHE, SWEEP_MANIFEST, WEIGHTS, RunFolder
from pairspace.runs.sweep import SWEEP_VERSION, Sweep, ablation_masks, read_ablation
from pairspace.runtime.progress import progress
from pairspace.storage.files import PathLike, read_manifest


def verify(path: PathLike) -> list[str]:
    """Each thing that is wrong, with its remedy: nothing for a whole and finished cache, run or sweep."""
    if is_cache(path):
        return _problems_of(_cache, path)
    folder = Path(path)
    if (folder / SWEEP_MANIFEST).exists() or any(folder.glob(f"runs/*/{MANIFEST}")):
        return _problems_of(_sweep, folder)
    if any((folder / name).exists() for name in (MANIFEST, WEIGHTS)):
        return _problems_of(_run, folder)
    if any((folder / name).exists() for name in (claims_folder.MANIFEST, claims_folder.PHOTOS)):
        return _problems_of(_claims, folder)
    raise PairspaceError(f"{path} is no cache, run or sweep. Check the path.")


def _problems_of(check: Callable[..., object], subject: object) -> list[str]:
    """What a check lists, or the error that it raises."""
    try:
        found = check(subject)
    except PairspaceError as error:
        return [str(error)]
    return found if isinstance(found, list) else []


def _cache(path: PathLike) -> list[str]:
    cache = open_cache(path)
    lost = []
    with progress("Verifying", len(cache.dataset), "img") as bar:
        for rows in chunk_rows(len(cache.dataset)):
            for layer, layout in cache.layouts.items():
                for chunk in layout.chunks(rows):
                    if not np.isfinite(cache.salvage(layer, chunk)).all():
                        lost.append(cache.chunk_file(layer, chunk[0] // layout.chunk_rows))
            bar.update(len(rows))
    remedy = "The command that made the cache repairs it."
    return [f"{cache.path}/{name} is missing, cut or corrupt. {remedy}" for name in lost]


def _run(folder: Path) -> list[str]:
    run = RunFolder(folder)
    if run.status == "training":
        run.require_finished()
    problems = [problem for name in run.record.checksums for problem in _problems_of(run.tensors, name)]
    if run.record.has_own_cache and run.status == "finished":
        problems += _problems_of(_own_cache, run)
    return problems


def _own_cache(run: RunFolder) -> list[str]:
    path = run.file(OWN_CACHE)
    if not path.exists():
        return [f"{path} is missing. The command that made the run makes it again."]
    if open_cache(path).identity != run.record.cache.identity:
        return [f"{path} is not the cache that the run was made from. Delete it, and repeat the run's command."]
    return _cache(path)


def _sweep(folder: Path) -> list[str]:
    names = read_manifest(folder / SWEEP_MANIFEST, "sweep", SWEEP_VERSION)["runs"]
    problems = [problem for name in names for problem in _problems_of(_run, folder / "runs" / name)]
    if not problems and read_ablation(folder).get("kind") == "masking":
        ablation_masks(Sweep(folder))
    return problems


def _claims(folder: Path) -> list[str]:
    parts = (folder / claims_folder.PHOTOS, folder / claims_folder.WORDS)
    problems = [problem for part in parts for problem in _problems_of(_cache, part)]
    return problems or _problems_of(claims_folder.open_parts, folder)
