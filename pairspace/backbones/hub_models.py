"""Vision models of the transformers library, such as DINOv2, CLIP and SigLIP, with the interface of timm's."""

import copy
import inspect
import math
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from pairspace.backbones.folders import has_processor, timm_architecture
from pairspace.backbones.hub import WITH_SHARED_SPACE, from_hub
from pairspace.backbones.pooling import Stage, map_stage, patch_grid
from pairspace.backbones.processors import as_patches, measured_config, processed, stated_config
from pairspace.backbones.weights import State, as_published, namings
from pairspace.errors import PairspaceError, first_line

TOWER = "tower."  # begins the name of each tensor of a HubModel

# What models call their learnt tokens, by where those stand in the sequence.
_CLASS_TOKENS = ("cls_token", "class_embedding")
_BEFORE_PATCHES = (*_CLASS_TOKENS, "distillation_token", "register_tokens")
_AFTER_PATCHES = ("detection_tokens",)


def is_hub_model(name: str) -> bool:
    """Whether the name is OWNER/NAME, with any @REVISION, or a folder that holds a transformers model."""
    if os.path.isdir(name):  # noqa: PTH112, since Path raises for a name with long options
        return Path(name, "config.json").is_file() and not timm_architecture(Path(name))
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name))


class HubModel(nn.Module):
    """A transformers model as a backbone. Of a model with a text tower, only the vision tower is kept."""

    projection: Tensor | None  # CLIP's, into the space that it shares with text

    def __init__(self, name: str) -> None:
        super().__init__()

        if Path(name).is_dir() and not has_processor(Path(name)):
            raise PairspaceError(
                f"{name} has no preprocessor_config.json, which says how the model reads photos. "
                "Copy that file into it, from the model that it was trained from."
            )
        model, loading_info = from_hub("AutoModel", name, "vision backbone", output_loading_info=True)
        if model.config.model_type == "timm_wrapper":
            raise PairspaceError(f"{name} is a model of the timm library. Give --backbone hf-hub:{name}.")
        missing_weights = loading_info["missing_keys"]
        self.name = name
        self.tower = getattr(model, "vision_model", model).float()
        self.tower_prefix = "" if self.tower is model else "vision_model."  # in the published files
        self.tower._weight_conversions = getattr(model, "_weight_conversions", None)  # for `as_published`
        try:
            self.processor = from_hub("AutoImageProcessor", name, "vision backbone")
            self.stated_cfg = stated_config(self.processor)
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
        self.extra_tokens = self._count_extra_tokens()

    @cached_property
    def pretrained_cfg(self) -> dict[str, Any]:
        """How the model reads photos, as timm would state it. Stored work has its own record, and never asks."""
        try:
            return measured_config(self.processor, self.stated_cfg)
        except Exception as error:  # a processor's own code may raise anything
            raise self._cannot_run(error) from error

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
        published = as_published(self.tower, state, self.tower_prefix, TOWER)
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

    def run_library(self, photo: Image.Image) -> tuple[Tensor, Tensor]:
        """The [1, 3, height, width] pixels and the [1, channels] feature that transformers gives a photo.

        The feature of a model that pools none is its class token, or else the mean of its last hidden state.
        """
        inputs, pixels = processed(self.processor, photo)
        options = {}
        side = getattr(self.tower.config, "image_size", None)
        is_resized = pixels.shape[2:] != (side, side)
        if is_resized and "interpolate_pos_encoding" in self.forward_options:
            options["interpolate_pos_encoding"] = True
        output = self.tower(*inputs.values()) if self.takes_patches else self.tower(**inputs, **options)
        if getattr(output, "pooler_output", None) is not None:
            return pixels, output.pooler_output.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return pixels, hidden.mean((2, 3))
        tokens_before, _ = self.extra_tokens[-1]
        return pixels, hidden[:, 0] if tokens_before else hidden.mean(1)

    def _cannot_run(self, error: Exception) -> PairspaceError:
        cause = first_line(error).rstrip(".")
        return PairspaceError(f"{self.name} cannot be run as a backbone: {cause}. Choose another --backbone.")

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
        if self.takes_patches:
            output = self.tower(*as_patches(images, config.patch_size), **self.forward_options)
        elif self.masks_patches:  # it sorts its patches by `noise`
            patches = math.prod(side // config.patch_size for side in images.shape[2:])
            order = torch.arange(patches, device=images.device).expand(len(images), -1)
            output = self.tower(pixel_values=images, noise=order, **self.forward_options)
        else:
            output = self.tower(pixel_values=images, **self.forward_options)
        if output.hidden_states is None:
            raise ValueError("it gives no hidden states")
        # The first hidden state is the stem's, and the last may lack the model's final norm.
        hidden_states = [*output.hidden_states[1:-1], output.last_hidden_state]
        if not all(isinstance(hidden, Tensor) for hidden in hidden_states):
            raise ValueError("its hidden states are not tensors")
        return hidden_states, getattr(output, "pooler_output", None)

    @torch.no_grad()
    def _count_extra_tokens(self) -> list[tuple[int, int]]:
        """How many tokens come before each stage's patches, and how many after them."""
        try:
            hidden_states, _ = self._run(torch.zeros(1, *self.stated_cfg["input_size"]))
        except Exception as error:  # a model's own code may raise anything
            raise self._cannot_run(error) from error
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
