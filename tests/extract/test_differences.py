from dataclasses import replace

import pytest

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.extract.differences import feature_differences
from pairspace.features import FeatureSpec

OURS = FeatureSpec(backbone="net", architecture="net", weights_sha256="a", preprocessing=Preprocessing())
IMPORTED = FeatureSpec(backbone="theirs", features_sha256="b")


def joined(*parts):
    return FeatureSpec(backbone=" + ".join(part.backbone for part in parts), parts=parts)


@pytest.mark.parametrize(
    ("trained", "given", "names"),
    [
        (OURS, replace(OURS, backbone="renamed", precision="float16", layers=("stage1",), views=3), []),
        (OURS, replace(OURS, weights_sha256="c"), ["weights_sha256"]),
        (OURS, replace(OURS, revision=2, preprocessing=Preprocessing(40, 32)), ["revision", "preprocessing"]),
        (OURS, IMPORTED, ["weights_sha256", "preprocessing"]),
        (IMPORTED, replace(IMPORTED, features_sha256="c"), []),
        (IMPORTED, OURS, ["backbone"]),
        (joined(OURS, IMPORTED), joined(replace(OURS, weights_file="moved"), IMPORTED), []),
        (joined(OURS, OURS), joined(*[replace(OURS, revision=2)] * 2), ["revision"]),
        (joined(OURS, IMPORTED), OURS, ["backbone", "parts"]),
    ],
)
def test_only_what_changes_the_features_is_a_difference(trained, given, names):
    assert feature_differences(trained, given) == names
