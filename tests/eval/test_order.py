import numpy as np
import pytest

from pairspace import PairspaceError
from pairspace.eval.order import refuse_other_sorting


@pytest.mark.parametrize(
    "order", [[str(n) for n in range(12)], ["size 2", "size 9.5", "size 10"], ["-5", "-1", "3"], ["dry", "Old", "wet"]]
)
def test_columns_in_another_usual_order_are_refused_with_the_right_one(order):
    names = sorted(order)
    labels = np.arange(120) % len(names)
    columns = np.array([order.index(name) for name in names])[labels]
    zeros = np.zeros_like(labels)
    refuse_other_sorting(labels, labels, zeros, (names, ["cup"]))
    with pytest.raises(PairspaceError, match=f"its states seem to be sorted .* 100.0% .*: {', '.join(names)}"):
        refuse_other_sorting(columns, labels, zeros, (names, ["cup"]))
    with pytest.raises(PairspaceError, match="its objects seem to be sorted"):
        refuse_other_sorting(columns, zeros, labels, (["dry"], names))
