"""What the heads share that compare a photo's embedding with those of prompts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from pairspace.heads.base import Task, Text
from pairspace.heads.pairs import PairHead
from pairspace.options import option
from pairspace.settings import Settings


class PromptHead(PairHead):
    """A head that compares a photo's embedding, as the cache has it, with those of prompts."""

    @dataclass(frozen=True)
    class Options:
        aliases: str | None = option(None, "A name,alias table of other words for labels.")

    fixed: ClassVar[dict[str, Any]] = {"standardise": False}
    uses_text = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        assert task.text is not None
        self.text: Text = task.text

    def logits(self, features: Tensor, prompts: Tensor) -> Tensor:
        """[images, width] and [prompts, width] of length 1 -> [images, prompts]."""
        return self.text.encoder.scale * F.normalize(features, dim=1) @ prompts.T
