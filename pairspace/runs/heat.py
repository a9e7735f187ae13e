"""Heat maps: how far the odds of a photo's state, and of its object, fall as each part of the photo is hidden."""

from itertools import product

import numpy as np
import torch
from PIL import Image

from pairspace.runs.prediction import Predictor

CELLS = 7  # on each side of a map
_WINDOW = 2  # cells on each side of what is hidden at a time


def heat_maps(predictor: Predictor, photo: Image.Image, state: int, object_: int) -> np.ndarray:
    """[2, CELLS, CELLS]: the mean fall in log odds when a cell is hidden, for the state and for the object.

    It needs only the model's answers, and so works for any backbone and any head.
    """
    pixels = np.asarray(photo)
    height, width, _ = pixels.shape
    edge = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
    background = np.median(edge, axis=0)
    corners = list(product(range(CELLS - _WINDOW + 1), repeat=2))
    variants = np.repeat(pixels[None], 1 + len(corners), axis=0)
    for variant, (row, column) in zip(variants[1:], corners, strict=True):
        rows = slice(row * height // CELLS, (row + _WINDOW) * height // CELLS)
        columns = slice(column * width // CELLS, (column + _WINDOW) * width // CELLS)
        variant[rows, columns] = background

    _, features = predictor.encoder(list(map(Image.fromarray, variants)), predictor.run.settings.layers)
    logits = predictor.classifier.logits(torch.from_numpy(features)).unflatten(1, predictor.run.vocabulary.shape)
    odds = np.stack([_log_odds(logits.logsumexp(2), state), _log_odds(logits.logsumexp(1), object_)])
    falls = odds[:, :1] - odds[:, 1:]  # [2, windows]

    totals = np.zeros((2, CELLS, CELLS))
    windows = np.zeros((CELLS, CELLS))
    for fall, (row, column) in zip(falls.T, corners, strict=True):
        cells = slice(row, row + _WINDOW), slice(column, column + _WINDOW)
        totals[:, *cells] += fall[:, None, None]
        windows[cells] += 1
    return totals / windows


def _log_odds(logits: torch.Tensor, label: int) -> np.ndarray:
    """[photos], from [photos, classes]. They are 0 where no other class is possible."""
    others = logits.index_fill(1, torch.tensor(label), -torch.inf).logsumexp(1)
    return (logits[:, label] - others).nan_to_num(0, 0, 0).numpy()
