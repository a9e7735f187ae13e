"""Compositional zero-shot learning on cached features."""

from pairspace.errors import PairspaceError
from pairspace.moved import forward_moved_modules

forward_moved_modules()

__version__ = "0.1.0"
__all__ = ["PairspaceError"]
