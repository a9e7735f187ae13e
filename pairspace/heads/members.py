"""The heads that `fit` tries, and may blend: two discriminants, logistic regression, and a small network."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, Task
from pairspace.heads.blend import KernelTerms, LinearTerms, NetworkTerms, Terms, gaussian_kernel
from pairspace.heads.layers import Dropout, Linear, cross_entropy, product
from pairspace.heads.logistic import regress
from pairspace.heads.pairs import PairHead
from pairspace.settings import Settings

_LABEL_SHRINK = 0.05  # the effects of states and of objects, as if by so many photos at zero
_KERNEL_RIDGE = 0.02
_LANDMARKS = 2048
_BLOCK = 4096  # photos
_JITTER = 1e-4
_HIDDEN = 384  # units for states, and as many for objects
_FEATURE_DROPOUT, _HIDDEN_DROPOUT = 0.1, 0.3


class Member(PairHead):
    """A head whose score of a pair is a sum of terms and an offset, so that a `Blend` can add it to others."""

    takes_partial_labels = True
    solution: LinearTerms  # of one that memorises

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.terms = Terms(torch.tensor(task.counts))
        self.offsets = torch.zeros(task.states * task.objects)

    def learnt(self) -> LinearTerms:
        """The map from features to terms, as it now stands."""
        return self.solution

    def scorer(self) -> Callable[[Tensor], Tensor]:
        learnt = self.learnt()
        return lambda features: self.terms.pair_scores(learnt(features)) + self.offsets


class LinearDiscriminant(Member):
    """Linear discriminant analysis over pairs.

    A pair's mean is its state's effect, plus its object's, plus one of its own that is shrunk towards zero. So a rare
    pair borrows from others, and a pair with no photos still has a mean.
    """

    @dataclass(frozen=True)
    class Options:
        ridge: float = 0.2  # added to the variance within a pair, as a share of the mean variance of all photos
        shrink: float = 1.5  # a pair's own effect, as if by so many photos at zero

    learns = False

    def memorise(self, examples: Batch) -> None:
        count, width = examples.features.shape
        ridge = self.options.ridge * max(1, width / count)  # few photos vary along few directions, and more along each
        weight, bias, self.offsets = discriminate(examples, self.terms, ridge, self.options.shrink)
        self.solution = LinearTerms(weight=weight, bias=bias)


class KernelDiscriminant(LinearDiscriminant):
    """The same by Nyström's method: the kernel with some of the photos, whitened, stands for the kernel's own space."""

    def memorise(self, examples: Batch) -> None:
        generator = torch.Generator().manual_seed(self.settings.seed)
        chosen = torch.randperm(len(examples.features), generator=generator)[:_LANDMARKS]
        landmarks = examples.features[chosen]
        among_landmarks = gaussian_kernel(landmarks, landmarks).double()
        root = torch.linalg.cholesky(_with_ridge(among_landmarks, _JITTER), upper=True).float()

        def whitened(features: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(root, gaussian_kernel(features, landmarks), upper=True, left=False)

        weight, bias, self.offsets = discriminate(examples, self.terms, _KERNEL_RIDGE, self.options.shrink, whitened)
        weight = torch.linalg.solve_triangular(root, weight.T, upper=True).T.contiguous()
        self.solution = KernelTerms(weight=weight, bias=bias, landmarks=landmarks)


class Logistic(Member):
    """A linear classifier for states, and another for objects."""

    @dataclass(frozen=True)
    class Options:
        penalty: float = 5e-4  # on the weights, for each feature: the inverse of scikit-learn's C, over the width

    learns = False

    def memorise(self, examples: Batch) -> None:
        weight, bias = regress(examples, self.task.states, self.task.objects, self.options.penalty)
        common = len(self.terms.common)  # whose terms are zero
        self.solution = LinearTerms(weight=F.pad(weight, (0, 0, 0, common)), bias=F.pad(bias, (0, common)))


class Network(Member):
    """A network for states and another for objects, each with one hidden layer. They need many photos."""

    paper: ClassVar[dict[str, Any]] = {
        "optimizer": "adamw",
        "lr": 1.5e-3,
        "weight_decay": 0.3,
        "schedule": "cosine",
        "warmup": 0.5,
        "epochs": 10,
    }

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.hidden = Linear(task.width, 2 * _HIDDEN)  # both networks', as one product
        self.states = Linear(_HIDDEN, task.states)
        self.objects = Linear(_HIDDEN, task.objects)
        self.layers = nn.Sequential(
            Dropout(_FEATURE_DROPOUT, self.noise), self.hidden, nn.ReLU(), Dropout(_HIDDEN_DROPOUT, self.noise)
        )

    def loss(self, batch: Batch) -> Tensor:
        of_states, of_objects = self.layers(batch.features).chunk(2, dim=1)
        state_loss = cross_entropy(self.states(of_states), batch.states)
        return state_loss + cross_entropy(self.objects(of_objects), batch.objects)

    @torch.no_grad()
    def learnt(self) -> LinearTerms:
        common = len(self.terms.common)  # whose terms are zero
        return NetworkTerms(
            weight=F.pad(torch.block_diag(self.states.weight, self.objects.weight), (0, 0, 0, common)),
            bias=F.pad(torch.cat([self.states.bias, self.objects.bias]), (0, common)),
            **self.hidden.state_dict(prefix="hidden_"),
        )


MEMBERS: dict[str, type[Member]] = {
    "linear": LinearDiscriminant,
    "logistic": Logistic,
    "kernel": KernelDiscriminant,
    "network": Network,
}


def discriminate(
    examples: Batch,
    terms: Terms,
    ridge: float,
    pair_shrink: float,
    inputs_of: Callable[[Tensor], Tensor] = lambda features: features,
) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and the bias of the terms, and the offsets of the pairs, which give Gaussian log densities.

    The effects are a ridge regression of the inputs on which terms each photo has. The covariance is of what is left.
    """
    photos_terms = terms.of_photos(examples)
    size = terms.count + 1  # the last stands for no term
    cells = photos_terms[:, :, None] * size + photos_terms[:, None]
    together = cells.flatten().bincount(minlength=size**2).view(size, size)[:-1, :-1].double()
    shrink = torch.tensor([_LABEL_SHRINK] * (terms.states + terms.objects) + [pair_shrink] * len(terms.common))
    count, width = examples.features.shape
    if count <= max(width, _LANDMARKS):
        inputs = inputs_of(examples.features)
        centre = inputs.mean(0)
        residuals = inputs - centre
        variance = float(torch.linalg.vector_norm(residuals)) ** 2 / residuals.numel() or 1.0
        effects = _solve(together + shrink.diag(), _sums_by_term(residuals, photos_terms, terms)).float()
        residuals -= F.embedding_bag(photos_terms, F.pad(effects, (0, 0, 0, 1)), mode="sum")
        weight = _over_covariance(effects, residuals, ridge * variance)
    else:  # a copy of the inputs would be larger than their sums of squares
        centre, sums, squares = _moments(map(inputs_of, examples.features.split(_BLOCK)), photos_terms, terms)
        variance = float(squares.diag().mean()) / count or 1.0
        effects = _solve(together + shrink.diag(), sums)
        covariance = (squares - effects.T @ (sums + shrink[:, None] * effects)) / count
        weight = _solve(_with_ridge(covariance, ridge * variance), effects.T).T
    weight = weight.float().contiguous()
    return weight, -weight @ centre, -_squared_lengths(product(weight, effects.float()), terms) / 2


def _sums_by_term(inputs: Tensor, photos_terms: Tensor, terms: Terms) -> Tensor:
    """[terms, inputs]: the sum over the photos that have each term."""
    sums = inputs.new_zeros(terms.count + 1, inputs.shape[1])
    for column in photos_terms.T:
        sums.index_add_(0, column, inputs)
    return sums[:-1]


def _moments(blocks: Iterator[Tensor], photos_terms: Tensor, terms: Terms) -> tuple[Tensor, Tensor, Tensor]:
    """The inputs' mean, and about it their sums by term and their [inputs, inputs] sums of products."""
    first = next(blocks)
    shift = first.mean(0)  # near the mean, so that float32 loses little
    total = torch.zeros(len(shift), dtype=torch.float64)
    sums = total.new_zeros(terms.count, len(shift))
    squares = total.new_zeros(len(shift), len(shift))
    for block, block_terms in zip(chain([first], blocks), photos_terms.split(_BLOCK), strict=True):
        shifted = block - shift
        total += shifted.sum(0)
        sums += _sums_by_term(shifted, block_terms, terms)
        squares += product(shifted.T, shifted.T)
    mean = total / len(photos_terms)
    photos = photos_terms.flatten().bincount(minlength=terms.count + 1)[:-1]
    return shift + mean.float(), sums - torch.outer(photos, mean), squares - torch.outer(total, mean)


def _over_covariance(effects: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """effects × (covariance + ridge)⁻¹, through the smaller of the two Gram matrices."""
    count = len(residuals)
    if count >= residuals.shape[1]:
        return _solve(_with_ridge(product(residuals.T, residuals.T) / count, ridge), effects.T).T
    shares = _solve(_with_ridge(product(residuals, residuals), ridge * count), product(residuals, effects)).float()
    return (effects - product(shares.T, residuals.T)) / ridge


def _squared_lengths(products: Tensor, terms: Terms) -> Tensor:
    """[pairs]: the squared length of each pair's mean, from the [terms, terms] products of the effects."""
    first_pair = terms.states + terms.objects
    lengths = terms.pair_scores(products.diag()[None])[0]
    lengths += 2 * products[: terms.states, terms.states : first_pair].flatten()
    pair_terms = torch.arange(first_pair, terms.count)
    with_state = products[pair_terms, terms.common // terms.objects]
    with_object = products[pair_terms, terms.states + terms.common % terms.objects]
    return lengths.index_add_(0, terms.common, 2 * (with_state + with_object))


def _with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    matrix.diagonal().add_(ridge)
    return matrix


def _solve(positive: Tensor, right: Tensor) -> Tensor:
    return torch.cholesky_solve(right.double(), torch.linalg.cholesky(positive.double()))
