"""Loading a model from the model hub or from a folder, at the revision that was recorded."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pairspace.errors import PairspaceError, first_line
from pairspace.runtime.extras import how_to_install

WITH_SHARED_SPACE = ("clip", "siglip", "siglip2")  # the kinds of model whose text encoders we can run
_OPEN_CLIP = re.compile(r"(hf.hub:)?(timm/)?(ViT-|ViTamin-|RN\d|EVA0\d-|PE-Core-|MobileCLIP|coca_)")

Model = TypeVar("Model")


def from_hub(kind: str, name: str, role: str, **options: Any) -> Any:
    """Load a model, or a part of one, with the transformers class `kind`, such as `AutoModel`.

    `name` is OWNER/NAME[@REVISION] or a folder. `role` is what messages call the model.
    """
    import transformers  # it takes seconds

    repository, revision = split_revision(name)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns of sound models too, and callers check for missing weights
    had_bars = transformers.logging.is_progress_bar_enabled()
    if not sys.stderr.isatty():  # its bars would fill a log
        transformers.logging.disable_progress_bar()
    # For a model with only .bin weights, transformers would ask a service on the hub to convert them.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    if kind.startswith("AutoModel"):
        options["use_kernels"] = False  # or on a GPU it would download code from the hub, and run that
    try:
        loader = getattr(transformers, kind)
        return loader.from_pretrained(repository, revision=revision or "main", trust_remote_code=False, **options)
    except Exception as error:  # the hub client's errors have no common base
        refuse_open_clip(name)
        if isinstance(error, ImportError):
            remedy = how_to_install("hub")
        else:
            remedy = f"Check the network connection and that it is a {role}, or give a folder that holds it."
        raise PairspaceError(
            f"The {role} {name} could not be loaded: {first_line(error)}\n{hub_remedy(error) or remedy}"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
        if had_bars:
            transformers.logging.enable_progress_bar()


def hub_remedy(error: BaseException | None) -> str | None:
    """The advice for an error that the hub's own answer caused, or None for any other error."""
    while error:
        if type(error).__name__ == "RevisionNotFoundError":
            return "The model has no such revision. Check what follows the @."
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403):
            return (
                "The model is gated or private, or its name is wrong. Check the name, ask for access on its page at "
                "huggingface.co, and log in with `hf auth login` or set HF_TOKEN."
            )
        error = error.__cause__ or error.__context__
    return None


def refuse_open_clip(name: str) -> None:
    """Raise a better error if a model that could not be loaded is one of open_clip's."""
    if _OPEN_CLIP.match(name) or Path(name, "open_clip_config.json").exists():
        raise PairspaceError(
            f"{name} is a model of the open_clip library, whose format pairspace does not read. Give the same model "
            "for transformers, such as google/siglip-base-patch16-224, or timm's name for its image encoder, such as "
            "vit_base_patch16_siglip_224.webli."
        )


def split_revision(name: str) -> tuple[str, str | None]:
    """Split a model's name from the branch, tag or commit that follows an @."""
    if Path(name).exists():
        return name, None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def downloaded_commit(name: str, file: str) -> str | None:
    """The commit of the hub that this file of a model has been downloaded from."""
    from huggingface_hub import try_to_load_from_cache

    repository, revision = split_revision(name)
    try:
        path = try_to_load_from_cache(repository, file, revision=revision)
    except ValueError:  # a folder, whose path is no repository's name
        return None
    return Path(path).parent.name if isinstance(path, str) else None


def load_recorded(load: Callable[[str], Model], name: str, commit: str | None) -> Model:
    """Load a model at the recorded commit, or as it is now if that is gone. Callers check the hash of its weights."""
    if commit:
        repository, _ = split_revision(name)
        with suppress(PairspaceError):
            return load(f"{repository}@{commit}")
    return load(find_model_folder(name))


def find_model_folder(recorded: str) -> str:
    """Find a model's folder at its recorded full path, or else in the current folder. Other names pass unchanged."""
    path = Path(recorded)
    if not path.is_absolute() or path.is_dir():
        return recorded
    if not Path(path.name).is_dir():
        raise PairspaceError(
            f"The model is no longer at {recorded}. Put it back, or put it or a link to it in the current folder, "
            f"under the name {path.name}."
        )
    return str(Path(path.name).resolve())
