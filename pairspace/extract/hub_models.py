"""Vision models of the transformers library, such as DINOv2, CLIP and SigLIP, made to stand where timm's do."""

import inspect
import re
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from pairspace.errors import PairspaceError, first_line
from pairspace.extract.stages import Stage, by_position
from pairspace.extras import import_extra


class HubModel(nn.Module):
    """Of a model with a text tower, only the vision tower is kept."""

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", "hub", f"The backbone {name}")
        try:
            model, notes = transformers.AutoModel.from_pretrained(
                name, trust_remote_code=False, output_loading_info=True
            )
            self.tower = getattr(model, "vision_model", model).float()
            self.pretrained_cfg = _config(
                transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            )
        except Exception as error:  # the hub client's errors have no common base
            raise PairspaceError(
                f"The backbone {name} could not be loaded: {first_line(error)}\n"
                "Check the network connection and that it is a vision model, or give a folder that holds it."
            ) from error
        if untrained := [key for key in notes["missing_keys"] if "pooler" not in key and "text" not in key]:
            raise PairspaceError(f"{name} has no weights for {untrained[0]}. Choose another --backbone.")
        if any("pooler" in key for key in notes["missing_keys"]):
            self.tower.pooler = None  # its weights would be random
        embeddings = getattr(self.tower, "embeddings", None)
        has_token = any(getattr(embeddings, token, None) is not None for token in ("cls_token", "class_embedding"))
        self.prefix = has_token + getattr(self.tower.config, "num_register_tokens", 0)
        any_size = "interpolate_pos_encoding" in inspect.signature(self.tower.forward).parameters
        self.options = {"output_hidden_states": True} | ({"interpolate_pos_encoding": True} if any_size else {})

    def run_stages(self, images: Tensor) -> list[Stage]:
        output = self.tower(pixel_values=images, **self.options)
        stages = [self._stage(hidden) for hidden in (*output.hidden_states[1:-1], output.last_hidden_state)]
        pooled = getattr(output, "pooler_output", None)
        return [*stages[:-1], stages[-1]._replace(summary=stages[-1].token if pooled is None else pooled.flatten(1))]

    def _stage(self, hidden: Tensor) -> Stage:
        if hidden.ndim == 4:
            return Stage(by_position(hidden))
        return Stage(hidden[:, self.prefix :], hidden[:, 0] if self.prefix else None)


def _config(processor: Any) -> dict[str, Any]:
    """An image processor's choices, under the names that timm gives them."""
    size = dict(processor.size)
    resize = size.get("shortest_edge") or size["height"]
    crop = dict(processor.crop_size)["height"] if getattr(processor, "do_center_crop", False) else resize
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)  # what white becomes
    return {
        "input_size": (3, crop, crop),
        "crop_pct": getattr(processor, "crop_pct", None) or crop / resize,
        "mean": [round(value / unit, 9) for value in mean],
        "std": [round(value / unit, 9) for value in std],
        "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
    }


def is_hub_model(name: str) -> bool:
    """OWNER/NAME, or a folder that holds a model."""
    return Path(name, "config.json").is_file() or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))
