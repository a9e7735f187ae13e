"""Which unlabelled photos to label next."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from pairspace.data import Dataset, Vocabulary
from pairspace.data.dataset import SPLITS, UNKNOWN
from pairspace.data.labels import ANY
from pairspace.data.leaks import PhotoIndex
from pairspace.data.paths import find_photos
from pairspace.errors import PairspaceError, counted
from pairspace.extract.encoder import PhotoEncoder
from pairspace.extract.parts import extract_parts, unlabelled_place
from pairspace.features import Cache, open_cache
from pairspace.features.cache import is_cache
from pairspace.features.likeness import Likeness
from pairspace.runs import Run, open_run
from pairspace.runs.classifier import Classifier
from pairspace.runs.provenance import photos_of
from pairspace.storage.files import PathLike, local_path

log = logging.getLogger(__name__)

_SHORTLIST = 3  # times the count: the closest calls, among which unlike photos are then picked
_BLOCK = 4096  # photos


class Suggestion(NamedTuple):
    """A photo to label, with what the run now takes it for."""

    image: str
    state: str
    object: str
    probability: float


def suggest(
    run: PathLike | Run,
    photos: PathLike | Cache,
    count: int = 50,
    *,
    cache: PathLike | None = None,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> list[Suggestion]:
    """The photos of a folder, or of a cache, whose labels would teach the run most. Those that it has are left out.

    A folder's features are kept in `cache`, or else in pairspace's home folder, where `fit` finds them too.
    """
    if count < 1:
        raise PairspaceError(f"The count is {count}. Give 1 or more.")
    run = open_run(run)
    classifier = Classifier(run, device=device)
    if isinstance(photos, Cache) or is_cache(photos):
        pool = open_cache(photos)
    else:
        pool = _read_folder(run, Path(photos), cache, weights, device, skip_unreadable)
    layers = run.layers_in(pool)
    rows = _new_rows(run, pool)
    if not len(rows):
        raise PairspaceError(f"{run.path} already has all {len(pool.dataset):,} of these photos. Give other ones.")

    blocks = np.split(rows, range(_BLOCK, len(rows), _BLOCK))
    tops = [classifier.top_pairs(torch.from_numpy(pool.features(layers, block)), 2) for block in blocks]
    pairs = np.concatenate([top.pairs for top in tops])
    probabilities = np.concatenate([top.probabilities for top in tops])
    closest = np.argsort(probabilities[:, 0] - probabilities[:, -1], kind="stable")[: _SHORTLIST * count]
    if len(closest) > 1:
        closest = closest[spread_out(Likeness(pool, layers, rows[closest]).points, count)]
    suggestions = []
    for place in closest.tolist():
        state, object_ = divmod(int(pairs[place, 0]), len(run.vocabulary.objects))
        image = str(pool.dataset.root / pool.dataset.images[rows[place]])
        names = run.vocabulary.states[state], run.vocabulary.objects[object_]
        suggestions.append(Suggestion(image, *names, float(probabilities[place, 0])))
    return suggestions


def spread_out(points: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` of some ranked points. Each is the best by its rank and its distance from those before."""
    worth = np.linspace(1, 1 / len(points), len(points))
    distances = np.ones(len(points))  # two photos of a set usually lie 1 apart, and any further counts as that
    chosen = []
    for _ in range(min(count, len(points))):
        place = int(np.argmax(worth * distances))
        chosen.append(place)
        distances = np.minimum(distances, np.square(points - points[place]).sum(axis=1))
        distances[chosen] = -1
    return np.array(chosen)


def _read_folder(
    run: Run, folder: Path, out: PathLike | None, weights: PathLike | None, device: str, skip_unreadable: bool
) -> Cache:
    """A cache of the folder's photos, with all the features of the run's own, so that a later model may choose anew."""
    if not folder.is_dir():
        raise PairspaceError(f"{folder} is neither a folder nor a cache. Give a folder of photos.")
    images = tuple(find_photos(folder))
    unknown = np.full(len(images), UNKNOWN, np.int32)
    no_pairs = np.zeros((len(SPLITS), 1, 1), bool)
    vocabulary = Vocabulary((ANY,), (ANY,))
    dataset = Dataset(folder.resolve(), vocabulary, images, unknown, unknown, np.zeros(len(images), np.int8), no_pairs)
    place = local_path(out) if out else unlabelled_place(folder, run.spec)
    if is_cache(place) and Cache(place).dataset.vocabulary != vocabulary:
        raise PairspaceError(f"{place} is a cache of labelled photos, and is left alone. Choose another --cache.")
    extractors = PhotoEncoder(run.spec_at_hand, weights, device).extractors
    pool = extract_parts(dataset, place, list(extractors.values()), skip_unreadable)
    log.info(f"The features of {counted(len(pool.dataset), 'photo')} are kept in {place}, which `predict` takes too.")
    return pool


def _new_rows(run: Run, pool: Cache) -> np.ndarray:
    """The rows of the photos that are not the run's own, in any split. Of copies of one file, only the first."""
    photos = PhotoIndex.of(replace(pool.dataset, groups=None), pool.fingerprints)
    rows = np.arange(len(pool.dataset))
    if photos.hashes.any():
        rows = np.sort(np.unique(photos.hashes, return_index=True)[1])
    known = photos_of(run)
    if known:
        is_known = np.logical_or.reduce(known.overlap(photos))
        is_known |= np.isin(photos.hashes, known.hashes[known.hashes != 0])
        rows = rows[~is_known[rows]]
    return rows
