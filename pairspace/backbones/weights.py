"""The hash of a network's weights, and their names, which transformers changes from one version to the next."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from pairspace.upgrade import earlier_namings

State = Mapping[str, Tensor]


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
    yield from earlier_namings(published)


def model_namings(model: Any) -> Iterator[State]:
    """A backbone's state under each set of names that it may have been stored with. A timm model has one."""
    return model.namings() if hasattr(model, "namings") else iter([model.state_dict()])


def stored_names(model: Any, state: State) -> State:
    """Rename a state of the model for storage, so that any version of its library will understand it."""
    return renamed(state, model.state_dict(), next(model_namings(model)))


def current_names(model: Any, state: State) -> State:
    """Rename a stored state of the model to the names that its tensors now have."""
    current = model.state_dict()
    for naming in model_namings(model):
        outdated = {name: tensor for name, tensor in naming.items() if name not in current}
        state = renamed(state, outdated, current)
    return state


def renamed(state: State, old: State, new: State) -> dict[str, Tensor]:
    """`state` with the names of `new` in place of those that the same tensors have in `old`."""
    name_of = {(tensor.data_ptr(), tensor.shape): name for name, tensor in new.items()}
    changes = {name: name_of.get((tensor.data_ptr(), tensor.shape), name) for name, tensor in old.items()}
    return {changes.get(name, name): tensor for name, tensor in state.items()}
