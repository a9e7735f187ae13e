"""What `fit` is given: a cache, or photos that it makes a cache of in the run's folder."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from pairspace.backbones.load import DEFAULT_BACKBONE, Backbone, load_backbone
from pairspace.data import Dataset, read_dataset
from pairspace.errors import PairspaceError
from pairspace.extract.extractor import Extractor
from pairspace.extract.parts import extract_parts
from pairspace.extract.recipes import describe_features, recipe_preprocessing
from pairspace.extract.update import readable_part, update_cache
from pairspace.features import Cache, FeatureSpec, open_cache
from pairspace.features.cache import Data, is_cache
from pairspace.features.layers import part_of
from pairspace.features.record import cache_identity, groups_hash
from pairspace.fit.feature_choice import SAMPLE, Verdict, candidates_of, choose_features, sample_of
from pairspace.runs import verify
from pairspace.runs.record import OWN_CACHE, CacheReference, RunFolder
from pairspace.settings import COLOURS

log = logging.getLogger(__name__)

LAYOUT = ("pattern", "columns", "images", "missing")
EXTRACTION = ("backbone", "weights", "size", "view", "layers", "skip_unreadable")
RECIPES = ("quick", "default", "best")
BACKBONES = (DEFAULT_BACKBONE, "facebook/dinov2-small")  # that are compared, unless one is given
LARGE_SET = 2 * SAMPLE  # with more, backbones are compared on a sample, and covariances would be too wide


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

    def repair(self, run: RunFolder) -> None:
        """A cache that was given is not the run's to repair."""


class GivenPhotos:
    cache = None

    def __init__(self, data: Any, recipe: str, device: str, options: Mapping[str, Any]) -> None:
        self.recipe = recipe
        self.device = device
        self.extraction = {name: options[name] for name in EXTRACTION if name in options}
        layout = {name: options[name] for name in LAYOUT if name in options}
        dataset = read_dataset(data, split=False, one_kind=True, **layout)
        self.backbones = [load_backbone(options.get("backbone"), options.get("weights"))]
        if recipe != "quick" and not options.keys() & {"backbone", "weights", "layers"}:
            self.backbones += map(_load_further, BACKBONES[1:])
        config = self.backbones[0].model.pretrained_cfg
        self.preprocessing = recipe_preprocessing("default", config, options.get("view"), options.get("size"))
        self.dataset, self.fingerprints = readable_part(dataset, options.get("skip_unreadable", False))

    def identities(self) -> Iterator[str]:
        """The same, under each hash by which the weights may be known, and as if no colour profile were applied."""
        first, *others = self.backbones
        by_recipe = {}
        if self.recipe != "quick":
            by_recipe = {"recipe": self.recipe, "others": [backbone.weights_hash() for backbone in others]}
        for weights, profiles in product(first.hashes(), ({"faithful": True}, {})):
            made = {
                "weights": weights,
                "preprocessing": repr(self.preprocessing),
                "layers": self.extraction.get("layers"),
                **profiles,
                **by_recipe,
            }
            yield _hash(cache_identity(self.dataset, self.fingerprints, made), groups_hash(self.dataset.groups))

    def reference(self, folder: Path) -> CacheReference:
        """That of a cache which is yet to be made."""
        backbone = self.backbones[0]
        file = backbone.weights_file
        spec = FeatureSpec(
            backbone=backbone.name, weights_file=str(file) if file else None, weights_sha256=backbone.weights_hash()
        )
        return CacheReference("", str(folder.resolve() / OWN_CACHE), OWN_CACHE, spec)

    def choose_backbones(self, learnt: Dataset, folder: Path, seed: int) -> tuple[list[str], list[Verdict]]:
        """The backbones that do best on a sample of the training photos of `learnt`, and the verdicts."""
        sample = learnt.subset(sample_of(learnt, learnt.rows("train"), seed))
        log.info(f"The backbones are compared on {len(sample):,} of the photos, and only the chosen read the rest.")
        cache = self._extract(sample.with_splits(sample.splits), self._extractors(self.backbones), folder)
        chosen, verdicts = choose_features(cache, cache.dataset.rows("train"), candidates_of(cache), seed)
        return [cache.spec.parts[number - 1].backbone for number in sorted(set(map(part_of, chosen.layers)))], verdicts

    def features(self, folder: Path, backbones: Sequence[str] = ()) -> Cache:
        """The run's own cache, from the named backbones or from all. Photos that it holds are not read again."""
        self.extractors = self._extractors([one for one in self.backbones if one.name in backbones or not backbones])
        return self._extract(read_dataset(self.dataset), self.extractors, folder)

    def features_with(self, cache: Cache, tuned: Backbone | None, folder: Path) -> Cache:
        """The cache of `features` again, with any further backbone as its last part."""
        further = self._extractors([tuned], colours=False) if tuned else []
        return self._extract(cache.dataset, self.extractors + further, folder)

    def repair(self, run: RunFolder) -> None:
        """Restore whatever a finished run's own cache has lost, in the way that it was made."""
        if not verify(run.path):
            return
        at_hand = {backbone.name: backbone for backbone in self.backbones}
        extractors = []
        for source, held in zip(run.spec.sources, run.spec_at_hand.sources, strict=True):
            backbone = at_hand.get(source.backbone, None if run.spec.parts else self.backbones[0])
            assert source.precision
            extractors.append(
                Extractor(source, self.device, source.precision, backbone=backbone, weights=held.weights_file)
            )
        if run.spec.parts:
            self._extract(read_dataset(self.dataset), extractors, run.path)
        else:
            update_cache(self.dataset, run.path / OWN_CACHE, extractors[0])

    def _extractors(self, backbones: Sequence[Backbone], colours: bool = True) -> list[Extractor]:
        """Only the first has the photos' colours, which are the same for all."""
        choices = {name: self.extraction[name] for name in ("view", "size", "layers") if name in self.extraction}
        extractors: list[Extractor] = []
        for backbone in backbones:
            spec = describe_features(backbone, "default" if self.recipe == "quick" else "best", **choices)
            if "layers" not in choices:
                layers = [layer for layer in spec.layers if layer != COLOURS or (colours and not extractors)]
                if len(self.dataset) > LARGE_SET:
                    layers = [layer for layer in layers if not layer.endswith(".cov")]
                spec = replace(spec, layers=tuple(layers))
            extractors.append(Extractor(spec, self.device, backbone=backbone))
        return extractors

    def _extract(self, dataset: Dataset, extractors: Sequence[Extractor], folder: Path) -> Cache:
        return extract_parts(dataset, folder / OWN_CACHE, extractors, self.extraction.get("skip_unreadable", False))


def read_source(data: Data, recipe: str, device: str, options: Mapping[str, Any]) -> GivenCache | GivenPhotos:
    """`options` are those of `read_dataset` and of `extract`."""
    options = {name: value for name, value in options.items() if value not in (None, False, (), {})}
    if not is_cache(data):
        return GivenPhotos(data, recipe, device, options)
    cache = open_cache(data)  # type: ignore[arg-type]
    if options:
        flags = " and ".join(f"--{name.replace('_', '-').replace('columns', 'column')}" for name in options)
        raise PairspaceError(f"{cache.path} is a cache, whose photos are read already. Leave out {flags}.")
    if recipe == "best":
        raise PairspaceError(f"--recipe best fine-tunes on photos, and {cache.path} is a cache. Give the photos.")
    return GivenCache(cache)


def _load_further(name: str) -> Backbone:
    try:
        return load_backbone(name)
    except PairspaceError as error:
        raise PairspaceError(f"{error} With --recipe quick, `fit` does without it.") from error


def _hash(*parts: str | None) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
