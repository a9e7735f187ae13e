"""From photos to cached features, through a frozen backbone."""

from pairspace.extract.job import extract

__all__ = ["extract"]
