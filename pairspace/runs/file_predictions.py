"""Evaluating a file of scores that any program saved. This needs no torch."""

import logging
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from pairspace.data.dataset import Dataset
from pairspace.data.images import fingerprint_all
from pairspace.data.leaks import Leaks, Overlap, PhotoIndex, leaves_out_leaks
from pairspace.errors import PairspaceError, located, look_up
from pairspace.eval.inputs import as_pair_matrix
from pairspace.eval.order import refuse_chance, refuse_objects_first, refuse_other_sorting
from pairspace.eval.result import Ranking
from pairspace.eval.score_files import LABELS, NAMES, for_closed_world, rank_arrays, read_arrays
from pairspace.feasibility import Mask, read_feasibility
from pairspace.feasibility.mask import world_variants
from pairspace.features.cache import Cache, Data, read_either
from pairspace.runs.evaluation import SPLIT_NAMES, Conditions, Evaluation, Predictions, refuse_idle_mask_options
from pairspace.runs.photo_index import index_of
from pairspace.storage.files import PathLike

log = logging.getLogger(__name__)


def evaluate_file(
    file: PathLike,
    data: Data | None = None,
    split: str = "test",
    *,
    world: str = "open",
    topk: int = 1,
    feasibility: PathLike | None = None,
    threshold: float | None = None,
    mask_seen: bool | None = None,
    exact: bool | None = None,
    allow_leaks: bool = False,
) -> Evaluation:
    """Score a .npz or .npy from any model. The labels are the file's, or those of `split` in a data set or cache.

    `exact` says whether the exact curve's figures lead. By default they do, but on a benchmark.
    Unless `allow_leaks`, the copies of training photos in `data` and the members of their groups are left out.
    """
    predictions = FilePredictions(Path(file), data, split, allow_leaks)
    mask = predictions.read_mask(feasibility, threshold, mask_seen)
    return _scored(Evaluation(predictions, split, world, mask, topk, exact))


def evaluate_file_worlds(
    file: PathLike,
    data: Data | None = None,
    split: str = "test",
    *,
    topk: int = 1,
    allow_leaks: bool = False,
    **masking: Any,
) -> dict[str, Evaluation]:
    """`evaluate_file` in each world, and also without the mask if `masking` has a `feasibility`."""
    predictions = FilePredictions(Path(file), data, split, allow_leaks)
    variants = world_variants(predictions.read_mask(**masking))
    return {name: _scored(Evaluation(predictions, split, world, mask, topk)) for name, world, mask in variants}


def _scored(evaluation: Evaluation) -> Evaluation:
    evaluation.figures()  # so that a bad file fails here, and not at first use
    for warning in evaluation.warnings():
        log.warning(f"{evaluation.predictions.title()}, {evaluation.world} world: {warning}")
    return evaluation


@lru_cache(maxsize=1)  # a table scores many files on one data set
def _overlap(data: Dataset | Cache) -> Overlap:
    """What a model that was trained and validated on a data set's own splits had of each photo."""
    if isinstance(data, Cache):
        vectors = [layer for layer, shape in data.shapes.items() if len(shape) == 1]
        photos = index_of(data, vectors or list(data.shapes)[:1])
    else:
        fingerprints, _ = fingerprint_all(data)  # a photo that is absent is still known by its name and group
        photos = PhotoIndex.of(data, fingerprints)
    return photos.overlap(photos)


class FilePredictions(Predictions):
    """A file's scores of one split. With no data set and no names, states and objects go by their indices."""

    def __init__(self, path: Path, data: Data | None, split: str, allow_leaks: bool = False) -> None:
        self.path = path
        self._arrays = read_arrays(path)
        self._has_own_labels = "states" in self._arrays and "objects" in self._arrays
        self._dataset: Dataset | None
        self._dataset, cache = (None, None) if data is None else read_either(data)
        self._leaks: Leaks | None = None
        self._scored: np.ndarray | None = None  # the places of the file's rows that count, unless all do
        if self._dataset:
            self._take_labels(self._dataset, split)
            self.leaves_out_leaks = leaves_out_leaks(self._dataset, allow_leaks)
            self._leaks = Leaks(path, self._dataset, _overlap(cache or self._dataset), self.leaves_out_leaks)
            self._leaks.require_rest(split)
            self._scored = np.searchsorted(self._dataset.rows(split), self._leaks.scored.rows(split))
        for name in LABELS:
            if name not in self._arrays:
                raise PairspaceError(f"{path} lacks `{name}`. Save it too, or take the labels from --data DATASET.")
        self.seen = as_pair_matrix(self._arrays["seen"], f"`seen` in {path}")
        if self._dataset:
            self.names = self._dataset.vocabulary.states, self._dataset.vocabulary.objects
        else:
            states, objects = (self._names(*kind) for kind in zip(NAMES, self.seen.shape, strict=True))
            self.names = states, objects

    def title(self, *worlds: str) -> str:
        return str(self.path)

    def _names(self, array: str, count: int) -> list[str]:
        names = self._arrays.get(array, np.arange(count))
        return list(map(str, names if np.shape(names) == (count,) else range(count)))

    def _arrays_for(self, world: str) -> Mapping[str, Any]:
        return for_closed_world(self.path, self._arrays) if world == "closed" else self._arrays

    def _take_labels(self, dataset: Dataset, split: str) -> None:
        """Take the labels from a data set, which must agree with any that the file has."""
        for name, values in zip(LABELS, (*dataset.labels(split), dataset.seen), strict=True):
            if name in self._arrays and not np.array_equal(self._arrays[name], values):
                raise PairspaceError(
                    f"{self.path} and the {SPLIT_NAMES[split]} split of --data differ in `{name}`. "
                    "Check --split, and that images, states and objects are in the data set's order."
                )
            self._arrays[name] = values
        self._arrays["closed"] = dataset.closed_world(split)

    def read_mask(
        self, feasibility: PathLike | None = None, threshold: float | None = None, mask_seen: bool | None = None
    ) -> Mask | None:
        if feasibility is None or feasibility == "none":
            refuse_idle_mask_options(threshold, mask_seen)
            return None
        if not self._dataset:
            raise PairspaceError("Feasibility scores go by name, and the file has no names. Add --data DATASET.")
        return Mask(read_feasibility(str(feasibility), self._dataset.vocabulary), threshold or 0.0, bool(mask_seen))

    def labels(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        return self._leaks.scored.labels(split) if self._leaks else self._all_labels()

    def _all_labels(self) -> tuple[np.ndarray, np.ndarray]:
        return self._arrays["states"].astype(np.int64), self._arrays["objects"].astype(np.int64)

    def world_pairs(self, split: str, world: str) -> np.ndarray:
        is_closed = look_up({"open": False, "closed": True}, world, "world")
        if not is_closed:
            return np.ones_like(self.seen)
        if "closed" not in self._arrays:
            raise PairspaceError(
                f"{self.path} does not say which pairs are listed. Save them as `closed`, or pass --data."
            )
        return self._pair_matrix("closed")

    def candidates(self, split: str, world: str, mask: Mask | None) -> np.ndarray:
        candidates = super().candidates(split, world, mask)
        return candidates & self._pair_matrix("candidates") if "candidates" in self._arrays else candidates

    def rank(self, split: str, world: str, candidates: np.ndarray, topk: int) -> Ranking:
        arrays = self._arrays_for(world)
        ranking, first_pairs = rank_arrays(self.path, arrays, candidates, topk)
        states, objects = self._all_labels()
        with located(self.path):
            if "pairs" not in arrays:
                refuse_objects_first(first_pairs, states, objects, self.seen.shape)
            if not self._has_own_labels:
                refuse_other_sorting(first_pairs, states, objects, self.names)
                refuse_chance(first_pairs, states, objects, self.seen.shape)
        return ranking if self._scored is None else ranking.take(self._scored)

    def conditions(self, split: str, world: str, mask: Mask | None, topk: int) -> Conditions:
        arrays = self._arrays_for(world)
        pairs = None if "state_probs" in arrays else arrays.get("pairs")
        if pairs is not None and len(pairs) < self.seen.size:  # a part of the pairs is no open world
            world = f"{len(pairs):,}-pair closed" if world == "closed" else f"{len(pairs):,}-pair"
        masks = []
        if "candidates" in self._arrays:
            masks.append("the file's candidates")
        if mask:
            masks.append(str(mask))
        return Conditions(split if self._dataset else None, world, " and ".join(masks) or None, topk, None, None)

    def origin(self, split: str, world: str) -> dict[str, Any]:
        return {"file": str(self.path), "leaked_images": self.leaked(split), "leaks_left_out": self.leaves_out_leaks}

    def leaked(self, split: str) -> int | None:
        return self._leaks.count(split) if self._leaks else None

    def warnings(self, split: str) -> list[str]:
        return self._leaks.warnings(split) if self._leaks else []

    def _pair_matrix(self, name: str) -> np.ndarray:
        states, objects = self.seen.shape
        return as_pair_matrix(self._arrays[name], f"`{name}` in {self.path}", (states, objects))
