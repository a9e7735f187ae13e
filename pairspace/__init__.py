"""Compositional zero-shot learning on cached features."""

from pairspace.compat.moved import forward_moved_modules
from pairspace.errors import PairspaceError

forward_moved_modules()

__version__ = "0.2.0"
__all__ = ["PairspaceError"]
