"""One cache from one backbone or from several, with every row that another cache already holds borrowed from it."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from pairspace.data import Dataset
from pairspace.data.images import fingerprint_all
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.update import update_cache
from pairspace.features import Cache, FeatureSpec, join_caches, open_cache
from pairspace.features.folder import clear_cache_place, draft_path, hold_cache_folder
from pairspace.storage.files import home_folder

_UNLABELLED = "unlabelled"  # within the home folder


def extract_parts(dataset: Dataset, out: Path, extractors: Sequence[Extractor], skip_unreadable: bool) -> Cache:
    """Make `out` hold these extractors' features, in place of any others. The caches of `suggest` lend their rows."""
    lenders = _unlabelled_caches()

    def update(place: Path, extractor: Extractor) -> Cache:
        return update_cache(dataset, place, extractor, skip_unreadable=skip_unreadable, overwrite=True, lenders=lenders)

    if len(extractors) == 1:
        return update(out, extractors[0])
    with hold_cache_folder(out, overwrite=True) as folder:
        if folder.current and _is_up_to_date(folder.current, dataset, extractors):
            return Cache(out)
        lenders += folder.caches()
        # Each part is a draft of the cache, and so is resumed or cleared away as one.
        places = [draft_path(folder.path, _hash(extractor.spec)) for extractor in extractors]
    joined = join_caches(list(map(update, places, extractors)), out, overwrite=True)
    for place in places:
        clear_cache_place(place)
    return joined


def unlabelled_place(folder: Path, spec: FeatureSpec) -> Path:
    """Where these features of a folder's unlabelled photos are kept, unless the user says otherwise."""
    return home_folder() / _UNLABELLED / f"{folder.resolve().name}-{_hash(spec, str(folder.resolve()))[:12]}.zarr"


def _unlabelled_caches() -> list[Cache]:
    caches = []
    for path in sorted((home_folder() / _UNLABELLED).glob("*.zarr")):
        with suppress(PairspaceError):
            caches.append(open_cache(path))
    return caches


def _is_up_to_date(cache: Cache, dataset: Dataset, extractors: Sequence[Extractor]) -> bool:
    if not cache.complete or cache.spec.parts != tuple(extractor.spec for extractor in extractors):
        return False
    stored = cache.dataset
    if (stored.digest(), stored.groups, stored.root) != (dataset.digest(), dataset.groups, dataset.root):
        return False
    return cache.fingerprints == fingerprint_all(dataset)[0] and bool(cache.intact_rows().all())


def _hash(spec: FeatureSpec, *more: str) -> str:
    return hashlib.sha256(json.dumps([spec.as_json(), *more]).encode()).hexdigest()
