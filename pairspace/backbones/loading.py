"""Pretrained networks from timm, the model hub or a file. Weights that cannot be had are an error."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from pairspace.backbones.bare_resnet import BareResNet, downloaded_weights, resnet_depth
from pairspace.backbones.hub_loading import downloaded_commit, hub_remedy, refuse_open_clip, split_revision, where_now
from pairspace.backbones.hub_models import HubModel, is_hub_model
from pairspace.backbones.weights import State, renamed, weights_hash
from pairspace.errors import PairspaceError, first_line, some
from pairspace.storage.files import FINE_TUNED_FILE, PathLike
from pairspace.storage.opening import as_given, first_bytes, reading
from pairspace.storage.tensors import load_tensors
from pairspace.storage.torch_files import load_torch

DEFAULT_BACKBONE = "resnet18.a1_in1k"
LIBRARIES = [(is_hub_model, HubModel)]  # beside timm: whether a name is one of its models, and how to build that


@dataclass(frozen=True)
class Backbone:
    name: str  # as printed beside every figure
    architecture: str  # the name that builds the network
    weights_file: Path | None
    model: Any  # a timm model without its classifier, or a HubModel, in evaluation mode
    commit: str | None = None  # of the model hub, if it came from there
    recorded_hash: str | None = None  # one of `hashes`, under which stored work goes on

    def weights_hash(self) -> str:
        return self.recorded_hash or next(self.hashes())

    def hashes(self) -> Iterator[str]:
        """Each that these weights may have been recorded with."""
        return map(weights_hash, _namings(self.model))


def stored_names(model: Any, state: State) -> State:
    """A state of the model, under the names that any version of its library will understand."""
    return renamed(state, model.state_dict(), next(_namings(model)))


def current_names(model: Any, state: State) -> State:
    """A stored state of the model, under the names that its tensors now have."""
    current = model.state_dict()
    for naming in _namings(model):
        state = renamed(state, {name: tensor for name, tensor in naming.items() if name not in current}, current)
    return state


def _namings(model: Any) -> Iterator[State]:
    return model.namings() if isinstance(model, HubModel) else iter([model.state_dict()])


def load_backbone(name: str | None = None, weights: PathLike | None = None) -> Backbone:
    """A timm model with its published weights, or with those in the file `weights`.

    `name` may also be a transformers model (OWNER/NAME, or a folder), a weights file, or a fine-tuned run.
    """
    name = name and name.removeprefix("timm/")
    if name and Path(name, FINE_TUNED_FILE).is_file():  # a run
        name = str(Path(name, FINE_TUNED_FILE))
    if name and not weights and Path(name).is_file():
        name, weights = None, name
    if weights is None and name and _other_library(name):
        model = _create(name, pretrained=True)
        if Path(name).is_dir():
            return Backbone(name, str(Path(name).resolve()), None, model)
        return Backbone(name, name, None, model, downloaded_commit(name, "config.json"))
    if weights is None:
        model = _create(name or DEFAULT_BACKBONE, pretrained=True)
        config = model.pretrained_cfg
        hub_name = name if name and (":" in name or "@" in name) else None
        full_name = hub_name or ".".join(filter(None, (config["architecture"], config.get("tag"))))
        return Backbone(
            full_name, full_name, None, model, downloaded_commit(config.get("hf_hub_id", ""), "model.safetensors")
        )

    path = as_given(weights)
    state, notes = _read_weights(path)
    architecture = name or where_now(notes.get("architecture", "resnet18"))
    model = _create(architecture, pretrained=False)
    classifier = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{part}." for part in ([classifier] if isinstance(classifier, str) else classifier))
    state = {key: tensor for key, tensor in current_names(model, state).items() if not key.startswith(prefixes)}
    own = model.state_dict()
    misfits = [key for key in state if key not in own or own[key].shape != state[key].shape]
    misfits += [key for key in own if key not in state and not key.endswith("num_batches_tracked")]
    if misfits:
        raise PairspaceError(
            f"{path} does not fit {architecture}: {some(misfits, 3)} are missing, extra or of another shape. "
            "Name the file's architecture with --backbone, beside --weights."
        )
    model.load_state_dict(state, strict=False)
    return Backbone(notes.get("name") or f"{architecture.split('.')[0]} ({path.name})", architecture, path, model)


def load_bare_resnet(name: str, architecture: str, weights: PathLike | None) -> Backbone | None:
    """For inference alone. None for any other network, or if its weights are not at hand as timm names them."""
    if (depth := resnet_depth(architecture)) and (
        path := as_given(weights) if weights else downloaded_weights(architecture)
    ):
        with suppress(PairspaceError, KeyError, RuntimeError, ValueError):  # `load_backbone` says what is wrong
            model = BareResNet(depth, _read_weights(path)[0]).eval()
            return Backbone(name, architecture, path if weights else None, model)
    return None


def _other_library(name: str) -> Callable[[str], Any] | None:
    return next((build for recognises, build in LIBRARIES if recognises(name)), None)


def _create(name: str, pretrained: bool) -> Any:
    if build := _other_library(name):
        with torch.random.fork_rng(devices=[]):
            return build(name).eval()
    import timm  # it takes two seconds

    model_name, revision = (name, None) if ":" in name else split_revision(name)
    if ":" not in name and not timm.is_model(model_name):
        refuse_open_clip(name)
        similar = timm.list_pretrained(f"*{name.split('.')[0][:6]}*")
        hint = f" Similar names: {some(similar)}." if similar else ""
        raise PairspaceError(
            f"The backbone {name!r} is neither a timm model nor a file.{hint} "
            "`timm.list_pretrained()` lists the models."
        )
    try:
        with torch.random.fork_rng(devices=[]):  # building a model draws from the caller's generator
            options: dict[str, Any] = {"pretrained": pretrained, "num_classes": 0}
            if revision:
                options["pretrained_cfg_overlay"] = {
                    "hf_hub_id": f"{timm.get_pretrained_cfg(model_name).hf_hub_id}@{revision}"
                }
            model = timm.create_model(model_name, **options)
            if hasattr(model, "dynamic_img_size"):  # a transformer that can be told to take any size
                model = timm.create_model(model_name, dynamic_img_size=True, **options)
            return model.eval()
    except Exception as error:  # the hub client's errors have no common base
        refuse_open_clip(name)
        remedy = "Check the name and the network connection, or get the file another way and pass --weights FILE."
        raise PairspaceError(
            f"The weights of {name} could not be loaded: {first_line(error)}\n{hub_remedy(error) or remedy}"
        ) from error


def _read_weights(path: Path) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """The tensors in a file, and its notes: a fine-tuned backbone states its name and architecture."""
    with reading(path, "is damaged"):
        if path.suffix == ".safetensors" or first_bytes(path)[8:9] == b"{":
            with safe_open(path, "pt") as file:
                notes = file.metadata() or {}
            in_a_run = path.name == FINE_TUNED_FILE and path.with_name("run.json").exists()
            ours = in_a_run or {"sha256", "architecture"} <= notes.keys()
            return load_tensors(path, "Restore it, or fine-tune again.") if ours else (load_file(path), notes)
    state = load_torch(path)
    if isinstance(state, dict):
        state = next((state[key] for key in ("state_dict", "model_state_dict", "model") if key in state), state)
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise PairspaceError(f"{path} holds no weights. Save them with torch.save(model.state_dict(), FILE).")
    return {str(key).removeprefix("module."): tensor for key, tensor in state.items()}, {}
