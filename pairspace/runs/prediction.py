"""Naming the state and the object in new photos."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from pairspace.errors import PairspaceError
from pairspace.extract.given_photos import Photos
from pairspace.extract.new_photos import embed, recorded_extractors
from pairspace.runs.naming import Namer
from pairspace.runs.new_words import Names, WiderRun
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike


class _Guess(NamedTuple):
    state: str
    object: str
    state_probability: float
    object_probability: float
    seen: bool  # whether the pair was in training


class _Prediction(NamedTuple):
    image: str
    pairs: list["Guess"]  # best first


class _WithAttributes:
    """For what stands beside a tuple's items, so that programs which unpack the tuple still can."""

    def having(self, **attributes: Any) -> Self:
        vars(self).update(attributes)
        return self


class Guess(_Guess, _WithAttributes):
    probability: float = math.nan  # of the pair, calibrated

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"probability": self.probability}


class Prediction(_Prediction, _WithAttributes):
    reason: str | None = None  # why it is unsure

    @property
    def unsure(self) -> bool:
        return self.reason is not None

    def as_dict(self) -> dict[str, Any]:
        pairs = [guess.as_dict() for guess in self.pairs]
        return {"image": self.image, "pairs": pairs, "unsure": self.unsure, "reason": self.reason}


class Predictor:
    """Names new photos with a run.

    A run's own backbone, preprocessing, head, mask, bias and calibration, loaded once. It needs no cache.

    `choices` replace the run's own: `bias`, `world`, `feasibility`, `threshold` and `mask_seen`, as `Namer` has them.
    `new_states` and `new_objects` are names that it had no photos of, which a zero-shot or CSP run can name too.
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
        if (new_states or new_objects) and choices.get("world", "open") != "open":
            raise PairspaceError("Only the open world has the pairs of new names. Leave out --world.")
        self.run = run = WiderRun(run, new_states, new_objects) if new_states or new_objects else run
        self.namer = Namer(run, device=device, **choices)
        self.head, self.candidates = self.namer.head, None if self.namer.candidates.all() else self.namer.candidates
        self.extractors = recorded_extractors(run.extraction, weights or run.own_backbone, device)

    def __call__(self, photos: Photos, topk: int = 3, skip_unreadable: bool = False) -> list[Prediction]:
        """`photos` are files, folders, PIL images, RGB arrays or tensors, or the bytes of files."""
        return self._predictions(*embed(self.extractors, photos, self.run.settings.layers, skip_unreadable), topk)

    def _predictions(self, names: Sequence[str], features: np.ndarray, topk: int) -> list[Prediction]:
        named, vocabulary = self.namer(torch.from_numpy(features), topk), self.run.vocabulary

        def guess(row: int, rank: int, pair: int) -> Guess:
            state, object_ = divmod(pair, len(vocabulary.objects))
            both = float(named.states[row, state]), float(named.objects[row, object_])
            guess = Guess(vocabulary.states[state], vocabulary.objects[object_], *both, bool(self.run.seen.flat[pair]))
            return guess.having(probability=float(named.probabilities[row, rank]))

        return [
            Prediction(name, [guess(row, *each) for each in enumerate(pairs) if each[1] >= 0]).having(reason=reason)
            for row, (name, pairs, reason) in enumerate(zip(names, named.pairs.tolist(), named.reasons, strict=True))
        ]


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
