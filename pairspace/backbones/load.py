"""Loading pretrained networks from timm, the model hub or a file. Weights that cannot be had are an error."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pairspace.backbones.hub import downloaded_commit, find_model_folder, hub_remedy, refuse_open_clip, split_revision
from pairspace.backbones.hub_models import HubModel, is_hub_model
from pairspace.backbones.weights import State, renamed, weights_hash
from pairspace.errors import PairspaceError, first_line, some
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.inputs import as_given, first_bytes, reading
from pairspace.storage.tensors import load_tensors
from pairspace.storage.torch_files import load_torch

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
        return map(weights_hash, _namings(self.model))


def load_backbone(name: str | None = None, weights: PathLike | None = None) -> Backbone:
    """A timm model with its published weights, or with those in the file `weights`.

    `name` may also be a transformers model (OWNER/NAME, or a folder), a weights file, or a fine-tuned run.
    """
    if name:
        name = name.removeprefix("timm/")
    if name and Path(name, FINE_TUNED_FILE).is_file():  # a run
        name = str(Path(name, FINE_TUNED_FILE))
    if name and not weights and Path(name).is_file():
        return _from_file(as_given(name), architecture=None)
    if weights is not None:
        return _from_file(as_given(weights), architecture=name)
    if name and is_hub_model(name):
        return _from_transformers(name)
    return _from_timm(name or DEFAULT_BACKBONE)


def stored_names(model: Any, state: State) -> State:
    """Rename a state of the model for storage, so that any version of its library will understand it."""
    return renamed(state, model.state_dict(), next(_namings(model)))


def current_names(model: Any, state: State) -> State:
    """Rename a stored state of the model to the names that its tensors now have."""
    current = model.state_dict()
    for naming in _namings(model):
        outdated = {name: tensor for name, tensor in naming.items() if name not in current}
        state = renamed(state, outdated, current)
    return state


def _namings(model: Any) -> Iterator[State]:
    if isinstance(model, HubModel):
        return model.namings()
    return iter([model.state_dict()])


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


def _from_file(path: Path, architecture: str | None) -> Backbone:
    state, metadata = _read_weights(path)
    architecture = architecture or find_model_folder(metadata.get("architecture", "resnet18"))
    model = _create_model(architecture, pretrained=False)
    state = _without_classifier(model, current_names(model, state))

    expected = model.state_dict()
    unexpected = [key for key in state if key not in expected or expected[key].shape != state[key].shape]
    missing = [key for key in expected if key not in state and not key.endswith("num_batches_tracked")]
    if unexpected or missing:
        raise PairspaceError(
            f"{path} does not fit {architecture}: {some(unexpected + missing, 3)} are missing, extra or of another "
            "shape. Name the file's architecture with --backbone, beside --weights."
        )
    model.load_state_dict(state, strict=False)
    name = metadata.get("name") or f"{architecture.split('.')[0]} ({path.name})"
    return Backbone(name, architecture, path, model)


def _without_classifier(model: Any, state: State) -> dict[str, torch.Tensor]:
    modules = model.pretrained_cfg.get("classifier") or ()
    if isinstance(modules, str):
        modules = [modules]
    prefixes = tuple(f"{module}." for module in modules)
    return {key: tensor for key, tensor in state.items() if not key.startswith(prefixes)}


def _create_model(name: str, pretrained: bool) -> Any:
    with torch.random.fork_rng(devices=[]):  # building a model would draw from the caller's generator
        if is_hub_model(name):
            return HubModel(name).eval()
        return _create_timm_model(name, pretrained).eval()


def _create_timm_model(name: str, pretrained: bool) -> Any:
    import timm  # it takes two seconds

    names_source = ":" in name  # such as hf-hub:OWNER/NAME, which timm resolves itself
    model_name, revision = (name, None) if names_source else split_revision(name)
    if not names_source and not timm.is_model(model_name):
        refuse_open_clip(name)
        similar = timm.list_pretrained(f"*{name.split('.')[0][:6]}*")
        hint = f" Similar names: {some(similar)}." if similar else ""
        raise PairspaceError(
            f"The backbone {name!r} is neither a timm model nor a file.{hint} "
            "`timm.list_pretrained()` lists the models."
        )
    options: dict[str, Any] = {"pretrained": pretrained, "num_classes": 0}
    try:
        if revision:
            repository = timm.get_pretrained_cfg(model_name).hf_hub_id
            options["pretrained_cfg_overlay"] = {"hf_hub_id": f"{repository}@{revision}"}
        model = timm.create_model(model_name, **options)
        if hasattr(model, "dynamic_img_size"):  # a transformer that can be told to take any size
            model = timm.create_model(model_name, dynamic_img_size=True, **options)
    except Exception as error:  # the hub client's errors have no common base
        refuse_open_clip(name)
        remedy = "Check the name and the network connection, or get the file another way and pass --weights FILE."
        raise PairspaceError(
            f"The weights of {name} could not be loaded: {first_line(error)}\n{hub_remedy(error) or remedy}"
        ) from error
    return model


def _read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors in a file, and its metadata, in which a fine-tuned backbone states its name and architecture."""
    with reading(path, "is damaged"):
        # A safetensors file begins with an eight-byte length, and then JSON.
        if path.suffix == ".safetensors" or first_bytes(path)[8:9] == b"{":
            return _read_safetensors(path)
    return _read_checkpoint(path), {}


def _read_safetensors(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    is_in_run = path.name == FINE_TUNED_FILE and path.with_name("run.json").exists()
    if is_in_run or {"sha256", "architecture"} <= metadata.keys():  # we wrote it, so its checksum must hold
        return load_tensors(path, "Restore it, or fine-tune again.")
    return load_file(path), metadata


def _read_checkpoint(path: Path) -> dict[str, torch.Tensor]:
    """Read a state that torch saved, alone or within a training script's checkpoint."""
    state = load_torch(path)
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(state, dict) and key in state:
            state = state[key]
            break
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise PairspaceError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}  # DataParallel adds that
