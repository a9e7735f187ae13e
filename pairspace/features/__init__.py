"""The feature cache: one Zarr group that holds all that training needs."""

from pairspace.features.cache import Cache, open_cache
from pairspace.features.exchange import export_features, import_features, join_caches, write_cache
from pairspace.features.spec import FeatureSpec as FeatureSpec
from pairspace.features.spec import SharedSpace as SharedSpace

__all__ = ["Cache", "export_features", "import_features", "join_caches", "open_cache", "write_cache"]
