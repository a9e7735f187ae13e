"""Where a cache holds the embedding that its backbone shares with text."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pairspace.errors import PairspaceError
from pairspace.features.layers import part_name
from pairspace.settings import EMBEDDING


class SharedSpace(NamedTuple):
    layer: str
    model: str  # the name that loads it, with its text encoder
    vision_sha256: str
    precision: str
    commit: str | None


def shared_space(extraction: Mapping[str, Any]) -> SharedSpace | None:
    """Of a joined cache, that of the first part with one. A fine-tuned backbone has left its text encoder behind."""
    for number, part in enumerate(extraction.get("parts", [extraction]), 1):
        if EMBEDDING in part.get("layers", ()) and "weights_sha256" in part and "weights_file" not in part:
            layer = EMBEDDING if part is extraction else part_name(EMBEDDING, number)
            return SharedSpace(
                layer, part["architecture"], part["weights_sha256"], part["precision"], part.get("commit")
            )
    return None


def require_shared_space(extraction: Mapping[str, Any], needer: str) -> SharedSpace:
    if space := shared_space(extraction):
        return space
    raise PairspaceError(
        f"{needer} compares photos with text, and these features of {extraction['backbone']} have no layer "
        f"`{EMBEDDING}` from a CLIP or SigLIP model. Extract a new cache, as with "
        "--backbone google/siglip-base-patch16-224."
    )
