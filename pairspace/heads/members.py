"""The heads that `fit` tries, and may blend: two discriminants, which have a closed form, and a small network."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pairspace.heads.base import Batch, Task
from pairspace.heads.blend import KernelTerms, LinearTerms, NetworkTerms, Terms, gaussian_kernel
from pairspace.heads.layers import Dropout, Linear, cross_entropy
from pairspace.heads.pairs import PairHead
from pairspace.settings import Settings

_SHRINK = 0.05, 0.05, 0.5  # the effects of states, of objects and of pairs, as if by so many photos at zero
_LINEAR_RIDGE = 0.2  # added to the variance within a pair, as a share of the mean variance of all photos
_KERNEL_RIDGE = 0.02
_LANDMARKS = 2048
_JITTER = 1e-4
_HIDDEN = 384  # units for states, and as many for objects
_FEATURE_DROPOUT, _HIDDEN_DROPOUT = 0.1, 0.3


class Member(PairHead):
    """A head whose score of a pair is a sum of terms and an offset, so that a `Blend` can add it to others."""

    takes_partial_labels = True

    def __init__(self, task: Task, settings: Settings) -> None:
        super().__init__(task, settings)
        self.terms = Terms(torch.tensor(task.counts))
        self.offsets = torch.zeros(task.states * task.objects)

    def learnt(self) -> LinearTerms:
        """The map from features to terms, as it now stands."""
        raise NotImplementedError

    def scorer(self) -> Callable[[Tensor], Tensor]:
        learnt = self.learnt()
        return lambda features: self.terms.pair_scores(learnt(features)) + self.offsets


class LinearDiscriminant(Member):
    """Linear discriminant analysis over pairs.

    A pair's mean is its state's effect, plus its object's, plus one of its own that is shrunk towards zero. So a rare
    pair borrows from others, and a pair with no photos still has a mean.
    """

    learns = False

    def memorise(self, examples: Batch) -> None:
        weight, bias, self.offsets = discriminate(examples, self.terms, _LINEAR_RIDGE)
        self.solution = LinearTerms(weight=weight, bias=bias)

    def learnt(self) -> LinearTerms:
        return self.solution


class KernelDiscriminant(LinearDiscriminant):
    """The same by Nyström's method: the kernel with some of the photos, whitened, stands for the kernel's own space."""

    def memorise(self, examples: Batch) -> None:
        generator = torch.Generator().manual_seed(self.settings.seed)
        chosen = torch.randperm(len(examples.features), generator=generator)[:_LANDMARKS]
        landmarks = examples.features[chosen]
        kernel = gaussian_kernel(examples.features, landmarks)
        root = torch.linalg.cholesky(_with_ridge(kernel[chosen].double(), _JITTER), upper=True).float()
        whitened = torch.linalg.solve_triangular(root, kernel, upper=True, left=False)
        weight, bias, self.offsets = discriminate(examples._replace(features=whitened), self.terms, _KERNEL_RIDGE)
        weight = torch.linalg.solve_triangular(root, weight.T, upper=True).T.contiguous()
        self.solution = KernelTerms(weight=weight, bias=bias, landmarks=landmarks)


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


MEMBERS: dict[str, type[Member]] = {"linear": LinearDiscriminant, "kernel": KernelDiscriminant, "network": Network}


def discriminate(examples: Batch, terms: Terms, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and the bias of the terms, and the offsets of the pairs, which give Gaussian log densities."""
    centre = examples.features.mean(0)
    photos_terms = terms.of_photos(examples)
    residuals = examples.features - centre
    variance = float(torch.linalg.vector_norm(residuals)) ** 2 / residuals.numel() or 1.0
    effects = _effects(residuals, photos_terms, terms)  # [terms, inputs]
    residuals -= F.embedding_bag(photos_terms, F.pad(effects, (0, 0, 0, 1)), mode="sum")
    weight = _over_covariance(effects, residuals, ridge * variance)
    return weight, -weight @ centre, -_squared_lengths(weight @ effects.T, terms) / 2


def _effects(inputs: Tensor, photos_terms: Tensor, terms: Terms) -> Tensor:
    """Ridge regression of the inputs on which terms each photo has."""
    size = terms.count + 1
    cells = photos_terms[:, :, None] * size + photos_terms[:, None]
    together = cells.flatten().bincount(minlength=size**2).view(size, size)
    sums = inputs.new_zeros(size, inputs.shape[1])
    for column in photos_terms.T:
        sums.index_add_(0, column, inputs)
    shrink = torch.tensor(_SHRINK).repeat_interleave(torch.tensor([terms.states, terms.objects, len(terms.common)]))
    return _solve(together[:-1, :-1].double() + shrink.diag(), sums[:-1])


def _over_covariance(effects: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """effects × (covariance + ridge)⁻¹, through the smaller of the two Gram matrices."""
    count = len(residuals)
    if count >= residuals.shape[1]:
        return _solve(_with_ridge(residuals.T @ residuals / count, ridge), effects.T).T.contiguous()
    shares = _solve(_with_ridge(residuals @ residuals.T, ridge * count), residuals @ effects.T)
    return (effects - shares.T @ residuals) / ridge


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
    return torch.cholesky_solve(right.double(), torch.linalg.cholesky(positive.double())).float()
