"""From photos to features, through a frozen backbone."""

from typing import TYPE_CHECKING

from pairspace.runtime.extras import lazy_names

if TYPE_CHECKING:
    from pairspace.extract.extraction import extract
    from pairspace.extract.search import neighbors, neighbors_of_text

# These are loaded on first use, since they need torch and decoding does not. No module may share a name with one of
# them: importing it would hide the function.
__getattr__ = lazy_names(__name__, extract=".extraction", neighbors=".search", neighbors_of_text=".search")
__all__ = ["extract", "neighbors", "neighbors_of_text"]
