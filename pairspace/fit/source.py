"""What `fit` is given: a cache, or photos that it makes a cache of in the run's folder."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

from pairspace.backbones.load import load_backbone
from pairspace.data import read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract import extract
from pairspace.extract.extractor import Extractor
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.extract.update import readable_part, update_cache
from pairspace.features import Cache, FeatureSpec, open_cache
from pairspace.features.cache import Data, is_cache
from pairspace.features.record import cache_identity, groups_hash
from pairspace.runs import verify
from pairspace.runs.record import OWN_CACHE, CacheReference, RunFolder

LAYOUT = ("pattern", "columns", "images", "missing")
EXTRACTION = ("backbone", "weights", "size", "view", "layers", "skip_unreadable")


class GivenCache:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.dataset = cache.dataset
        self.fingerprints = cache.fingerprints

    def identities(self) -> Iterator[str]:
        """The hash of all that decides the features, the labels and the groups."""
        yield _hash(self.cache.identity, groups_hash(self.dataset.groups))

    def reference(self, folder: Path) -> CacheReference:
        return CacheReference.to(self.cache, folder)

    def features(self, folder: Path, device: str) -> Cache:
        return self.cache

    def repair(self, run: RunFolder, device: str) -> None:
        """A cache that was given is not the run's to repair."""


class GivenPhotos:
    cache = None

    def __init__(self, data: Any, options: Mapping[str, Any]) -> None:
        self.extraction = {name: options[name] for name in EXTRACTION if name in options}
        layout = {name: options[name] for name in LAYOUT if name in options}
        dataset = read_dataset(data, split=False, one_kind=True, **layout)
        self.backbone = load_backbone(options.get("backbone"), options.get("weights"))
        config = self.backbone.model.pretrained_cfg
        self.preprocessing = recipe_preprocessing("default", config, options.get("view"), options.get("size"))
        self.dataset, self.fingerprints = readable_part(dataset, options.get("skip_unreadable", False))

    def identities(self) -> Iterator[str]:
        """The same, under each hash by which the weights may be known, and as if no colour profile were applied."""
        for weights, profiles in product(self.backbone.hashes(), ({"faithful": True}, {})):
            made = {
                "weights": weights,
                "preprocessing": repr(self.preprocessing),
                "layers": self.extraction.get("layers"),
                **profiles,
            }
            yield _hash(cache_identity(self.dataset, self.fingerprints, made), groups_hash(self.dataset.groups))

    def reference(self, folder: Path) -> CacheReference:
        """That of a cache which is yet to be made."""
        file = self.backbone.weights_file
        spec = FeatureSpec(
            backbone=self.backbone.name,
            weights_file=str(file) if file else None,
            weights_sha256=self.backbone.weights_hash(),
        )
        return CacheReference("", str(folder.resolve() / OWN_CACHE), OWN_CACHE, spec)

    def features(self, folder: Path, device: str) -> Cache:
        """The run's own cache. Photos that it already holds are not read again."""
        return extract(self.dataset, folder / OWN_CACHE, device=device, overwrite=True, **self.extraction)

    def repair(self, run: RunFolder, device: str) -> None:
        """Restore whatever a finished run's own cache has lost, in the way that it was made."""
        if verify(run.path):
            assert run.spec.precision
            extractor = Extractor(run.spec, device, run.spec.precision, backbone=self.backbone)
            update_cache(self.dataset, run.path / OWN_CACHE, extractor)


def read_source(data: Data, options: Mapping[str, Any]) -> GivenCache | GivenPhotos:
    """`options` are those of `read_dataset` and of `extract`."""
    options = {name: value for name, value in options.items() if value not in (None, False, (), {})}
    if not is_cache(data):
        return GivenPhotos(data, options)
    cache = open_cache(data)  # type: ignore[arg-type]
    if options:
        flags = " and ".join(f"--{name.replace('_', '-').replace('columns', 'column')}" for name in options)
        raise PairspaceError(f"{cache.path} is a cache, whose photos are read already. Leave out {flags}.")
    return GivenCache(cache)


def _hash(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
