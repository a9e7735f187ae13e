"""The hash of a network's weights, and their names, which transformers changes from one version to the next."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

State = Mapping[str, Tensor]

# Release 0.2 hashed and saved tensors under the names that they had in memory. transformers 5.27 made these changes
# to the published names, for DINOv2 and for ViT.
_PROJECTIONS = {"attention.query": "q_proj", "attention.key": "k_proj", "attention.value": "v_proj"}
_DINOV2 = _PROJECTIONS | {"attention.output.dense": "attention.o_proj"}
_VIT = _DINOV2 | {"encoder.layer.": "layers.", "intermediate.dense": "mlp.fc1", "output.dense": "mlp.fc2"}


def weights_hash(weights: State) -> str:
    """Of the tensors themselves, so that the same weights hash alike in any file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if tensor.is_floating_point():
            digest.update(name.encode())
            digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()


def as_published(model: Any, state: State, within: str = "", prefix: str = "") -> dict[str, Tensor]:
    """Tensors of a transformers model as its files have them, which no version of the library changes.

    `state` is that of the model's part `within`, and its names and the result's begin with `prefix`.
    """
    from transformers.core_model_loading import revert_weight_conversion

    whole = {within + name.removeprefix(prefix): tensor for name, tensor in state.items()}
    published = revert_weight_conversion(model, whole)
    return {prefix + name.removeprefix(within): tensor for name, tensor in published.items()}


def namings(published: State, current: State) -> Iterator[State]:
    """The same tensors under each set of names that a stored hash or file may have. The first is what we store."""
    yield published
    yield current
    for changes in (_DINOV2, _VIT):
        yield {_changed(name, changes): tensor for name, tensor in published.items()}


def renamed(state: State, old: State, new: State) -> dict[str, Tensor]:
    """`state` with the names of `new` in place of those that the same tensors have in `old`."""
    name_of = {(tensor.data_ptr(), tensor.shape): name for name, tensor in new.items()}
    changes = {name: name_of.get((tensor.data_ptr(), tensor.shape), name) for name, tensor in old.items()}
    return {changes.get(name, name): tensor for name, tensor in state.items()}


def _changed(name: str, changes: Mapping[str, str]) -> str:
    for old, new in changes.items():
        name = name.replace(old, new)
    return name
