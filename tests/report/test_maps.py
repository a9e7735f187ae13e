import numpy as np

from pairspace.data import Vocabulary
from pairspace.report import maps


def test_a_large_vocabulary_gets_an_overview_and_a_legible_close_up():
    rng = np.random.default_rng(0)
    vocabulary = Vocabulary(*(tuple(f"name{index}" for index in range(n)) for n in (413, 674)))
    pairs = np.unique(rng.integers(413 * 674, size=1800))
    tally = maps.PairAccuracy(
        vocabulary, pairs, rng.integers(1, 50, len(pairs)), rng.random((1, len(pairs))), pairs % 2 == 0
    )
    (_, _, close_up), (_, _, overview) = maps.accuracy_maps(tally)
    assert len(close_up.axes[0].get_xticklabels()) == len(close_up.axes[0].get_yticklabels()) == 30
    assert sum(len(marks.get_offsets()) for marks in overview.axes[0].collections) == len(pairs)
