"""What a head is given, and what it must do."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from pairspace.heads.noise import Noise
from pairspace.settings import Settings

NO_LABEL = -1


@dataclass(frozen=True, eq=False)
class Task:
    width: int  # of a feature
    states: int
    objects: int
    feasibility: np.ndarray | None = None  # [states, objects] scores; NaN where there is none


class Batch(NamedTuple):
    """Leading dimensions, written `...`, are empty for one head and count the heads of a stack."""

    features: Tensor  # [..., images, width]
    states: Tensor  # [..., images], NO_LABEL where it is unknown
    objects: Tensor  # [..., images]


class Head(nn.Module):
    """A method: its loss and its scores."""

    fixed: ClassVar[dict[str, Any]] = {}  # settings that define the method, and cannot be changed
    learns: ClassVar[bool] = True  # if not, it has `memorise` in place of `loss`
    stackable: ClassVar[bool] = False  # whether `loss` still works when every tensor gains a first dimension

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__()
        self.noise = Noise()

    def loss(self, batch: Batch) -> Tensor:
        """[...]: the mean over the batch."""
        raise NotImplementedError

    def memorise(self, examples: Batch) -> None:
        """Take in the whole training set at once."""
        raise NotImplementedError

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[images, states] and [images, objects]. A pair's score is the product of its two."""
        raise NotImplementedError
