"""Cross-validation: each member learns without some photos and scores them, and the best ensemble is chosen."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pairspace.data.dataset import UNKNOWN
from pairspace.data.leaks import group_numbers
from pairspace.errors import PairspaceError
from pairspace.features import Cache
from pairspace.features.duplicates import nearest_rows, vector_layers
from pairspace.features.likeness import Likeness
from pairspace.fit.ensemble import Ensemble, FoldScores, weigh
from pairspace.fit.examples import Examples, learn_member, readable_layers
from pairspace.fit.specimens import BESIDE, group_specimens
from pairspace.heads.members import MEMBERS
from pairspace.runs.accuracy import FoldAnswers
from pairspace.runs.writer import Checkpoint, RunWriter
from pairspace.runtime.progress import progress

log = logging.getLogger(__name__)

FOLDS = 5
_SCORED_AT_A_TIME = 4096
MANY_PHOTOS = 2500  # from here on a network is tried too, and one fold of held-out pairs is enough
_ENOUGH_HELD_OUT = 25_000  # photos: an accuracy is then known to 0.6 points
_LEAST_HELD_OUT, _MOST_SCORES = 2000, 400_000_000  # where the pairs are so many that each photo is dear
_SHARES, _FEW_SHARES = (1 / 8, 1 / 4, 1 / 2), (1 / 16, 1 / 4)  # of the photos, on a learning curve; of many photos
_LEAST_LEARNT = 5
_COMPARED_PHOTOS = 500  # of each fold, that are compared with those learnt from


class Fold(NamedTuple):
    """Places among the photos. No group is ever divided."""

    learnt: np.ndarray
    held_out: np.ndarray


class Trial(NamedTuple):
    ensemble: Ensemble
    answers: FoldAnswers


class Validation(NamedTuple):
    examples: Examples  # as the members read them
    folds: list[Fold]  # of held-out photos
    trials: list[Trial]  # each member alone, and then all together
    chosen: Trial
    new_pairs: FoldAnswers | None  # what the chosen one said of pairs that were held out whole


def specimen_groups(cache: Cache, rows: np.ndarray, quietly: bool = False) -> np.ndarray:
    """[rows]: the numbers of the groups that no fold may divide."""
    given = group_numbers(cache.dataset, cache.fingerprints)[rows]
    images = [cache.dataset.images[row] for row in rows]
    groups = group_specimens(Likeness(cache, readable_layers(cache), rows), images, given, cache.thumbnails(rows))
    count = len(np.unique(groups))
    if count < 2:
        raise PairspaceError(
            "All the photos are of one group, or copies of one file, so none can be held out to judge a model by. "
            "Add photos, or use smaller groups."
        )
    if groups is not given and not quietly:
        log.info(f"Near-copies and consecutive shots are held out together: {count:,} groups in all.")
    return groups


def folds_to_try(
    examples: Examples, groups: np.ndarray, seed: int, every_photo: bool = False
) -> tuple[list[Fold], list[Fold]]:
    """Folds that hold out photos, and others that hold out whole pairs.

    Unless `every_photo` must be held out, with no pairs, they are only as many as an estimate needs.
    """
    rng = np.random.default_rng(seed)
    labels = examples.labels.numpy()
    by_photo = photo_folds(labels, groups, rng)
    if every_photo:
        return by_photo, []
    enough = np.clip(_MOST_SCORES // math.prod(examples.shape), _LEAST_HELD_OUT, _ENOUGH_HELD_OUT)
    by_photo = by_photo[: math.ceil(len(by_photo) * enough / len(examples))]
    if examples.pair_counts().all():
        return by_photo, []
    return by_photo, pair_folds(labels, groups, 1 if len(examples) >= MANY_PHOTOS else FOLDS, rng)


def cross_validate(
    examples: Examples,
    rows: np.ndarray,
    groups: np.ndarray,
    folds: tuple[list[Fold], list[Fold]],
    seed: int,
    checkpoint: Checkpoint | None = None,
    run: RunWriter | None = None,
) -> Validation:
    """Try the members on `examples`, which are those of a cache's `rows`. `run` takes checkpoints like this one."""
    by_photo, by_pair = folds
    names = list(MEMBERS)
    if len(examples) < MANY_PHOTOS:
        names.remove("network")
        examples = examples.narrowed()
    scores = score_folds(names, [*by_photo, *by_pair], examples, seed, checkpoint, run)
    photo_scores, pair_scores = scores[: len(by_photo)], scores[len(by_photo) :]

    trials = []
    held_out = np.concatenate([fold.held_out for fold in by_photo])
    for members in [*([name] for name in names), names]:
        ensemble = weigh(members, photo_scores, pair_scores, examples.terms)
        trials.append(Trial(ensemble, ensemble.answers(photo_scores, examples.terms, rows[held_out], groups[held_out])))
    chosen = best_trial(trials)
    if not by_pair:
        return Validation(examples, by_photo, trials, chosen, None)
    held_out = np.concatenate([fold.held_out for fold in by_pair])
    pairs = examples.pairs.numpy()[held_out]  # as groups, since the photos of a new pair fail or succeed together
    of_new_pairs = chosen.ensemble.answers(pair_scores, examples.terms, rows[held_out], pairs)
    return Validation(examples, by_photo, trials, chosen, of_new_pairs)


def learning_curve(groups: np.ndarray, validation: Validation, seed: int) -> list[dict[str, Any]]:
    """The chosen ensemble's figures on the same held-out photos, as it learns from more and more groups."""
    examples = validation.examples
    ensemble, answers = validation.chosen
    has_many = len(examples) >= MANY_PHOTOS
    folds = validation.folds[:1] if has_many else validation.folds
    held_out = np.concatenate([fold.held_out for fold in folds])
    draws = np.random.default_rng(seed).random(groups.max() + 1)[groups]  # one for each group
    points = []
    for share in _FEW_SHARES if has_many else _SHARES:
        thinned = [Fold(learnt[draws[learnt] < share], others) for learnt, others in folds]
        if min(len(fold.learnt) for fold in thinned) >= _LEAST_LEARNT:
            scores = score_folds(list(ensemble.members), thinned, examples, seed)
            scaled = weigh(list(ensemble.members), scores, [], examples.terms)  # fewer photos need other weights
            points.append((thinned, scaled.answers(scores, examples.terms, held_out, groups[held_out])))
    points.append((folds, answers.take(slice(len(held_out)))))
    return [
        {"learnt_images": round(np.mean([len(fold.learnt) for fold in of_point])), **its_answers.figures()}
        for of_point, its_answers in points
    ]


def best_trial(trials: Sequence[Trial]) -> Trial:
    return min(trials, key=lambda trial: trial.ensemble.loss)


def photo_folds(labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> list[Fold]:
    """Hold each photo out once. A group goes to the fold that has fewest of its labels, and then fewest of all."""
    kinds = np.unique(labels, axis=0, return_inverse=True)[1].ravel()
    places_of = defaultdict(list)
    for place in rng.permutation(len(groups)).tolist():
        places_of[groups[place]].append(place)
    count = min(FOLDS, len(places_of))
    fold_of = np.empty(len(groups), int)
    kind_counts = np.zeros((count, kinds.max() + 1), int)
    sizes = [0] * count
    for places in sorted(places_of.values(), key=len, reverse=True):
        alike = kind_counts[:, kinds[places]].sum(1).tolist()
        fold = min(range(count), key=lambda fold: (alike[fold], sizes[fold]))
        fold_of[places] = fold
        np.add.at(kind_counts[fold], kinds[places], 1)
        sizes[fold] += len(places)
    return [Fold(np.flatnonzero(fold_of != fold), np.flatnonzero(fold_of == fold)) for fold in range(count)]


def pair_folds(labels: np.ndarray, groups: np.ndarray, most: int, rng: np.random.Generator) -> list[Fold]:
    """Hold out about a fifth of the pairs whole in each fold. Their states and objects stay in other pairs."""
    is_full = (labels != UNKNOWN).all(1)
    pairs, pair_of = np.unique(labels[is_full], axis=0, return_inverse=True)
    waiting = rng.permutation(len(pairs)).tolist()
    folds = []
    for _ in range(most):
        state_counts = Counter(pairs[:, 0].tolist())
        object_counts = Counter(pairs[:, 1].tolist())
        taken: list[int] = []
        for pair in waiting:
            state, object_ = pairs[pair].tolist()
            if len(taken) < len(pairs) / FOLDS and state_counts[state] > 1 and object_counts[object_] > 1:
                taken.append(pair)
                state_counts[state] -= 1
                object_counts[object_] -= 1
        waiting = np.setdiff1d(waiting, taken, assume_unique=True).tolist()
        held_out = np.flatnonzero(is_full)[np.isin(pair_of.ravel(), taken)]
        learnt = np.flatnonzero(~np.isin(groups, groups[held_out]))
        if len(held_out) and len(learnt) >= len(groups) / 3:  # with less, it would say little of the whole
            folds.append(Fold(learnt, held_out))
    return folds


def nearest_learnt(cache: Cache, rows: np.ndarray, labels: Tensor, folds: Sequence[Fold]) -> dict[str, Tensor]:
    """How like each held-out photo is to one that its fold learnt from, which would flatter the estimate.

    Shots of one specimen from several sides need not be close in features. But each then looks most like the shot that
    was taken next, which a camera gives the next name. Each tensor has the folds' photos, and NaN for those left out:

    beside: 1 if the nearest photo that was learnt from has the same labels and stands beside it by name.
    by_chance: how likely that is at most, if names say nothing.
    """
    layers = vector_layers(cache)
    _, kinds, counts = np.unique(labels.numpy(), axis=0, return_inverse=True, return_counts=True)
    kinds = kinds.ravel()
    by_name = np.array(sorted(range(len(rows)), key=lambda place: cache.dataset.images[rows[place]]))
    ranks = by_name[kinds[by_name].argsort(stable=True)].argsort()  # by labels, and then by name
    parts = []
    for learnt, held_out in folds:
        stride = -(-len(held_out) // _COMPARED_PHOTOS)
        compared = held_out[::stride]
        _, nearest = nearest_rows(cache.features(layers, rows[compared]), cache.features(layers, rows[learnt]))
        nearest = learnt[nearest]
        alike = kinds[compared] == kinds[nearest]
        beside = alike & (np.abs(ranks[compared] - ranks[nearest]) <= BESIDE)
        by_chance = alike * 2 * BESIDE / np.maximum(counts[kinds[compared]] - 1, 2 * BESIDE)
        part = np.full((2, len(held_out)), np.nan, np.float32)
        part[:, ::stride] = beside, by_chance
        parts.append(part)
    beside, by_chance = (torch.tensor(row) for row in np.hstack(parts))
    return {"nearest.beside": beside, "nearest.by_chance": by_chance}


def score_folds(
    names: list[str],
    folds: list[Fold],
    examples: Examples,
    seed: int,
    checkpoint: Checkpoint | None = None,
    run: RunWriter | None = None,
) -> list[FoldScores]:
    """Each member's scores of each fold's held-out photos. Those that the checkpoint holds are not made again."""
    done = dict(checkpoint.tensors) if checkpoint else {}
    scores = []
    with progress("Cross-validating", len(folds) * len(names), "head", inner=run is None) as bar:
        for number, fold in enumerate(folds):
            learnt = examples[fold.learnt]
            for name in names:
                if f"{number}/{name}/terms" not in done:
                    member = learn_member(name, learnt, seed)
                    with torch.no_grad():
                        blocks = torch.from_numpy(fold.held_out).split(_SCORED_AT_A_TIME)
                        terms_of = member.learnt()
                        parts = [terms_of(examples.features[block]) for block in blocks]
                    done[f"{number}/{name}/terms"] = torch.cat(parts)
                    done[f"{number}/{name}/offsets"] = member.offsets
                    if run and checkpoint and run.checkpoint_is_due():
                        run.checkpoint(Checkpoint(done, checkpoint.notes))
                bar.update()
            terms = {name: done[f"{number}/{name}/terms"] for name in names}
            offsets = {name: done[f"{number}/{name}/offsets"] for name in names}
            scores.append(FoldScores(examples.labels[fold.held_out], terms, offsets, learnt.priors()))
            del learnt  # before the next fold's copy is made
    return scores
