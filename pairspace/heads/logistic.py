"""Logistic regression for each label, by L-BFGS in a space where the features are about white."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.heads.base import NO_LABEL, Batch
from pairspace.heads.layers import product

_STEPS = 30
_WHITENING_PHOTOS = 1024
_PHOTOS_A_FEATURE = 8  # with fewer, the faintest directions of a sample are far fainter than they are
_DOUBT = 0.02  # a typical 1 − p near the optimum. Times the share of a class, it is the curvature of its logit
_TOLERANCE = 1e-4  # a step that gains less ends the search
_BLOCK = 8192  # photos


def regress(examples: Batch, states: int, objects: int, penalty: float) -> tuple[Tensor, Tensor]:
    """The [states + objects, width] weights and the biases of a softmax over states, and of another over objects."""
    features = examples.features
    count, width = features.shape
    penalty = penalty * width / count  # it is given for each feature, and the loss is a mean
    shares = torch.cat([label_shares(examples.states, states), label_shares(examples.objects, objects)])
    curvatures = _DOUBT * shares
    whiten = _whitening(features, curvatures, penalty)
    white = torch.zeros(states + objects, width)
    scaled_bias = torch.zeros(states + objects)
    search = torch.optim.LBFGS(
        [white, scaled_bias],
        max_iter=_STEPS,
        history_size=8,
        tolerance_change=_TOLERANCE,
        line_search_fn="strong_wolfe",
    )
    bias_scale = curvatures.rsqrt()

    def bias() -> Tensor:
        return shares.log() + bias_scale * scaled_bias

    def loss_and_gradient() -> Tensor:
        weight = whiten(white)
        loss = penalty * weight.square().sum() / 2
        gradient = penalty * weight
        bias_gradient = torch.zeros_like(scaled_bias)
        for block, *labels in zip(*(column.split(_BLOCK) for column in examples[:]), strict=True):
            logits = product(block, weight) + bias()
            losses, errors = zip(*map(_loss_and_errors, logits.split([states, objects], dim=1), labels), strict=True)
            all_errors = torch.cat(errors, dim=1) / count
            loss += sum(losses) / count
            gradient += product(all_errors.T, block.T)
            bias_gradient += all_errors.sum(0)
        white.grad = whiten(gradient)
        scaled_bias.grad = bias_scale * bias_gradient
        return loss

    search.step(loss_and_gradient)
    return whiten(white), bias()


def label_shares(labels: Tensor, classes: int) -> Tensor:
    """[classes]: each one's share of the labelled photos, as if it had half a photo more."""
    known = labels[labels != NO_LABEL]
    return (known.bincount(minlength=classes) + 0.5) / (len(known) + 0.5 * classes)


def _loss_and_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy, and its [photos, classes] gradient. A photo with no label counts for nothing."""
    logs = logits.log_softmax(1)
    errors = logs.exp()
    errors[torch.arange(len(labels)), labels] -= 1
    loss = F.nll_loss(logs, labels, ignore_index=NO_LABEL, reduction="sum")
    return loss, errors.mul_((labels != NO_LABEL)[:, None])


def _whitening(features: Tensor, curvatures: Tensor, penalty: float) -> Callable[[Tensor], Tensor]:
    """Multiplies [classes, width] by the inverse root of the loss's curvature, as a sample of the photos gives it."""
    count, width = features.shape
    if width < min(count, _WHITENING_PHOTOS):
        sample = features[:: max(1, count // (_PHOTOS_A_FEATURE * width))]
        variances, directions = torch.linalg.eigh(sample.T.double() @ sample.double() / len(sample))
        directions = directions.T.float()
    else:  # the photos' Gram matrix is the smaller
        sample = features[:: -(-count // _WHITENING_PHOTOS)]
        variances, shares = torch.linalg.eigh(product(sample, sample).double() / len(sample))
        is_leading = variances > max(variances.median(), 1e-6 * variances.max())  # the others are mostly chance
        variances = variances[is_leading]
        directions = F.normalize(shares[:, is_leading].T.float() @ sample)
    if not len(variances):
        return lambda weights: weights
    gains = (torch.outer(curvatures, variances.clamp(min=0).float()) + penalty).rsqrt()  # [classes, directions]
    rest = gains.amax(1, keepdim=True)  # for the directions that the sample does not span
    return lambda weights: rest * weights + product(product(weights, directions) * (gains - rest), directions.T)
