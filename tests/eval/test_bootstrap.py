import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.eval import evaluate, paired_bootstrap


def test_bootstrap_is_paired_and_covers_a_known_difference():
    rng = np.random.default_rng(0)
    states, seen = rng.integers(2, size=800), np.array([[True, False], [True, False]])
    objects, luck = rng.integers(2, size=800), rng.random(800)

    def outcomes(accuracy):
        guess = np.where(luck < accuracy, states, 1 - states)
        return evaluate(np.eye(2)[guess], np.eye(2)[objects], states, objects, seen).outcomes

    assert paired_bootstrap([outcomes(0.6)], [outcomes(0.6)], resamples=50) == (0, 0, 0)
    value, low, high = paired_bootstrap([outcomes(0.7)], [outcomes(0.6)], lambda each: each.at(0).hm)
    assert low < value < high
    assert low < 0.1 < high
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(0.1 * 0.9 / 800), rel=0.25)  # unpaired would be twice this
    with pytest.raises(PairspaceError, match="same images"):
        paired_bootstrap([outcomes(0.7)], [outcomes(0.6).take(np.arange(799, -1, -1))])
