"""The seen/unseen protocol, for any model. Needs only NumPy and Numba."""

from pairspace.eval.bootstrap import paired_bootstrap
from pairspace.eval.curves import Curve, Outcomes, Point
from pairspace.eval.evaluate import evaluate, evaluate_embeddings, top_pairs
from pairspace.eval.result import Result
from pairspace.eval.stream import Stream

__all__ = [
    "Curve",
    "Outcomes",
    "Point",
    "Result",
    "Stream",
    "evaluate",
    "evaluate_embeddings",
    "paired_bootstrap",
    "top_pairs",
]
