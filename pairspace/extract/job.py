"""Bringing a cache up to date with a data set, computing only the rows that no cache holds."""

import logging
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data import Dataset, read_dataset
from pairspace.data.fingerprints import fingerprint_all
from pairspace.errors import PairspaceError, some
from pairspace.extract.backbone import load_backbone
from pairspace.extract.extractor import Extractor
from pairspace.extract.images import try_decoding
from pairspace.extract.recipes import recipe_preprocessing
from pairspace.features.cache import Cache, chunk_rows
from pairspace.features.writer import hold_cache_folder, write_rows
from pairspace.files import PathLike
from pairspace.progress import progress
from pairspace.settings import parse_setting

log = logging.getLogger(__name__)

MAX_VIEWS = 64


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
    skip_unreadable: bool = False,
    overwrite: bool = False,
) -> Cache:
    """Make or update the cache `out`. Running it again resumes, repairs, or does nothing.

    view: "whole" or "crop", at `size`, such as 224 or "256x192". Unless given, both are the recipe's.
    views: how many augmented views of each photo to store too.
    layers: such as "stage3+stage4+stage4.max".

    A row is reused only for a file with the same bytes, under the same weights and preprocessing.
    A cache made in another way, or from other photos, is replaced only with `overwrite`.
    """
    dataset = read_dataset(dataset)
    network = load_backbone(backbone, weights)
    preprocessing = recipe_preprocessing(recipe, network.model.pretrained_cfg, view, size)
    if not isinstance(views, int) or not 0 <= views <= MAX_VIEWS:
        raise PairspaceError(f"views is {views!r}. Give a whole number from 0 to {MAX_VIEWS}.")
    extractor = Extractor(network, preprocessing, device, precision, parse_setting("layers", layers), views)
    return update_cache(dataset, out, extractor, skip_unreadable, overwrite, precision == "auto")


def update_cache(
    dataset: Dataset,
    out: PathLike,
    extractor: Extractor,
    skip_unreadable: bool = False,
    overwrite: bool = False,
    any_precision: bool = False,
) -> Cache:
    """With `any_precision`, a cache of another precision stands as long as no row has to be computed."""
    with hold_cache_folder(out, overwrite) as folder:
        record = extractor.record()
        fingerprints, problems = fingerprint_all(dataset)
        if folder.current and not overwrite:
            record = _require_same_source(folder.current, record, fingerprints, any_precision)
            known = folder.current.skipped
            for row, image in enumerate(dataset.images):
                if skip_unreadable and image in known and known[image]["sha256"] == fingerprints[row]:
                    problems.setdefault(row, known[image]["reason"])

        while True:  # a second round leaves out the photos that proved unreadable in the first
            _report_unreadable(dataset, problems, skip_unreadable)
            kept = np.setdiff1d(np.arange(len(dataset)), list(problems))
            lenders = [cache for cache in folder.caches() if cache.extraction == record]
            cache = folder.begin(dataset.subset(kept), [fingerprints[row] for row in kept], record, extractor.widths)
            found = _fill(cache, dataset.root, [other for other in lenders if other.path != cache.path], extractor)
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


def readable_part(dataset: Dataset, skip_unreadable: bool) -> tuple[Dataset, list[str]]:
    """The photos that can be read, with their hashes. Only to skip the others is each decoded in full."""
    fingerprints, problems = fingerprint_all(dataset, try_decoding if skip_unreadable else None)
    _report_unreadable(dataset, problems, skip_unreadable)
    kept = np.setdiff1d(np.arange(len(dataset)), list(problems))
    return dataset.subset(kept), [fingerprints[row] for row in kept]


def _fill(cache: Cache, root: Path, lenders: Sequence[Cache], extractor: Extractor) -> dict[int, str]:
    """Write every chunk that lacks rows. Returns the rows whose photos cannot be read."""
    sources = [cache, *lenders]
    source, source_row = _locate_rows(cache, lenders)
    chunks = [rows for rows in chunk_rows(len(source)) if (source[rows] != 0).any()]
    plans = [_batches(rows[source[rows] < 0], extractor.batch_size) for rows in chunks]
    new = int((source < 0).sum())
    if not new:
        log.info("No photo is new or changed: nothing to extract.")
    elif cache.extraction["precision"] != extractor.precision:
        raise _conflict(cache, ["precision"], extractor.record())
    else:
        reused = f"; {len(source) - new:,} are already there" if new < len(source) else ""
        log.info(
            f"Extracting {new:,} photos with {cache.backbone} on {extractor.device} in {extractor.precision}{reused}."
        )
    if chunks and cache.complete:
        cache.group.update_attributes({"complete": False})

    problems = {}
    photos = [[root / cache.dataset.images[row] for row in batch] for plan in plans for batch in plan]
    with closing(extractor.run(photos)) as results, progress("Extracting", new, "img") as bar:
        for rows, plan in zip(chunks, plans, strict=True):
            chunk = {layer: np.empty((len(rows), width), np.float32) for layer, width in cache.widths.items()}
            for index in set(source[rows].tolist()) - {-1}:
                held = source[rows] == index
                for layer, values in chunk.items():
                    values[held] = sources[index].salvage(layer, source_row[rows[held]])
            for batch in plan:
                features, unreadable = next(results)
                for layer, values in chunk.items():
                    values[batch - rows[0]] = features[layer]
                for place, reason in unreadable.items():
                    log.warning(f"{cache.dataset.images[batch[place]]} cannot be read: {reason}")
                    problems[int(batch[place])] = reason
                bar.update(len(batch))
            write_rows(cache, rows, chunk)
    return problems


def _locate_rows(cache: Cache, lenders: Sequence[Cache]) -> tuple[np.ndarray, np.ndarray]:
    """For each row: who holds it (0 for `cache`, 1 and up for a lender, -1 for none), and at which row."""
    source, source_row = np.where(cache.intact_rows(), 0, -1), np.arange(len(cache.dataset))
    for index, lender in enumerate(lenders, 1):
        held = {lender.fingerprints[row]: row for row in np.flatnonzero(lender.intact_rows())}
        for row in np.flatnonzero(source < 0):
            if cache.fingerprints[row] in held:
                source[row], source_row[row] = index, held[cache.fingerprints[row]]
    return source, source_row


def _batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def _require_same_source(
    cache: Cache, record: dict[str, Any], fingerprints: Sequence[str], any_precision: bool
) -> dict[str, Any]:
    """The record to go on under, if the cache is an earlier state of the one asked for."""
    ignored = {"backbone", "architecture", "weights_file"}  # the same weights may come under another name
    ignored |= {"precision"} if any_precision else set()
    differences = [key for key in record if key not in ignored and cache.extraction.get(key) != record[key]]
    if differences:
        raise _conflict(cache, differences, record)
    if any(fingerprints) and set(fingerprints).isdisjoint(cache.fingerprints):
        raise PairspaceError(
            f"{cache.path} was made from other photos, in {cache.dataset.root}. "
            "Choose another --out, or pass --overwrite to replace it."
        )
    return cache.extraction


def _conflict(cache: Cache, keys: list[str], record: dict[str, Any]) -> PairspaceError:
    changes = "".join(f"\n  {key}: {cache.extraction.get(key)} there, {record[key]} now" for key in keys)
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
