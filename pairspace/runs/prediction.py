"""Naming the state and the object in new photos."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from pairspace.data.dataset import Vocabulary
from pairspace.data.text import tidy
from pairspace.errors import PairspaceError
from pairspace.extract.encoder import PhotoEncoder, Photos, UnreadPhotos
from pairspace.features import Cache, open_cache
from pairspace.features.cache import is_cache
from pairspace.features.layers import split_rows
from pairspace.heads import Head
from pairspace.heads.registry import build_head
from pairspace.runs.classifier import Classifier, TopPairs
from pairspace.runs.run import Run, open_run
from pairspace.runtime.seeding import GENERATORS
from pairspace.storage.files import PathLike
from pairspace.words.names import plain_words

Names = str | Sequence[str]

_BLOCK = 4096  # photos of a cache


@dataclass(frozen=True)
class Guess:
    """One pair that a photo may show."""

    state: str
    object: str
    state_probability: float  # the sum over all the pairs of that state
    object_probability: float
    seen: bool  # whether the pair was in training
    probability: float  # of the pair, calibrated


@dataclass(frozen=True)
class Prediction:
    """A photo's likeliest pairs."""

    image: str
    pairs: list[Guess]  # best first
    reason: str | None  # why it is unsure

    @property
    def unsure(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        pairs = [asdict(guess) for guess in self.pairs]
        return {"image": self.image, "pairs": pairs, "unsure": self.unsure, "reason": self.reason}


class Predictor:
    """Names new photos with a run.

    It loads the run's backbone, preprocessing, head, mask and calibration once, and needs no cache. Threads may share
    one, and it leaves the program's random generators alone.

    `choices` are `bias`, `world`, `feasibility`, `threshold`, `mask_seen` and `min_accuracy`, as `predict`'s flags.
    `new_states` and `new_objects` are names that it had no photos of, for a zero-shot, CSP or CoOp run.
    """

    def __init__(
        self,
        run: PathLike | Run,
        *,
        weights: PathLike | None = None,
        device: str = "auto",
        new_states: Names = (),
        new_objects: Names = (),
        **choices: Any,
    ) -> None:
        run = open_run(run)
        run.warn_of_changed_code()
        is_wider = new_states or new_objects
        if is_wider and choices.get("min_accuracy") is not None:
            raise PairspaceError(
                "No held-out photo had the new names, so nothing is promised. Leave out --min-accuracy."
            )
        if is_wider and choices.get("world", "open") != "open":
            raise PairspaceError("Only the open world has the pairs of new names. Leave out --world.")
        with GENERATORS:  # building a network borrows them
            self.run = _WiderRun(run, new_states, new_objects) if is_wider else run
            self.classifier = Classifier(self.run, device=device, **choices)
            self.encoder = PhotoEncoder(run.spec_at_hand, weights, device, run.settings.layers)

    def __call__(self, photos: Photos, topk: int = 3, skip_unreadable: bool = False) -> list[Prediction]:
        """The top pairs of files, folders, tables of files, PIL images, RGB arrays or tensors, or the bytes of files.

        A cache's photos are named from its features, and come first. If a photo cannot be read, the error's `results`
        hold the predictions for the others.
        """
        caches, others = split_caches(photos)
        cached = [prediction for cache in caches for prediction in self._name_cached(cache, topk)]
        if caches and not others:
            return cached
        try:
            layers = self.run.settings.layers
            return cached + self.encoder.answer(others, layers, partial(self.name, topk=topk), skip_unreadable)
        except UnreadPhotos as error:
            error.results = [*cached, *error.results]
            raise

    def name(self, images: list[str], features: np.ndarray, topk: int = 3) -> list[Prediction]:
        """The top pairs of the photos with these names and features."""
        top = self.classifier.top_pairs(torch.from_numpy(features), topk)
        return [Prediction(image, self._guesses(top, row), top.reasons[row]) for row, image in enumerate(images)]

    def _name_cached(self, cache: Cache, topk: int) -> list[Prediction]:
        layers = self.run.layers_in(cache)
        dataset = cache.dataset
        predictions = []
        for rows in split_rows(np.arange(len(dataset)), _BLOCK):
            images = [str(dataset.root / dataset.images[row]) for row in rows]
            predictions += self.name(images, cache.features(layers, rows), topk)
        return predictions

    def _guesses(self, top: TopPairs, row: int) -> list[Guess]:
        vocabulary = self.run.vocabulary
        guesses = []
        for pair, probability in zip(top.pairs[row].tolist(), top.probabilities[row].tolist(), strict=True):
            if pair < 0:
                continue
            state, object_ = divmod(pair, len(vocabulary.objects))
            guess = Guess(
                state=vocabulary.states[state],
                object=vocabulary.objects[object_],
                state_probability=float(top.states[row, state]),
                object_probability=float(top.objects[row, object_]),
                seen=bool(self.run.seen[state, object_]),
                probability=probability,
            )
            guesses.append(guess)
        return guesses


def split_caches(photos: Any) -> tuple[list[Cache], Any]:
    """The caches that were given, alone or in a list, and all else."""
    if not isinstance(photos, list | tuple | str | os.PathLike | Cache):
        return [], photos
    caches = []
    others = []
    for item in photos if isinstance(photos, list | tuple) else [photos]:
        if isinstance(item, str | os.PathLike | Cache) and is_cache(item):
            caches.append(open_cache(item))
        else:
            others.append(item)
    return caches, others


def predict(
    run: PathLike | Run,
    photos: Photos,
    topk: int = 3,
    *,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
    **choices: Any,
) -> list[Prediction]:
    """The top pairs of each photo. For many calls, keep a `Predictor`, which takes the same `choices`."""
    return Predictor(run, weights=weights, device=device, **choices)(photos, topk, skip_unreadable)


class _WiderRun(Run):
    """A run with further names after its own. Their pairs are unseen, and the run's mask keeps them."""

    def __init__(self, run: Run, states: Names, objects: Names) -> None:
        super().__init__(run.path)
        text = run._text
        if not text or "vectors" in run._pairs:
            raise PairspaceError(
                f"The head {run.settings.head} cannot name what it had no photos of. "
                "Train --head zero-shot, csp or coop, on a cache from CLIP or SigLIP."
            )
        self.trained = run.load_head()
        states = _new_names(states, run.vocabulary.states, text.states)
        objects = _new_names(objects, run.vocabulary.objects, text.objects)
        self.vocabulary = Vocabulary((*run.vocabulary.states, *states), (*run.vocabulary.objects, *objects))
        self._text = text._replace(
            states=(*text.states, *map(plain_words, states)), objects=(*text.objects, *map(plain_words, objects))
        )
        padding = (0, len(objects), 0, len(states))
        self._pairs = {
            name: F.pad(table, padding, value=torch.nan if table.is_floating_point() else 0)
            for name, table in run._pairs.items()
        }

    def load_head(self, world: str = "open") -> Head:
        head = build_head(self._task(), self.settings).eval()
        head.take_over(self.trained)
        return head


def _new_names(given: Names, names: Sequence[str], words: Sequence[str]) -> list[str]:
    """The given names, tidied. None may be one of the run's `names`, or their plain `words`."""
    known = {plain_words(name): name for name in names} | dict(zip(words, names, strict=True))
    new = [tidy(name) for name in ([given] if isinstance(given, str) else given)]
    for name in new:
        if not name:
            raise PairspaceError(f"The new name {name!r} is empty. Leave it out.")
        if existing := known.get(plain_words(name)):
            raise PairspaceError(f"The new name {name!r} is already there, as {existing!r}. Leave it out.")
        known[plain_words(name)] = name
    return new
