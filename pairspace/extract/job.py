"""Bringing a cache up to date with a data set, computing only the rows that no cache holds."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.backbones.loading import load_backbone
from pairspace.cluster import Cluster
from pairspace.data import Dataset, read_dataset
from pairspace.data.fingerprints import fingerprint_all
from pairspace.data.skipping import keep_rows
from pairspace.errors import PairspaceError, some
from pairspace.extract.division import Helpers, cluster_helpers, follow, leading
from pairspace.extract.extractor import Extractor
from pairspace.extract.gaps import Gaps
from pairspace.extract.images import open_rgb, try_decoding
from pairspace.extract.recipes import RECIPE_POOLS, recipe_preprocessing
from pairspace.features.cache import Cache, open_cache
from pairspace.features.writer import amend_record, hold_cache_folder
from pairspace.runtime.hardware import wider_precision
from pairspace.runtime.ranks import joined_ranks
from pairspace.settings import EMBEDDING, parse_setting
from pairspace.storage.files import PathLike, local_path

log = logging.getLogger(__name__)

MAX_VIEWS = 64
_NO_COMMIT = {"commit": None}  # the same weights are in many commits
_UNSTATED = {"dtype": "float32"}  # what a record means by leaving it out


def extract(
    dataset: PathLike | Dataset,
    out: PathLike,
    *,
    recipe: str = "default",
    backbone: str | None = None,
    weights: PathLike | None = None,
    view: str | None = None,
    size: str | int | None = None,
    views: int = 0,
    layers: str | Sequence[str] = (),
    device: str = "auto",
    precision: str = "auto",
    dtype: str = "float32",
    skip_unreadable: bool = False,
    overwrite: bool = False,
    distributed: bool = False,
    cluster: Cluster | None = None,
    held_out_only: bool = False,
) -> Cache:
    """Make or update the cache `out`. Running it again resumes, repairs, or does nothing.

    view: "whole" or "crop", at `size`, such as 224 or "256x192". Unless given, both are the recipe's.
    views: how many augmented views of each photo to store too.
    layers: such as "stage3+stage4+stage4.max". "stage4.map" and "stage12.tokens" keep their shape.
    dtype: what the features are stored in, "float32" or "float16".
    distributed: divide the work among the ranks of torchrun or srun, all of which must make this call.
    cluster: divide it among the jobs of an array. `device` is then theirs.
    held_out_only: leave out the training photos, which the zero-shot head does not need. Their pairs stay seen.

    A row is reused only for a file with the same bytes, under the same weights and preprocessing.
    A cache made in another way, or from other photos, is replaced only with `overwrite`.
    """
    if not isinstance(views, int) or not 0 <= views <= MAX_VIEWS:
        raise PairspaceError(f"views is {views!r}. Give a whole number from 0 to {MAX_VIEWS}.")
    out, any_precision = local_path(out), precision == "auto"
    if cluster and any_precision:  # this machine cannot ask the jobs' hardware
        precision = "float16" if device.startswith("cuda") else "float32"
    with joined_ranks(distributed, "cpu" if cluster else device, out) as ranks:
        if not ranks.leads:
            follow(ranks)
            return open_cache(out)
        dataset, network = read_dataset(dataset), load_backbone(backbone, weights)
        dataset = _held_out(dataset, out, overwrite) if held_out_only else dataset
        preprocessing = recipe_preprocessing(recipe, network.model.pretrained_cfg, view, size)
        layers, pools = parse_setting("layers", layers), RECIPE_POOLS[recipe]
        extractor = Extractor(
            network, preprocessing, str(ranks.device), precision, layers, views, pools, dtype, any_precision
        )
        own_side = network.model.pretrained_cfg["input_size"][-1]
        if EMBEDDING in extractor.layers and set(preprocessing.size) != {own_side}:
            log.warning(
                f"{network.name} learnt to match text at --size {own_side}. The further a size is from that, "
                "the worse zero-shot, CSP and searching by a phrase become."
            )
        with leading(ranks) as helpers:
            if cluster:
                helpers = cluster_helpers(cluster, device, out.resolve().with_name(f"{out.name}.jobs"))
            return update_cache(dataset, out, extractor, skip_unreadable, overwrite, any_precision, helpers)


def _held_out(dataset: Dataset, out: Path, overwrite: bool) -> Dataset:
    if not len(rows := np.flatnonzero(dataset.splits)):
        raise PairspaceError("The data set has only training photos. Leave out --held-out-only.")
    has_training = False
    with suppress(PairspaceError):  # `update_cache` says what is wrong with the folder
        has_training = not Cache(out).dataset.splits.all()
    if has_training and not overwrite:
        raise PairspaceError(f"{out} holds the training photos too, and would lose them. Leave out --held-out-only.")
    return replace(dataset.subset(rows), labels_from_rows=False, default_split=False)


def update_cache(
    dataset: Dataset,
    out: PathLike,
    extractor: Extractor,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    any_precision: bool = False,
    helpers: Helpers | None = None,
) -> Cache:
    """With `any_precision`, a cache of another precision stands as long as no row has to be computed."""
    with hold_cache_folder(out, overwrite) as folder:
        fingerprints, problems = fingerprint_all(dataset)
        if overwrite or not folder.current:
            if extractor.device.type != "cpu" or not helpers:  # a cluster's jobs have hardware of their own
                extractor.settle_precision([dataset.root / image for image in dataset.images[:2]])
        elif any_precision and _is_wider(folder.current.extraction.get("precision"), extractor):
            extractor.precision = folder.current.extraction["precision"]
        record = extractor.record()
        if folder.current and not overwrite and not _was_abandoned(folder.current, record):
            if (earlier := extractor.continuing(folder.current.extraction)) is not extractor:
                extractor, record = earlier, earlier.record()
            record = _require_same_source(folder.current, record, fingerprints, any_precision)
            again = [row for row, image in enumerate(dataset.images) if image in folder.current.skipped]
            if again and skip_unreadable:  # a newer release or an extra may read them
                still = fingerprint_all(dataset.subset(np.array(again)), open_rgb)[1]
                problems |= {again[place]: reason for place, reason in still.items()}

        while True:  # a second round leaves out the photos that proved unreadable in the first
            _report_unreadable(dataset, problems, skip_unreadable)
            kept = np.setdiff1d(np.arange(len(dataset)), list(problems))
            lenders = [cache for cache in folder.caches() if cache.extraction | _NO_COMMIT == record | _NO_COMMIT]
            cache = folder.begin(
                keep_rows(dataset, kept), [fingerprints[row] for row in kept], record, extractor.layouts
            )
            gaps = Gaps(cache, [other for other in lenders if other.path != cache.path])
            found = _fill(gaps, dataset.root, extractor, helpers)
            if not found:
                break
            problems |= {int(kept[row]): reason for row, reason in found.items()}

        skipped = {
            dataset.images[row]: {"reason": reason, "sha256": fingerprints[row]}
            for row, reason in sorted(problems.items())
        }
        if skipped:
            log.warning(f"Skipped, and recorded in the cache: {_listing(dataset, problems)}")
        return folder.finish(cache, dataset.root, skipped)


def _is_wider(precision: str | None, extractor: Extractor) -> bool:
    """Whether the extractor could have gone on to this precision by itself."""
    return precision in ("float32", wider_precision(extractor.precision, extractor.device)) and precision is not None


def _was_abandoned(cache: Cache, record: dict[str, Any]) -> bool:
    """A try with other options that failed on its first photos leaves nothing to lose."""
    return not cache.record["complete"] and cache.extraction != record and not cache.intact_rows().any()


def readable_part(dataset: Dataset, skip_unreadable: bool) -> tuple[Dataset, list[str]]:
    """The photos that can be read, with their hashes. Only to skip the others is each decoded in full."""
    fingerprints, problems = fingerprint_all(dataset, try_decoding if skip_unreadable else None)
    _report_unreadable(dataset, problems, skip_unreadable)
    kept = np.setdiff1d(np.arange(len(dataset)), list(problems))
    return keep_rows(dataset, kept), [fingerprints[row] for row in kept]


def _fill(gaps: Gaps, root: Path, extractor: Extractor, helpers: Helpers | None) -> dict[int, str]:
    cache = gaps.cache
    if not gaps.count:
        log.info("No photo is new or changed: nothing to extract.")
    elif cache.extraction["precision"] != extractor.precision:
        raise _conflict(cache, ["precision"], extractor.record())
    else:
        reused = f"; {len(cache.dataset) - gaps.count:,} are already there" if gaps.count < len(cache.dataset) else ""
        where = "in parts" if helpers else f"on {extractor.device}"
        log.info(f"Extracting {gaps.count:,} photos with {cache.backbone} {where} in {extractor.precision}{reused}.")
    if gaps.chunks:
        amend_record(cache, complete=False)
    if gaps.count and helpers:
        helpers(gaps, root, extractor)
        gaps = Gaps(cache, gaps.lenders)  # reads back all that they wrote
    return gaps.fill(root, extractor)


def _require_same_source(
    cache: Cache, record: dict[str, Any], fingerprints: Sequence[str], any_precision: bool
) -> dict[str, Any]:
    """The record to go on under, if the cache is an earlier state of the one asked for."""
    ignored = {"backbone", "architecture", "weights_file", "commit"}  # the same weights may come under another name
    ignored |= {"precision"} if any_precision else set()
    there, now = _UNSTATED | cache.extraction, _UNSTATED | record
    differences = [key for key in now if key not in ignored and there.get(key) != now[key]]
    if differences:
        raise _conflict(cache, differences, record)
    if any(fingerprints) and set(fingerprints).isdisjoint(cache.fingerprints):
        raise PairspaceError(
            f"{cache.path} was made from other photos, in {cache.dataset.root}, or from 12-bit ones that were misread. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    return cache.extraction


def _conflict(cache: Cache, keys: list[str], record: dict[str, Any]) -> PairspaceError:
    there, now = _UNSTATED | cache.extraction, _UNSTATED | record
    changes = "".join(f"\n  {key}: {there.get(key)} there, {now[key]} now" for key in keys)
    if "weights_sha256" in keys and there.get("commit", now.get("commit")) != now.get("commit"):
        changes += f"\n  Its backbone was {there['architecture'].partition('@')[0]}@{there['commit']}"
    return PairspaceError(
        f"{cache.path} was made in another way:{changes}\n"
        "Repeat the options it was made with, choose another --out, or pass --overwrite to replace it."
    )


def _report_unreadable(dataset: Dataset, problems: dict[int, str], skip: bool) -> None:
    if len(problems) == len(dataset):
        raise PairspaceError(f"{_listing(dataset, problems)}\nThat is all of them. Check that folder.")
    if problems and not skip:
        raise PairspaceError(
            f"{_listing(dataset, problems)}\nMend them, or pass --skip-unreadable to leave them out. "
            "Features extracted so far are kept."
        )


def _listing(dataset: Dataset, problems: dict[int, str]) -> str:
    lines = (f"{dataset.images[row]}: {reason}" for row, reason in sorted(problems.items()))
    count = "1 photo" if len(problems) == 1 else f"{len(problems):,} photos"
    return f"{count} in {dataset.root} cannot be read:\n  " + some(lines, 50, "\n  ")
