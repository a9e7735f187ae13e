"""Whether features that were made at different times can stand in for each other."""

from pairspace.errors import PairspaceError
from pairspace.features import FeatureSpec

_DECISIVE = ("weights_sha256", "revision", "preprocessing")  # for extracted features


def feature_differences(trained: FeatureSpec, given: FeatureSpec) -> list[str]:
    """Name the fields in which a cache's features differ from those that a run was trained on.

    Joined features are compared part by part. Of imported features only the label is known.
    """
    if trained.weights_sha256:
        names = [name for name in _DECISIVE if getattr(trained, name) != getattr(given, name)]
        if names == ["weights_sha256"] and same_weights(trained, given):
            return []
        return names
    if trained.parts and len(trained.parts) == len(given.parts):
        names = []
        for trained_part, given_part in zip(trained.parts, given.parts, strict=True):
            names += feature_differences(trained_part, given_part)
        return list(dict.fromkeys(names))
    return [name for name in ("backbone", "parts") if getattr(trained, name) != getattr(given, name)]


def same_weights(first: FeatureSpec, second: FeatureSpec) -> bool:
    """Say whether two specs are of the same weights, which two versions of transformers may have hashed differently."""
    if first.weights_sha256 == second.weights_sha256:
        return True
    if not first.weights_sha256 or first.backbone != second.backbone:
        return False
    # These are slow to import, and two hashes under one label are rare.
    from pairspace.backbones.hub_models import is_hub_model
    from pairspace.extract.extractor import recorded_backbone

    try:
        return is_hub_model(second.architecture or "") and first.weights_sha256 in recorded_backbone(second).hashes()
    except PairspaceError:
        return False
