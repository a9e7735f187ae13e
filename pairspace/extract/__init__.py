"""From photos to features, through a frozen backbone."""

from typing import TYPE_CHECKING

from pairspace.runtime.lazy import lazy_names

if TYPE_CHECKING:
    from pairspace.extract.job import extract
    from pairspace.extract.neighbours import neighbors, neighbors_of_text

# They need timm, and decoding does not.
__getattr__ = lazy_names(__name__, extract="job", neighbors="neighbours", neighbors_of_text="neighbours")
__all__ = ["extract", "neighbors", "neighbors_of_text"]
