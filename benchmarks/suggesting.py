"""Labelling what `suggest` picks, beside labelling at random. Both start from two photos of each pair.

To afford many rounds, the features are their leading principal components, and the head is `fit`'s two linear ones.
"""

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Bench
from benchmarks.inputs import SHARED, kept_folder
from benchmarks.photo_sets import common_labels, whole_set
from pairspace.extract import extract
from pairspace.fit.cross_validation import photo_folds, score_folds
from pairspace.fit.ensemble import weigh
from pairspace.fit.examples import Candidate, Examples, learn_member
from pairspace.fit.source import BACKBONES
from pairspace.fit.suggest import most_informative
from pairspace.report.document import Percent

_MEMBERS = ["linear", "logistic"]
_MYNTRA_PHOTOS, _MYNTRA_TEST = 5000, 2000


def against_random(bench: Bench) -> None:
    folder = kept_folder(bench.scratch)
    cards = whole_set("cards", SHARED, folder)
    caches = [
        extract(cards, folder / f"cards-{n}.zarr", recipe="best", backbone=name) for n, name in enumerate(BACKBONES)
    ]
    parts = [_standard(cache, np.arange(len(cards))) for cache in caches]
    examples = Examples.of(
        _components(torch.cat([part.features for part in parts], 1), 1024), parts[0].labels, parts[0].shape
    )
    _compare("Cards", examples, cards.rows("train"), cards.rows("test"), step=60, rounds=9, seeds=10)

    myntra = extract(whole_set("myntra", SHARED, folder), folder / "myntra-best.zarr", recipe="best", size="96x128")
    rows = np.sort(np.random.default_rng(0).permutation(common_labels(myntra.dataset))[:_MYNTRA_PHOTOS])
    whole = _standard(myntra, rows)
    labels = torch.stack([column.unique(return_inverse=True)[1] for column in whole.labels.T], dim=1)
    examples = Examples.of(_components(whole.features, 512), labels, tuple((labels.amax(0) + 1).tolist()))
    places = np.random.default_rng(0).permutation(len(rows))
    _compare("Myntra's common labels", examples, places[_MYNTRA_TEST:], places[:_MYNTRA_TEST], 150, 7, 3)


def _standard(cache, rows: np.ndarray) -> Examples:
    return Examples.load(cache, rows, Candidate("", tuple(cache.shapes)))[0]


def _components(features: Tensor, count: int) -> Tensor:
    torch.manual_seed(0)
    shares, sizes, _ = torch.svd_lowrank(features, count)
    return shares * sizes / (shares * sizes).square().mean().sqrt()


def _compare(title: str, examples: Examples, pool: np.ndarray, test: np.ndarray, step: int, rounds: int, seeds: int):
    runs = {
        name: [_label(examples, pool, test, step, rounds, seed, name == "Suggested") for seed in range(seeds)]
        for name in ("Random", "Suggested")
    }
    labels = np.mean([counts for counts, _ in runs["Random"]], axis=0)
    print(f"\n### {title}: test accuracy, mean ± sd over {seeds} seeds\n")
    print(f"| Labels | {' | '.join(f'{count:.0f}' for count in labels)} |\n|---|{'--:|' * rounds}")
    curves = {name: np.array([accuracies for _, accuracies in by_seed]) for name, by_seed in runs.items()}
    for name, curve in curves.items():
        print(f"| {name} | {' | '.join(str(Percent(column)) for column in curve.T)} |")
    reached = np.interp(curves["Random"].mean(0)[-1], np.maximum.accumulate(curves["Suggested"].mean(0)), labels)
    print(
        f"\nSuggestions reach the last accuracy of random labelling with {1 - reached / labels[-1]:.0%} fewer labels."
    )


def _label(examples: Examples, pool: np.ndarray, test: np.ndarray, step: int, rounds: int, seed: int, suggested: bool):
    """The number of labels, and the test accuracy, at each round."""
    pairs = examples.pairs.numpy()
    pool = np.random.default_rng(seed).permutation(pool)
    labelled = np.concatenate([pool[pairs[pool] == pair][:2] for pair in np.unique(pairs[pool])])
    counts = []
    accuracies = []
    for _ in range(rounds):
        probabilities = _probabilities(examples, labelled, seed)
        counts.append(len(labelled))
        accuracies.append(np.mean(probabilities[test].argmax(1).numpy() == pairs[test]))
        rest = pool[~np.isin(pool, labelled)]
        if suggested:
            first, second = probabilities[rest].topk(2).values.T.numpy()
            rest = rest[
                most_informative(examples.features[rest], examples.features[labelled], 1 - first + second, step)
            ]
        labelled = np.append(labelled, rest[:step])
    return counts, accuracies


def _probabilities(examples: Examples, labelled: np.ndarray, seed: int) -> Tensor:
    learnt = examples[labelled]
    folds = photo_folds(learnt.labels.numpy(), np.arange(len(learnt)), np.random.default_rng(seed))[:2]
    ensemble = weigh(_MEMBERS, score_folds(_MEMBERS, folds, learnt, seed), [], examples.terms)
    members = {name: learn_member(name, learnt, seed) for name in _MEMBERS}
    terms = sum(weight * members[name].learnt()(examples.features) for name, weight in ensemble.members.items())
    offsets = ensemble.offsets({name: member.offsets for name, member in members.items()}, learnt.priors())
    return (examples.terms.pair_scores(terms) + offsets).softmax(1)
