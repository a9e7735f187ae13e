"""Weighing members so that the held-out photos' labels are likeliest. That both blends and calibrates them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pairspace.data.dataset import UNKNOWN
from pairspace.fit.examples import Examples
from pairspace.fit.priors import FIRST_WEIGHTS
from pairspace.heads.blend import pair_scores
from pairspace.runs.minimising import minimise

_PHOTOS = 1000  # of each round: plenty for a handful of weights
_NEW_PAIRS = 0.05  # the share of new photos that are taken to show a pair with no photos, at least
_PULL = 1 / 8  # on the logarithm of each weight, towards where it starts: a normal prior with sd 2
_NEVER = -1e9


class Scored(NamedTuple):
    """One round's held-out photos, as the members that did not learn from them see them."""

    labels: Tensor  # [photos, 2]
    terms: dict[str, Tensor]  # by member, [photos, terms]
    offsets: dict[str, Tensor]  # by member, [pairs]
    priors: Tensor  # [3, pairs]

    @property
    def unseen(self) -> Tensor:
        """[pairs] bool."""
        return self.priors[2] < 0


class Weights(NamedTuple):
    members: dict[str, float]
    priors: Tensor  # [3]
    floor: float  # the share of the probability that all pairs get alike, so that one wrong label bends no weight
    loss: float  # the mean negative log probability of the labels, with a charge for each weight

    def offsets(self, of_members: Mapping[str, Tensor], priors: Tensor) -> Tensor:
        return sum((weight * of_members[name] for name, weight in self.members.items()), self.priors @ priors)

    def scores(self, scored: Scored, rows: slice, examples: Examples) -> Tensor:
        """[photos, pairs]."""
        terms = torch.stack([weight * scored.terms[name][rows] for name, weight in self.members.items()]).sum(0)
        return pair_scores(terms, examples.places, *examples.shape) + self.offsets(scored.offsets, scored.priors)


def weigh(names: Sequence[str], by_photo: Sequence[Scored], by_pair: Sequence[Scored], examples: Examples) -> Weights:
    """The rounds `by_pair` count only as far as those `by_photo` have too few photos of unseen pairs."""
    new = _lacking_share(by_photo, examples) if by_pair else 0.0
    rounds, shares = [*by_photo, *(by_pair if new else ())], []
    kept = [np.linspace(0, len(each.labels) - 1, min(len(each.labels), _PHOTOS)).astype(int) for each in rounds]
    for own, share in ((kept[: len(by_photo)], 1 - new), (kept[len(by_photo) :], new)):
        shares += [torch.full((len(rows),), share / sum(map(len, own))) for rows in own]
    photos = sum(map(len, kept[: len(by_photo)]))

    def padded(parts: Sequence[Tensor]) -> Tensor:  # [rounds, photos, ...]
        return pad_sequence([part[rows] for part, rows in zip(parts, kept, strict=True)], batch_first=True)

    labels, counted = padded([each.labels for each in rounds]), pad_sequence(shares, batch_first=True).double()
    terms = torch.stack([padded([each.terms[name] for each in rounds]) for name in names], -1).double()
    tables = torch.stack([torch.stack([*map(each.offsets.get, names), *each.priors], -1) for each in rounds]).double()  # type: ignore[list-item]
    chance = torch.where(labels == UNKNOWN, 0.0, -torch.tensor(examples.shape).log()).sum(-1)
    first = [2 / (len(names) * _spread(by_photo[0], name, examples)) for name in names]
    start = torch.tensor([*first, *FIRST_WEIGHTS, 0.01]).double().log()

    def misfit(logs: Tensor) -> Tensor:
        weights = logs[:-1].exp()
        own = label_log_probabilities(terms @ weights[: len(names)], tables @ weights, labels, examples)
        return -(counted * torch.logaddexp(own + F.logsigmoid(-logs[-1]), chance + F.logsigmoid(logs[-1]))).sum()

    def loss(logs: Tensor) -> Tensor:  # as if one more photo had a label drawn at random, and one more did not
        pull = _PULL * (logs - start)[:-1].square().sum() - F.logsigmoid(logs[-1]) - F.logsigmoid(-logs[-1])
        return misfit(logs) + pull / photos

    logs = minimise(loss, start)
    weights, charged = logs[:-1].exp().float(), float(misfit(logs)) + len(names) / photos
    members = dict(zip(names, weights.tolist(), strict=False))
    return Weights(members, weights[len(names) :], float(logs[-1].sigmoid()), charged)


def label_log_probabilities(terms: Tensor, offsets: Tensor, labels: Tensor, examples: Examples) -> Tensor:
    """[rounds, photos], from [rounds, photos, terms], [rounds, pairs] and [rounds, photos, 2].

    It is the softmax over all pairs, summed over those that fit the labels. No score is held for each pair.
    """
    (rows, columns), common = examples.shape, examples.common
    states, objects, own = terms.split([rows, columns, len(common)], -1)
    own = own + offsets[:, None, common]
    others = offsets.index_fill(1, common, _NEVER)
    largest = others.detach().amax(1, keepdim=True)
    table = (others - largest).exp().unflatten(1, (rows, columns))

    def log_sum(states: Tensor, objects: Tensor) -> Tensor:
        tops = [each.detach().amax(-1, keepdim=True) for each in (states, objects)]
        total = ((states - tops[0]).exp() @ table * (objects - tops[1]).exp()).sum(-1, keepdim=True)
        rest = (total + 1e-300).log() + tops[0] + tops[1] + largest[:, None]
        return torch.cat([rest, states[..., common // columns] + objects[..., common % columns] + own], -1).logsumexp(
            -1
        )

    def fitting(scores: Tensor, label: Tensor) -> Tensor:
        return scores.where(
            (label[..., None] == torch.arange(scores.shape[-1])) | (label[..., None] == UNKNOWN), _NEVER
        )

    if (labels == UNKNOWN).any():
        labelled = log_sum(fitting(states, labels[..., 0]), fitting(objects, labels[..., 1]))
    else:  # one pair fits, which is quicker
        pairs = labels[..., 0] * columns + labels[..., 1]
        places = torch.stack([labels[..., 0], rows + labels[..., 1], examples.places[pairs]], -1)
        labelled = F.pad(terms, (0, 1)).gather(-1, places).sum(-1) + offsets.gather(1, pairs)
    return (labelled - log_sum(states, objects)).clamp(max=0)


def _lacking_share(rounds: Sequence[Scored], examples: Examples) -> float:
    unseen = []
    for each in rounds:
        states, objects = each.labels[(each.labels != UNKNOWN).all(1)].T
        unseen.append(each.unseen[states * examples.shape[1] + objects])
    return max(0.0, _NEW_PAIRS - float(torch.cat(unseen).float().mean()))


def _spread(scored: Scored, name: str, examples: Examples) -> float:
    """How far a member's best score typically stands above its fifth best."""
    scores = pair_scores(scored.terms[name][:32], examples.places, *examples.shape) + scored.offsets[name]
    best = scores.topk(min(5, scores.shape[1])).values
    spread = float((best[:, 0] - best[:, -1]).mean()) / 2
    return spread if spread > 1e-6 and math.isfinite(spread) else 1.0
