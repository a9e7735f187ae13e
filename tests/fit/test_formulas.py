"""The quick forms that `fit` uses, beside slow and obvious ones."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pairspace.fit.cross_validation import pair_folds, photo_folds
from pairspace.fit.ensemble import label_log_probabilities
from pairspace.fit.examples import Examples
from pairspace.fit.standings import standings
from pairspace.heads.blend import Terms
from pairspace.heads.members import discriminate
from pairspace.runs.accuracy import Answers, share_of
from pairspace.runs.calibration import curve_logits


def examples_of(photos, width, seed=0):
    rng = np.random.default_rng(seed)
    labels = torch.tensor(rng.integers((4, 3), size=(photos, 2)))
    counts = torch.zeros(12, dtype=torch.long)
    counts[[7, 0, 5]] = torch.tensor([3, 2, 1])  # so that only these pairs have a term
    examples = Examples.of(torch.tensor(rng.normal(size=(photos, width))).float(), labels, (4, 3))
    return replace(examples, terms=Terms(counts.view(4, 3)))


@pytest.mark.parametrize("partial", [False, True])
def test_label_probabilities_are_a_softmax_over_every_pair(partial):
    examples = examples_of(30, 10)
    terms, offsets, labels = 3 * examples.features.double(), torch.linspace(-2, 2, 12).double(), examples.labels
    if partial:
        labels[::3, 0], labels[1::3, 1] = -1, -1
    table = (examples.terms.pair_scores(terms) + offsets).softmax(1).view(30, 4, 3)
    slow = [
        own[tuple(slice(None) if n < 0 else n for n in pair)].sum() for own, pair in zip(table, labels, strict=True)
    ]
    quick = label_log_probabilities(terms[None], offsets[None], labels[None], examples.terms)[0]
    assert torch.allclose(quick.exp(), torch.stack(slow))


@pytest.mark.parametrize("seed", range(6))
def test_standings_are_those_of_every_pairs_score(seed):
    rng = np.random.default_rng(seed)
    examples = examples_of(40, 10, seed)
    labels = np.where(rng.random((40, 2)) < 0.2 * (seed % 2), -1, examples.labels.numpy())
    offsets, unseen = rng.normal(size=(4, 3)).astype(np.float32), rng.random((4, 3)) < seed / 6
    found = standings(examples.features.numpy(), offsets, examples.terms.common.numpy(), unseen, labels)
    scores = examples.terms.pair_scores(examples.features).numpy() + offsets.ravel()
    for photo, (own, label) in enumerate(zip(scores, labels, strict=True)):
        of_kinds = [np.where(kind.ravel(), own, -np.inf) for kind in (~unseen, unseen)]
        assert found.pairs[photo].tolist() == [*np.argsort(-own)[:2], *map(np.argmax, of_kinds)]
        assert found.scores[photo] == pytest.approx([*np.sort(own)[:-3:-1], *map(np.max, of_kinds)], abs=1e-5)
        of_label = own.reshape(4, 3)[tuple(slice(None) if n < 0 else n for n in label)].max()
        assert found.label_ranks[photo] == (own > of_label).sum()


@pytest.mark.parametrize("photos", [15, 60, 9000])
def test_the_discriminant_gives_gaussian_log_densities(photos):
    examples = examples_of(photos, 20)
    design = examples.terms.pair_scores(torch.eye(10)).T  # [pairs, terms]
    centred, own = examples.features - examples.features.mean(0), design[examples.pairs]
    means = design @ torch.linalg.solve(own.T @ own + torch.tensor([0.05] * 7 + [0.5] * 3).diag(), own.T @ centred)
    residuals = centred - means[examples.pairs]
    precision = (residuals.T @ residuals / photos + 0.2 * centred.square().mean() * torch.eye(20)).inverse()
    gaps = centred[:, None] - means
    weight, bias, offsets = discriminate(examples.batch, examples.terms, 0.2, 0.5)
    scores = examples.terms.pair_scores(examples.features @ weight.T + bias) + offsets
    assert torch.allclose(scores.log_softmax(1), (-(gaps @ precision * gaps).sum(2) / 2).log_softmax(1), atol=1e-2)


@pytest.mark.parametrize("seed", range(5))
def test_no_fold_divides_a_group_or_learns_a_pair_that_it_holds_out(seed):
    rng = np.random.default_rng(seed)
    labels, groups = rng.integers((5, 4), size=(200, 2)), rng.integers(120, size=200)
    by_photo, by_pair = photo_folds(labels, groups, rng), pair_folds(labels, groups, 5, rng)
    assert sorted(np.concatenate([each.held_out for each in by_photo])) == [*range(200)] and by_pair
    assert all({*groups[learnt]}.isdisjoint(groups[held_out]) for learnt, held_out in by_photo + by_pair)
    assert all({*(labels @ [4, 1])[learnt]}.isdisjoint((labels @ [4, 1])[held_out]) for learnt, held_out in by_pair)


def test_intervals_cover_the_truth_when_groups_fail_together():
    assert share_of(np.arange(100) < 80, np.arange(100))[1:3] == pytest.approx((0.711, 0.867), abs=2e-3)  # Wilson's
    rng, groups = np.random.default_rng(0), np.arange(40).repeat(10)
    shares = [share_of(rng.random(400) < rng.beta(0.8, 0.2, 40)[groups], groups) for _ in range(300)]
    assert 0.9 < np.mean([each.low <= 0.8 <= each.high for each in shares]) < 0.99


def test_the_calibration_error_weighs_each_bin_by_its_photos():
    labels, named = np.zeros((4, 2), int), np.array([[0, 0], [0, 0], [1, 0], [0, 0]])
    answers = Answers(np.arange(4), np.arange(4), labels, named, np.array([1.0, 0.95, 0.9, 0.25]))
    assert answers.calibration_error() == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.75)
    assert replace(answers, labels=labels - [1, 0]).calibration_error() is None


@pytest.mark.parametrize("bias", [-0.3, 0, 0.4])
@pytest.mark.parametrize("products", [False, True])
def test_the_curve_of_a_trained_run_changes_no_rank(bias, products):
    rng = np.random.default_rng(0)
    scores, unseen, curve = map(torch.tensor, (rng.random((20, 30)) ** 3, rng.random(30) < 0.5, rng.random(4)))
    assert (curve_logits(scores, unseen, bias, curve, products).argsort() == (scores + bias * unseen).argsort()).all()
