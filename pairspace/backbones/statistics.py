"""What a mean over positions loses: a stage's texture, and a photo's colours."""

import torch
from torch import Tensor

COVARIANCES = 2048  # at most, so that a wide stage costs no more than a narrow one
LEVELS = 8  # of each of red, green and blue
_CENTRE_SD = 0.2  # of a photo's side


def covariances(positions: Tensor) -> Tensor:
    """[batch, positions, channels] -> [batch, pairs of channels]: those beside the diagonal, then those two from it...

    Products are float32, as half precision overflows.
    """
    centred = positions.float() - positions.float().mean(1, keepdim=True)
    with torch.autocast(positions.device.type, enabled=False):
        products = (centred.transpose(1, 2) @ centred).flatten(1)
    channels = int(positions.shape[2])
    diagonals = [products[:, :0]]  # slices, since a GPU would have to wait for a table of indices
    count = 0
    for offset in range(1, channels):
        length = min(channels - offset, COVARIANCES - count)
        if length:
            diagonals.append(products[:, offset :: channels + 1][:, :length])
        count += length
    return torch.cat(diagonals, dim=1) / positions.shape[1]


def colour_shares(pixels: Tensor) -> Tensor:
    """[batch, height, width, 3] uint8 -> [batch, 2 × LEVELS³]: the whole photo's histogram, and then its centre's.

    Every second pixel of every second row is counted, and is shared between the levels on either side of it.
    """
    values = pixels[:, ::2, ::2].permute(0, 3, 1, 2).contiguous().float() * ((LEVELS - 1) / 255)
    down, across = ((torch.arange(side, device=pixels.device) + 0.5) / side - 0.5 for side in values.shape[2:])
    bell = ((down[:, None].square() + across.square()) / (-2 * _CENTRE_SD**2)).exp().flatten()
    weights = torch.stack([torch.ones_like(bell), bell])
    weights = weights / weights.sum(1, keepdim=True)
    levels = torch.arange(LEVELS, device=pixels.device)[:, None]
    shares = (1 - (values.flatten(2)[:, :, None] - levels).abs()).clamp(min=0)
    red, green, blue = shares.unbind(1)  # [batch, LEVELS, pixels]
    weighted = (weights[:, None] * red[:, None]).flatten(1, 2)
    with torch.autocast(pixels.device.type, enabled=False):
        by_green = [weighted @ (level[:, None] * blue).transpose(1, 2) for level in green.unbind(1)]
    return torch.stack(by_green, dim=2).flatten(1)
