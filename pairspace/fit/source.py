"""What `fit` is given: a cache, or photos that it makes a cache of in the run's folder."""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data import SPLITS, Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.features import Cache, open_cache
from pairspace.features.cache import cache_identity, groups_hash
from pairspace.features.inspection import Data, is_cache
from pairspace.runs.folder import OWN_CACHE
from pairspace.runs.run import Run

LAYOUT = ("pattern", "columns", "images", "missing")
EXTRACTION = ("backbone", "weights", "size", "view", "layers", "skip_unreadable")
_TEST = SPLITS.index("test")


@dataclass(frozen=True, eq=False)
class Source:
    dataset: Dataset
    identity: str  # of all that decides the features, the labels and the groups
    cache: Cache | None  # if it was given one
    extraction: dict[str, Any]  # else the arguments of `extract`

    def features(self, folder: Path, device: str) -> Cache:
        """Photos that the run's own cache already holds are not read again."""
        if self.cache:
            return self.cache
        from pairspace.extract import extract

        return extract(self.dataset, folder / OWN_CACHE, device=device, overwrite=True, **self.extraction)


def read_source(data: Data, options: Mapping[str, Any], folder: Path) -> Source:
    """`options` are those of `read_dataset` and of `extract` that the caller gave. `folder` is the run's."""
    if is_cache(data):
        cache = open_cache(data)  # type: ignore[arg-type]
        if options:
            flags = " and ".join(f"--{name.replace('_', '-').replace('columns', 'column')}" for name in options)
            raise PairspaceError(f"{cache.path} is a cache, whose photos are read already. Leave out {flags}.")
        return Source(cache.dataset, _hash(cache.identity, groups_hash(cache.dataset.groups)), cache, {})

    from pairspace.backbones.loading import load_backbone
    from pairspace.extract.job import readable_part
    from pairspace.extract.recipes import recipe_preprocessing

    layout, extraction = ({name: options[name] for name in names if name in options} for names in (LAYOUT, EXTRACTION))
    dataset = read_dataset(data, split=False, one_kind=True, **layout)  # type: ignore[arg-type]
    backbone = load_backbone(options.get("backbone"), options.get("weights"))
    preprocessing = recipe_preprocessing(
        "default", backbone.model.pretrained_cfg, options.get("view"), options.get("size")
    )
    dataset, fingerprints = readable_part(dataset, options.get("skip_unreadable", False))

    def identity_of(weights_sha256: str) -> str:
        made = {"weights": weights_sha256, "preprocessing": repr(preprocessing), "layers": options.get("layers")}
        return _hash(cache_identity(dataset, fingerprints, made), groups_hash(dataset.groups))

    identity = identity_of(backbone.weights_hash())
    with suppress(PairspaceError):  # the run there may know the same weights by another hash
        if (stored := Run(folder).key["source"]) != identity and stored in map(identity_of, backbone.hashes()):
            identity = stored
    return Source(dataset, identity, None, extraction)


def as_learnt(dataset: Dataset, all_photos: bool) -> Dataset:
    """The data set with its validation photos in training, and with `all_photos` its test photos too."""
    return replace(dataset, splits=np.where((dataset.splits == _TEST) & (not all_photos), _TEST, 0).astype(np.int8))


def _hash(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
