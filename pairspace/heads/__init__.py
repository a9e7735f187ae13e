"""The methods. A new one is a file here and a line in HEADS."""

from pairspace.heads.base import Batch, Head, Task
from pairspace.heads.kgsp import KGSP
from pairspace.heads.knn import NearestNeighbours
from pairspace.heads.visprod import VisProd

HEADS: dict[str, type[Head]] = {"kgsp": KGSP, "visprod": VisProd, "knn": NearestNeighbours}

__all__ = ["HEADS", "Batch", "Head", "Task"]
