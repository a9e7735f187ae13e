"""Reading a file of weights, and finding a network's tensors among whatever else was saved with them."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from pairspace.backbones.hub_models import TOWER, HubModel
from pairspace.backbones.weights import State, current_names, model_namings
from pairspace.errors import PairspaceError, some
from pairspace.storage.files import FINE_TUNED_FILE
from pairspace.storage.inputs import first_bytes, reading
from pairspace.storage.tensors import load_tensors
from pairspace.storage.torch_files import load_checkpoint

# What torch.compile, FSDP and activation checkpointing put into names, at any depth.
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Where a file holds the network more than once: the running average, as timm takes it, and then the usual keys.
_PREFERRED = (r"(?i)(^|[._])ema[._]", r"^state_dict\.", r"^model_state_dict\.", r"^model\.")


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors in a file, and its metadata, in which a fine-tuned backbone states its name and architecture."""
    if not path.name.endswith(".index.json"):
        return _read_file(path)
    with reading(path, "is damaged"):
        shards = sorted({path.with_name(name) for name in json.loads(path.read_bytes())["weight_map"].values()})
    return {name: tensor for shard in shards for name, tensor in _read_file(shard)[0].items()}, {}


def _read_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with reading(path, "is damaged"):
        # A safetensors file begins with an eight-byte length, and then JSON.
        if path.suffix == ".safetensors" or first_bytes(path)[8:9] == b"{":
            return _read_safetensors(path)
    tensors = load_checkpoint(path)
    if not tensors:
        raise PairspaceError(
            f"{path} holds no weights, or holds them in a pickled object, which is refused since it could run code. "
            "Save them with torch.save(model.state_dict(), FILE)."
        )
    return tensors, {}


def _read_safetensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    is_in_run = path.name == FINE_TUNED_FILE and path.with_name("run.json").exists()
    if is_in_run or {"sha256", "architecture"} <= metadata.keys():  # we wrote it, so its checksum must hold
        return load_tensors(path, "Restore it, or fine-tune again.")
    return load_file(path), metadata


def find_states(model: Any, tensors: State, path: Path, architecture: str) -> dict[str, State]:
    """Each whole state of the model among a file's tensors, by the prefix of its names. There is at least one."""
    tensors = {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}
    own_prefix = TOWER if isinstance(model, HubModel) else ""
    first_names = {next(iter(naming)).removeprefix(own_prefix) for naming in model_namings(model)}
    prefixes = {
        name.removesuffix(first) for name in tensors for first in first_names if f".{name}".endswith(f".{first}")
    }

    expected = model.state_dict()
    heads = _removed_heads(model)
    states: dict[str, State] = {}
    faults = []
    for prefix in sorted(prefixes) or [""]:
        under = {own_prefix + name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}
        state = current_names(model, under)
        unfit = [name for name in expected if not _fits(name, state.get(name), expected[name])]
        unfit += [name for name in state if name not in expected and not _is_unused(model, name, heads)]
        if unfit:
            faults.append(unfit)
        else:
            states[prefix] = {name: state[name] for name in expected if name in state}
    if not states:
        keys = dict.fromkeys(".".join(name.split(".")[:-1][:2]) or name for name in tensors)
        fewest = min(faults, key=len)
        raise PairspaceError(
            f"{path} does not fit {architecture}: {some(fewest, 3)} are missing, extra or of another "
            f"shape. Its tensors are under {some(keys, 8)}. Name the file's architecture with --backbone, beside "
            "--weights."
        )
    return states


def preferred_prefix(states: dict[str, State], path: Path) -> str:
    """Choose among the states in a file. Different ones that no convention ranks are an error."""
    prefixes = list(states)
    for pattern in _PREFERRED:
        prefixes = [prefix for prefix in prefixes if re.search(pattern, prefix)] or prefixes
    first = states[prefixes[0]]
    for prefix in prefixes[1:]:
        if not all(tensor.equal(first.get(name, tensor)) for name, tensor in states[prefix].items()):
            raise PairspaceError(
                f"{path} holds different weights for this network under {some(key.rstrip('.') for key in prefixes)}. "
                "Save those that you want in a file of their own, with torch.save."
            )
    return prefixes[0]


def _fits(name: str, tensor: Tensor | None, expected: Tensor) -> bool:
    if tensor is None:
        return name.endswith("num_batches_tracked")
    return tensor.shape == expected.shape and tensor.is_floating_point() == expected.is_floating_point()


def _removed_heads(model: Any) -> tuple[str, ...]:
    """The prefixes of a timm model's classifiers, and of any modules around them that were removed with them."""
    classifiers = () if isinstance(model, HubModel) else model.pretrained_cfg.get("classifier") or ()
    if isinstance(classifiers, str):
        classifiers = (classifiers,)
    heads = [f"{classifier}." for classifier in classifiers]
    removed = [f"{name}." for name, module in model.named_modules() if isinstance(module, nn.Identity)]
    around = [prefix for prefix in removed if prefix == "head_dist." or any(head.startswith(prefix) for head in heads)]
    return (*heads, *around)


def _is_unused(model: Any, name: str, heads: tuple[str, ...]) -> bool:
    """Whether a tensor that the model lacks has no bearing on its features, as a head's has none.

    A further block, or a learnt token, shows that the weights are of another architecture.
    """
    if isinstance(model, HubModel):
        model = model.tower
        name = name.removeprefix(TOWER)
    if name.startswith((*heads, "mask_token", "decoder_")):
        return True
    module, _, rest = name.partition(".")
    is_other_module = bool(rest) and not hasattr(model, module)
    return is_other_module or name in dict(model.named_buffers())  # the model computes such a buffer itself
