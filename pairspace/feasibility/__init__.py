"""Scores for how feasible each pair is, and the masks they give."""

from pairspace.feasibility.mask import Mask
from pairspace.feasibility.table import Feasibility, read_feasibility

__all__ = ["Feasibility", "Mask", "read_feasibility"]
