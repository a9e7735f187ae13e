"""Naming the state and the object in new photos."""

from typing import NamedTuple

import torch

from pairspace.extract.new_photos import Photos, embed, recorded_extractors
from pairspace.runs.head_outputs import ProductScores, probabilities, score_images
from pairspace.runs.run import Run, open_run
from pairspace.storage.files import PathLike


class Guess(NamedTuple):
    state: str
    object: str
    state_probability: float
    object_probability: float
    seen: bool  # whether the pair was in training


class Prediction(NamedTuple):
    image: str
    pairs: list[Guess]  # best first


class Predictor:
    """A run's own backbone, preprocessing, head, mask and bias, loaded once. It needs no cache."""

    def __init__(self, run: PathLike | Run, *, weights: PathLike | None = None, device: str = "auto") -> None:
        self.run = run = open_run(run)
        run.warn_of_changed_code()
        self.head, self.candidates = run.head(), run.mask.kept(run.seen) if run.mask else None
        self.extractors = recorded_extractors(run.extraction, weights or run.own_backbone, device)
        self.head.to(self.extractors[0].device)

    def __call__(self, photos: Photos, topk: int = 3, skip_unreadable: bool = False) -> list[Prediction]:
        """`photos` are files, folders or PIL images. Pairs are ranked with the bias chosen on validation."""
        run, vocabulary = self.run, self.run.vocabulary
        names, features = embed(self.extractors, photos, run.settings.layers, skip_unreadable)
        inputs = torch.from_numpy(features).to(self.extractors[0].device)
        scores = score_images(self.head, inputs)
        states, objects = scores if isinstance(scores, ProductScores) else probabilities(self.head, inputs)

        def guess(row: int, pair: int) -> Guess:
            state, object_ = divmod(pair, len(vocabulary.objects))
            both = float(states[row, state]), float(objects[row, object_])
            return Guess(vocabulary.states[state], vocabulary.objects[object_], *both, bool(run.seen[state, object_]))

        best = scores.top_pairs(run.seen, self.candidates, run.bias, topk).tolist()
        return [
            Prediction(name, [guess(row, pair) for pair in best[row] if pair >= 0]) for row, name in enumerate(names)
        ]


def predict(
    run: PathLike | Run,
    photos: Photos,
    topk: int = 3,
    *,
    weights: PathLike | None = None,
    device: str = "auto",
    skip_unreadable: bool = False,
) -> list[Prediction]:
    """The top pairs of each photo. For many calls, keep a `Predictor`."""
    return Predictor(run, weights=weights, device=device)(photos, topk, skip_unreadable)
