"""Bringing a cache up to date with a data set, computing only the rows that no cache holds."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data import Dataset
from pairspace.data.images import fingerprint_all
from pairspace.data.readers import keep_rows
from pairspace.data.splits import with_stored_split
from pairspace.errors import PairspaceError, counted, some
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import Problems, open_rgb, try_decoding
from pairspace.extract.missing_rows import Lender, MissingRows, lenders_among
from pairspace.extract.recipes import RECIPE_POOLS, blank_stages, recipe_layers, stated_preprocessing
from pairspace.extract.shards import Helpers
from pairspace.features import Cache, FeatureSpec
from pairspace.features.folder import CacheFolder, hold_cache_folder
from pairspace.features.layers import THUMBNAIL, THUMBNAIL_LAYOUT, Layout
from pairspace.features.writer import amend_record
from pairspace.runtime.hardware import wider_precision
from pairspace.storage.files import PathLike
from pairspace.upgrade import is_older_form

log = logging.getLogger(__name__)

# What must agree for rows to be added to a cache. The same weights may come under another name, file or commit.
_DECISIVE = ("dtype", "weights_sha256", "revision", "preprocessing", "precision", "layers", "views")


def update_cache(
    dataset: Dataset,
    out: PathLike,
    extractor: Extractor,
    *,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    any_precision: bool = False,
    helpers: Helpers | None = None,
    lenders: Sequence[Cache] = (),
) -> Cache:
    """Make the cache `out` hold the extractor's features of this data set.

    With `any_precision`, a cache of another precision stands as long as no row has to be computed.
    Rows are taken from earlier states of the cache, and from any `lenders`.
    """
    with hold_cache_folder(out, overwrite) as folder:
        fingerprints, problems = fingerprint_all(dataset)
        current = None if overwrite else folder.current
        if current is None:
            if extractor.device.type != "cpu" or not helpers:  # a cluster's jobs have hardware of their own
                extractor.settle_precision([dataset.root / image for image in dataset.images[:2]])
        elif any_precision:
            _widen_to(extractor, current.spec.precision)

        spec = extractor.spec
        if current and not _was_abandoned(current, spec):
            extractor = _extractor_for(current, extractor, any_precision)
            spec = current.spec
            _require_same_photos(current, fingerprints)
            if skip_unreadable:
                problems |= _still_unreadable(dataset, current)

        unreadable: Problems = {}
        while True:  # a second round leaves out the photos that proved unreadable in the first
            kept = _readable_rows(dataset, problems, skip_unreadable)
            readable = keep_rows(dataset, kept)
            if current:
                readable = with_stored_split(readable, current.dataset)
            holders = lenders_among([*folder.caches(), *lenders], spec)
            layouts = _layouts(extractor, folder, holders)
            cache = folder.begin(readable, [fingerprints[row] for row in kept], spec, layouts)
            missing = MissingRows(cache, [holder for holder in holders if holder.cache.path != cache.path])
            if not missing.count and not unreadable:
                log.info("No photo is new or changed: nothing to extract.")
            unreadable = _fill(missing, dataset.root, extractor, helpers)
            if not unreadable:
                break
            problems |= {int(kept[row]): reason for row, reason in unreadable.items()}

        skipped = {}
        for row, reason in sorted(problems.items()):
            skipped[dataset.images[row]] = {"reason": reason, "sha256": fingerprints[row]}
        if skipped:
            log.warning(f"Skipped, and recorded in the cache: {_listing(dataset, problems)}")
        return folder.finish(cache, readable, skipped)


def readable_part(dataset: Dataset, skip_unreadable: bool) -> tuple[Dataset, list[str]]:
    """Return the photos that can be read, with their hashes. Only to skip the others is each decoded in full."""
    fingerprints, problems = fingerprint_all(dataset, try_decoding if skip_unreadable else None)
    kept = _readable_rows(dataset, problems, skip_unreadable)
    if problems:
        log.warning(f"Skipped: {_listing(dataset, problems)}")
    return keep_rows(dataset, kept), [fingerprints[row] for row in kept]


def _widen_to(extractor: Extractor, precision: str | None) -> None:
    """Put the extractor in a cache's precision, if it could have gone on to that by itself."""
    if precision and precision in ("float32", wider_precision(extractor.precision, extractor.device)):
        extractor.precision = precision


def _was_abandoned(cache: Cache, spec: FeatureSpec) -> bool:
    """Say whether a cache is a try with other options that failed on its first photos, and so has nothing to lose."""
    return not cache.complete and cache.spec != spec and not cache.intact_rows().any()


def _extractor_for(cache: Cache, extractor: Extractor, any_precision: bool) -> Extractor:
    """Return an extractor that adds rows under the cache's own spec. Raise if that is not what was asked for."""
    stored = cache.spec
    wanted = extractor.spec
    stored_hash = stored.weights_sha256
    if stored_hash and stored_hash != wanted.weights_sha256 and stored_hash in extractor.backbone.hashes():
        wanted = replace(wanted, weights_sha256=stored_hash)  # the same weights, with tensors under other names
    older = replace(wanted, preprocessing=stored.preprocessing, revision=stored.revision, layers=stored.layers)
    is_older = older != wanted and _is_older_form(stored, extractor)
    if is_older:
        wanted = older

    differences = [name for name in _DECISIVE if getattr(stored, name) != getattr(wanted, name)]
    if any_precision and "precision" in differences:
        differences.remove("precision")
    if differences:
        raise _conflict(cache, wanted, differences)
    if not is_older:
        return extractor
    device = str(extractor.device)
    return Extractor(stored, device, extractor.precision, backbone=extractor.backbone, widens=extractor.widens)


def _is_older_form(stored: FeatureSpec, extractor: Extractor) -> bool:
    """Say whether a stored spec is an older form of the extractor's."""
    backbone = extractor.backbone
    stages = blank_stages(backbone, extractor.preprocessing)
    default_layers = any(recipe_layers(recipe, backbone, stages) == extractor.spec.layers for recipe in RECIPE_POOLS)
    config = getattr(backbone.model, "pretrained_cfg", {})
    stated = replace(extractor.spec, preprocessing=stated_preprocessing(backbone.model, extractor.preprocessing))
    forms = (extractor.spec, stated)
    return any(is_older_form(stored.as_json(), form.as_json(), config, default_layers) for form in forms)


def _conflict(cache: Cache, wanted: FeatureSpec, names: list[str]) -> PairspaceError:
    stored = cache.spec
    lines = [f"{name}: {_shown(stored, name)} there, {_shown(wanted, name)} now" for name in names]
    if "weights_sha256" in names and stored.architecture and stored.commit not in (None, wanted.commit):
        model = stored.architecture.partition("@")[0]
        lines.append(f"Its backbone was {model}@{stored.commit}")
    changes = "\n  ".join(lines)
    return PairspaceError(
        f"{cache.path} was made in another way:\n  {changes}\n"
        "Repeat the options it was made with, choose another --out, or pass --overwrite to replace it."
    )


def _shown(spec: FeatureSpec, name: str) -> Any:
    """Return a field as the cache's record would show it."""
    return spec.as_json().get(name, getattr(spec, name) or None)


def _require_same_photos(cache: Cache, fingerprints: Sequence[str]) -> None:
    if any(fingerprints) and set(fingerprints).isdisjoint(cache.fingerprints):
        raise PairspaceError(
            f"{cache.path} was made from other photos, in {cache.dataset.root}, or from 12-bit ones that were misread. "
            "Choose another --out, or pass --overwrite to replace it."
        )


def _still_unreadable(dataset: Dataset, cache: Cache) -> Problems:
    """Try the photos that the cache skipped once more, since a new extra or a higher limit may let them be read."""
    rows = [row for row, image in enumerate(dataset.images) if image in cache.skipped]
    if not rows:
        return {}
    _, problems = fingerprint_all(dataset.subset(np.array(rows)), open_rgb)
    return {rows[place]: reason for place, reason in problems.items()}


def _layouts(extractor: Extractor, folder: CacheFolder, lenders: Sequence[Lender]) -> dict[str, Layout]:
    """The layers, and thumbnails unless rows are to be kept from a cache that has none."""
    arrays_of_caches: list[Collection[str]] = [lender.cache.layouts for lender in lenders]
    if folder.damage and not folder.overwrite:
        arrays_of_caches.append([path.name for path in folder.path.iterdir()])
    if all(THUMBNAIL in arrays for arrays in arrays_of_caches):
        return {THUMBNAIL: THUMBNAIL_LAYOUT} | extractor.layouts
    return extractor.layouts


def _fill(missing: MissingRows, root: Path, extractor: Extractor, helpers: Helpers | None) -> Problems:
    """Write the missing rows, through the helpers if there are any, and return those whose photos cannot be read."""
    cache = missing.cache
    if missing.count:
        if cache.spec.precision != extractor.precision:
            raise _conflict(cache, extractor.spec, ["precision"])
        reused = len(cache.dataset) - missing.count
        note = f"; {reused:,} are already there" if reused else ""
        where = "in parts" if helpers else f"on {extractor.device}"
        photos = counted(missing.count, "photo")
        log.info(f"Extracting {photos} with {cache.backbone} {where} in {extractor.precision}{note}.")
    if missing.chunks:
        amend_record(cache, complete=False)
    if missing.count and helpers:
        helpers(missing, root, extractor)
        missing = MissingRows(cache, missing.lenders)  # reads back all that they wrote
    return missing.fill(root, extractor)


def _readable_rows(dataset: Dataset, problems: Problems, skip_unreadable: bool) -> np.ndarray:
    """Return the rows that have no problem. Any other is an error, unless it may be skipped."""
    if len(problems) == len(dataset):
        raise PairspaceError(f"{_listing(dataset, problems)}\nThat is all of them. Check that folder.")
    if problems and not skip_unreadable:
        raise PairspaceError(
            f"{_listing(dataset, problems)}\nMend them, or pass --skip-unreadable to leave them out. "
            "Features extracted so far are kept."
        )
    return np.setdiff1d(np.arange(len(dataset)), list(problems))


def _listing(dataset: Dataset, problems: Problems) -> str:
    lines = [f"{dataset.images[row]}: {reason}" for row, reason in sorted(problems.items())]
    count = counted(len(problems), "photo")
    return f"{count} in {dataset.root} cannot be read:\n  " + some(lines, 50, "\n  ")
