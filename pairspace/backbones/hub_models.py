"""Vision models of the transformers library, such as DINOv2, CLIP and SigLIP, with the interface of timm's."""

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

from pairspace.backbones.hub import WITH_SHARED_SPACE, from_hub
from pairspace.backbones.pooling import Stage, map_stage, patch_grid
from pairspace.backbones.weights import State, as_published, namings
from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import how_to_install, import_extra

# What models call their learnt tokens, by where those stand in the sequence.
_CLASS_TOKENS = ("cls_token", "class_embedding")
_BEFORE_PATCHES = (*_CLASS_TOKENS, "distillation_token", "register_tokens")
_AFTER_PATCHES = ("detection_tokens",)
_FORWARD_LOCK = threading.Lock()  # before 5.2, transformers mixes up the hidden states of threads


def is_hub_model(name: str) -> bool:
    """Whether the name is OWNER/NAME, with any @REVISION, or a folder that holds a model."""
    return Path(name, "config.json").is_file() or bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name))


class HubModel(nn.Module):
    """A transformers model as a backbone. Of a model with a text tower, only the vision tower is kept."""

    projection: Tensor | None  # CLIP's, into the space that it shares with text

    def __init__(self, name: str) -> None:
        super().__init__()
        transformers = import_extra("transformers", "hub", f"The backbone {name}")
        model, loading_info = from_hub("AutoModel", name, "vision backbone", output_loading_info=True)
        missing_weights = loading_info["missing_keys"]
        self.name = name
        self.tower = getattr(model, "vision_model", model).float()
        self.tower_prefix = "" if self.tower is model else "vision_model."  # in the published files
        self.tower._weight_conversions = getattr(model, "_weight_conversions", None)  # for `as_published`
        try:
            self.pretrained_cfg = _pretrained_cfg(from_hub("AutoImageProcessor", name, "vision backbone"))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PairspaceError(f"{name} does not say how it reads photos. Choose another --backbone.") from error

        self.has_shared_space = model.config.model_type in WITH_SHARED_SPACE and not missing_weights
        projection = None
        if self.has_shared_space and hasattr(model, "visual_projection"):
            projection = model.visual_projection.weight.detach().float()
        # Not in the state, whose hash is the tower's alone in every cache.
        self.register_buffer("projection", projection, persistent=False)

        untrained = [key for key in missing_weights if "pooler" not in key and "text" not in key]
        if untrained:
            raise PairspaceError(f"{name} has no weights for {untrained[0]}. Choose another --backbone.")
        if any("pooler" in key for key in missing_weights):
            self.tower.pooler = None  # its weights would be random
        pooling_head: Any = getattr(self.tower, "head", None)
        if isinstance(getattr(pooling_head, "attention", None), nn.MultiheadAttention):
            pooling_head.register_forward_pre_hook(_patches_first_in_memory)

        arguments = inspect.signature(self.tower.forward).parameters
        self.takes_patches = "spatial_shapes" in arguments
        self.forward_options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in arguments:
            self.forward_options["interpolate_pos_encoding"] = True
        self.masks_patches = self.tower.config.model_type == "vit_mae"
        if self.masks_patches:
            self.tower.config.mask_ratio = 0.0  # it would hide patches at random, even in evaluation
        major, minor = transformers.__version__.split(".")[:2]
        self.thread_safe = (int(major), int(minor)) >= (5, 2)
        self.extra_tokens = self._count_extra_tokens()

    @property
    def revision(self) -> int:
        """The revision of pooling, which a cache records: 1 if `first_revision` gives the same features, or else 2."""
        if self.masks_patches or self.extra_tokens != self._first_revision_tokens():
            return 2
        return 1

    def first_revision(self) -> "HubModel":
        """The same weights, pooled as in the caches that record no revision."""
        if self.masks_patches:
            raise PairspaceError(
                f"These features were made while {self.name} hid patches at random, so no new ones can match them. "
                "Extract them again with --overwrite, and train on those."
            )
        model = copy.copy(self)
        model.extra_tokens = self._first_revision_tokens()
        return model

    @property
    def feature_info(self) -> list[dict[str, str]]:
        """The names of the stages, as timm lists them: the last module of the stem, and then each block."""
        earlier_names: list[str] = []
        for name, module in self.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == len(self.extra_tokens):
                # The stem ends with the last module before the blocks that does not contain them.
                stem = next(other for other in reversed(earlier_names) if not name.startswith(f"{other}."))
                blocks = [f"{name}.{index}" for index in range(len(module))]
                return [{"module": stage} for stage in (stem, *blocks)]
            earlier_names.append(name)
        return []

    def namings(self) -> Iterator[State]:
        """The model's state under each set of names that it may have been stored with."""
        state = self.state_dict()
        published = as_published(self.tower, state, self.tower_prefix, "tower.")
        return namings(published, state)

    def run_stages(self, images: Tensor) -> list[Stage]:
        """Run [batch, 3, height, width] images, and give a stage for each block."""
        hidden_states, pooled = self._run(images)
        stages = [
            _as_stage(hidden, before, after, *images.shape[2:])
            for hidden, (before, after) in zip(hidden_states, self.extra_tokens, strict=True)
        ]
        if self.tower.config.model_type == "hiera":  # its patches do not come row by row
            stages = [stage._replace(grid=None) for stage in stages]
        summary = stages[-1].token if pooled is None else pooled.flatten(1)
        embed = self._embed if self.has_shared_space else None
        stages[-1] = stages[-1]._replace(summary=summary, embed=embed)
        return stages

    def _embed(self, stage: Stage, patches: Tensor | None) -> Tensor | None:
        """Embed some of the last stage's patches, or with None the whole photo, in the space shared with text."""
        if self.projection is None:  # SigLIP pools by attention, which can be given any patches
            return stage.summary if patches is None else self.tower.head(patches)
        if patches is not None or stage.summary is None:  # CLIP embeds only its class token
            return None
        return F.linear(stage.summary, self.projection)

    def _run(self, images: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Each block's output, and the model's own pooled feature."""
        config = self.tower.config
        with nullcontext() if self.thread_safe else _FORWARD_LOCK:
            if self.takes_patches:
                output = self.tower(*_as_patches(images, config.patch_size), **self.forward_options)
            elif self.masks_patches:  # it sorts its patches by `noise`
                patches = math.prod(side // config.patch_size for side in images.shape[2:])
                order = torch.arange(patches, device=images.device).expand(len(images), -1)
                output = self.tower(pixel_values=images, noise=order, **self.forward_options)
            else:
                output = self.tower(pixel_values=images, **self.forward_options)
        if output.hidden_states is None:
            raise ValueError(f"it gives no hidden states. {how_to_install('hub')}")
        # The first hidden state is the stem's, and the last may lack the model's final norm.
        hidden_states = [*output.hidden_states[1:-1], output.last_hidden_state]
        return hidden_states, getattr(output, "pooler_output", None)

    @torch.no_grad()
    def _count_extra_tokens(self) -> list[tuple[int, int]]:
        """How many tokens come before each stage's patches, and how many after them."""
        try:
            hidden_states, _ = self._run(torch.zeros(1, *self.pretrained_cfg["input_size"]))
        except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
            raise PairspaceError(f"{self.name} cannot be run as a backbone: {first_line(error)}") from error
        before = self._count_learnt_tokens(_BEFORE_PATCHES)
        after = self._count_learnt_tokens(_AFTER_PATCHES)
        counts = []
        for hidden in hidden_states:
            surplus = 0
            if hidden.ndim == 3:  # a square image has a square of patches, and whatever is left over is no patch
                rest = hidden.shape[1] - before - after
                surplus = rest - math.isqrt(rest) ** 2
            if surplus > 1:  # one is a class token that a later stage adds, as in PVT and DINOv3's ConvNeXt
                raise PairspaceError(
                    f"{self.name} has tokens that cannot be told from its patches. Choose another --backbone."
                )
            counts.append((before + surplus, after))
        return counts

    def _first_revision_tokens(self) -> list[tuple[int, int]]:
        """`extra_tokens` in revision 1, which takes all but a class token and any registers for patches."""
        class_tokens = min(self._count_learnt_tokens(_CLASS_TOKENS), 1)
        registers = getattr(self.tower.config, "num_register_tokens", 0)
        return [(class_tokens + registers, 0)] * len(self.extra_tokens)

    def _count_learnt_tokens(self, names: tuple[str, ...]) -> int:
        embeddings = getattr(self.tower, "embeddings", None)
        parameters = [getattr(embeddings, name, None) for name in names]
        return sum(math.prod(tokens.shape[:-1]) for tokens in parameters if tokens is not None)


def _patches_first_in_memory(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Lay out the input of SigLIP's pooling with patches as the outer dimension.

    Otherwise it copies its frozen weights for each patch, which nearly doubles a photo's time.
    """
    patches = inputs[0].transpose(0, 1).contiguous().transpose(0, 1)
    return patches, *inputs[1:]


def _as_stage(hidden: Tensor, before: int, after: int, height: int, width: int) -> Stage:
    """`hidden` is a feature map, or a sequence with `before` and `after` other tokens around its patches."""
    if hidden.ndim == 4:
        return map_stage(hidden)
    patches = hidden[:, before : hidden.shape[1] - after]
    class_token = hidden[:, 0] if before else None
    return Stage(patches, class_token, grid=patch_grid(patches.shape[1], height, width))


def _as_patches(images: Tensor, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """What SigLIP 2's NaFlex reads: [batch, patches, side² × 3], a mask of those that are there, and their grid."""
    grid = images.unfold(2, side, side).unfold(3, side, side)
    grid = grid.permute(0, 2, 3, 4, 5, 1)  # [batch, rows, columns, side, side, 3]
    patches = grid.flatten(3).flatten(1, 2)
    present = torch.ones(patches.shape[:2], dtype=torch.int32, device=images.device)
    grid_shapes = torch.tensor([grid.shape[1:3]] * len(images))
    return patches, present, grid_shapes


def _pretrained_cfg(processor: Any) -> dict[str, Any]:
    """An image processor's choices, under the names that timm gives them. `resize` is ours, where it states one."""
    if hasattr(processor, "max_num_patches"):
        resize = math.isqrt(processor.max_num_patches) * processor.patch_size
    else:
        size = dict(processor.size)
        resize = size.get("shortest_edge") or size["height"]
    crop = dict(processor.crop_size)["height"] if getattr(processor, "do_center_crop", False) else resize
    config: dict[str, Any] = {"input_size": (3, crop, crop)}
    if getattr(processor, "crop_pct", None):
        config["crop_pct"] = processor.crop_pct
    else:
        config["crop_pct"] = crop / resize
        config["resize"] = resize

    mean = processor.image_mean if processor.do_normalize else (0, 0, 0)
    std = processor.image_std if processor.do_normalize else (1, 1, 1)
    white = 255 * processor.rescale_factor if processor.do_rescale else 255  # timm's statistics take white as 1
    config["mean"] = [round(value / white, 9) for value in mean]
    config["std"] = [round(value / white, 9) for value in std]
    config["interpolation"] = Image.Resampling(int(processor.resample)).name.lower()
    return config
