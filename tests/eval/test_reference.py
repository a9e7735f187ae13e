"""Reference figures for the protocol that need no outside file. None was computed by the code that it tests."""

import numpy as np
import pytest

from pairspace.eval import Stream, evaluate, evaluate_embeddings
from tests.eval.brute_force import FIGURES, BruteForce

# Three states and three objects, so pair = 3 × state + object. Probabilities are in eighths, so many scores tie.
SEEN = (0, 1, 4, 8)
CANDIDATES = {
    "open": range(9),
    "closed": (0, 1, 2, 3, 4, 7, 8),  # the seen pairs and the images' own
    "masked": (0, 1, 2, 4, 6, 7, 8),  # one unseen image can no longer be a hit
    "strict": (0, 2, 3, 4, 7, 8),  # a seen pair goes too
}
IMAGES = [  # of states, of objects, and the true pair
    ((6, 0, 2), (4, 2, 2), 0),
    ((4, 2, 2), (2, 4, 2), 1),
    ((4, 0, 4), (2, 5, 1), 1),
    ((0, 4, 4), (4, 2, 2), 4),
    ((2, 2, 4), (1, 1, 6), 8),
    ((4, 1, 3), (3, 0, 5), 2),
    ((2, 2, 4), (1, 0, 7), 2),
    ((2, 3, 3), (4, 2, 2), 3),
    ((1, 1, 6), (4, 4, 0), 7),
    ((2, 1, 5), (2, 3, 3), 7),
]
# Best seen, best unseen, best HM and AUC at each top-k, from the protocol's five steps in exact fractions.
# In the open world they come out otherwise if ties go to the higher pair, or if top-2 gaps are from the best seen pair.
EXPECTED = {
    ("open", 1): (4 / 5, 4 / 5, 8 / 15, 2 / 5),
    ("open", 2): (1, 1, 4 / 5, 43 / 50),
    ("closed", 1): (1, 1, 24 / 35, 29 / 50),
    ("closed", 2): (1, 1, 8 / 9, 9 / 10),
    ("masked", 1): (4 / 5, 3 / 5, 8 / 25, 6 / 25),
    ("masked", 2): (1, 4 / 5, 3 / 4, 7 / 10),
    ("strict", 1): (3 / 5, 1, 12 / 25, 3 / 10),
    ("strict", 2): (3 / 5, 1, 24 / 35, 27 / 50),
}


def by_every_path(state_probs, object_probs, pairs, seen, candidates=None, topk=1):
    """The four figures, from each way of evaluating."""
    labels, scores = np.divmod(pairs, seen.shape[1]), np.einsum("ns,no->nso", state_probs, object_probs)
    stream = Stream(seen, candidates, topk)
    stream.update(scores, *labels)
    results = {
        "products": evaluate(state_probs, object_probs, *labels, seen, candidates, topk),
        "stream": stream.result(),
        "embeddings": evaluate_embeddings(
            scores.reshape(len(pairs), -1), np.eye(seen.size), *labels, seen, candidates, topk
        ),
    }
    figures = {name: [getattr(result, key) for key in FIGURES] for name, result in results.items()}
    return figures | {"brute force": BruteForce(scores, *labels, seen, candidates, topk).published()}


@pytest.mark.parametrize(("world", "topk"), EXPECTED)
def test_worlds_masks_top_k_and_ties(world, topk):
    states, objects, pairs = map(np.array, zip(*IMAGES, strict=True))
    seen, candidates = (np.isin(np.arange(9), listed).reshape(3, 3) for listed in (SEEN, CANDIDATES[world]))
    for path, figures in by_every_path(states / 8, objects / 8, pairs, seen, candidates, topk).items():
        assert figures == pytest.approx(EXPECTED[world, topk]), path


def test_every_third_of_62_gaps_is_sampled():
    """One seen pair and one unseen. In 128ths, the seen pair leads by 1, 2, ... 62 on the unseen images.

    The biases are just under 1, 4, ... 61, where U is 0, 3, ... 60 of 62. The four seen images lead by 5.5, 20.5,
    39.5 and 59.5, so S is 1 up to the bias 4, 3/4 from 7 to 19, 1/2 from 22 to 37, 1/4 from 40 to 58, and then 0.
    The trapezoids add up to 3 + 2.625 + 9 + 1.875 + 7.5 + 1.125 + 4.5 + 0.375 = 30, in 62nds.
    The best HM is at 37, of 1/2 and 36/62. The exact curve keeps S = 1/2 up to U = 39/62.
    """
    leads = np.array([5.5, 20.5, 39.5, 59.5, *range(62, 0, -1)]) / 128
    states, objects = np.ones((66, 1)), np.stack([1 + leads, 1 - leads], axis=1) / 2
    pairs, seen = np.repeat([0, 1], [4, 62]), np.array([[True, False]])
    for path, figures in by_every_path(states, objects, pairs, seen).items():
        assert figures == pytest.approx((1, 1, 36 / 67, 30 / 62)), path
    exact = evaluate(states, objects, 0 * pairs, pairs, seen).exact
    assert (exact.best_hm, exact.auc) == pytest.approx((39 / 70, (5 + 20 + 39 + 59) / 4 / 62))
