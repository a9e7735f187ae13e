"""How a photo is to be shown to a network. This needs no torch, so that checking photos need not import it."""

from dataclasses import asdict, dataclass, field
from typing import Any

from PIL import Image


@dataclass(frozen=True)
class Preprocessing:
    """Resize of the shorter side, centre crop, and normalisation. The defaults are the paper's."""

    resize: int = 256
    crop: int = 224
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    draft: bool = False  # shrink large JPEGs while decoding: far quicker, and changes pixels slightly
    interpolation: str = "bilinear"
    whole: tuple[int, int] | None = None  # in place of resize and crop, stretch the photo to this width and height
    # A fitted run's identity hashes the repr, so that must not gain a field.
    bgr: bool = field(default=False, repr=False)  # the network reads blue first
    # Apply a colour profile, keep a shrunk JPEG's true edges, and resize with torch.
    faithful: bool = field(default=False, repr=False)

    def as_json(self) -> dict[str, Any]:
        """The fields, as a cache records them. Its identity hashes these, so the last two are stated only if set."""
        stored = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        for name in ("bgr", "faithful"):
            if not stored[name]:
                del stored[name]
        return stored

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that a network is given."""
        if self.whole:
            return self.whole[0], self.whole[1]  # a cache's record gives a list
        return self.crop, self.crop

    @property
    def draft_side(self) -> int | None:
        """The least side that a JPEG may be shrunk to while it is decoded, or None to decode it in full."""
        if not self.draft:
            return None
        return max(self.whole) if self.whole else self.resize

    @property
    def resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]
