"""How a cache's features were made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import PairspaceError
from pairspace.features.layers import part_name, part_of
from pairspace.settings import EMBEDDING
from pairspace.shapes import Shape


class SharedSpace(NamedTuple):
    """The embedding that a cache's backbone shares with a text encoder."""

    layer: str
    model: str  # the name that loads it, with its text encoder
    vision_sha256: str
    precision: str
    commit: str | None


@dataclass(frozen=True, kw_only=True)
class FeatureSpec:
    """All that decides a photo's features.

    Extracted features have `weights_sha256`, imported ones have `features_sha256`, and joined ones have `parts`.
    """

    backbone: str  # the label beside every figure
    architecture: str | None = None  # the name that builds the network
    weights_file: str | None = None
    commit: str | None = None  # on the model hub
    weights_sha256: str | None = None
    revision: int = 1  # of the way in which this kind of network is pooled
    preprocessing: Preprocessing | None = None
    precision: str | None = None  # what the network computes in
    layers: tuple[str, ...] = ()
    views: int = 0  # augmented views, beside the plain one
    features_sha256: str | None = None
    shape: Shape | None = None  # of an imported row, unless it is a float32 vector
    dtype: str = "float32"  # what the features are stored in
    parts: tuple["FeatureSpec", ...] = ()

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "FeatureSpec":
        """Read what `as_json` gave. Keys that name no field are ignored."""
        values = _with_tuples({field.name: stored[field.name] for field in fields(cls) if field.name in stored})
        if "preprocessing" in stored:
            values["preprocessing"] = Preprocessing(**_with_tuples(stored["preprocessing"]))
        values["parts"] = tuple(cls.from_json(part) for part in stored.get("parts", ()))
        return cls(**values)

    def as_json(self) -> dict[str, Any]:
        """Give the spec as it is stored. A cache's identity hashes this, so the choice of keys must never change."""
        stored: dict[str, Any] = {}
        for field in fields(self):
            value = getattr(self, field.name)
            stated_anyway = (field.name == "views" and self.preprocessing) or (field.name == "dtype" and self.shape)
            if value != field.default or stated_anyway:
                stored[field.name] = list(value) if isinstance(value, tuple) else value
        if self.preprocessing:
            stored["preprocessing"] = self.preprocessing.as_json()
        if self.parts:
            stored["parts"] = [part.as_json() for part in self.parts]
        return stored

    @property
    def sources(self) -> tuple["FeatureSpec", ...]:
        """The parts of a joined spec, or else the spec itself."""
        return self.parts or (self,)

    def sources_of(self, layers: Sequence[str]) -> dict[int, "FeatureSpec"]:
        """The sources that have any of these layers, or with none named all, by their numbers from 1."""
        wanted = set(map(part_of, layers)) if self.parts and layers else range(1, len(self.sources) + 1)
        return {number: source for number, source in enumerate(self.sources, 1) if number in wanted}

    def shared_space(self) -> SharedSpace | None:
        """Find the first source that stores an embedding which text can be compared with."""
        for number, source in enumerate(self.sources, 1):
            # Weights from a file may be fine-tuned, and then no longer match their text encoder.
            if EMBEDDING in source.layers and source.weights_sha256 and not source.weights_file:
                assert source.architecture and source.precision
                layer = part_name(EMBEDDING, number) if self.parts else EMBEDDING
                return SharedSpace(layer, source.architecture, source.weights_sha256, source.precision, source.commit)
        return None

    def require_shared_space(self, needer: str) -> SharedSpace:
        """Return the shared space, or raise an error that says that `needer` cannot do without one."""
        if space := self.shared_space():
            return space
        raise PairspaceError(
            f"{needer} compares photos with text, and these features of {self.backbone} have no layer "
            f"`{EMBEDDING}` from a CLIP or SigLIP model. Extract a new cache, as with "
            "--backbone google/siglip-base-patch16-224."
        )


def _with_tuples(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}
