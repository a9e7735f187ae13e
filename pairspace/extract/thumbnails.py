"""The thumbnails by which near-copies are found."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pairspace.backbones.preprocessing import Preprocessing
from pairspace.data.dataset import Dataset
from pairspace.data.leaks import PhotoIndex
from pairspace.extract.images import BatchDecoder
from pairspace.features import FeatureSpec
from pairspace.features.layers import THUMBNAIL_SIDE
from pairspace.features.near_copies import split_originals
from pairspace.runtime.progress import progress
from pairspace.runtime.threads import core_count

_BATCH = 64


def thumbnails_of(pixels: Tensor) -> Tensor:
    """Shrink plain views: [photos, height, width, 3] uint8 -> [photos, values] uint8."""
    images = pixels.permute(0, 3, 1, 2)
    if images.device.type != "cpu":  # only there does torch resize bytes
        images = images.float()
    small = F.interpolate(images, THUMBNAIL_SIDE, mode="bilinear", antialias=True)
    return small.round().to(torch.uint8).permute(0, 2, 3, 1).flatten(1)


def read_thumbnails(paths: Sequence[Path], preprocessing: Preprocessing) -> np.ndarray:
    """[photos, values] uint8, for photos that no cache holds. That of an unreadable photo is black."""
    batches = [paths[start : start + _BATCH] for start in range(0, len(paths), _BATCH)]
    decode = BatchDecoder(batches, preprocessing, views=0, threads=core_count())
    thumbnails = []
    with progress("Looking for near-copies", len(paths), "img") as bar:
        for index, batch in enumerate(batches):
            pixels, _ = decode(index)
            thumbnails.append(thumbnails_of(torch.from_numpy(pixels[0])).numpy())
            bar.update(len(batch))
    return np.concatenate(thumbnails)


def index_of_files(dataset: Dataset, fingerprints: Sequence[str], spec: FeatureSpec) -> PhotoIndex:
    """The index of photos that no cache holds yet, and that will be shown as `spec` says."""
    index = PhotoIndex.of(dataset, fingerprints)
    if not spec.preprocessing:
        return index
    thumbnails = read_thumbnails([dataset.root / image for image in dataset.images], spec.preprocessing)
    return index.with_originals(split_originals(dataset, thumbnails))
