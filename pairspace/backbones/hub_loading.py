"""Loading a model of the transformers library, and hashing its weights."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import how_to_install, import_extra

WITH_SHARED_SPACE = ("clip", "siglip", "siglip2")  # the kinds of model whose text encoders we can run


def from_hub(kind: str, name: str, role: str, **options: Any) -> Any:
    """`kind` is such as `AutoModel`, `name` a hub's name or a folder, and `role` what a message calls it."""
    transformers = import_extra("transformers", "hub", f"The {role} {name}")
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns of sound models too, and callers check for missing weights
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except Exception as error:  # the hub client's errors have no common base
        remedy = f"Check the network connection and that it is a {role}, or give a folder that holds it."
        if isinstance(error, ImportError):
            remedy = how_to_install("hub")
        raise PairspaceError(f"The {role} {name} could not be loaded: {first_line(error)}\n{remedy}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def where_now(recorded: str) -> str:
    """A model's folder is recorded by its full path, and may have moved. Callers check the hash of what they load."""
    path = Path(recorded)
    if not path.is_absolute() or path.is_dir():
        return recorded
    if not Path(path.name).is_dir():
        raise PairspaceError(
            f"The model is no longer at {recorded}. Put it back, or put it or a link to it in the current folder, "
            f"under the name {path.name}."
        )
    return str(Path(path.name).resolve())


def weights_hash(weights: Mapping[str, Tensor]) -> str:
    """Of the tensors themselves, so that the same weights hash alike in any file format."""
    digest = hashlib.sha256()
    for name, tensor in sorted(weights.items()):
        if tensor.is_floating_point():
            digest.update(name.encode())
            digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
