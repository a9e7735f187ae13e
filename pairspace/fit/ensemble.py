"""Weighing heads so that the labels of held-out photos are likeliest. That both blends and calibrates them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pairspace.data.dataset import UNKNOWN
from pairspace.fit.standings import BEST_SEEN, BEST_UNSEEN, FIRST, SECOND, standings
from pairspace.heads.blend import Terms
from pairspace.runs.accuracy import FoldAnswers
from pairspace.runs.calibration import minimise

_PHOTOS = 5000  # of all folds together: plenty for a handful of weights
_FEWEST_PHOTOS, _MOST_SCORES = 1500, 1 << 28  # where the pairs are so many that each photo is dear
_BLOCK = 4096  # photos
_NEW_PAIRS = 0.02  # the share of new photos that are taken to show a pair with no photos, at least
_FIRST_PRIOR_WEIGHTS = (0.5, 0.5, 1.0)
_FIRST_FLOOR = 0.01
_PULL = 1 / 8  # on the logarithm of each weight, towards where it starts: a normal prior with sd 2
_NEVER = -1e9


class FoldScores(NamedTuple):
    """A fold's held-out photos, as scored by the members that did not learn from them."""

    labels: Tensor  # [photos, 2]
    terms: dict[str, Tensor]  # by member, [photos, terms]
    offsets: dict[str, Tensor]  # by member, [pairs]
    priors: Tensor  # [3, pairs], from the photos that were learnt from

    @property
    def unseen(self) -> Tensor:
        """[pairs] bool."""
        return self.priors[2] < 0


class Ensemble(NamedTuple):
    """How much each member and each prior counts."""

    members: dict[str, float]
    priors: Tensor  # [3]
    floor: float  # the share of the probability that all pairs get alike, so that one wrong label bends no weight
    loss: float  # the log loss on held-out photos, with a charge for each member

    def offsets(self, of_members: Mapping[str, Tensor], priors: Tensor) -> Tensor:
        """[pairs]: the part of each score that depends on no photo."""
        total = self.priors @ priors
        for name, weight in self.members.items():
            total = total + weight * of_members[name]
        return total

    def answers(self, folds: Sequence[FoldScores], terms: Terms, rows: np.ndarray, groups: np.ndarray) -> FoldAnswers:
        """What it says of the folds' photos. `rows` and `groups` are theirs, one fold after another."""
        parts = []
        for fold in folds:
            offsets = self.offsets(fold.offsets, fold.priors)
            for start in range(0, len(fold.labels), _BLOCK):
                block = slice(start, start + _BLOCK)
                values = torch.stack([weight * fold.terms[name][block] for name, weight in self.members.items()]).sum(0)
                parts.append(self._answer(values, offsets, fold.labels[block], fold.unseen, terms))
        return FoldAnswers(
            rows, groups, **{name: torch.cat([part[name] for part in parts]).numpy() for name in parts[0]}
        )

    def _answer(
        self, values: Tensor, offsets: Tensor, labels: Tensor, unseen: Tensor, terms: Terms
    ) -> dict[str, Tensor]:
        """The fields of `FoldAnswers`, from the terms' [photos, terms] values and the pairs' offsets."""
        shape = terms.states, terms.objects
        arrays = values, offsets.view(shape), terms.common, unseen.view(shape), labels
        pairs, scores, label_ranks = map(torch.from_numpy, standings(*(array.numpy() for array in arrays)))
        named = torch.stack([pairs // terms.objects, pairs % terms.objects], dim=-1)  # [photos, 4, 2]
        fits = ((named == labels[:, None]) | (labels[:, None] == UNKNOWN)).all(-1) & scores.isfinite()
        (labelled,), (total,) = _log_sums(values.double()[None], offsets.double()[None], labels[None], terms)
        probabilities = (scores[:, [FIRST, SECOND]] - total[:, None]).exp().clamp(max=1).float()
        first, second = (probabilities * (1 - self.floor) + self.floor / len(offsets)).T
        return {
            "labels": labels,
            "named": named[:, FIRST],
            "probabilities": first,
            # These have no floor, which would hide the worst.
            "label_probabilities": (labelled - total).clamp(max=0).exp(),
            "label_ranks": label_ranks,
            "gaps": first - second,
            "leads": scores[:, BEST_SEEN] - scores[:, BEST_UNSEEN],
            "best_of_kind": fits[:, [BEST_SEEN, BEST_UNSEEN]],
        }


def weigh(
    names: Sequence[str], by_photo: Sequence[FoldScores], by_pair: Sequence[FoldScores], terms: Terms
) -> Ensemble:
    """The best ensemble of these members.

    The folds `by_pair` hold out whole pairs. They count only as far as those `by_photo` have too few unseen pairs.
    """
    new_share = _missing_unseen_share(by_photo, terms) if by_pair else 0.0
    in_all = np.clip(_MOST_SCORES // (terms.states * terms.objects), _FEWEST_PHOTOS, _PHOTOS)
    folds = [_thinned(fold, in_all // len(by_photo)) for fold in by_photo]
    photos = sum(len(fold.labels) for fold in folds)
    shares = _photo_shares(folds, 1 - new_share)
    if new_share:
        new_folds = [_thinned(fold, in_all // len(by_photo)) for fold in by_pair]
        folds += new_folds
        shares += _photo_shares(new_folds, new_share)

    counted = _padded(shares).double()  # [folds, photos]
    labels = _padded([fold.labels for fold in folds])
    member_terms = [_padded([fold.terms[name] for fold in folds]) for name in names]
    all_terms = torch.stack(member_terms, dim=-1).double()  # [folds, photos, terms, members]
    tables = [torch.stack([*(fold.offsets[name] for name in names), *fold.priors]) for fold in folds]
    all_offsets = torch.stack(tables, dim=1).double().flatten(1)  # [members and priors, folds × pairs]
    by_chance = torch.where(labels == UNKNOWN, 0.0, -torch.tensor([terms.states, terms.objects]).log()).sum(-1)

    def log_loss(logs: Tensor) -> Tensor:
        weights = logs[:-1].exp()
        floor = logs[-1]  # as a logit
        offsets = (weights[None] @ all_offsets).view(len(folds), -1)
        by_model = label_log_probabilities(all_terms @ weights[: len(names)], offsets, labels, terms)
        return -(counted * torch.logaddexp(by_model + F.logsigmoid(-floor), by_chance + F.logsigmoid(floor))).sum()

    first_weights = [2 / (len(names) * _spread(by_photo[0], name, terms)) for name in names]
    start = torch.tensor([*first_weights, *_FIRST_PRIOR_WEIGHTS, _FIRST_FLOOR]).double().log()

    def objective(logs: Tensor) -> Tensor:
        pull = _PULL * (logs - start)[:-1].square().sum()
        # The floor is found as if one more photo had a label drawn at random, and one more did not.
        pull = pull - F.logsigmoid(logs[-1]) - F.logsigmoid(-logs[-1])
        return log_loss(logs) + pull / photos

    logs = minimise(objective, start)
    weights = logs[:-1].exp().float()
    return Ensemble(
        members=dict(zip(names, weights[: len(names)].tolist(), strict=True)),
        priors=weights[len(names) :],
        floor=float(logs[-1].sigmoid()),
        loss=float(log_loss(logs)) + len(names) / photos,
    )


def label_log_probabilities(values: Tensor, offsets: Tensor, labels: Tensor, terms: Terms) -> Tensor:
    """[folds, photos], from the terms' [folds, photos, terms] values, [folds, pairs] and [folds, photos, 2].

    It is the softmax over all pairs, summed over those that fit the labels.
    """
    labelled, total = _log_sums(values, offsets, labels, terms)
    return (labelled - total).clamp(max=0)


def _log_sums(values: Tensor, offsets: Tensor, labels: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    """The logsumexp of the scores of the pairs that fit the labels, and of all. No score is held for each pair."""
    common = terms.common
    states, objects, common_pairs = values.split([terms.states, terms.objects, len(common)], dim=-1)
    common_pairs = common_pairs + offsets[:, None, common]
    rare_offsets = offsets.index_fill(1, common, _NEVER)
    top_offset = rare_offsets.detach().amax(1, keepdim=True)
    rare_table = (rare_offsets - top_offset).exp().unflatten(1, (terms.states, terms.objects))

    def log_sum(states: Tensor, objects: Tensor) -> Tensor:
        top_state = states.detach().amax(-1, keepdim=True)
        top_object = objects.detach().amax(-1, keepdim=True)
        total = ((states - top_state).exp() @ rare_table * (objects - top_object).exp()).sum(-1, keepdim=True)
        of_rare = (total + 1e-300).log() + top_state + top_object + top_offset[:, None]
        of_common = states[..., common // terms.objects] + objects[..., common % terms.objects] + common_pairs
        return torch.cat([of_rare, of_common], dim=-1).logsumexp(-1)

    state_labels, object_labels = labels.unbind(-1)
    if (labels == UNKNOWN).any():
        fitting_states = states.where(_fits(state_labels, terms.states), _NEVER)
        fitting_objects = objects.where(_fits(object_labels, terms.objects), _NEVER)
        labelled = log_sum(fitting_states, fitting_objects)
    else:  # one pair fits, which is quicker
        pairs = state_labels * terms.objects + object_labels
        places = torch.stack([state_labels, terms.states + object_labels, terms.places[pairs]], dim=-1)
        labelled = F.pad(values, (0, 1)).gather(-1, places).sum(-1) + offsets.gather(1, pairs)
    return labelled, log_sum(states, objects)


def _fits(labels: Tensor, classes: int) -> Tensor:
    """[..., classes] bool: a photo's own class, or every class if it has no such label."""
    return (labels[..., None] == torch.arange(classes)) | (labels[..., None] == UNKNOWN)


def _thinned(fold: FoldScores, most: int) -> FoldScores:
    photos = len(fold.labels)
    rows = np.linspace(0, photos - 1, min(photos, most)).astype(int)
    return fold._replace(labels=fold.labels[rows], terms={name: values[rows] for name, values in fold.terms.items()})


def _photo_shares(folds: Sequence[FoldScores], total: float) -> list[Tensor]:
    """For each fold, its photos' equal shares of the total."""
    photos = sum(len(fold.labels) for fold in folds)
    return [torch.full((len(fold.labels),), total / photos) for fold in folds]


def _padded(parts: list[Tensor]) -> Tensor:
    return pad_sequence(parts, batch_first=True)


def _missing_unseen_share(folds: Sequence[FoldScores], terms: Terms) -> float:
    """How far the share of held-out photos with an unseen pair falls short of that which new photos will have."""
    unseen = []
    for fold in folds:
        states, objects = fold.labels[(fold.labels != UNKNOWN).all(1)].T
        unseen.append(fold.unseen[states * terms.objects + objects])
    return max(0.0, _NEW_PAIRS - float(torch.cat(unseen).float().mean()))


def _spread(fold: FoldScores, name: str, terms: Terms) -> float:
    """Half of how far a member's best score typically stands above its fifth best."""
    scores = terms.pair_scores(fold.terms[name][:32]) + fold.offsets[name]
    best = scores.topk(min(5, scores.shape[1])).values
    spread = float((best[:, 0] - best[:, -1]).mean()) / 2
    return spread if spread > 1e-6 and math.isfinite(spread) else 1.0
