"""Vision models of the transformers library, such as DINOv2, CLIP and SigLIP, made to stand where timm's do."""

import copy
import inspect
import math
import re
import threading
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from pairspace.backbones.hub_loading import WITH_SHARED_SPACE, from_hub
from pairspace.backbones.stages import Stage, map_stage, patch_grid
from pairspace.backbones.weights import State, as_published, namings
from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import how_to_install, import_extra

_BEFORE_PATCHES = ("cls_token", "class_embedding", "distillation_token", "register_tokens")
_AFTER_PATCHES = ("detection_tokens",)
_ONE_AT_A_TIME = threading.Lock()  # before 5.2, transformers mixes up the hidden states of threads


class HubModel(nn.Module):
    """Of a model with a text tower, only the vision tower is kept."""

    projection: Tensor | None  # CLIP's, into the space that it shares with text

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", "hub", f"The backbone {name}")
        model, notes = from_hub("AutoModel", name, "vision backbone", output_loading_info=True)
        self.tower = getattr(model, "vision_model", model).float()
        self.place = "" if self.tower is model else "vision_model."  # of the tower in the published files
        self.tower._weight_conversions = getattr(model, "_weight_conversions", None)  # for `as_published`
        try:
            self.pretrained_cfg = _config(from_hub("AutoImageProcessor", name, "vision backbone"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PairspaceError(f"{name} does not say how it reads photos. Choose another --backbone.") from error
        self.has_shared_space = model.config.model_type in WITH_SHARED_SPACE and not notes["missing_keys"]
        projection = getattr(model, "visual_projection", None) if self.has_shared_space else None
        # Not in the state, whose hash is the tower's alone in every cache.
        self.register_buffer("projection", projection and projection.weight.detach().float(), persistent=False)
        if untrained := [key for key in notes["missing_keys"] if "pooler" not in key and "text" not in key]:
            raise PairspaceError(f"{name} has no weights for {untrained[0]}. Choose another --backbone.")
        if any("pooler" in key for key in notes["missing_keys"]):
            self.tower.pooler = None  # its weights would be random
        if isinstance(getattr(getattr(self.tower, "head", None), "attention", None), nn.MultiheadAttention):
            self.tower.head.register_forward_pre_hook(_patches_first_in_memory)
        config, inputs = self.tower.config, inspect.signature(self.tower.forward).parameters
        self.name, self.takes_patches = name, "spatial_shapes" in inputs
        self.options = {"output_hidden_states": True}
        self.options |= {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in inputs else {}
        self.masks_patches = config.model_type == "vit_mae"
        if self.masks_patches:
            config.mask_ratio = 0.0  # it would hide patches at random, even in evaluation
        self.thread_safe = tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 2)
        self.tokens = self._count_tokens()
        has_token = any(map(self._learnt_tokens, ("cls_token", "class_embedding")))
        self.prefix = has_token + getattr(config, "num_register_tokens", 0)  # all that revision 1 left out

    @property
    def revision(self) -> int:
        """2 where the features differ from those of the first release, so that a cache can say which it holds."""
        return 2 if self.masks_patches or set(self.tokens) != {(self.prefix, 0)} else 1

    @property
    def feature_info(self) -> list[dict[str, str]]:
        """As timm lists them: the last module of the stem, and then each block."""
        modules = list(self.named_modules())
        for place, (name, module) in enumerate(modules):
            if isinstance(module, nn.ModuleList) and len(module) == len(self.tokens):
                stem = next(other for other, _ in reversed(modules[:place]) if not f"{name}.".startswith(f"{other}."))
                return [{"module": stem}, *({"module": f"{name}.{block}"} for block in range(len(module)))]
        return []

    def namings(self) -> Iterator[State]:
        state = self.state_dict()
        return namings(as_published(self.tower, state, self.place, "tower."), state)

    def first_revision(self) -> "HubModel":
        """The same weights, pooled as in the caches that record no revision."""
        if self.masks_patches:
            raise PairspaceError(
                f"These features were made while {self.name} hid patches at random, so no new ones can match them. "
                "Extract them again with --overwrite, and train on those."
            )
        earlier = copy.copy(self)
        earlier.tokens = [(self.prefix, 0)] * len(self.tokens)
        return earlier

    def run_stages(self, images: Tensor) -> list[Stage]:
        hidden, pooled = self._run(images)
        stages = [_stage(each, *tokens, *images.shape[2:]) for each, tokens in zip(hidden, self.tokens, strict=True)]
        if self.tower.config.model_type == "hiera":  # its patches do not come row by row
            stages = [stage._replace(grid=None) for stage in stages]
        last = stages[-1]._replace(summary=stages[-1].token if pooled is None else pooled.flatten(1))
        return [*stages[:-1], last._replace(embed=self._embed if self.has_shared_space else None)]

    def _embed(self, stage: Stage, patches: Tensor | None) -> Tensor | None:
        """SigLIP pools by attention, which can be given any patches. CLIP has only its class token."""
        if self.projection is not None:
            return F.linear(stage.summary, self.projection) if patches is None and stage.summary is not None else None
        return stage.summary if patches is None else self.tower.head(patches)

    def _run(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each block's output, and the model's own pooled feature."""
        with nullcontext() if self.thread_safe else _ONE_AT_A_TIME:
            if self.takes_patches:
                output = self.tower(*_as_patches(images, self.tower.config.patch_size), **self.options)
            elif self.masks_patches:  # it sorts its patches by `noise`
                count = math.prod(side // self.tower.config.patch_size for side in images.shape[2:])
                order = torch.arange(count, device=images.device).expand(len(images), -1)
                output = self.tower(pixel_values=images, noise=order, **self.options)
            else:
                output = self.tower(pixel_values=images, **self.options)
        if output.hidden_states is None:
            raise ValueError(f"it gives no hidden states. {how_to_install('hub')}")
        return [*output.hidden_states[1:-1], output.last_hidden_state], getattr(output, "pooler_output", None)

    @torch.no_grad()
    def _count_tokens(self) -> list[tuple[int, int]]:
        """How many tokens come before each stage's patches, and after them. A square image has a square of patches."""
        try:
            hidden, _ = self._run(torch.zeros(1, *self.pretrained_cfg["input_size"]))
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise PairspaceError(f"{self.name} cannot be run as a backbone: {first_line(error)}") from error
        before, after = (sum(map(self._learnt_tokens, names)) for names in (_BEFORE_PATCHES, _AFTER_PATCHES))
        counts = []
        for each in hidden:
            rest = each.shape[1] - before - after
            surplus = rest - math.isqrt(rest) ** 2 if each.ndim == 3 else 0
            if surplus > 1:  # one is a class token that a later stage adds, as in PVT and DINOv3's ConvNeXt
                raise PairspaceError(
                    f"{self.name} has tokens that cannot be told from its patches. Choose another --backbone."
                )
            counts.append((before + surplus, after))
        return counts

    def _learnt_tokens(self, name: str) -> int:
        tokens = getattr(getattr(self.tower, "embeddings", None), name, None)
        return 0 if tokens is None else math.prod(tokens.shape[:-1])


def _patches_first_in_memory(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Otherwise SigLIP's pooling copies its frozen weights for each patch, which nearly doubles a photo's time."""
    return inputs[0].transpose(0, 1).contiguous().transpose(0, 1), *inputs[1:]


def _stage(hidden: Tensor, before: int, after: int, height: int, width: int) -> Stage:
    if hidden.ndim == 4:
        return map_stage(hidden)
    patches = hidden[:, before : hidden.shape[1] - after]
    return Stage(patches, hidden[:, 0] if before else None, grid=patch_grid(patches.shape[1], height, width))


def _as_patches(images: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """What SigLIP 2's NaFlex reads: [batch, patches, side² × 3], a mask of those that are there, and their grid."""
    grid = images.unfold(2, side, side).unfold(3, side, side).permute(0, 2, 3, 4, 5, 1)
    patches = grid.flatten(3).flatten(1, 2)
    present = torch.ones(patches.shape[:2], dtype=torch.int32, device=images.device)
    return patches, present, torch.tensor([grid.shape[1:3]] * len(images))


def _config(processor: Any) -> dict[str, Any]:
    """An image processor's choices, under the names that timm gives them. `resize` is ours, where it states one."""
    if hasattr(processor, "max_num_patches"):
        resize = math.isqrt(processor.max_num_patches) * processor.patch_size
    else:
        resize = dict(processor.size).get("shortest_edge") or dict(processor.size)["height"]
    crop = dict(processor.crop_size)["height"] if getattr(processor, "do_center_crop", False) else resize
    crop_pct = getattr(processor, "crop_pct", None)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    unit = 255 * (processor.rescale_factor if processor.do_rescale else 1)  # what white becomes
    return {
        "input_size": (3, crop, crop),
        "crop_pct": crop_pct or crop / resize,
        **({} if crop_pct else {"resize": resize}),
        "mean": [round(value / unit, 9) for value in mean],
        "std": [round(value / unit, 9) for value in std],
        "interpolation": Image.Resampling(int(processor.resample)).name.lower(),
    }


def is_hub_model(name: str) -> bool:
    """OWNER/NAME, with any @REVISION, or a folder that holds a model."""
    return Path(name, "config.json").is_file() or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name))
