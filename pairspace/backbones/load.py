"""Loading pretrained networks from timm, the model hub or a file. Weights that cannot be had are an error."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from pairspace.backbones.checkpoints import find_states, preferred_prefix, read_weights
from pairspace.backbones.folders import has_processor, read_config, split_options, timm_architecture, weights_in
from pairspace.backbones.hub import downloaded_commit, find_model_folder, hub_remedy, refuse_open_clip, split_revision
from pairspace.backbones.hub_models import HubModel, is_hub_model
from pairspace.backbones.weights import model_namings, weights_hash
from pairspace.errors import PairspaceError, first_line, some
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.inputs import as_given

log = logging.getLogger(__name__)

DEFAULT_BACKBONE = "resnet18.a1_in1k"


@dataclass(frozen=True)
class Backbone:
    """A pretrained network, and where its weights came from."""

    name: str  # as printed beside every figure
    architecture: str  # the name that builds the network
    weights_file: Path | None
    model: Any  # a timm model without its classifier, or a HubModel, in evaluation mode
    commit: str | None = None  # of the model hub, if it came from there
    recorded_hash: str | None = None  # one of `hashes`, under which stored work goes on

    def weights_hash(self) -> str:
        """The hash that caches and runs record for these weights."""
        return self.recorded_hash or next(self.hashes())

    def hashes(self) -> Iterator[str]:
        """Every hash that these weights may have been recorded with, one for each naming of their tensors."""
        return map(weights_hash, model_namings(self.model))


class Recorded(NamedTuple):
    """The backbone that a stored cache or run was made with."""

    architecture: str
    weights_sha256: str


def load_backbone(
    name: str | None = None, weights: PathLike | None = None, recorded: Recorded | None = None
) -> Backbone:
    """A timm model with its published weights, or with those in the file `weights`.

    `name` may also be a transformers model (OWNER/NAME), a model's folder, a weights file, or a fine-tuned run.
    With `recorded`, a file is read as it was then, and the result has `recorded_hash` if its weights are the same.
    """
    backbone = _load(name or "", weights, recorded)
    if recorded and recorded.weights_sha256 in backbone.hashes():
        return replace(backbone, recorded_hash=recorded.weights_sha256)
    return backbone


def _load(name: str, weights: PathLike | None, recorded: Recorded | None) -> Backbone:
    if weights and split_options(name)[1]:  # it is no path, and may be too long for one
        return _from_file(as_given(weights), name, recorded)
    if not recorded:
        name = name.removeprefix("local-dir:")  # timm's own name for a folder
    if not Path(name).exists():
        name = name.removeprefix("timm/")
    if name and Path(name, FINE_TUNED_FILE).is_file():  # a run
        name = str(Path(name, FINE_TUNED_FILE))
    if name and not weights and Path(name).is_file():
        return _from_file(as_given(name), "", recorded)
    if name and (architecture := timm_architecture(Path(name))):
        return _from_file(as_given(weights or name), architecture, recorded)
    if weights is not None:
        return _from_file(as_given(weights), name, recorded)
    if name and is_hub_model(name):
        return _from_transformers(name)
    return _from_timm(name or DEFAULT_BACKBONE)


def _from_transformers(name: str) -> Backbone:
    model = _create_model(name, pretrained=True)
    if Path(name).is_dir():
        return Backbone(name, str(Path(name).resolve()), None, model)
    return Backbone(name, name, None, model, downloaded_commit(name, "config.json"))


def _from_timm(name: str) -> Backbone:
    model = _create_model(name, pretrained=True)
    config = model.pretrained_cfg
    if ":" in name or "@" in name:  # it names a source or a revision, which the configuration would lose
        full_name = name
    elif config.get("tag"):
        full_name = f"{config['architecture']}.{config['tag']}"
    else:
        full_name = config["architecture"]
    commit = downloaded_commit(config.get("hf_hub_id", ""), "model.safetensors")
    return Backbone(full_name, full_name, None, model, commit)


def _from_file(path: Path, architecture: str, recorded: Recorded | None) -> Backbone:
    if path.is_dir():
        path = weights_in(path)
    tensors, metadata = read_weights(path)
    architecture = architecture or find_model_folder(metadata.get("architecture", ""))
    if not recorded or architecture != recorded.architecture:
        architecture = _architecture_beside(path, architecture, recorded)
    if is_hub_model(architecture) and Path(architecture).is_dir():
        architecture = str(Path(architecture).resolve())
    model = _create_model(architecture, pretrained=False)
    backbone = Backbone(metadata.get("name") or f"{_family(architecture)} ({path.name})", architecture, path, model)

    states = find_states(model, tensors, path, _family(architecture))
    if recorded and len(states) > 1:
        for state in states.values():
            model.load_state_dict(state, strict=False)
            if recorded.weights_sha256 in backbone.hashes():
                return backbone
    prefix = preferred_prefix(states, path)
    if len(states) > 1:
        others = [other.rstrip(".") for other in states if other != prefix]
        log.info(f"Taking the weights under {prefix.rstrip('.')} in {path.name}, and not those under {some(others)}.")
    model.load_state_dict(states[prefix], strict=False)
    return backbone


def _architecture_beside(path: Path, named: str, recorded: Recorded | None) -> str:
    """The architecture that a config.json beside the weights describes, unless another one is named."""
    folder = path.parent
    if described := timm_architecture(folder):
        is_same = not named or _family(named) == _family(described)
        was_unread = recorded and not split_options(recorded.architecture)[1]  # when the stored work was made
        if is_same and not was_unread:
            return described
    elif "model_type" in read_config(folder) and (not named or (is_hub_model(named) and has_processor(folder))):
        return str(folder)
    return named or "resnet18"


def _family(architecture: str) -> str:
    """An architecture's name without a folder's path, timm's tag or any options."""
    name, _ = split_options(architecture)
    return Path(name).name if Path(name).is_dir() else name.split(".")[0]


def _create_model(name: str, pretrained: bool) -> Any:
    with torch.random.fork_rng(devices=[]):  # building a model would draw from the caller's generator
        if is_hub_model(name):
            return HubModel(name).eval()
        return _create_timm_model(name, pretrained).eval()


def _create_timm_model(name: str, pretrained: bool) -> Any:
    import timm  # it takes two seconds

    name, options = split_options(name)
    names_source = ":" in name  # such as hf-hub:OWNER/NAME, which timm resolves itself
    model_name, revision = (name, None) if names_source else split_revision(name)
    if not names_source and not timm.is_model(model_name):
        refuse_open_clip(name)
        if Path(name).is_dir():
            raise PairspaceError(
                f"The folder {name} has no config.json to say which network it holds. Copy the model's own into it, "
                "or name the network with --backbone, beside --weights FILE."
            )
        similar = timm.list_pretrained(f"*{name.split('.')[0][:6]}*")
        hint = f" Similar names: {some(similar)}." if similar else ""
        raise PairspaceError(
            f"The backbone {name!r} is neither a timm model nor a file.{hint} "
            "`timm.list_pretrained()` lists the models."
        )
    options |= {"pretrained": pretrained, "num_classes": 0}
    try:
        if revision:
            repository = timm.get_pretrained_cfg(model_name).hf_hub_id
            options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{revision}"}
        model = timm.create_model(model_name, **options)
        if hasattr(model, "dynamic_img_size"):  # a transformer that can be told to take any size
            model = timm.create_model(model_name, **options | {"dynamic_img_size": True})
    except Exception as error:  # the hub client's errors have no common base
        refuse_open_clip(name)
        remedy = "Check the name and the network connection, or get the file another way and pass --weights FILE."
        raise PairspaceError(
            f"The weights of {name} could not be loaded: {first_line(error)}\n{hub_remedy(error) or remedy}"
        ) from error
    return model
