"""Cross-validation: each member learns without some photos and scores them, and the best blend is chosen."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.data.groups import group_numbers
from pairspace.errors import PairspaceError
from pairspace.features import Cache
from pairspace.fit.blending import Scored, Weights, weigh
from pairspace.fit.checkpoint import Checkpoint
from pairspace.fit.discriminant import Learnt, learn_kernel, learn_linear
from pairspace.fit.examples import Examples
from pairspace.fit.judging import judge
from pairspace.fit.network import learn_network
from pairspace.fit.priors import prior_scores
from pairspace.fit.rounds import FOLDS, Round, pair_rounds, photo_rounds
from pairspace.runs.answers import FoldAnswers
from pairspace.runtime.progress import progress

LEARNERS: dict[str, Callable[[Examples, int], Learnt]] = {
    "linear": learn_linear,
    "kernel": learn_kernel,
    "network": learn_network,
}
MANY_PHOTOS = 2500  # from here on a network is tried too, and one round of held-out pairs is enough


class Trial(NamedTuple):
    weights: Weights
    answers: FoldAnswers


class Validation(NamedTuple):
    rounds: list[Round]  # of held-out photos
    trials: list[Trial]  # each member alone, and then all together
    chosen: Trial
    new_pairs: FoldAnswers | None  # what the chosen one said of pairs that were held out whole


def cross_validate(
    cache: Cache, rows: np.ndarray, examples: Examples, seed: int, checkpoint: Checkpoint, new_pairs: bool = True
) -> Validation:
    """`examples` are those of the cache's `rows`."""
    groups, labels = group_numbers(cache.dataset, cache.fingerprints)[rows], examples.labels.numpy()
    if len(np.unique(groups)) < 2:
        raise PairspaceError(
            "All the photos are of one group, or copies of one file, so none can be held out to judge a model by. "
            "Add photos, or use smaller groups."
        )
    many, rng = len(examples) >= MANY_PHOTOS, np.random.default_rng(seed)
    names = [name for name in LEARNERS if many or name != "network"]
    by_photo, by_pair = photo_rounds(labels, groups, rng), []
    if new_pairs and not examples.pair_counts().all():
        by_pair = pair_rounds(labels, groups, 1 if many else FOLDS, rng)

    scored = _score(names, [*by_photo, *by_pair], examples, seed, checkpoint)
    of_photos, of_pairs = scored[: len(by_photo)], scored[len(by_photo) :]

    def answers(weights: Weights, rounds: Sequence[Round], scores: Sequence[Scored], groups: np.ndarray) -> FoldAnswers:
        places = np.concatenate([each.held_out for each in rounds])
        return judge(weights, scores, examples, rows[places], groups[places])

    blends = [weigh(own, of_photos, of_pairs, examples) for own in (*([name] for name in names), names)]
    trials = [Trial(weights, answers(weights, by_photo, of_photos, groups)) for weights in blends]
    chosen = min(trials, key=lambda trial: trial.weights.loss)
    # The photos of a pair that was never seen fail or succeed together.
    of_new = answers(chosen.weights, by_pair, of_pairs, examples.pairs.numpy()) if by_pair else None
    return Validation(by_photo, trials, chosen, of_new)


def _score(
    names: list[str], rounds: list[Round], examples: Examples, seed: int, checkpoint: Checkpoint
) -> list[Scored]:
    scored = []
    with progress("Cross-validating", len(rounds) * len(names), "head") as bar:
        for number, (learnt, held_out) in enumerate(rounds):
            own = examples[learnt]
            terms: dict[str, Tensor] = {}
            offsets: dict[str, Tensor] = {}
            for name in names:
                keys = f"{number}/{name}/terms", f"{number}/{name}/offsets"
                if keys[0] not in checkpoint.tensors:
                    member, table = LEARNERS[name](own, seed)
                    with torch.no_grad():
                        checkpoint.add(dict(zip(keys, (member(examples.features[held_out]), table), strict=True)))
                terms[name], offsets[name] = (checkpoint.tensors[key] for key in keys)
                bar.update()
            scored.append(Scored(examples.labels[held_out], terms, offsets, prior_scores(own)))
    return scored
