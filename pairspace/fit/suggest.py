"""Which unlabelled photos to label next."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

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
from pairspace.heads.layers import product
from pairspace.runs import Run, open_run
from pairspace.runs.classifier import Classifier
from pairspace.runs.provenance import photos_of, training_rows
from pairspace.storage.files import PathLike, local_path

log = logging.getLogger(__name__)

_CANDIDATES = 3000  # photos that are ranked, and as many that are taken as labelled
_NOISE = 0.3  # of a label, as a share of the features' variance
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
    doubts = 1 - (probabilities[:, 0] - probabilities[:, -1])

    def standard(features: np.ndarray) -> Tensor:
        head = classifier.head
        return head.task.pooled(head.standardise(torch.from_numpy(features).to(classifier.device))).cpu()

    # Candidates are drawn in proportion to their doubts. Any beyond those that are ranked follow in that order.
    order = np.argsort(np.random.default_rng(0).exponential(size=len(rows)) / (doubts + 1e-6))
    candidates = order[:_CANDIDATES]
    features = standard(pool.features(layers, rows[candidates]))
    ranked = candidates[most_informative(features, standard(_learnt_features(run)), doubts[candidates], count)]
    suggestions = []
    for place in np.append(ranked, order[_CANDIDATES:])[:count].tolist():
        state, object_ = divmod(int(pairs[place, 0]), len(run.vocabulary.objects))
        image = str(pool.dataset.root / pool.dataset.images[rows[place]])
        names = run.vocabulary.states[state], run.vocabulary.objects[object_]
        suggestions.append(Suggestion(image, *names, float(probabilities[place, 0])))
    return suggestions


def most_informative(candidates: Tensor, labelled: Tensor, doubts: np.ndarray, count: int) -> np.ndarray:
    """The places of `count` of the candidates, given [photos, width] features and the model's doubt of each candidate.

    A linear model is unsure of a photo as far as the labelled ones leave its direction unexplored. Each pick is the
    doubtful photo whose label would most lower that variance for the other doubtful photos. Picking by doubt alone
    does no better than chance, since it finds odd photos that are like no others.
    """
    if len(labelled):
        centre = labelled.mean(0)
        candidates = candidates - centre
        labelled = labelled - centre
    covariance = product(candidates, candidates)
    noise = _NOISE * float(covariance.diag().mean()) + 1e-12
    if len(labelled):
        across = product(candidates, labelled)
        covariance -= across @ torch.linalg.solve(
            product(labelled, labelled) + noise * torch.eye(len(labelled)), across.T
        )
    covariance /= noise
    weights = torch.from_numpy(doubts).float()
    chosen: list[int] = []
    for _ in range(min(count, len(candidates))):
        variances = covariance.diag()
        gains = weights * (weights @ covariance.square() - weights * variances**2) / (variances + 1)
        gains[chosen] = -torch.inf
        chosen.append(int(gains.argmax()))
        column = covariance[chosen[-1]].clone()
        covariance.addr_(column, column, alpha=-1 / (float(column[chosen[-1]]) + 1))
    return np.array(chosen)


def _learnt_features(run: Run) -> np.ndarray:
    """Those of the run's training photos, or of a sample of them. There are none if its cache is gone."""
    try:
        cache = run.cache()
    except PairspaceError as error:
        log.warning(f"{error} Without it, the suggestions may repeat what the run knows.")
        return np.empty((0, *run.record.shape), np.float32)
    rows = training_rows(run, cache)
    return cache.features(run.settings.layers, rows[:: max(1, -(-len(rows) // _CANDIDATES))])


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
