"""A small random model of each family gives its library's features, or is refused. `pytest -rs` lists the refusals."""

import json
import re

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers.models.auto import modeling_auto as auto
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from pairspace import PairspaceError
from pairspace.backbones.load import load_backbone
from pairspace.backbones.network import plain_network
from pairspace.extract.images import load_pixels
from pairspace.extract.recipes import describe_features

pytestmark = pytest.mark.slow

TASKS = ("IMAGE", "IMAGE_CLASSIFICATION", "BACKBONE", "ZERO_SHOT_IMAGE_CLASSIFICATION")
LISTED = {kind for task in TASKS for kind in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES")}
LISTED |= {kind for kind in auto.MODEL_MAPPING_NAMES if kind.endswith(("_vision", "_vision_model"))}
LISTED |= {"aimv2", "flava", "groupvit", "owlv2", "owlvit"}  # they pair a vision tower with text, for other tasks
FAMILIES = sorted(kind for kind in LISTED if not kind.startswith("timm_"))
MUST_AGREE = {"clip", "convnext", "dinov2", "efficientnet", "levit", "mobilevit", "resnet", "siglip", "swin", "vit"}
SMALL = {"hidden_size": 48, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2, "encoder_layers": 1, "decoder_layers": 1, "num_global_layers": 1}
SMALL |= {"width_coefficient": 1.0, "depth_coefficient": 0.3, "hidden_dim": 1280, "num_local_experts": 1}
SMALL |= {"d_latents": 64, "num_self_attends_per_block": 1, "encoder_hidden_size": 48}
DERIVED = ("out_features", "out_indices", "stage_names", "layer_types", "no_rope_layers", "moe_layers", "head_dim")
DERIVED += ("_out_features", "_out_indices")
# A family's processor has its defaults, unless those ask for huge photos or do not suit its default model.
PROCESSORS = {kind: {"size": {"shortest_edge": 64, "longest_edge": 64}} for kind in FAMILIES if "detr" in kind}
PROCESSORS["table-transformer"] = PROCESSORS["detr"]
PROCESSORS["donut-swin"] = {"size": {"height": 448, "width": 224}}
PROCESSORS["blip-2"] = {"size": {"height": 224, "width": 224}}
PROCESSORS["owlv2"] = {"size": {"height": 768, "width": 768}}
PROCESSORS["siglip2_vision_model"] = {"image_processor_type": "Siglip2ImageProcessor"}
# The words for a small timm model, the smallest first.
SIZES = ("test_", "zepto|atto|xxs|nano|pico|femto", "_0[25][05]$|[_abms]0(_|$)", "_ti|_t(_|$)|_xs", "11|18", "_s|768")
PHOTO = Image.fromarray(np.uint8([[(250, 200, 10), (30, 90, 200)], [(10, 20, 30), (200, 40, 120)]])).resize((300, 300))


def shrunk(settings):
    """A configuration's settings with few and narrow layers, and without those that follow from the layers."""
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            small[name] = shrunk(value)
        elif name == "depths":
            small[name] = [1] * len(value)
        elif name in SMALL and isinstance(value, int | float) and "depths" not in settings:
            small[name] = SMALL[name]
        elif name not in DERIVED:
            small[name] = value
    return small


@torch.no_grad()
def enliven(model):
    """Make the features depend on the photo and on every normalisation, as trained weights do."""
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight.normal_(0, module.weight[0].numel() ** -0.5)
        elif "Norm" in type(module).__name__ and getattr(module, "weight", None) is not None:
            module.weight.uniform_(0.8, 1.2)
            if getattr(module, "bias", None) is not None:
                module.bias.normal_(0, 0.02)
    return model.eval()


def our_feature(name, weights=None, must_agree=False):
    try:
        backbone = load_backbone(name, weights)
        _, height, width = backbone.model.pretrained_cfg["input_size"]
        spec = describe_features(backbone, view="crop" if height == width else "whole")
    except PairspaceError as error:
        assert not must_agree, error
        pytest.skip(f"refused: {error}")
    last = [layer for layer in spec.layers if layer != "embedding"][-1]
    pixels = torch.tensor(load_pixels(PHOTO, spec.preprocessing))[None]
    return plain_network(backbone.model, spec.preprocessing, [last])(pixels)[0]


def assert_agrees(ours, *theirs):
    errors = [(ours - feature).norm() / feature.norm() for feature in theirs]
    assert min(errors) < 0.05, errors  # the libraries resize a little differently


@torch.no_grad()
@pytest.mark.parametrize("kind", FAMILIES)
def test_transformers(kind, tmp_path):
    torch.manual_seed(0)
    try:
        usual = transformers.AutoConfig.for_model(kind)
        config = type(usual).from_dict(shrunk(usual.to_dict()))
        builder = transformers.AutoModel if kind in auto.MODEL_MAPPING_NAMES else transformers.AutoBackbone
        with torch.device("meta"):
            size = builder.from_config(config).num_parameters()
        if size > 8e7:
            raise MemoryError(f"{size:,} parameters")
        model = enliven(builder.from_config(config))
        model.save_pretrained(tmp_path)
    except Exception as error:
        assert kind not in MUST_AGREE
        pytest.skip(f"not built: {kind}: {error!r:.200}")
    if kind in IMAGE_PROCESSOR_MAPPING_NAMES or kind in PROCESSORS:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(PROCESSORS.get(kind, {})))
    else:
        transformers.ViTImageProcessor().save_pretrained(tmp_path)

    ours = our_feature(str(tmp_path), must_agree=kind in MUST_AGREE)
    inputs = transformers.AutoImageProcessor.from_pretrained(tmp_path)(PHOTO, return_tensors="pt")
    if kind == "vit_mae":
        model.config.mask_ratio = 0.0
    tower = getattr(model, "vision_model", model)
    output = tower(*inputs.values()) if kind.startswith("siglip2") else tower(**inputs)
    hidden = output.last_hidden_state
    if output.get("pooler_output") is not None:
        assert_agrees(ours, output.pooler_output.flatten(1))
    elif hidden.ndim == 4:
        assert_agrees(ours, hidden.mean((2, 3)))
    else:
        assert_agrees(ours, hidden[:, 0], hidden.mean(1))


def smallest(names):
    return min(names, key=lambda name: [not re.search(size, name) for size in SIZES])


@torch.no_grad()
@pytest.mark.parametrize("module", [module for module in timm.list_modules() if timm.list_models(module=module)])
def test_timm(module, tmp_path):
    torch.manual_seed(0)
    name = smallest(timm.list_models(module=module))
    with torch.device("meta"):
        size = sum(weight.numel() for weight in timm.create_model(name).parameters())
    if size > 4e7:
        pytest.skip(f"not built: {name}: {size:,} parameters")
    model = enliven(timm.create_model(name))
    save_file({key: tensor.clone() for key, tensor in model.state_dict().items()}, tmp_path / "weights.safetensors")
    ours = our_feature(name, tmp_path / "weights.safetensors")
    (tmp_path / "weights.safetensors").unlink()
    pixels = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(PHOTO)[None]
    theirs, nudged = model.forward_head(model.forward_features(torch.cat([pixels, pixels + 1e-6])), pre_logits=True)
    if (theirs - nudged).norm() > 0.05 * theirs.norm():
        pytest.skip(f"not compared: with random weights, {name} turns rounding into other features")
    assert_agrees(ours, theirs)
