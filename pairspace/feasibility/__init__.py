"""Scores for how feasible each pair is, where they come from, and the masks they give."""

from pairspace.feasibility.mask import Mask
from pairspace.feasibility.sources import build_feasibility
from pairspace.feasibility.table import Feasibility, read_feasibility

__all__ = ["Feasibility", "Mask", "build_feasibility", "read_feasibility"]
