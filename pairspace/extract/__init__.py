"""From photos to features, through a frozen backbone."""

from typing import TYPE_CHECKING

from pairspace.runtime.lazy import lazy_names

if TYPE_CHECKING:
    from pairspace.extract.job import extract
    from pairspace.extract.new_photos import neighbors

__getattr__ = lazy_names(__name__, extract="job", neighbors="new_photos")  # they need timm; decoding does not
__all__ = ["extract", "neighbors"]
