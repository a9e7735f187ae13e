"""What a head is given, and what it must do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.heads.declaration import build_options
from pairspace.heads.noise import Noise
from pairspace.heads.standardise import Standardise
from pairspace.options import option
from pairspace.settings import Settings

NO_LABEL = -1
WORD_SETTINGS = ("vectors", "text_model", "aliases")


class Lacking(PairspaceError, NotImplementedError):
    def __init__(self, head: "Head", method: str) -> None:
        super().__init__(f"The head {head.settings.head} needs a method `{method}`. Add it to {type(head).__name__}.")


@dataclass(frozen=True)
class WordOptions:
    """A head whose options inherit these is given word vectors."""

    vectors: str | None = option(
        None, "Word vectors in place of Numberbatch: a file, or a folder to take its own from."
    )
    text_model: str | None = option(None, "A text encoder, in place of word vectors.")
    aliases: str | None = option(None, "A name,alias table of other words for labels.")


class Encoder(Protocol):
    """The text encoder of a cache's backbone. Its embeddings have length 1."""

    scale: float  # the model's own factor from cosines to logits

    def embed(self, *wordings: Sequence[str], device: torch.device | str = "cpu") -> Tensor:
        """[texts, width]. Given several wordings of the same texts, their mean direction."""

    def token_means(self, names: Sequence[str]) -> Tensor:
        """[names, token width]: the mean of the vectors that the encoder reads for each name's tokens."""

    def embed_soft(self, prefix: str, vectors: Tensor) -> Tensor:
        """[prompts, width], for `prefix` and then [prompts, tokens, token width] vectors. Gradients reach those."""


class Text(NamedTuple):
    encoder: Encoder
    states: tuple[str, ...]  # their names in plain words
    objects: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Task:
    """What a head is told of its data: the shape of the features, the vocabulary, and what is known of the pairs."""

    width: int  # of a feature: its last dimension
    states: int
    objects: int
    feasibility: np.ndarray | None = None  # [states, objects] scores; NaN where there is none
    seen: np.ndarray | None = None  # [states, objects] bool; None with partial labels, which do not tell it
    vectors: np.ndarray | None = None  # [states + objects, width] word vectors
    state_names: tuple[str, ...] = ()
    object_names: tuple[str, ...] = ()
    positions: tuple[int, ...] = ()  # a feature's other dimensions: a map's height and width, or its tokens
    text: Text | None = None  # for a head that `uses_text`
    counts: np.ndarray | None = None  # [states, objects] training photos; None with partial labels, and in older runs

    @classmethod
    def of(
        cls, states: Sequence[str], objects: Sequence[str], shape: Sequence[int], *known: Any, **more: Any
    ) -> "Task":
        """`known` are the feasibility, the seen pairs and the vectors."""
        task = cls(shape[-1], len(states), len(objects), *known, **more)
        return replace(task, state_names=tuple(states), object_names=tuple(objects), positions=tuple(shape[:-1]))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's features."""
        return (*self.positions, self.width)


class Batch(NamedTuple):
    """The features and the labels of a step's images.

    Leading dimensions, written `...`, are empty for one head and count the heads of a stack.
    """

    features: Tensor  # [..., images, *task.shape]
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
    A frozen dataclass named `Options` within it declares its own options, whose values are in `self.options`.
    """

    title: ClassVar[str | None] = None  # its name in a paper's table
    reads: ClassVar[tuple[str, ...]] = ()  # the options that can be set: those of its class `Options`, and its bases'
    paper: ClassVar[dict[str, Any]] = {}  # its published settings, where they are not the defaults
    tuned: ClassVar[dict[str, Any]] = {}  # what the default recipe changes from those, on cached features
    quickened: ClassVar[dict[str, Any]] = {}  # what the quick recipe changes from the default one
    perfected: ClassVar[dict[str, Any]] = {}  # and what the best recipe changes from the quick one
    paper_end_to_end: ClassVar[dict[str, Any]] = {}  # in place of `paper`, when its backbone learns with it
    paper_vectors: ClassVar[str | ByBenchmark] = "glove"  # or word2vec or fasttext: what it takes from a folder
    fixed: ClassVar[dict[str, Any]] = {}  # settings that define the method, and cannot be changed
    learns: ClassVar[bool] = True  # if not, it has `memorise` in place of `loss`
    needs_training_photos: ClassVar[bool] = True  # if not, `memorise` is given none
    uses_text: ClassVar[bool] = False  # if so it has `task.text`, and reads the cache's embedding unless given `layers`
    takes_partial_labels: ClassVar[bool] = False
    stackable: ClassVar[bool] = False  # whether `loss` still works when every tensor gains a first dimension
    capturable: ClassVar[bool] = False  # whether `loss` never waits for the device, as a CUDA graph needs
    factorises = True  # whether a pair's score is the product of `probabilities`; if not, it comes from `scorer`

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        own = vars(cls)
        cls.reads = tuple(dict.fromkeys([*cls.reads, *getattr(own.get("Options"), "__dataclass_fields__", ())]))
        cls.title = own.get("title")
        if "paper" in own:
            cls.paper_end_to_end = own.get("paper_end_to_end", cls.paper)
        if {"__init__", "loss"} & own.keys():  # what its base promised was of other code
            cls.stackable, cls.capturable = own.get("stackable", False), own.get("capturable", False)

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__()
        self.options: Any = build_options(type(self), settings.options)
        self.task, self.settings, self.noise = task, settings, Noise()
        self.standardise = Standardise(task.width, settings.power) if settings.standardise else nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of states and of objects."""
        return self.probabilities(self.standardise(features))

    def loss(self, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """[...]: the mean over the batch. Or named terms of that shape, which are summed, and each recorded."""
        raise Lacking(self, "loss")

    def memorise(self, examples: Batch) -> None:
        """Take in the whole training set at once."""
        raise Lacking(self, "memorise")

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[images, states] and [images, objects]."""
        raise Lacking(self, "probabilities")

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """A function from features to [images, pairs] scores. What depends on no image is computed here, once."""
        raise Lacking(self, "scorer")

    def begin_epoch(self, epochs_done: int) -> None:
        """A chance to update buffers, in place."""

    def choose_on_validation(self, validate: Callable[[], float]) -> None:
        """A chance to choose buffers on validation, once the epoch is chosen. `validate` scores the head as it is."""

    def take_over(self, trained: "Head") -> None:
        """Learn from a head whose states and objects are the first of this one's, so as to name new ones."""
        raise Lacking(self, "take_over")

    def rate_factor(self, parameter: str) -> float:
        """The named parameter's learning rate, as a multiple of `lr`."""
        return 1.0

    def parameter_groups(self) -> list[dict[str, Any]]:
        """As a torch optimiser takes them, with `params` and any of `lr` and `weight_decay`. Others have the run's."""
        return []
