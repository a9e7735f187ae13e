"""Compositional zero-shot learning on cached features."""

from pairspace.errors import PairspaceError

__version__ = "0.3.0"
__all__ = ["PairspaceError"]
