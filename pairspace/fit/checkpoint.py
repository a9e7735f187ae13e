"""The held-out scores so far, which are all that `fit` needs to go on after a kill."""

import logging
import time
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from pairspace.errors import PairspaceError
from pairspace.storage.tensors import load_tensors, save_tensors

log = logging.getLogger(__name__)

CHECKPOINT_SECONDS = 30.0


class Checkpoint:
    """With no `path`, nothing is written. A file under another `key` is of other work, and is not read."""

    def __init__(self, path: Path | None = None, key: str = "") -> None:
        self.path, self.key, self.saved = path, key, time.monotonic()
        self.tensors: dict[str, Tensor] = {}
        if path and path.exists():
            try:
                tensors, notes = load_tensors(path, "Cross-validation starts again.")
            except PairspaceError as error:
                log.warning(error)
                return
            if notes.get("key") == key:
                self.tensors = tensors
                log.info(f"Resuming {path.parent.name}.")

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors |= tensors
        if self.path and time.monotonic() - self.saved >= CHECKPOINT_SECONDS:
            save_tensors(self.path, self.tensors, key=self.key)
            self.saved = time.monotonic()
