"""safetensors files that carry their own checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from pairspace.errors import PairspaceError, first_line
from pairspace.storage.files import atomic


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: str) -> str:
    """Write the tensors with some notes of text, and return the checksum of both."""
    copies = {
        name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()
    }
    checksum = _checksum(copies, notes)
    with atomic(path) as temporary:
        temporary.write_bytes(save(copies, {**notes, "sha256": checksum}))
    return checksum


def load_tensors(path: Path, remedy: str, expected: str | None = None) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read the tensors and the notes. `expected` is the checksum that the file must have."""
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            notes = dict(file.metadata() or {})
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (SafetensorError, OSError, RuntimeError, ValueError) as error:
        raise PairspaceError(f"{path} is missing or damaged ({first_line(error)}). {remedy}") from error
    stated = notes.pop("sha256", None)
    if stated != _checksum(tensors, notes) or expected not in (None, stated):
        raise PairspaceError(f"{path} is not as it was written: its checksum is wrong. {remedy}")
    return tensors, notes


def stated_checksum(path: Path) -> str | None:
    """The checksum that a file of ours states, without reading its tensors."""
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).get("sha256")
    except (SafetensorError, OSError):
        return None


def has_our_checksum(path: Path) -> bool:
    try:
        load_tensors(path, "")
    except PairspaceError:
        return False
    return True


def _checksum(tensors: Mapping[str, Tensor], notes: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(notes, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
