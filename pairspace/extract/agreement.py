"""The check that a backbone gives the features that its own library gives."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pairspace.backbones.hub_models import HubModel
from pairspace.backbones.load import Backbone
from pairspace.backbones.network import Normalise
from pairspace.backbones.pooling import pool, run_stages
from pairspace.backbones.preprocessing import Preprocessing
from pairspace.errors import PairspaceError, first_line
from pairspace.extract.images import load_pixels

_CORNERS = np.array([[(20, 40, 10), (240, 30, 60)], [(50, 230, 90), (110, 70, 250)]], np.uint8)
_MAX_ERROR = 1e-3  # of the last stage, as a share of its length


@torch.no_grad()
def require_agreement(backbone: Backbone, preprocessing: Preprocessing) -> None:
    """Refuse a backbone unless a probe photo gets its library's pixels from us, and those its library's last stage.

    `preprocessing` is the centre crop at the backbone's own size. The photo is square, since libraries differ in
    whether they stretch or crop one that is not, and that is the choice of --view.
    """
    model = backbone.model
    photo = Image.fromarray(_CORNERS).resize(preprocessing.size, Image.Resampling.BILINEAR)
    try:
        with torch.random.fork_rng(devices=[]):
            pixels, feature = model.run_library(photo) if isinstance(model, HubModel) else _run_timm(model, photo)
            stages = run_stages(model, pixels)
        (our_feature,) = pool(stages, [f"stage{len(stages)}"])
        levels = _pixel_error(photo, preprocessing, pixels)
    except Exception as error:  # a model's own code may raise anything
        raise _refusal(backbone, f"it cannot be run on a photo: {first_line(error).rstrip('.')}") from error

    if not levels <= 1 + 255 / preprocessing.crop:  # rounding, and a crop that is one pixel off
        raise _refusal(backbone, f"its pixels would differ from its library's by a mean of {levels:.0f} in 255")
    # Weights that give NaN pass, since the extractor names them as such.
    if our_feature.shape != feature.shape or (our_feature - feature).norm() > _MAX_ERROR * feature.norm():
        raise _refusal(backbone, "its last stage would not be the feature that its library gives")


def _run_timm(model: Any, photo: Image.Image) -> tuple[Tensor, Tensor]:
    """The [1, 3, height, width] pixels and the [1, channels] feature that timm gives a photo."""
    from timm.data import create_transform, resolve_model_data_config

    config = resolve_model_data_config(model)
    _, height, width = config["input_size"]
    if height != width:  # our crops are square
        config["crop_pct"] = 1.0
    pixels = create_transform(**config)(photo)[None]
    return pixels, model(pixels)


def _pixel_error(photo: Image.Image, preprocessing: Preprocessing, expected: Tensor) -> float:
    """The mean difference between our pixels and the library's, in levels of 255."""
    height, width = expected.shape[2:]
    if (width, height) != preprocessing.size:
        preprocessing = replace(preprocessing, whole=(width, height))
    ours = Normalise(preprocessing)(torch.tensor(load_pixels(photo, preprocessing))[None])
    return (ours - expected).abs().mean().item() * 255 * float(np.mean(preprocessing.std))


def _refusal(backbone: Backbone, cause: str) -> PairspaceError:
    return PairspaceError(f"{backbone.name} is refused, because {cause}. Choose another --backbone.")
