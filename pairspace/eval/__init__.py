"""The seen/unseen protocol, for any model. Needs only NumPy and Numba."""

from pairspace.eval.bootstrap import paired_bootstrap
from pairspace.eval.curves import Curve, Outcomes, Point
from pairspace.eval.primitives import Result, evaluate, top_pairs

__all__ = ["Curve", "Outcomes", "Point", "Result", "evaluate", "paired_bootstrap", "top_pairs"]
