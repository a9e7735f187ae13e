"""What a head is given, and what it must do."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from pairspace.errors import PairspaceError
from pairspace.heads.noise import Noise
from pairspace.heads.options import build_options
from pairspace.heads.standardise import Standardise
from pairspace.options import option
from pairspace.settings import Settings
from pairspace.shapes import Shape, are_mixed, split_layers

NO_LABEL = -1
PARTNER_KINDS = ("state", "object", "pair")  # what a partner may share with its photo
WORD_SETTINGS = ("vectors", "text_model", "aliases")


class MissingMethod(PairspaceError, NotImplementedError):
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
    counts: np.ndarray | None = None  # [states, objects] training photos; None with partial labels
    layers: Mapping[str, Shape] = field(default_factory=dict)  # the shape of each layer that is read, by name
    photos: int = 0  # how many training photos there are

    @classmethod
    def of(cls, states: Sequence[str], objects: Sequence[str], shape: Sequence[int], **known: Any) -> "Task":
        """A task from the names of its labels and the shape of one image's features. `known` are further fields."""
        return cls(
            width=shape[-1],
            positions=tuple(shape[:-1]),
            states=len(states),
            objects=len(objects),
            state_names=tuple(states),
            object_names=tuple(objects),
            **known,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one image's features."""
        return (*self.positions, self.width)

    def by_layer(self, features: Tensor) -> dict[str, Tensor]:
        """Each layer of some features by name, in its own shape."""
        return _by_layer(features, self.layers)

    def pooled(self, features: Tensor) -> Tensor:
        """[images, channels]: the mean of each layer over its positions."""
        layers = self.by_layer(features).values() if are_mixed(list(self.layers.values())) else [features]
        return torch.cat([layer.flatten(1, -2).mean(1) if layer.ndim > 2 else layer for layer in layers], dim=1)


@dataclass(frozen=True, eq=False)
class Batch:
    """The features and the labels of a step's images. As a sequence, it is its features, its states and its objects.

    Leading dimensions, written `...`, are empty for one head and count the heads of a stack.
    """

    features: Tensor  # [..., images, *task.shape]
    states: Tensor  # [..., images], NO_LABEL where it is unknown
    objects: Tensor  # [..., images]
    rows: Tensor | None = None  # [..., images]: their places among the training photos
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # as in `task.layers`
    partners: Mapping[str, "Batch"] = field(default_factory=dict)  # for each kind that the head needs, row for row

    def __getitem__(self, place: Any) -> Any:
        return (self.features, self.states, self.objects)[place]

    def _replace(self, **changes: Any) -> "Batch":
        """The batch with other values of some fields, as a named tuple gives it."""
        return replace(self, **changes)

    @property
    def layers(self) -> dict[str, Tensor]:
        """Each layer of the features by name, in its own shape."""
        return _by_layer(self.features, self.shapes)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """The batch with this function applied to its features, its labels and its rows."""
        rows = None if self.rows is None else change(self.rows)
        return Batch(change(self.features), change(self.states), change(self.objects), rows, self.shapes)


def with_partners(batch: Batch, kinds: Sequence[str]) -> Batch:
    """Divide a batch that holds some images, and then their partners of each kind in turn."""
    if not kinds:
        return batch
    size = len(batch.states) // (1 + len(kinds))

    def part(number: int) -> Batch:
        return batch.map(lambda column: column[number * size : (number + 1) * size])

    return part(0)._replace(partners={kind: part(number) for number, kind in enumerate(kinds, 1)})


def _by_layer(features: Tensor, shapes: Mapping[str, Shape]) -> dict[str, Tensor]:
    return dict(zip(shapes, split_layers(features, list(shapes.values())), strict=True))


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
    needs_partners: ClassVar[tuple[str, ...]] = ()  # the `PARTNER_KINDS` that each batch brings
    stackable: ClassVar[bool] = False  # whether `loss` still works when every tensor gains a first dimension
    capturable: ClassVar[bool] = False  # whether `loss` never waits for the device, as a CUDA graph needs
    stack_options: ClassVar[tuple[str, ...]] = ()  # of a built-in head: those in which a stack's heads may differ
    first_counted_epoch = 1  # earlier ones are never kept, and try no patience
    epochs_done = 0  # that it has had, with those of a run that it began from
    factorises = True  # whether a pair's score is the product of `probabilities`; if not, it comes from `scorer`
    logarithms = False  # whether it is the logarithm of that product, so that the bias multiplies the product

    def __init_subclass__(cls, **named: Any) -> None:
        super().__init_subclass__(**named)
        declared = vars(cls)  # by this class itself, and not by its bases
        options = getattr(declared.get("Options"), "__dataclass_fields__", ())
        cls.reads = tuple(dict.fromkeys([*cls.reads, *options]))
        cls.title = declared.get("title")
        if "paper" in declared:
            cls.paper_end_to_end = declared.get("paper_end_to_end", cls.paper)
        if "__init__" in declared or "loss" in declared:  # what its base promised was of other code
            cls.stackable = declared.get("stackable", False)
            cls.capturable = declared.get("capturable", False)

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__()
        self.options: Any = build_options(type(self), settings.options)
        self.task = task
        self.settings = settings
        self.noise = Noise()
        self._logged: dict[str, Tensor] = {}
        self.standardise = Standardise(task.width, settings.power) if settings.standardise else nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities of states and of objects."""
        return self.probabilities(self.standardise(features))

    def loss(self, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """[...]: the mean over the batch. Or named terms of that shape, which are summed, and each recorded."""
        raise MissingMethod(self, "loss")

    def log(self, name: str, value: Tensor | float) -> None:
        """Within `loss`, record a number without adding it to the loss. The history has its mean, as `train/NAME`."""
        self._logged[name] = value.detach() if isinstance(value, Tensor) else torch.tensor(float(value))

    def memorise(self, examples: Batch) -> None:
        """Take in the whole training set at once."""
        raise MissingMethod(self, "memorise")

    def probabilities(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """[images, states] and [images, objects]."""
        raise MissingMethod(self, "probabilities")

    def scorer(self) -> Callable[[Tensor], Tensor]:
        """A function from features to [images, pairs] scores. What depends on no image is computed here, once.

        A subclass's may take an argument `pairs`. It is then given the indices of the pairs to score, ascending.
        """
        raise MissingMethod(self, "scorer")

    def begin_epoch(self, epochs_done: int) -> None:
        """A chance to update buffers, in place."""

    def choose_on_validation(self, validate: Callable[[], float]) -> None:
        """A chance to choose buffers on validation, once the epoch is chosen. `validate` scores the head as it is."""

    def own_mask(self) -> str | None:
        """The name of any mask that the head itself puts on pairs, for the captions of its figures."""
        return None

    def take_over(self, trained: "Head") -> None:
        """Learn from a head whose states and objects are the first of this one's, so as to name new ones."""
        raise MissingMethod(self, "take_over")

    def rate_factor(self, parameter: str) -> float:
        """The named parameter's learning rate, as a multiple of `lr`."""
        return 1.0

    def parameter_groups(self) -> list[dict[str, Any]]:
        """As a torch optimiser takes them, with `params` and any of `lr` and `weight_decay`. Others have the run's."""
        return []


def scores_some_pairs(head: Head) -> bool:
    """Whether the head's `scorer` can be told which pairs are wanted."""
    return "pairs" in inspect.signature(head.scorer).parameters


def pair_scorer(head: Any, pairs: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """A function from features to the scores of these pairs, or else of all. It takes them standardised."""
    if scores_some_pairs(head):
        if pairs is None:
            pairs = torch.arange(head.task.states * head.task.objects, device=_device_of(head))
        score = head.scorer(pairs=pairs)
        return lambda features: _checked_scores(head, score(features), len(pairs))
    score_all = head.scorer()

    def score_wanted(features: Tensor) -> Tensor:
        scores = score_all(features)
        return scores if pairs is None else scores.flatten(1).index_select(1, pairs)

    return score_wanted


def _checked_scores(head: Head, scores: Tensor, pairs: int) -> Tensor:
    if not isinstance(scores, Tensor) or scores.shape[1:] != (pairs,):
        raise _mistake(head, f"gives {_shown(scores)} as its scores of {pairs:,} pairs. Score just the `pairs`.")
    return scores


def on_cached_features(head: Head) -> Head:
    """A head with the same tensors, whose `probabilities`, `scorer` and `loss` standardise the features themselves."""

    def scorer(pairs: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        score = pair_scorer(head, pairs)
        return lambda features: score(head.standardise(features))

    def loss(batch: Batch) -> Tensor | Mapping[str, Tensor]:
        return head.loss(standardised(batch, head))

    outer = copy.copy(head)
    vars(outer).update(probabilities=head.forward, scorer=scorer, loss=loss, standardise=nn.Identity())
    return outer


def _device_of(head: Head) -> torch.device:
    return next((tensor.device for tensor in (*head.parameters(), *head.buffers())), torch.device("cpu"))


def standardised(batch: Batch, head: Head) -> Batch:
    """A batch of features as a cache has them, as the head's `loss` takes it. Partners that it lacks are itself."""
    batch = batch._replace(features=head.standardise(batch.features), shapes=head.task.layers)
    partners = {kind: standardised(partner, head) for kind, partner in batch.partners.items()}
    return batch._replace(partners=dict.fromkeys(head.needs_partners, batch) | partners)


def loss_terms(head: Head, batch: Batch) -> dict[str, Tensor]:
    """The head's `loss`, and `loss/NAME` for each of its named terms. A mistake in what it returns is named.

    Each value that it logs is `train/NAME`, with a 1 as `count/NAME`, since other steps may not log it.
    """
    head._logged.clear()
    returned = head.loss(batch)
    heads = batch.states.shape[:-1].numel()
    is_named = isinstance(returned, Mapping)
    terms: dict[str, Any] = {"loss": returned}
    if isinstance(returned, Mapping):
        terms = {f"loss/{name}": term for name, term in returned.items()}
    for name, term in terms.items():
        if not isinstance(term, Tensor) or term.numel() != heads:
            raise _mistake(head, f"gives {_shown(term)} as its {name}. Return a tensor: the mean over the batch.")
    if not any(term.requires_grad for term in terms.values()):
        raise _mistake(head, "gives a loss that depends on none of its parameters. Do not detach it.")
    if is_named:
        terms = {"loss": torch.stack([term.reshape(heads) for term in terms.values()]).sum(0)} | terms
    for name, value in head._logged.items():
        if value.numel() not in (1, heads):
            raise _mistake(head, f"logs {_shown(value)} as {name}. Log one number, such as its mean.")
        terms[f"train/{name}"] = value.to(terms["loss"].device, torch.float32).reshape(-1).expand(heads)
        terms[f"count/{name}"] = torch.ones_like(terms[f"train/{name}"])
    return terms


def checked_probabilities(head: Head, features: Tensor) -> tuple[Tensor, Tensor]:
    """The head's probabilities of states and of objects. A mistake in what it returns is named."""
    returned = head(features)
    parts: list[Any] = [returned] if returned is None or isinstance(returned, Tensor) else list(returned)
    shapes = [(len(features), head.task.states), (len(features), head.task.objects)]
    if [getattr(part, "shape", None) for part in parts] != shapes:
        found = " and ".join(map(_shown, parts))
        raise _mistake(head, f"gives {found} as its `probabilities`. Return two tensors, of shapes {shapes}.")
    if any(part.numel() and (part.min() < 0 or 1.01 < part.max() < torch.inf) for part in parts):
        raise _mistake(head, "gives `probabilities` outside 0 to 1. Apply softmax to the logits.")
    return parts[0], parts[1]


def _shown(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def _mistake(head: Head, problem: str) -> PairspaceError:
    return PairspaceError(f"The head {head.settings.head} {problem}")
