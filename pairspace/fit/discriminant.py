"""Linear discriminant analysis over pairs, on the features themselves or on a kernel. It has a closed form.

A pair's mean is its state's effect, plus its object's, plus one of its own that is shrunk towards zero. So a rare
pair borrows from others, and a pair with no photos still has a mean.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.fit.examples import Examples
from pairspace.heads.blend import KernelMember, Member, likeness, pair_scores

_SHRINK = 0.05, 0.05, 0.5  # the effects of states, of objects and of pairs, as if by so many photos at zero
_LINEAR_RIDGE = 0.2  # added to the variance within a pair, as a share of the mean variance of all photos
_KERNEL_RIDGE = 0.02
_LANDMARKS = 2048
_JITTER = 1e-4


class Learnt(NamedTuple):
    member: Member
    offsets: Tensor  # [pairs], added to its scores


def learn_linear(examples: Examples, seed: int) -> Learnt:
    weight, bias, offsets = discriminate(examples.features, examples, _LINEAR_RIDGE)
    return Learnt(Member(weight=weight, bias=bias), offsets)


def learn_kernel(examples: Examples, seed: int) -> Learnt:
    """By Nyström's method: likenesses to some of the photos, whitened, stand for the kernel's own space."""
    chosen = torch.randperm(len(examples), generator=torch.Generator().manual_seed(seed))[:_LANDMARKS]
    landmarks = examples.features[chosen]
    likenesses = likeness(examples.features, landmarks)
    root = torch.linalg.cholesky(_with_ridge(likenesses[chosen].double(), _JITTER), upper=True).float()
    inputs = torch.linalg.solve_triangular(root, likenesses, upper=True, left=False)
    weight, bias, offsets = discriminate(inputs, examples, _KERNEL_RIDGE)
    weight = torch.linalg.solve_triangular(root, weight.T, upper=True).T.contiguous()
    return Learnt(KernelMember(weight=weight, bias=bias, landmarks=landmarks), offsets)


def discriminate(inputs: Tensor, examples: Examples, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The weight and the bias of the terms, and the offsets of the pairs, which give Gaussian log densities."""
    centre, own = inputs.mean(0), examples.own_terms()
    residuals = inputs - centre
    variance = float(torch.linalg.vector_norm(residuals)) ** 2 / residuals.numel() or 1.0
    effects = _effects(residuals, examples)  # [terms, inputs]
    residuals -= F.embedding_bag(own, F.pad(effects, (0, 0, 0, 1)), mode="sum")
    weight = _over_covariance(effects, residuals, ridge * variance)
    return weight, -weight @ centre, -_squared_lengths(weight @ effects.T, examples) / 2


def _effects(inputs: Tensor, examples: Examples) -> Tensor:
    """Ridge regression of the inputs on which terms each photo has."""
    own, size = examples.own_terms(), examples.terms + 1
    together = (own[:, :, None] * size + own[:, None]).flatten().bincount(minlength=size**2).view(size, size)
    sums = inputs.new_zeros(size, inputs.shape[1])
    for column in own.T:
        sums.index_add_(0, column, inputs)
    shrink = torch.tensor(_SHRINK).repeat_interleave(torch.tensor([*examples.shape, len(examples.common)]))
    return _solve(together[:-1, :-1].double() + shrink.diag(), sums[:-1])


def _over_covariance(effects: Tensor, residuals: Tensor, ridge: float) -> Tensor:
    """effects × (covariance + ridge)⁻¹, through the smaller of the two Gram matrices."""
    count = len(residuals)
    if count >= residuals.shape[1]:
        return _solve(_with_ridge(residuals.T @ residuals / count, ridge), effects.T).T.contiguous()
    shares = _solve(_with_ridge(residuals @ residuals.T, ridge * count), residuals @ effects.T)
    return (effects - shares.T @ residuals) / ridge


def _squared_lengths(products: Tensor, examples: Examples) -> Tensor:
    """[pairs]: of each pair's mean, from the [terms, terms] products of the effects."""
    (states, objects), common = examples.shape, examples.common
    lengths = pair_scores(products.diag()[None], examples.places, states, objects)[0]
    lengths += 2 * products[:states, states : states + objects].flatten()
    own = torch.arange(states + objects, examples.terms)
    return lengths.index_add_(
        0, common, 2 * (products[own, common // objects] + products[own, states + common % objects])
    )


def _with_ridge(matrix: Tensor, ridge: float) -> Tensor:
    matrix.diagonal().add_(ridge)
    return matrix


def _solve(positive: Tensor, right: Tensor) -> Tensor:
    return torch.cholesky_solve(right.double(), torch.linalg.cholesky(positive.double())).float()
