import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.data import Vocabulary
from pairspace.feasibility import Feasibility, Mask

VOCABULARY = Vocabulary(("dry", "wet"), ("cup", "dog"))
SCORES = [[0.5, -0.25], [0, 1]]


def test_a_mask_removes_zero_and_keeps_seen_pairs_unless_asked():
    source, seen = Feasibility("x", VOCABULARY, np.array(SCORES)), np.array([[False, True], [False, False]])
    assert Mask(source).kept(seen).tolist() == [[True, True], [False, True]]
    assert Mask(source, mask_seen=True).kept(seen).tolist() == [[True, False], [False, True]]
    with pytest.raises(PairspaceError, match="removes every pair"):
        Mask(source, 1, mask_seen=True).kept(seen)
