import json
import subprocess
import sys

import pytest

from pairspace import PairspaceError
from pairspace.features import FeatureSpec

PREPROCESSING = {
    "resize": 236,
    "crop": 224,
    "mean": [0.5] * 3,
    "std": [0.5] * 3,
    "draft": True,
    "interpolation": "bicubic",
    "whole": [48, 32],
}
EXTRACTED = {
    "backbone": "clip",
    "architecture": "org/clip",
    "weights_sha256": "a",
    "preprocessing": PREPROCESSING,
    "precision": "float32",
    "layers": ["stage2", "embedding"],
    "views": 0,
}
IMPORTED = {"backbone": "theirs", "features_sha256": "b"}
JOINED = {"backbone": "theirs + clip", "parts": [IMPORTED, EXTRACTED]}


@pytest.mark.parametrize(
    "stored",
    [
        EXTRACTED,
        EXTRACTED | {"weights_file": "w.pt", "commit": "c", "revision": 2, "views": 3, "dtype": "float16"},
        EXTRACTED | {"preprocessing": PREPROCESSING | {"whole": None}},
        IMPORTED,
        IMPORTED | {"shape": [2, 3], "dtype": "float32"},
        IMPORTED | {"shape": [3], "dtype": "float16"},
        JOINED,
    ],
)
def test_what_is_stored_comes_back_exactly(stored):
    spec = FeatureSpec.from_json(stored)
    assert spec.as_json() == stored
    assert hash(spec) == hash(FeatureSpec.from_json(json.loads(json.dumps(spec.as_json()))))


def test_the_shared_space_is_that_of_the_first_published_backbone_with_an_embedding():
    assert FeatureSpec.from_json(EXTRACTED).shared_space() == ("embedding", "org/clip", "a", "float32", None)
    assert FeatureSpec.from_json(JOINED).shared_space().layer == "2_embedding"
    for stored in (IMPORTED, EXTRACTED | {"weights_file": "tuned.pt"}, EXTRACTED | {"layers": ["stage2"]}):
        with pytest.raises(PairspaceError, match="CSP compares photos with text"):
            FeatureSpec.from_json(stored).require_shared_space("CSP")


@pytest.mark.slow
def test_specs_are_read_and_compared_without_torch():
    program = "import sys, pairspace.extract.differences; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
