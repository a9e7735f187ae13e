"""The feature cache: one Zarr group that holds all that training needs."""

from pairspace.features.cache import Cache, open_cache
from pairspace.features.exchange import export_features, import_features
from pairspace.features.joining import join_caches
from pairspace.features.writer import write_cache

__all__ = ["Cache", "export_features", "import_features", "join_caches", "open_cache", "write_cache"]
