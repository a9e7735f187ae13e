"""What a head is given, and what it must do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor, nn

from pairspace.heads.noise import Noise
from pairspace.heads.standardise import Standardise
from pairspace.settings import Settings

NO_LABEL = -1
WORD_SETTINGS = ("vectors", "text_model", "aliases")  # a head that reads these is given word vectors


@dataclass(frozen=True, eq=False)
class Task:
    width: int  # of a feature
    states: int
    objects: int
    feasibility: np.ndarray | None = None  # [states, objects] scores; NaN where there is none
    seen: np.ndarray | None = None  # [states, objects] bool; None with partial labels, which do not tell it
    vectors: np.ndarray | None = None  # [states + objects, width] word vectors


class Batch(NamedTuple):
    """Leading dimensions, written `...`, are empty for one head and count the heads of a stack."""

    features: Tensor  # [..., images, width]
    states: Tensor  # [..., images], NO_LABEL where it is unknown
    objects: Tensor  # [..., images]


class ByBenchmark(NamedTuple):
    """A published setting that differs by data set. Other data gets the value of UT-Zappos, the smallest."""

    mit_states: Any
    ut_zappos: Any
    cgqa: Any


class Head(nn.Module):
    """A method: its loss and its scores.

    Call it on features as a cache has them. The methods that a subclass gives take them after `standardise`.
    """

    reads: ClassVar[tuple[str, ...]] = ()  # which of the settings in HEAD_SETTINGS it uses
    paper: ClassVar[dict[str, Any]] = {}  # its published settings, where they are not the defaults
    tuned: ClassVar[dict[str, Any]] = {}  # what the default recipe changes from those, on cached features
    fixed: ClassVar[dict[str, Any]] = {}  # settings that define the method, and cannot be changed
    learns: ClassVar[bool] = True  # if not, it has `memorise` in place of `loss`
    takes_partial_labels: ClassVar[bool] = False
    stackable: ClassVar[bool] = False  # whether `loss` still works when every tensor gains a first dimension
    capturable: ClassVar[bool] = False  # whether `loss` never waits for the device, as a CUDA graph needs
    factorises = True  # whether a pair's score is the product of `probabilities`; if not, it comes from `scorer`

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__()
        self.task, self.settings, self.noise = task, settings, Noise()
        self.standardise = Standardise(task.width, settings.power) if settings.standardise else nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of states and of objects."""
        return self.probabilities(self.standardise(features))

    def loss(self, batch: Batch) -> Tensor:
        """[...]: the mean over the batch."""
        raise NotImplementedError

    def memorise(self, examples: Batch) -> None:
        """Take in the whole training set at once."""
        raise NotImplementedError

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[images, states] and [images, objects]."""
        raise NotImplementedError

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """A function from features to [images, pairs] scores. What depends on no image is computed here, once."""
        raise NotImplementedError

    def begin_epoch(self, epochs_done: int) -> None:
        """A chance to update buffers, in place."""

    def rate_factor(self, parameter: str) -> float:
        """The named parameter's learning rate, as a multiple of `lr`."""
        return 1.0
