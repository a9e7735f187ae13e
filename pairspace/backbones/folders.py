"""A model's folder: the config.json that says how to build its network, and the file of its weights."""

import json
from pathlib import Path
from typing import Any

from pairspace.errors import PairspaceError, some
from pairspace.storage.inputs import reading

_USUAL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pth", ".pt", ".ckpt", ".tar")
# What timm's config.json says about photos.
_PHOTO_SETTINGS = ("input_size", "fixed_input_size", "interpolation", "crop_pct", "crop_mode", "mean", "std")


def read_config(folder: Path) -> dict[str, Any]:
    """The folder's config.json, or nothing if it has none."""
    path = folder / "config.json"
    if not path.is_file():
        return {}
    with reading(path):
        config = json.loads(path.read_bytes())
    return config if isinstance(config, dict) else {}


def has_processor(folder: Path) -> bool:
    """Whether the folder says how a transformers model reads photos."""
    return any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json"))


def timm_architecture(folder: Path) -> str | None:
    """The network that a timm model's folder describes, or None for any other folder.

    It is timm's name and then the folder's settings as JSON, so that what records it needs only the weights.
    """
    config = read_config(folder)
    stated = config.get("pretrained_cfg", config)  # early folders have a single level
    if not isinstance(config.get("architecture"), str) or ("pretrained_cfg" not in config and "mean" not in config):
        return None
    from timm.models import PretrainedCfg

    defaults = PretrainedCfg()
    with reading(folder / "config.json"):
        overlay = {key: stated.get(key, getattr(defaults, key)) for key in _PHOTO_SETTINGS}
        options = {**(config.get("model_args") or {}), "pretrained_cfg_overlay": overlay}
    return f"{config['architecture']} {json.dumps(options)}"


def split_options(architecture: str) -> tuple[str, dict[str, Any]]:
    """Split an architecture into its name and any options of `timm.create_model` that follow it."""
    name, brace, options = architecture.partition(' {"')
    return name, json.loads(brace + options) if brace else {}


def weights_in(folder: Path) -> Path:
    """The file of weights in a model's folder, or the index of its shards."""
    for name in _USUAL_FILES:
        if (folder / name).exists():
            return folder / name
    files = sorted(path.name for path in folder.iterdir() if path.suffix in _WEIGHTS_SUFFIXES)
    if len(files) != 1:
        found = f"several files of weights: {some(files)}" if files else "no file of weights"
        raise PairspaceError(f"{folder} has {found}. Name the file with --weights.")
    return folder / files[0]
