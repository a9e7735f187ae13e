"""From photos to features, through a frozen backbone."""

from typing import TYPE_CHECKING

from pairspace.lazy import lazy_names

if TYPE_CHECKING:
    from pairspace.extract.job import extract
    from pairspace.extract.reuse import neighbors

__getattr__ = lazy_names(__name__, extract="job", neighbors="reuse")  # they need timm; decoding does not
__all__ = ["extract", "neighbors"]
